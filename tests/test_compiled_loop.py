"""`many_steps(compile=True)`.

Most tests trace for real but run the graphs in Python; those marked slow build the kernels.
"""

import itertools
import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import F64, close, each, over, same, wavy_cost

import manopt
from manopt import Adam, Euclidean, Product, Sphere, Stiefel, schedules
from manopt.manifolds._torch import refusing_impurity
from manopt.steppers import _compiled

A = torch.diag(torch.arange(1.0, 7.0, dtype=F64))
STEPPER = Adam(Sphere(6))
START = torch.full((6,), 6**-0.5, dtype=F64)


def gradient(x):
    return -2 * A @ x


@pytest.fixture
def calls(plain, compiler, monkeypatch):
    """The name of each compiled program as it is called."""
    _compiled.program.cache_clear()
    names, call = [], _compiled.Compiled._call

    def spy(self, program, *arguments):
        result = call(self, program, *arguments)
        names.append("fused" if program is self._fused else "single")
        return result

    monkeypatch.setattr(_compiled.Compiled, "_call", spy)
    yield names
    _compiled.program.cache_clear()


@pytest.fixture
def graphs(calls, monkeypatch):
    """The graphs that would have been built into kernels."""
    traced, compile_ = [], torch.compile

    def record(graph, inputs):
        traced.append(graph)
        return graph.forward

    def trace_only(function, options=None, backend=record, **rest):
        return compile_(
            function, backend=backend if backend is refusing_impurity else record, **rest
        )

    monkeypatch.setattr(torch, "compile", trace_only)
    return traced


def test_compiles_once_for_all_rates_lengths_and_captured_data(graphs, calls, either_path):
    for steps, rate, a in [(3, 0.1, A), (30, schedules.cosine(0.2, 30), 2 * A), (9, 0.01, -A)]:
        run = (rate, steps, lambda x, a=a: a @ x, START)
        close(Adam(Sphere(6)).many_steps(*run, compile=True), STEPPER.many_steps(*run))
    # An accelerator plans its retraction by the rate, and these are in three classes.
    assert len(graphs) == (3 if either_path == "blind" else 1)
    assert set(calls) == {"fused"}


def test_a_stateful_schedule_is_asked_once_for_each_step(graphs):
    asked = []
    STEPPER.many_steps(
        lambda i: asked.append(i) or 0.1, 50, gradient, START, first_step=3, compile=True
    )
    assert asked == list(range(3, 53))


def test_autograd_gradients_are_fused(graphs, calls):
    manifold = Product({"u": Stiefel(4, 2), "s": Euclidean(2)})
    x = manifold.random_point(dtype=F64)
    run = (0.05, 12, manopt.gradient(wavy_cost(manifold, x)), x)
    close(Adam(manifold).many_steps(*run, compile=True), Adam(manifold).many_steps(*run))
    assert set(calls) == {"fused"}


def test_long_steps_are_exact(graphs, calls, either_path):
    stepper = manopt.GradientDescent(Stiefel(6, 2))
    x = stepper.manifold.random_point(dtype=F64)
    run = (lambda i: 50.0 if i in (2, 3, 11) else 0.01, 14, gradient, x)
    close(stepper.many_steps(*run, compile=True), stepper.many_steps(*run), 1e-9)
    assert set(calls) == {"fused"}


def impure_gradients():
    batches, counter, scale, log = itertools.cycle([A, 2 * A, -A]), [0], torch.ones(()), []
    listed = iter([A, -A] * 5)

    def counting(x):
        counter[0] += 1
        return counter[0] * A @ x

    def by_backward(x):
        leaf = x.detach().requires_grad_()
        (leaf @ A @ leaf).backward()
        return leaf.grad

    return {
        "cycle": lambda x: next(batches) @ x,
        "iterator": lambda x: next(listed) @ x,
        "counter": counting,
        "log": lambda x: log.append(x) or len(log) * A @ x,
        "in place": lambda x: scale.mul_(1.5) * A @ x,
        "torch random": lambda x: A @ x + torch.randn_like(x),
        "numpy random": lambda x: A @ x + torch.from_numpy(np.random.randn(6)),
        "python random": lambda x: A @ x + random.random(),
        "branch": lambda x: A @ x if x.sum().item() > 2 else -A @ x,
        "backward": by_backward,
    }


@pytest.mark.parametrize("kind", impure_gradients())
@pytest.mark.slow
def test_an_impure_gradient_runs_as_written_with_the_step_compiled(kind, graphs, calls):
    def run(compile):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        return STEPPER.many_steps(0.1, 10, impure_gradients()[kind], START, compile=compile)

    close(run(True), run(False))
    assert calls == ["single"] * 10


@over([Sphere(6), Product((Sphere(3), Euclidean(2)))])
@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.slow
def test_writing_into_an_argument_changes_nothing(watched, manifold, graphs, calls, either_path):
    stepper, x = Adam(manifold), manifold.random_point(dtype=F64)
    start = each(torch.clone, x)
    callback = (lambda i, *now: each(torch.Tensor.zero_, now)) if watched else None
    end = stepper.many_steps(
        0.1, 6, lambda x: each(lambda a: a.cos_(), x), start, callback=callback, compile=True
    )
    close(end, stepper.many_steps(0.1, 6, lambda x: each(torch.cos, x), x))
    same(start, x)
    assert set(calls) == {"single" if watched else "fused"}


def test_a_callback_sees_every_step_and_may_stop(graphs):
    def run(compile):
        kept = []

        def callback(i, x, state):
            kept.append((i, x, state))
            return i == 6

        return STEPPER.many_steps(
            0.1, 20, gradient, START, callback=callback, compile=compile
        ), kept

    close(run(True), run(False))


@pytest.mark.parametrize("callback", [None, lambda i, x, state: None])
@pytest.mark.slow
def test_a_non_finite_gradient_stops_or_is_skipped_as_in_the_eager_loop(
    callback, graphs, either_path
):
    def run(nonfinite, compile):
        stepper = manopt.GradientDescent(Euclidean(), nonfinite=nonfinite)
        try:
            return stepper.many_steps(0.5, 20, torch.sqrt, 9.0, callback=callback, compile=compile)
        except manopt.NonFiniteError as error:
            return "raised", error.x, error.state

    raised, *last = run("raise", True)
    assert raised == "raised"
    close(last, list(run("raise", False)[1:]))
    close(run("skip", True), run("skip", False))


def test_a_detached_cost_gets_its_own_error(graphs):
    with pytest.raises(ValueError, match="does not depend on x"):
        STEPPER.many_steps(0.1, 5, manopt.gradient(lambda x: x.detach()), START, compile=True)


def test_a_schedule_may_reuse_its_tensor(graphs, blind):
    def run(compile):
        rate = torch.tensor(0.1, dtype=F64)
        return STEPPER.many_steps(lambda i: rate.mul_(0.5), 8, gradient, START, compile=compile)

    close(run(True), run(False))


def test_losing_fusion_to_a_changing_number_is_said(graphs):
    def run(scale):
        return STEPPER.many_steps(0.1, 2, lambda x: scale * A @ x, START, compile=True)

    with torch._dynamo.config.patch(recompile_limit=1):
        run(1.5)
        with pytest.warns(UserWarning, match="no longer fused"):
            close(run(2.5), STEPPER.many_steps(0.1, 2, lambda x: 2.5 * A @ x, START))


def test_a_wrong_gradient_gets_its_own_error(graphs):
    with pytest.raises(ValueError, match=r"grad_function\(x\) must have the point's shape"):
        STEPPER.many_steps(0.1, 5, lambda x: x[:2], START, compile=True)


@pytest.mark.slow
@over([Stiefel(6, 2), Product((manopt.SpecialOrthogonal(3), Sphere(4), Euclidean(2)))])
def test_real_kernels_give_the_eager_result_and_resume_bit_for_bit(manifold, dtype, device, calls):
    stepper, rates = Adam(manifold), schedules.cosine(0.05, 40)
    x = manifold.random_point(dtype=dtype, device=device)
    cost, weight = wavy_cost(manifold, x), torch.nn.Parameter(torch.ones((), device=device))
    grad = manopt.gradient(lambda x: weight * cost(x))
    whole = stepper.many_steps(rates, 40, grad, x, compile=True)
    close(whole, stepper.many_steps(rates, 40, grad, x), 1000 * torch.finfo(dtype).eps)
    part = stepper.many_steps(rates, 13, grad, x, compile=True)
    same(stepper.many_steps(rates, 27, grad, *part, first_step=13, compile=True), whole)
    assert set(calls) == {"fused"}


@pytest.mark.slow
@pytest.mark.parametrize("batch", [(), (600,)])
def test_a_step_compiled_by_the_user_is_exact_and_masks_nan(batch, device, compiler):
    stepper = manopt.Momentum(Stiefel(4, 2))
    x = stepper.manifold.random_point(*batch, dtype=F64, device=device)
    x, state = stepper.step(0.1, x, torch.randn_like(x))
    grad, step = torch.randn_like(x), torch.compile(stepper.step, fullgraph=True)
    for lr in torch.tensor([0.01, 100], dtype=F64, device=device):
        close(step(lr, x, grad, state), stepper.step(lr, x, grad, state), 1e-10)
    y, masked = step(lr, x, grad * math.nan, state)
    same(y, x)
    with pytest.raises(manopt.NonFiniteError) as caught:
        stepper.check(y, masked)
    same(caught.value.state, state)


@pytest.mark.slow
def test_without_a_cpp_compiler_it_warns_and_runs_eagerly(tmp_path):
    program = """
import torch, manopt
stepper, x = manopt.Adam(manopt.Sphere(2)), torch.tensor([0.6, 0.8])
ends = [stepper.many_steps(0.1, 5, torch.exp, x, compile=c)[0] for c in (True, False)]
assert torch.equal(*ends)
"""
    env = {**os.environ, "CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    env["MANOPT_KERNELS"] = "0"  # A native kernel would need no compiler.
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the steps run eagerly") == 1
    assert "C++ compiler" in done.stderr
