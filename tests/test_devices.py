"""A step reads no value and makes no stray tensor: on the meta device, and traced."""

import pytest
import torch
from support import F64, MANIFOLDS, STEPPERS, close, every_stepper, is_open, leaves, noise, over
from torch.utils._python_dispatch import TorchDispatchMode

import manopt
from manopt.manifolds import _host


class OnlyMeta(TorchDispatchMode):
    """The meta device alone would let through a CPU tensor with no axes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert all(a.is_meta for a in leaves((args, result)) if isinstance(a, torch.Tensor)), func
        return result


@every_stepper
@over(MANIFOLDS)
def test_steps_run_on_the_meta_device(make, manifold):
    x, stepper = manifold.random_point(2, device="meta"), make(manifold)
    rates = [0.1, torch.ones((), device="meta")]
    with OnlyMeta():
        y, state = stepper.many_steps(rates.__getitem__, 1, noise, x)
        y, state = stepper.step(rates[1], y, noise(y), state)
    assert [a.shape for a in leaves(y)] == [a.shape for a in leaves(x)]


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))


@over(MANIFOLDS)
def test_the_step_for_accelerators_reads_no_value_even_if_it_could(manifold, blind):
    stepper, x = manopt.Adam(manifold), manifold.random_point(2)
    x, state = stepper.step(0.01, x, noise(x))
    with NoReading():
        x, state = stepper.step(0.01, x, noise(x), state)
    assert state["step"] == 2


def compiles_whole(stepper, device):
    x = stepper.manifold.random_point(dtype=F64, device=device)
    x, state = stepper.step(0.1, x, noise(x))
    grad = noise(x)
    compiled = torch.compile(stepper.step, fullgraph=True, backend="eager")
    for lr in torch.tensor(
        [0.01, 0.5 if is_open(stepper.manifold) else 30], dtype=F64, device=device
    ):
        close(compiled(lr, x, grad, state), stepper.step(lr, x, grad, state), 1e-10)


@over(MANIFOLDS)
@pytest.mark.parametrize(
    "device",
    # Slow on the CPU alone, since `make test-gpu` leaves the slow tests out.
    [pytest.param("cpu", marks=pytest.mark.slow), *(["cuda"] if torch.cuda.is_available() else [])],
    indirect=True,
)
def test_adam_traces_to_one_graph_on_every_manifold(manifold, device, compiler):
    compiles_whole(manopt.Adam(manifold), device)


@every_stepper
def test_every_stepper_traces_to_one_graph(make, device, compiler):
    compiles_whole(make(manopt.Product((manopt.Stiefel(4, 2), manopt.Euclidean(2)))), device)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["descent", "momentum", "rmsprop", "element", "own"])
@over(MANIFOLDS)
def test_every_step_traces_to_one_graph(name, manifold, device, compiler):
    compiles_whole(STEPPERS[name](manifold), device)


@pytest.mark.slow
@over(MANIFOLDS)
def test_the_step_for_accelerators_traces_to_one_graph(manifold, compiler, monkeypatch):
    monkeypatch.setattr(_host, "CPU_IS_HOST", False)
    compiles_whole(manopt.Adam(manifold), "cpu")
