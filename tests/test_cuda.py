"""What only a GPU can show. `make test-gpu` runs these, and the CUDA case of every other test."""

import contextlib

import pytest
import torch
from support import F64, MANIFOLDS, close, each, every_stepper, noise, over, wavy_cost

import manopt
from manopt.optim import RiemannianAdam

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def waits(manifold):
    """Whether a step needs SciPy, or eigenvalues, for which torch checks its solver's status."""
    factored = isinstance(manifold, (manopt.PSDFixedRank, manopt.Elliptope, manopt.Spectrahedron))
    return (
        factored or "sparse" in repr(manifold) or getattr(manifold, "metric", "") == "log-euclidean"
    )


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on_gpu(x):
    return each(torch.Tensor.cuda, x)


@every_stepper
@over(MANIFOLDS)
def test_steps_agree_with_the_cpu(make, manifold):
    stepper, x = make(manifold), manifold.random_point(3, dtype=F64)
    y, state, there = on_gpu(x), None, None
    for _ in range(4):
        grad = noise(x)
        x, state = stepper.step(0.02, x, grad, state)
        y, there = stepper.step(0.02, y, on_gpu(grad), there)
    close((y, there), on_gpu((x, state)), 1e-9)


@every_stepper
@over([m for m in MANIFOLDS if not waits(m)])
def test_a_step_never_waits_for_the_host(make, manifold):
    stepper, x = make(manifold), manifold.random_point(3, dtype=F64, device="cuda")
    x, state = stepper.step(0.02, x, noise(x))
    with no_waiting():
        for _ in range(3):
            x, state = stepper.step(0.02, x, noise(x), state)
    assert manifold.contains(x).all()


@pytest.mark.parametrize("compile", [False, True])
def test_an_optimizer_agrees_with_the_cpu_and_never_waits(compile):
    def train(device):
        torch.manual_seed(0)
        layers = [manopt.nn.orthogonal(torch.nn.Linear(8, 8, dtype=F64)) for _ in range(3)]
        model, data = (
            torch.nn.Sequential(*layers).to(device),
            torch.randn(5, 8, dtype=F64).to(device),
        )
        optimizer = RiemannianAdam(model, 0.01, compile=compile and device == "cuda")
        for i in range(5):
            optimizer.zero_grad()
            model(data).sin().sum().backward()
            with no_waiting() if i > 1 else contextlib.nullcontext():
                optimizer.step()
        return dict(model.cuda().state_dict())

    close(train("cuda"), train("cpu"), 1e-9)


def test_a_solve_agrees_with_the_cpu():
    manifold = manopt.Grassmann(20, 3)
    a, x = torch.randn(20, 20, dtype=F64), manifold.random_point(dtype=F64)
    here, there = (
        manopt.minimize(lambda z: (z * (a.to(z) @ z)).sum(), manifold, start)
        for start in (x, x.cuda())
    )
    close(there.cost.cpu(), here.cost, 1e-10)


@pytest.mark.parametrize("fused", [True, False])
def test_graphs_replay_and_overwrite_no_point(fused, compiler):
    from torch._inductor.cudagraph_trees import get_manager

    manifold = manopt.Stiefel(16, 4)
    start = manifold.random_point(dtype=F64, device="cuda")
    stepper, gradient = manopt.Adam(manifold), manopt.gradient(wavy_cost(manifold, start))

    def run(compile):
        kept = []
        callback = None if fused else lambda i, x, state: kept.append((x, state))
        for steps in (12, 13, 14):
            kept.append(
                stepper.many_steps(0.01, steps, gradient, start, callback=callback, compile=compile)
            )
        return kept

    close(run(True), run(False), 1e-9)
    assert any(get_manager(start.device.index).roots.values()), "no graph was recorded"


@pytest.mark.parametrize("manifold", [manopt.Sphere(5), manopt.SPD(3, metric="log-euclidean")])
def test_a_gradient_with_a_graph_of_its_own_and_a_step_that_can_have_none(manifold, compiler):
    start, stepper = manifold.random_point(dtype=F64, device="cuda"), manopt.Adam(manifold)
    gradient = torch.compile(lambda x: x.sin(), mode="reduce-overhead")
    actual = stepper.many_steps(0.01, 9, gradient, start, callback=lambda *_: None, compile=True)
    close(actual, stepper.many_steps(0.01, 9, torch.sin, start), 1e-9)
    assert torch.randn(2, device="cuda").isfinite().all()  # A failed capture would break this.


def test_a_compiled_sphere_step_in_float32_is_judged_finite(compiler):
    start, stepper = (
        manopt.Sphere(50).random_point(9, device="cuda"),
        manopt.Adam(manopt.Sphere(50)),
    )
    run = (0.01, 9, lambda x: 3 * x.sin(), start)
    close(stepper.many_steps(*run, compile=True), stepper.many_steps(*run), 1e-4)
