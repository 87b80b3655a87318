"""Steps in CUDA graphs and under the user's compiler. The CPU replays recorded operations."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
from networks import OPTIMIZERS, every_optimizer, network, train, trained
from support import F64, close
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import manopt
from manopt import Sphere, Stiefel, _programs
from manopt.manifolds._host import waiting
from manopt.optim import RiemannianAdam, RiemannianOptimizer, RiemannianRMSprop, RiemannianSGD
from manopt.steppers import _compiled


class Recording(TorchDispatchMode):
    """Like a CUDA graph: the same operations on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.before = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not waiting([str(op)])
        for a in tree_leaves((args, kwargs)):
            if isinstance(a, torch.Tensor):
                memory = a.untyped_storage()
                self.before.setdefault(memory.data_ptr(), (memory, memory.clone()))
        result = op(*args, **(kwargs or {}))
        if op.namespace == "aten" and not op.is_view:
            aliases = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))
            self.calls.append((op, *aliases))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        for memory, saved in self.before.values():  # Capturing runs nothing.
            memory.copy_(saved)

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for kept, new in zip(
                tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True
            ):
                if kept is not None and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@contextlib.contextmanager
def captured(device):
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph
    else:
        flags = dict.fromkeys(("is_initialized", "is_current_stream_capturing"), lambda: True)
        with mock.patch.multiple(torch.cuda, **flags), Recording() as graph:
            yield graph


def warm_up(step, device):
    """On a side stream, as torch asks."""
    if device.type != "cuda":
        return step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()


CAPTURED = OPTIMIZERS | {
    "plain sgd": lambda params, **options: RiemannianSGD(params, 0.05, **options),
    "plain rmsprop": lambda params, **options: RiemannianRMSprop(params, 0.003, **options),
    "any rule": lambda params, **options: RiemannianOptimizer(params, manopt.Momentum, **options),
}


@pytest.mark.parametrize("make", CAPTURED.values(), ids=CAPTURED)
@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_a_whole_training_step_replays(make, nonfinite, device, blind):
    batches = torch.randn(6, 5, 2, 4, dtype=F64, device=device)
    batches[[2, 4]] = math.nan

    def run(capture):
        model, data = network().to(device), batches[0].clone()
        optimizer = make(model, capturable=capture, nonfinite=nonfinite if capture else "skip")
        lr = optimizer.param_groups[0]["lr"] = torch.tensor(0.02, device=device)

        def step():
            optimizer.zero_grad()
            model(data).square().mean().backward()
            manopt.nn.clip_grad_norm_(model, 0.1)
            optimizer.step()

        warm_up(step, device)
        if capture:
            with captured(device) as graph:
                step()
        for batch in batches[1:]:
            data.copy_(batch)
            lr.mul_(0.9)
            graph.replay() if capture else step()
            failed = capture and nonfinite == "raise" and batch.isnan().any()
            with pytest.raises(manopt.NonFiniteError) if failed else contextlib.nullcontext():
                optimizer.check()
        assert optimizer.skipped == (0 if capture and nonfinite == "raise" else 2)
        return dict(model.state_dict()), optimizer.state_dict()["state"]

    close(run(True), run(False))


def test_state_is_not_made_within_a_capture(device, blind):
    layer = nn.Linear(2, 2, device=device)
    layer(torch.ones(2, device=device)).sum().backward()
    optimizer = RiemannianAdam(layer, capturable=True)
    with pytest.raises(RuntimeError, match="take a step before capturing"), captured(device):
        layer.weight.sum(), optimizer.step()


def test_a_step_that_waits_is_refused_before_any_capture(device, blind):
    manifold = manopt.SPD(3, metric="log-euclidean")
    x = nn.Parameter(manifold.random_point(device=device))
    x.grad, start = torch.ones_like(x), x.detach().clone()
    with pytest.raises(ValueError, match="never waits.*log-euclidean.*linalg_eigh"):
        RiemannianAdam([{"params": [x], "manifold": manifold}], capturable=True).step()
    close(x.detach(), start, 1e-6)


@every_optimizer
def test_capturable_changes_nothing_on_the_cpu(make):
    close(trained(lambda model: make(model, capturable=True)), trained(make), 0)


@pytest.fixture
def lowered(compiler):
    """A backend, with the ATen operations of each graph that it has run as `runs`."""

    def compile_(graph, inputs):
        names = [str(node.target) for node in graph.graph.nodes]

        def run(arguments):
            backend.runs.append(names)
            return graph(*arguments)

        backend.count += 1
        run._boxed_call = True
        return run

    def backend(graph, inputs):
        return aot_autograd(fw_compiler=compile_)(graph, inputs)

    backend.runs, backend.count = [], 0
    yield backend
    _programs.program.cache_clear()


def test_compiling_the_step_gives_it_to_that_backend(lowered, device, either_path):
    def run(compile):
        torch.manual_seed(0)
        layers = [manopt.nn.orthogonal(nn.Linear(4, 4, dtype=F64)) for _ in range(2)]
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3, dtype=F64)).to(device)
        optimizer = RiemannianAdam(model, 0.01)
        for lr in (0.01, 0.008, 0.005):
            step = torch.compile(optimizer.step, backend=lowered) if compile else None
            optimizer.param_groups[0]["lr"] = lr
            train(model, optimizer, 1, step=step)
        return dict(model.state_dict())

    close(run(True), run(False))
    assert (lowered.count, len(lowered.runs)) == (1, 3)
    assert "aten.expm1.default" in lowered.runs[0]


@pytest.mark.slow
@every_optimizer
def test_a_step_compiled_by_torchs_own_backend(make, device, compiler):
    model = network().to(device)
    optimizer = make(model)
    actual = train(model, optimizer, step=torch.compile(optimizer.step))
    close({name: a.cpu() for name, a in actual.items()}, dict(trained(make)), 1e-10)


@pytest.fixture
def asked(lowered, blind, monkeypatch):
    """For each call of a compiled loop's program, whether it was to be a CUDA graph."""
    answers, compile_ = [], torch.compile

    def spy(function, options=None, **rest):
        if options is None:
            return compile_(function, **rest)
        traced = compile_(function, backend=lowered, **rest)
        return lambda *given: answers.append(options["triton.cudagraphs"]) or traced(*given)

    _programs.program.cache_clear()
    monkeypatch.setattr(torch, "compile", spy)
    monkeypatch.setattr(_compiled, "_has_graphs", lambda like: True)
    monkeypatch.setattr(_compiled, "_UNROLLED", 1)
    return answers


def agrees_with_eager(manifold, gradient, device, lr=1e-3, **options):
    run = (lr, 3, gradient, manifold.random_point(dtype=F64, device=device))
    stepper = manopt.Adam(manifold)
    close(stepper.many_steps(*run, compile=True, **options), stepper.many_steps(*run))


@pytest.mark.parametrize(
    ("manifold", "gradient", "graph"),
    [
        (Sphere(3), lambda x: x.sin(), True),
        (Sphere(3), lambda x: torch.linalg.svdvals(x.outer(x.cos()).exp()), False),
        (manopt.SPD(2, metric="log-euclidean"), lambda x: x.sin(), False),
    ],
    ids=["neither", "gradient", "step"],
)
def test_no_graph_is_tried_around_what_waits(manifold, gradient, graph, asked, device):
    agrees_with_eager(manifold, gradient, device)
    assert asked == [graph] * 3


def test_captured_data_is_read_where_it_lies(asked, device):
    data = torch.randn(3, 3, dtype=F64, device=device)
    with mock.patch.object(torch._dynamo, "mark_static_address") as mark:
        agrees_with_eager(Sphere(3), lambda x: data @ x, device)
    assert [id(call.args[0]) for call in mark.call_args_list] == [id(data)]


def test_a_gradient_is_saved_before_its_graph_is_overwritten(asked, device, monkeypatch):
    output = torch.empty(3, dtype=F64, device=device)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: output.fill_(7))
    agrees_with_eager(Sphere(3), lambda x: output.copy_(x.sin()), device, callback=lambda *_: None)
    assert asked == [True] * 3


@pytest.mark.parametrize("way", ["fused", "single", "optimizer"])
def test_a_compiled_step_plans_the_products_of_an_eager_one(way, asked, lowered, device):
    manifold = Stiefel(30, 6)
    x = manifold.random_point(device=device)
    if way == "optimizer":
        x.grad = x.sin()
        optimizer = RiemannianAdam([{"params": [x], "manifold": manifold}], second_moment="point")
        torch.compile(optimizer.step, backend=lowered)()
    else:
        callback = None if way == "fused" else lambda *_: None
        manopt.Adam(manifold).many_steps(
            1e-3, 1, lambda x: x.sin(), x, callback=callback, compile=True
        )
    assert sum("mm." in name for name in lowered.runs[-1]) == 8
    assert not any("cholesky" in name for name in lowered.runs[-1])


def test_a_copy_of_a_captured_optimizer_keeps_its_count(blind):
    layer = nn.Linear(2, 2)
    layer(torch.full((2,), math.nan)).sum().backward()
    optimizer = RiemannianAdam(layer, nonfinite="skip", capturable=True)
    optimizer.step()
    assert copy.deepcopy(optimizer).skipped == 1
