"""The native kernels against the plain path, in every instruction set that this processor has."""

import contextlib
import copy
import math
import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import F64, close, same, wavy_cost
from torch import nn

import manopt
from manopt import Adam, Grassmann, Lorentz, PoincareBall, SpecialOrthogonal, Sphere, Stiefel
from manopt._kernels import _library
from manopt.optim import RiemannianAdam, RiemannianRMSprop, RiemannianSGD
from manopt.solvers.squares import _triangles

if _library.active is None and os.environ.get("MANOPT_KERNELS") == "0":
    pytest.skip("the kernels are switched off", allow_module_level=True)

# `make test-kernels` names a folder of builds with sanitizers.
if folder := os.environ.get("MANOPT_TEST_BUILDS"):
    names = [path.name[1:].partition(".")[0] for path in Path(folder).glob("_*.so")]
    BUILDS = [_library.load(name, Path(folder)) for name in sorted(names)]
else:
    level = _library.load("baseline").processor_level
    BUILDS = [*map(_library.load, _library.INSTRUCTION_SETS[: level + 1])]
every_build = pytest.mark.parametrize("build", BUILDS, ids=lambda build: build.name)


@contextlib.contextmanager
def using(build):
    """Lists how many points each call of the kernel has left to the plain path."""
    left = []
    spy = build and build._replace(step=lambda job: left.append(build.step(job)) or left[-1])
    with mock.patch.object(_library, "active", spy):
        yield left


def agree(build, run, allowed):
    with using(None):
        expected = run()
    with using(build) as left:
        close(run(), expected, allowed, allowed)
    assert left
    return left


sizes = st.one_of(st.integers(1, 20), st.sampled_from([31, 32, 33, 65, 130, 1100]))
frames = st.tuples(
    st.integers(0, 9) | st.sampled_from([0, 0, 23, 140]), st.integers(1, 4) | st.integers(5, 19)
)
manifolds = st.one_of(
    sizes.map(lambda n: Sphere(n + 1)),
    frames.map(lambda a: Stiefel(sum(a) + (sum(a) == 1), a[1])),
    frames.map(lambda a: Grassmann(sum(a) + 1, a[1])),
    st.sampled_from([Stiefel(513, 33), Grassmann(2100, 9)]),
    st.integers(2, 18).map(SpecialOrthogonal),
    st.builds(PoincareBall, sizes, st.sampled_from([1.0, 0.3])),
    st.builds(Lorentz, sizes, st.sampled_from([1.0, 2.5, manopt.Curvature(0.4)])),
)
OPTIMIZERS = [
    (RiemannianSGD, {}),
    (RiemannianSGD, {"momentum": 0.8, "dampening": 0.3, "maximize": True}),
    (RiemannianSGD, {"momentum": 0.5, "nesterov": True, "weight_decay": 0.2}),
    (RiemannianRMSprop, {"alpha": 0.7, "second_moment": "point"}),
    (
        RiemannianRMSprop,
        {"alpha": 0.5, "centered": True, "momentum": 0.4, "second_moment": "point"},
    ),
    (RiemannianRMSprop, {"alpha": 0.5, "momentum": 0.4, "eps": 0.01}),
    (RiemannianAdam, {"second_moment": "point"}),
    (
        RiemannianAdam,
        {"betas": (0, 0.3), "amsgrad": True, "weight_decay": 0.2, "second_moment": "point"},
    ),
    (
        RiemannianAdam,
        {"weight_decay": 0.5, "decoupled_weight_decay": True, "second_moment": "point"},
    ),
    (RiemannianAdam, {"weight_decay": 0.5, "decoupled_weight_decay": True, "eps": 0.01}),
    (RiemannianAdam, {"amsgrad": True, "eps": 0.01}),
]
batches = st.sampled_from([(), (1,), (3,), (2, 4), (17,), (35,)])
dtypes = st.sampled_from([torch.float32, F64])
pytestmark = pytest.mark.filterwarnings("ignore:weight_decay is left out")


def allowed(dtype):
    return 1e-11 if dtype == F64 else 2e-4


def scattered(a, how):
    """The same values in other memory."""
    if how == "gaps":
        return torch.stack([a, a], -1)[..., 0]
    if how == "offset":
        return torch.cat([a.new_zeros(1), a.flatten()])[1:].view(a.shape)
    return torch.complex(a, -a).conj().imag if how == "negated" else a.clone()


memories = st.sampled_from(["dense", "gaps", "offset", "negated"])


@every_build
@settings(max_examples=150)
@given(manifolds, st.sampled_from(OPTIMIZERS), batches, st.integers(1, 3), dtypes, memories)
def test_an_optimizer_steps_as_on_the_plain_path(build, manifold, kind, batch, count, dtype, how):
    (make, options), entries = kind, math.prod(manifold.shape)
    by_element = make is not RiemannianSGD and "second_moment" not in options
    if isinstance(manifold, Lorentz):  # No kernel takes its decoupled decay.
        options = {name: value for name, value in options.items() if "decoupled" not in name}

    def run():
        torch.manual_seed(0)
        starts = manifold.random_point(count, *batch, dtype=dtype).detach()
        weights = [nn.Parameter(scattered(x.contiguous(), "offset")) for x in starts]
        optimizer = make([{"params": weights, "manifold": manifold}], **options)
        for i, lr in enumerate([0.01, 0.0, 0.3, 0.05]):
            optimizer.param_groups[0]["lr"] = lr / entries**0.5 if by_element else lr
            for weight in weights:
                grad = torch.randn_like(weight) / entries**0.5
                weight.grad = None if i == 1 and weight is weights[0] else scattered(grad, how)
            optimizer.step()
        return [w.data for w in weights], optimizer.state_dict()["state"]

    assert not any(agree(build, run, allowed(dtype)))


@every_build
@settings(max_examples=60)
@given(
    manifolds, st.sampled_from([manopt.Momentum, manopt.RMSProp, Adam]), batches, dtypes, memories
)
def test_a_stepper_steps_as_on_the_plain_path(build, manifold, rule, batch, dtype, how):
    stepper = rule(manifold, weight_decay=0.1)
    weighted = rule(manopt.Product([manifold], [2.0]), weight_decay=0.1)
    torch.manual_seed(0)
    x = scattered(manifold.random_point(*batch, dtype=dtype).detach(), how)
    pull = torch.randn_like(x) / math.sqrt(math.prod(manifold.shape))

    def run():
        y, state = stepper.many_steps(0.05, 2, lambda x: scattered(pull, how), x)
        aliased = stepper.many_steps(0.01, 2, lambda x: x.add_(pull), y, state)
        return aliased, stepper.step(0.05, x, pull, state), weighted.step(0.05, (x,), (pull,))

    assert agree(build, run, allowed(dtype)) == [0] * 6


@every_build
@pytest.mark.parametrize(
    "make",
    [
        lambda: manopt.nn.orthogonal(nn.Linear(21, 5), scale=2.5),
        lambda: manopt.nn.orthogonal(nn.Linear(4, 3)),
        lambda: manopt.nn.orthogonal(nn.Linear(600, 29)),
        lambda: manopt.nn.orthogonal(nn.Conv1d(2, 9, 3)),
        lambda: manopt.nn.unit_norm(nn.Linear(19, 3), dim=0),
        lambda: manopt.nn.unit_norm(nn.Linear(19, 37), dim=0),
        lambda: manopt.nn.unit_norm(nn.Conv1d(3, 17, 2), dim=0),
    ],
)
@pytest.mark.parametrize("second_moment", ["point", "element"])
def test_weights_in_other_layouts(build, make, second_moment):
    def run():
        torch.manual_seed(0)
        layer = manopt.nn.project_(make().double())
        layer.weight.data = layer.weight.data.contiguous()
        optimizer = RiemannianAdam(layer, 0.05, second_moment=second_moment)
        for _ in range(3):
            layer.weight.grad = torch.randn_like(layer.weight)
            optimizer.step()
        return layer.weight.data, optimizer.state[layer.weight]

    assert agree(build, run, 1e-11) == [0] * 3


@every_build
@pytest.mark.parametrize(
    "manifold",
    [Stiefel(5, 2), SpecialOrthogonal(9), Sphere(20), PoincareBall(3), Lorentz(20)],
    ids=repr,
)
def test_long_and_failing_steps_are_the_plain_paths(build, manifold):
    def run():
        torch.manual_seed(0)
        x = manifold.random_point(21, dtype=F64)
        weights = [nn.Parameter(x.clone()) for _ in range(2)]
        optimizer = RiemannianSGD(
            [{"params": weights, "manifold": manifold}], 1, 0.1, nonfinite="skip"
        )
        grad = torch.randn_like(x)
        grad[3] *= 3
        grad[10] *= 100
        grad[20] *= 1e300
        weights[0].grad, weights[1].grad = grad.clamp(-0.1, 0.1), grad
        with contextlib.suppress(UserWarning):
            optimizer.step()
        weights[0].grad[-1, -1] = math.inf
        optimizer.step()
        stepper = manopt.GradientDescent(manifold, nonfinite="skip")
        grads = iter([grad, grad / 0, grad.clamp(-0.1, 0.1)])
        return (
            [weight.data for weight in weights],
            optimizer.state_dict()["state"],
            optimizer.skipped,
            stepper.many_steps(1.0, 3, lambda x: next(grads), x),
        )

    assert agree(build, run, 1e-9)[0] > 0


def trained(manifold, *batch, count=1, steps=3):
    generator = torch.Generator().manual_seed(0)
    x = manifold.random_point(count, *batch, generator=generator)
    weights = [nn.Parameter(a.contiguous().clone()) for a in x]
    optimizer = RiemannianAdam([{"params": weights, "manifold": manifold}], 0.03)
    for weight in weights:
        weight.grad = torch.randn(weight.shape, generator=generator)
    for _ in range(steps):
        optimizer.step()
    return weights, optimizer


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@every_build
@pytest.mark.parametrize(
    ("manifold", "batch"),
    [(Stiefel(3, 3), 1001), (Stiefel(30, 7), 37), (Stiefel(700, 30), 3), (Lorentz(32), 333)],
)
def test_neither_threads_nor_neighbours_change_a_bit(build, manifold, batch):
    with using(build) as left:
        weights, optimizer = trained(manifold, batch, count=3, steps=0)
        alone = nn.Parameter(weights[1].detach()[-2:].clone())
        alone.grad, ends = weights[1].grad[-2:], []
        RiemannianAdam([{"params": [alone], "manifold": manifold}], 0.03).step()
        for count in (1, 2, 5):
            own, twin = copy.deepcopy((weights, optimizer))
            for a, b in zip(own, weights, strict=True):
                a.grad = b.grad
            with threads(count):
                twin.step()
            ends.append((own, twin.state_dict()["state"]))
    assert left == [0] * 4
    same(ends[1:], [ends[0]] * 2)
    same(ends[0][0][1][-2:], alone)


@every_build
@pytest.mark.parametrize("place", [0, 17_000, -1])
def test_one_bad_entry_anywhere_changes_nothing(build, place):
    with using(build) as left, threads(2):
        weights, optimizer = trained(Sphere(33), 601, count=2, steps=1)
        kept = copy.deepcopy((weights, optimizer.state_dict()["state"]))
        weights[1].grad.view(-1)[place] = math.inf
        with pytest.raises(manopt.NonFiniteError, match="parameter 1 of group 0 holds NaN"):
            optimizer.step()
    same((weights, optimizer.state_dict()["state"]), kept)
    assert left == [0]


CHANGES = {
    "new memory": lambda w, s: setattr(w[0], "data", w[0].data.clone()),
    "transposed": lambda w, s: setattr(w[0], "data", w[0].data.mT),
    "widened": lambda w, s: setattr(w[0], "data", w[0].data.double()),
    "state memory": lambda w, s: setattr(s["exp_avg"], "data", s["exp_avg"] * 2),
    "state transposed": lambda w, s: setattr(s["exp_avg"], "data", s["exp_avg"].mT),
    "state entry": lambda w, s: s.update(step=torch.tensor(50.0)),
    "state cleared": lambda w, s: s.clear(),
    "own gradient": lambda w, s: setattr(w[0], "grad", w[0].data),
    "other's gradient": lambda w, s: setattr(w[1], "grad", w[0].data),
    "state as gradient": lambda w, s: setattr(w[1], "grad", s["exp_avg"]),
    "sparse gradient": lambda w, s: setattr(w[0], "grad", w[0].grad.to_sparse()),
    "edited": lambda w, s: w[0].detach().mul_(1.01),
}


@every_build
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_whatever_changes_between_steps_is_noticed(build, change):
    def run():
        weights, optimizer = trained(Stiefel(4, 4), count=2, steps=2)
        change(weights, optimizer.state[weights[0]])
        weights[0].grad = weights[0].grad.to(weights[0].dtype)
        optimizer.step()
        return weights, optimizer.state_dict()["state"]

    assert agree(build, run, 2e-4)[:2] == [0, 0]


def test_what_a_kernel_cannot_take_goes_the_plain_way():
    class Own(Sphere):
        def retract(self, x, v):
            return self.exp(x, v)

    class Clipped(Adam):
        def direction(self, g, state, context):
            return super().direction(g.clamp(-1, 1), state, context)

    others = [
        Own(3),
        Sphere(3, radius=2),
        Stiefel(3, 2, retraction="qr"),
        Sphere(2, field="complex"),
    ]
    runs = [(Adam(manifold), manifold.random_point()) for manifold in others]
    runs += [(Adam(Sphere(3)), Sphere(3).random_point(0)), (Clipped(Sphere(3)), torch.eye(3))]
    runs += [(Adam(Sphere(3)), torch.eye(3).to(kind)) for kind in (torch.bfloat16, "meta")]
    with using(BUILDS[0]) as left:
        for stepper, x in runs:
            assert stepper.many_steps(0.1, 2, torch.cos, x)[0].shape == x.shape
        trained(Sphere(3), 0)
    assert left == []


def test_autograd_hears_of_the_write():
    with using(BUILDS[-1]) as left:
        (weight,), optimizer = trained(Sphere(3))
        loss = weight.square().sum()
        optimizer.step()
    assert left == [0] * 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compile_takes_the_kernel_unless_autograd_is_the_cost():
    with using(BUILDS[-1]) as left:
        run = (0.1, 5, torch.cos, Sphere(3).random_point())
        same(*(Adam(Sphere(3)).many_steps(*run, compile=compile) for compile in (True, False)))
    assert left == [0] * 10


def test_python_threads_may_share_a_stepper():
    stepper, starts, ends = Adam(Stiefel(20, 5)), Stiefel(20, 5).random_point(4, 30), {}

    def run(i):
        ends[i] = stepper.many_steps(0.1, 30, torch.cos, starts[i])[0]

    with using(BUILDS[-1]) as left:
        workers = [threading.Thread(target=run, args=(i,)) for i in range(4)]
        for act in (threading.Thread.start, threading.Thread.join):
            [*map(act, workers)]
        same(
            torch.stack([ends[i] for i in range(4)]),
            stepper.many_steps(0.1, 30, torch.cos, starts)[0],
        )
    assert left == [0] * 150


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_steps_on_threads_of_its_own():
    with using(BUILDS[-1]) as left, threads(2):
        (weight,), optimizer = trained(Sphere(64), 500)
        ours, theirs = multiprocessing.Pipe()

        def child():
            optimizer.step()
            theirs.send((left, weight[-1].tolist()))

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        try:
            optimizer.step()
            assert ours.poll(60)
            assert ours.recv() == ([0] * 4, weight[-1].tolist())
        finally:
            process.kill()


def test_the_choice_of_a_build(monkeypatch, capsys):
    assert _library.choose("baseline")[0].name == "baseline"
    widest = _library.choose("")[0]
    assert widest.name == _library.INSTRUCTION_SETS[widest.processor_level]
    with pytest.raises(ValueError, match="MANOPT_KERNELS must be 0, 1 or one of"):
        _library.choose("off")
    monkeypatch.setattr(_library, "active", widest)
    manopt.show_config()
    assert f"kernels  {widest.name}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_switch_in_the_environment():
    command = [sys.executable, "-c", "import manopt; manopt.show_config()"]
    shown = subprocess.check_output(command, env={**os.environ, "MANOPT_KERNELS": "0"}, text=True)
    assert "none: switched off by MANOPT_KERNELS=0" in shown


@every_build
@pytest.mark.parametrize(
    ("manifold", "batch", "operations"),
    [
        (SpecialOrthogonal(3), (19,), True),
        (Grassmann(11, 5), (), True),
        (Sphere(90), (2,), True),
        (manopt.Product([Sphere(3), manopt.Euclidean(2)]), (3,), True),
        (manopt.Oblique(3, 4), (2,), True),
        (manopt.Product([Sphere(3), manopt.Positive(2)]), (3,), False),
    ],
    ids=str,
)
def test_a_solve_takes_the_plain_paths_iterates(build, manifold, batch, operations, dtype):
    x, tasks = manifold.random_point(*batch, dtype=dtype), []
    cost, solver = wavy_cost(manifold, x), manopt.solvers.LBFGS(memory=3)
    spied = build._replace(pairs=lambda job: tasks.append(build.pairs(job)))
    ends = []
    for library in (None, spied):
        with using(library) as left:
            ends.append(manopt.minimize(cost, manifold, x, method=solver, max_iterations=6).x)
    close(*ends, 1e-6 if dtype == F64 else 0.01)
    assert len(tasks) >= 12
    assert (left.count(0) > 12) == operations


def test_a_recorder_that_has_used_a_kernel_can_be_copied():
    recorder = manopt.Recorder(torch.sum, Sphere(3), torch.eye(3)[0])
    same(copy.deepcopy(recorder).history.cost, recorder.history.cost)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_a_traced_step_is_recorded_in_torch():
    stepper, (x, y, g) = manopt.GradientDescent(Sphere(4)), Sphere(4).random_point(3)
    traced = torch.jit.trace(lambda x: stepper.step(0.1, x, g)[0], x, check_trace=False)
    close(traced(y), Sphere(4).retract(y, -0.1 * Sphere(4).to_tangent(y, g)), 1e-6)


def test_gradients_that_are_weights_of_other_groups():
    def run():
        torch.manual_seed(0)
        a, b = (nn.Parameter(x.clone()) for x in Sphere(4).random_point(2))
        a.grad, b.grad = b.detach(), a.detach()
        RiemannianSGD([{"params": [w], "manifold": Sphere(4)} for w in (a, b)], 0.3).step()
        return a, b

    assert agree(BUILDS[-1], run, 1e-6) == [0, 0]


def test_a_point_is_left_after_a_step_under_inference_mode():
    (weight,), optimizer = trained(Sphere(2), 2, steps=1)
    optimizer.param_groups[0]["eps"], before = 1e-7, weight.detach().clone()
    with torch.inference_mode():
        optimizer.step()
    weight.grad[0] = 1e30
    with using(BUILDS[-1]), pytest.raises(manopt.NonFiniteError, match="was held"):
        optimizer.step()
    assert (weight != before).all()


@every_build
@pytest.mark.parametrize("manifold", [Stiefel(3, 2), Stiefel(20, 6), Sphere(90)], ids=repr)
@pytest.mark.parametrize("order", ["reversed", "batch last"])
def test_weights_in_another_order_are_stepped_together(build, manifold, order):
    def run():
        torch.manual_seed(0)
        x = manifold.random_point(2, 5, dtype=F64)
        flip = (lambda a: a.mT) if order == "reversed" else (lambda a: a.transpose(0, -1))
        weights = [nn.Parameter(flip(flip(a).contiguous())) for a in x]
        optimizer = RiemannianAdam([{"params": weights, "manifold": manifold}], 0.1)
        for like in (x[0], weights[0].data):
            for weight in weights:
                weight.grad = torch.empty_like(like).copy_(torch.randn(like.shape))
            optimizer.step()
        return weights, optimizer.state_dict()["state"]

    assert agree(build, run, 1e-11) == [0, 0]


def test_state_that_was_refused_is_refused_again():
    _, optimizer = trained(Sphere(90), 3)
    optimizer.param_groups[0]["second_moment"] = "point"
    for _ in range(2):
        with pytest.raises(ValueError, match="belongs to another shape"):
            optimizer.step()


@every_build
@pytest.mark.parametrize(
    "manifold", [Sphere(10**6), Stiefel(10**6, 1), Stiefel(16_001, 1)], ids=repr
)
def test_a_long_sum_of_equal_entries_keeps_its_digits(build, manifold):
    x = manifold.project(torch.ones(manifold.shape))
    with using(build) as left:
        y, _ = manopt.GradientDescent(manifold).step(0.1, x, 0 * x)
    assert left == [0]
    assert y.double().norm().item() == pytest.approx(1, abs=2e-6)


def triangles_agree(build, run, allowed):
    """Returns the kernel's result, and how often it ran."""
    with using(None):
        expected = run()
    spy = mock.Mock(wraps=build.triangles)
    with using(build._replace(triangles=spy)):
        actual = run()
    close(actual, expected, allowed, allowed)
    return actual, spy.call_count


@every_build
@settings(max_examples=25)
@given(st.sampled_from([1, 3, 70]), st.integers(2, _library.MOST_COLUMNS), sizes, memories)
def test_triangles_are_those_of_the_plain_path(build, count, k, rows, how):
    """R is unique only up to the signs of its rows, so RᵀR and the solutions are compared."""
    torch.manual_seed(0)
    a, damping = torch.randn(count, k, rows, dtype=F64), 0.5 + torch.rand(count, k - 1, dtype=F64)
    b = scattered(torch.randn_like(damping), "gaps")

    def run():
        upper = _triangles.triangle(scattered(a, how).transpose(0, 1))
        damped = _triangles.damped(upper, damping.numpy())
        step = _triangles.solve(damped, damped[:, :-1, -1], twice=False)
        twice = _triangles.solve(damped, b.numpy(), twice=True)
        upper, step, twice = map(torch.from_numpy, (upper, step, twice))
        same(upper, upper.triu())
        return upper.mT @ upper, step, twice

    ours, calls = triangles_agree(build, run, 1e-10)
    assert calls == 4 - (how == "negated" or k * rows > 2**15)
    gram = a @ a.mT
    normal = gram[:, :-1, :-1] + damping.diag_embed()
    solutions = torch.linalg.solve(normal, torch.stack([gram[:, :-1, -1], b], -1))
    close(ours, (gram, *solutions.unbind(-1)), 1e-10)


@every_build
def test_a_column_of_zeros_or_nan_stays_in_its_triangle(build):
    a = torch.randn(40, 3, 9, dtype=F64)
    a[0, 1], a[1, 0, 0] = 0, math.nan
    upper, calls = triangles_agree(
        build, lambda: torch.tensor(_triangles.triangle(a.transpose(0, 1))).nan_to_num(7), 1e-12
    )
    assert calls == 1
    assert upper[1, 0, 0] == 7
    close(upper[0].T @ upper[0], a[0] @ a[0].T)
