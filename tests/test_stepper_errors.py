"""Bad input gets an error that names it, and loses nothing."""

import copy
import math

import pytest
import torch
from support import F64, Cylinder, close, each, every_stepper, leaves, noise, over, same

import manopt
from manopt import Adam, Euclidean, NonFiniteError, Product, Sphere, Stiefel
from manopt.steppers import _watch

S, X = Sphere(3), torch.tensor([0.6, 0.8, 0.0])
STATE = Adam(S).step(0.1, X, X)[1]
SOME = [
    Euclidean(3),
    Sphere(3),
    Stiefel(5, 2),
    Stiefel(5, 2, retraction="qr"),
    manopt.Grassmann(5, 2, retraction="cayley"),
    manopt.SpecialOrthogonal(3),
    Product((Euclidean(2), Stiefel(3, 2))),
    Cylinder(),
]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Adam(Sphere), TypeError, "manifold must be a Manifold"),
        (lambda: Adam(manopt.Manifold()), TypeError, "must have a shape"),
        (lambda: Adam(S, betas=(0.9, 1.0)), ValueError, r"betas must be in \[0, 1\), got 1.0"),
        (lambda: Adam(S, 0.01), ValueError, "betas must be a pair"),
        (lambda: Adam(S, eps=-1), ValueError, "eps must be"),
        (lambda: Adam(S, amsgrad="no"), ValueError, "amsgrad must be one of False, True"),
        (lambda: Adam(S, second_moment="row"), ValueError, "second_moment must be one of"),
        (lambda: Adam(S, nonfinite="ignore"), ValueError, "nonfinite must be one of"),
        (lambda: Adam(S, weight_decay=math.nan), ValueError, "weight_decay must be"),
        (lambda: manopt.Momentum(S, dampening=2), ValueError, "dampening must be"),
        (lambda: manopt.RMSProp(S, rho="0.9"), TypeError, "rho must be a number"),
        (lambda: Adam(S).step(-0.1, X, X), ValueError, "lr must be finite and not negative"),
        (lambda: Adam(S).step(X, X, X), ValueError, "lr must be one number"),
        (lambda: Adam(S).step(0.1, X[:2], X), ValueError, r"x must have shape \(..., 3\)"),
        (lambda: Adam(S).step(0.1, X, X[None]), ValueError, r"grad must.*\(3,\), got \(1, 3\)"),
        (lambda: Adam(S).step(0.1, X, X.double()), TypeError, "grad must have the point's dtype"),
        (lambda: Adam(S).step(0.1, X, X.to("meta")), ValueError, "grad must be on"),
        (lambda: Adam(S).step(0.1, X, None), TypeError, "grad must be the Euclidean gradient"),
        (lambda: Adam(S).step(0.1, 3 * X, X), ValueError, r"manifold is 2\. Use M.project"),
        (lambda: Adam(S).step(0.1, X / 0, X), ValueError, "x must be finite"),
        (
            lambda: Adam(Product({"u": S})).step(0.1, {"u": 2 * X}, {"u": X}),
            ValueError,
            r"x\['u'\]",
        ),
        (lambda: Adam(S).step(0.1, X, X, [1]), TypeError, "state must be a dict"),
        (lambda: Adam(S).step(0.1, X, X, {**STATE, "step": 1}), TypeError, "must be a tensor"),
        (lambda: manopt.RMSProp(S).step(0.1, X, X, STATE), ValueError, "another stepper"),
        (lambda: Adam(S, amsgrad=True).step(0.1, X, X, STATE), ValueError, "another stepper"),
        (lambda: Adam(S).step(0.1, X[None], X[None], STATE), ValueError, "another shape"),
        (lambda: Adam(S).many_steps(0.1, 1, abs, 2 * X, STATE), ValueError, "not on Sphere"),
        (lambda: Adam(S).many_steps(0.1, -1, abs, X), ValueError, "num_steps must be at least 0"),
        (lambda: Adam(S).many_steps(0.1, 1e3, abs, X), TypeError, "num_steps must be an integer"),
        (lambda: Adam(S).many_steps(0.1, 1, X, X), TypeError, "grad_function must be callable"),
        (lambda: Adam(S).many_steps(0.1, 1, sum, X), ValueError, r"grad_function\(x\) must have"),
        (lambda: Adam(S).many_steps(lambda i: 1 - i, 3, abs, X), ValueError, r"lr_function\(2\)"),
        (lambda: Adam(S).many_steps(0.1, 1, abs, X, callback=1), TypeError, "callback must be"),
        (lambda: Adam.from_config({"type": "Lion"}), ValueError, "'Lion', which is not a known"),
        (lambda: Adam.from_config({**Adam(S).to_config(), "lr": 1}), ValueError, "'lr'"),
        (lambda: Adam.from_config("Adam"), ValueError, "must be a dict"),
        (lambda: manopt.gradient(lambda x: 1.0)(X), TypeError, "cost must return"),
        (lambda: manopt.gradient(lambda x: x.detach())(X), ValueError, "does not depend on x"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_reflection_is_no_start_among_rotations():
    with pytest.raises(ValueError, match="distance from the manifold is 2"):
        Adam(manopt.SpecialOrthogonal(3)).step(0.1, -torch.eye(3), torch.eye(3))


@over(SOME)
def test_a_start_that_is_off_by_rounding_is_accepted(manifold):
    x = each(torch.Tensor.double, manifold.random_point())
    assert manifold.contains(Adam(manifold).step(0.1, x, noise(x))[0])


def one_step_and_a_bad_gradient(stepper, value, device=None):
    x = stepper.manifold.random_point(device=device)
    x, state = stepper.step(0.1, x, noise(x))
    grad = noise(x)
    last = leaves(grad)[-1]
    last[(0,) * last.ndim] = value
    return x, grad, state


@every_stepper
@over(SOME)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_non_finite_gradient_raises_and_changes_nothing(
    make, manifold, value, device, either_path
):
    stepper = make(manifold)
    x, grad, state = one_step_and_a_bad_gradient(stepper, value, device)
    kept = copy.deepcopy((x, state))
    with pytest.raises(NonFiniteError, match="gradient") as caught:
        stepper.check(*stepper.step(0.1, x, grad, state))
    same((x, state), kept)
    same((caught.value.x, caught.value.state), kept)


@every_stepper
@over(SOME)
def test_skipping_counts_and_changes_nothing_else(make, manifold, device, either_path):
    stepper = make(manifold, nonfinite="skip")
    x, grad, state = one_step_and_a_bad_gradient(stepper, math.nan, device)
    same(stepper.step(0.1, x, grad, state), (x, {**state, "skipped": state["skipped"] + 1}))


def test_a_users_geometry_may_itself_refuse_nan():
    class Checked(Sphere):
        def retract(self, x, v):
            return self.project(x + v)

    with pytest.raises(NonFiniteError, match="holds NaN or inf"):
        Adam(Checked(3)).step(0.1, X, X * math.nan)


@every_stepper
@over(SOME)
@pytest.mark.parametrize(("lr", "scale"), [(0.1, 1e20), (1e39, 1.0)])
def test_a_huge_float32_step_moves_or_raises(make, manifold, lr, scale, either_path):
    x = manifold.random_point()
    grad = each(lambda a: scale * a, noise(x))
    try:
        y, state = make(manifold).many_steps(lr, 1, lambda x: grad, x)
    except NonFiniteError as error:
        message = str(error)
    else:
        assert manifold.contains(y)
        assert all(a.isfinite().all() for a in state.values())
        assert all((a - b).abs().max() > 1e-3 for a, b in zip(leaves(x), leaves(y), strict=True))
        return
    assert "overflow" in message


def test_a_loop_over_step_on_a_gpu_hears_of_a_masked_step(blind, monkeypatch):
    class Arrival:
        def __init__(self):
            self.answers = iter([False, True])

        def query(self):
            return next(self.answers)

    monkeypatch.setattr(_watch, "_can_fetch", lambda flag: True)
    monkeypatch.setattr(_watch, "_fetch", lambda flag: (flag.clone(), Arrival()))
    stepper = Adam(S)
    x, state = stepper.step(0.1, X, X * math.nan)
    for _ in range(3):
        x, state = stepper.step(0.1, x, torch.ones(3), state)
    with pytest.raises(NonFiniteError, match="earlier step") as caught:
        stepper.step(0.1, x, torch.ones(3), state)
    close(caught.value.x, x)
    stepper.check(caught.value.x, caught.value.state)


def test_a_negative_rate_on_the_device_is_masked(blind):
    stepper = Adam(S)
    x, state = stepper.step(torch.tensor(-0.1, dtype=F64), X, torch.ones(3))
    same(x, X)
    with pytest.raises(NonFiniteError, match="rate was negative"):
        stepper.check(x, state)
