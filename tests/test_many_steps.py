"""The loop."""

import gc
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from support import F64, close, each, every_stepper, leaves, over, same, wavy_cost

import manopt
from manopt import Adam, Euclidean, Product, Sphere, Stiefel, schedules

A = torch.diag(torch.arange(1.0, 7.0, dtype=F64))
STEPPER = Adam(Stiefel(6, 2))
START = STEPPER.manifold.random_point(dtype=F64, generator=torch.Generator().manual_seed(0))


def gradient(x):
    return -2 * A @ x


@every_stepper
@over([Stiefel(6, 2), Product({"u": Sphere(3), "s": Euclidean(2)})])
def test_equals_a_loop_over_step_and_resumes_bit_for_bit(make, manifold, device, either_path):
    stepper, rates = make(manifold), schedules.cosine(0.1, 12)
    x = start = manifold.random_point(device=device)
    grad, state = manopt.gradient(wavy_cost(manifold, x)), None
    for i in range(12):
        x, state = stepper.step(rates(i), x, grad(x), state)
    same(stepper.many_steps(rates, 12, grad, start), (x, state))
    half = stepper.many_steps(rates, 5, grad, start)
    same(stepper.many_steps(rates, 7, grad, *half, first_step=int(half[1]["step"])), (x, state))


def test_order_of_calls():
    calls = []
    STEPPER.many_steps(
        lambda i: calls.append(f"lr {i}") or 0.1,
        2,
        lambda x: calls.append("grad") or x,
        START,
        first_step=7,
        callback=lambda i, x, state: calls.append(f"callback {i} after {state['step']}"),
    )
    assert calls == ["grad", "lr 7", "callback 7 after 1", "grad", "lr 8", "callback 8 after 2"]


@pytest.mark.parametrize(
    "rate", [0.25, np.float32(0.25), torch.tensor(0.25), lambda i: torch.tensor([0.25])]
)
def test_forms_of_a_rate(rate, either_path):
    x, _ = manopt.GradientDescent(Euclidean(2)).many_steps(rate, 4, lambda x: [1, 2], [0, 0])
    same(x, torch.tensor([-1.0, -2.0], dtype=F64))


def test_zero_steps():
    x, state = STEPPER.many_steps(0.1, 0, pytest.fail, START)
    same(x, START)
    same(STEPPER.step(0.1, x, gradient(x), state), STEPPER.step(0.1, x, gradient(x)))


@pytest.mark.parametrize("stop", [True, np.True_, torch.tensor(True)])
def test_a_callback_keeps_what_it_gets_and_stops_by_true(stop):
    kept = []

    def callback(i, x, state):
        kept.append((x, state))
        return stop if i == 3 else x.abs().sum()

    end = STEPPER.many_steps(0.1, 50, gradient, START, callback=callback)
    same(kept, [STEPPER.many_steps(0.1, n, gradient, START) for n in (1, 2, 3, 4)])
    same(end, kept[-1])


WRITES = {
    "method": lambda a: a.detach().fill_(7),
    "data": lambda a: a.data.fill_(7),
    "numpy": lambda a: a.detach().numpy().fill(7),
}


@over([Stiefel(6, 2), Product({"u": Sphere(3), "rest": Product((Euclidean(2), Sphere(2)))})])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("writer", ["gradient", "cost", "callback"])
def test_writing_into_an_argument_changes_nothing(writer, tracked, write, manifold, either_path):
    def gradient(x):
        return each(lambda a: a.detach().cos(), x)

    def writing(x):
        grad = gradient(x)
        each(write, x)
        return grad

    def cost(x):
        total = sum(a.clone().sin().sum() for a in leaves(x))
        each(write, x)
        return total

    stepper = Adam(manifold)
    x, state = stepper.many_steps(0.1, 1, gradient, manifold.random_point(dtype=F64))
    start = each(lambda a: a.clone().requires_grad_(tracked), x), each(torch.clone, state)
    grad = {"gradient": writing, "cost": manopt.gradient(cost), "callback": gradient}[writer]
    callback = (lambda i, *now: each(write, now)) if writer == "callback" else None
    end = stepper.many_steps(0.1, 3, grad, *start, callback=callback)
    same(start, (x, state))
    for _ in range(3):
        x, state = stepper.step(0.1, x, gradient(x), state)
    close(end, (x, state))


def test_a_schedule_may_write_into_the_start_and_into_points_that_were_kept():
    x, state = STEPPER.step(0.1, START, gradient(START))
    expected, kept = STEPPER.many_steps(0.1, 3, gradient, x, state), [x, state]

    def rate(i):
        each(torch.Tensor.zero_, kept)
        return 0.1

    def keeping(x):
        kept.append(x)
        return gradient(x)

    same(
        STEPPER.many_steps(rate, 3, keeping, x, state, callback=lambda i, *now: kept.append(now)),
        expected,
    )


def test_a_factor_that_never_moves_is_not_the_callers_tensor():
    start = torch.ones(2), torch.ones(2)
    stepper = Adam(Product((Euclidean(2), Euclidean(2))))
    x, _ = stepper.many_steps(0.1, 2, lambda x: (x[0], None), start)
    x[1].zero_()
    same(start[1], torch.ones(2))


def test_a_start_that_requires_grad_gives_fresh_leaves_and_no_graph_survives():
    start, seen = torch.nn.Parameter(START.clone()), []

    def by_backward(x):
        assert x.is_leaf
        assert x.grad is None
        seen.append(weakref.ref(x))
        (-x * (A @ x)).sum().backward()
        return x.grad

    with torch.no_grad():
        x, state = STEPPER.many_steps(0.1, 5, by_backward, start)
    close((x, state), STEPPER.many_steps(0.1, 5, gradient, START))
    assert start.grad is None
    assert [ref() for ref in seen] == [None] * 5


def test_a_gradient_with_a_graph_leaves_none_behind():
    weight = A.clone().requires_grad_()
    x, state = STEPPER.many_steps(0.1, 3, lambda x: weight @ x, START)
    assert not any(a.requires_grad for a in (x, *state.values()))


def test_nothing_piles_up_over_a_long_run():
    counts = []

    def count(i, x, state):
        if i in (100, 2100):
            gc.collect()
            counts.append(len(gc.get_objects()))

    STEPPER.many_steps(0.1, 2101, manopt.gradient(lambda x: x * (A @ x)), START, callback=count)
    assert counts[1] - counts[0] < 50


def failing_at(step, failure):
    calls = iter(range(10**6))

    def grad_function(x):
        return failure(x) if next(calls) == step else gradient(x)

    return grad_function


def interrupt(x):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("failure", "error"),
    [
        (lambda x: x * math.nan, manopt.NonFiniteError),
        (lambda x: x.mul_(math.nan), manopt.NonFiniteError),
        (interrupt, KeyboardInterrupt),
        (lambda x: next(iter(())), StopIteration),
    ],
)
def test_an_exception_carries_the_last_good_iterate(failure, error, either_path):
    with pytest.raises(error) as caught:
        STEPPER.many_steps(0.1, 20, failing_at(6, failure), START)
    same((caught.value.x, caught.value.state), STEPPER.many_steps(0.1, 6, gradient, START))


def test_an_accelerator_is_looked_at_before_a_long_run_ends(blind):
    steps = []
    bad = failing_at(2, lambda x: x * math.nan)
    with pytest.raises(manopt.NonFiniteError):
        STEPPER.many_steps(0.1, 10**6, bad, START, callback=lambda i, x, state: steps.append(i))
    assert len(steps) <= 256


def test_skipping_goes_on(either_path):
    stepper = Adam(Stiefel(6, 2), nonfinite="skip")
    x, state = stepper.many_steps(0.1, 10, failing_at(6, lambda x: x / 0), START)
    assert (state["step"], state["skipped"]) == (9, 1)
    same(x, stepper.many_steps(0.1, 9, gradient, START)[0])


@pytest.mark.filterwarnings("ignore:IProgress not found")
def test_only_a_progress_bar_prints(capsys):
    STEPPER.many_steps(0.1, 5, gradient, START)
    assert tuple(capsys.readouterr()) == ("", "")
    STEPPER.many_steps(0.1, 5, gradient, START, progress=True)
    assert "5/5" in capsys.readouterr().err


def test_gradient_of_a_batch_and_of_an_unused_factor():
    x = {"a": torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "b": (torch.ones(3),)}
    grad = manopt.gradient(lambda x: x["a"].square().sum(-1))(x)
    same(grad, {"a": 2 * x["a"], "b": (torch.zeros(3),)})
    same(
        pickle.loads(pickle.dumps(manopt.gradient(torch.square)))([1, 2]),
        torch.tensor([2, 4.0], dtype=F64),
    )
