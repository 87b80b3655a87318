"""The compiled updates of the optimizers, against the eager ones."""

import pytest
import torch
from support import F64, close, same

import manopt
from manopt import Grassmann, Sphere, Stiefel, _programs
from manopt.optim import RiemannianAdam, RiemannianRMSprop, RiemannianSGD

CASES = {
    "rotations": (Stiefel(3, 3), RiemannianAdam, {}),
    "frames": (Stiefel(3, 2), RiemannianSGD, {"momentum": 0.9, "nesterov": True}),
    "subspaces": (Grassmann(4, 2), RiemannianAdam, {"amsgrad": True, "second_moment": "element"}),
    "short vectors": (Sphere(3), RiemannianRMSprop, {"momentum": 0.5, "centered": True}),
    "long vectors": (Sphere(9), RiemannianAdam, {}),
    "larger frames": (Stiefel(5, 3), RiemannianAdam, {}),
    "ball": (manopt.PoincareBall(3), RiemannianAdam, {"weight_decay": 0.1}),
}


@pytest.fixture
def traced(plain, monkeypatch, compiler):
    """Runs the graphs that would have been built into kernels, and lists them."""
    graphs, compile_ = [], torch.compile

    def record(graph, *_):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda f, options=None, **rest: compile_(f, backend=record, **rest)
    )
    yield graphs
    _programs.program.cache_clear()


def trained(case, count, compile, dtype=F64):
    """Steps at changing rates; the last are too long for some points, and then for all."""
    manifold, kind, options = CASES[case]
    generator = torch.Generator().manual_seed(0)
    x = torch.nn.Parameter(manifold.random_point(count, generator=generator, dtype=dtype))
    optimizer = kind([{"params": [x], "manifold": manifold}], compile=compile, **options)
    for lr in (0.001, 0.01, 0.0, 0.3, 2.0):
        optimizer.param_groups[0]["lr"] = lr
        x.grad = torch.randn(x.shape, generator=generator, dtype=dtype)
        optimizer.step()
    return x.detach(), optimizer.state[x]


@pytest.mark.parametrize("case", CASES)
def test_equals_the_eager_update_with_one_graph(case, traced):
    close(trained(case, 31, True), trained(case, 31, False), 1e-10)
    assert len(traced) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["rotations", "short vectors", "long vectors", "larger frames", "ball"]
)
def test_the_kernels_themselves(case, dtype, plain, compiler):
    actual, expected = (trained(case, 1031, compile, dtype) for compile in (True, False))
    close(actual, expected, 1e-10 if dtype == F64 else 2e-4)


@pytest.mark.parametrize("manifold", [Stiefel(3, 3), Sphere(9)], ids=repr)
def test_a_bad_gradient_changes_nothing(manifold, traced):
    x = torch.nn.Parameter(manifold.random_point(600))
    optimizer, start = (
        RiemannianAdam([{"params": [x], "manifold": manifold}], compile=True),
        x.clone(),
    )
    x.grad = torch.randn_like(x)
    x.grad[-1] = torch.nan
    with pytest.raises(manopt.NonFiniteError):
        optimizer.step()
    same(x, start)


def test_betas_that_keep_changing_end_the_compiling(traced):
    x = torch.nn.Parameter(Sphere(2).random_point(600))
    optimizer = RiemannianAdam([{"params": [x], "manifold": Sphere(2)}], compile=True)
    x.grad = torch.randn_like(x)
    for beta in (0.9, 0.8):
        optimizer.param_groups[0]["betas"] = (beta, 0.999)
        optimizer.step()
    optimizer.param_groups[0]["betas"] = (0.7, 0.999)
    with torch._dynamo.config.patch(recompile_limit=2), pytest.warns(match="eagerly.*betas"):
        optimizer.step()
    assert (len(traced), optimizer.state[x]["step"]) == (2, 3)


def test_a_failed_graph_capture_warns_and_goes_on(monkeypatch):
    def compile_(function, options, **_):
        def refuse(*_):
            raise RuntimeError("operation not permitted when stream is capturing")

        return refuse if options["triton.cudagraphs"] else function

    monkeypatch.setattr(torch, "compile", compile_)
    program = _programs.Program(lambda a: a + 1, options={"triton.cudagraphs": True})
    with pytest.warns(UserWarning, match="capture failed.*not permitted"):
        assert program(1) == 2
    assert program(2) == 3


@pytest.mark.parametrize("compile", [False, True])
def test_a_weight_that_is_resized_does_not_get_the_old_state(compile, traced):
    x = torch.nn.Parameter(Sphere(9).random_point(12))
    optimizer = RiemannianAdam([{"params": [x], "manifold": Sphere(9)}], compile=compile)
    x.grad = torch.randn_like(x)
    optimizer.step()
    x.data = x.data[4:].clone()
    x.grad = torch.randn_like(x)
    with pytest.raises(ValueError, match="belongs to another shape"):
        optimizer.step()
