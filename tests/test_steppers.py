"""Steppers against their recurrences, torch and geoopt."""

import copy
import json
import math
import pickle

import geoopt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    F64,
    MANIFOLDS,
    close,
    each,
    every_built_in_stepper,
    every_stepper,
    is_open,
    leaves,
    noise,
    over,
    rounding,
    same,
    scaled,
    wavy_cost,
)

import manopt
from manopt import Euclidean, Grassmann, Orthogonal, Product, Sphere, Stiefel

fractions = st.floats(0, 0.999)


def run(stepper, rates, x, grads):
    state = None
    for lr, grad in zip(rates, grads, strict=True):
        x, state = stepper.step(lr, x, grad, state)
    return x


def follows(stepper, directions):
    """Check `stepper` against a generator that maps a stream of gradients to directions."""
    rng = np.random.default_rng(0)
    x, grads, rates = rng.normal(size=5), rng.normal(size=(12, 5)), rng.uniform(0, 0.3, 12)
    expected = x - sum(lr * d for lr, d in zip(rates, directions(grads), strict=True))
    close(run(stepper, rates, x, grads), torch.from_numpy(expected))


def test_gradient_descent_recurrence(either_path):
    follows(manopt.GradientDescent(Euclidean(5)), iter)


@given(fractions, st.floats(0, 1), st.booleans())
def test_momentum_recurrence(momentum, dampening, nesterov):
    def directions(grads):
        v = None
        for g in grads:
            v = g if v is None else (1 - dampening) * g + momentum * v
            yield g + momentum * v if nesterov else v

    follows(manopt.Momentum(Euclidean(5), momentum, dampening, nesterov), directions)


@given(fractions, st.floats(0, 0.1))
def test_rmsprop_recurrence(rho, eps):
    def directions(grads):
        a = 0
        for g in grads:
            a = rho * a + (1 - rho) * g**2
            yield g / (np.sqrt(a) + eps)

    follows(manopt.RMSProp(Euclidean(5), rho, eps), directions)


@given(fractions, fractions, st.floats(0, 0.1), st.booleans())
def test_adam_recurrence(beta1, beta2, eps, amsgrad):
    def directions(grads):
        m = v = peak = 0
        for t, g in enumerate(grads, 1):
            m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
            peak = np.maximum(peak, v) if amsgrad else v
            yield m / (1 - beta1**t) / (np.sqrt(peak / (1 - beta2**t)) + eps)

    follows(manopt.Adam(Euclidean(5), (beta1, beta2), eps, amsgrad), directions)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (manopt.GradientDescent, torch.optim.SGD, {}),
        (manopt.Momentum, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1}),
        (manopt.RMSProp, torch.optim.RMSprop, {"alpha": 0.9, "eps": 2**-23}),
        (manopt.Adam, torch.optim.Adam, {}),
    ],
)
def test_defaults_and_weight_decay_agree_with_torch(ours, theirs, options, device, either_path):
    start, *grads = torch.randn(20, 4, 3, dtype=F64, device=device)
    weight = start.clone()
    optimizer = theirs([weight], lr=0.05, weight_decay=0.3, **options)
    for weight.grad in grads:
        optimizer.step()
    close(run(ours(Euclidean(4, 3), weight_decay=0.3), [0.05] * 19, start, grads), weight)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(Sphere(6), geoopt.Sphere()), (Stiefel(6, 3, retraction="qr"), geoopt.EuclideanStiefel())],
)
def test_adam_agrees_with_geoopt(ours, theirs):
    start = ours.random_point(4, dtype=F64)
    grads = torch.randn(15, *start.shape, dtype=F64)
    weight = geoopt.ManifoldParameter(start.clone(), manifold=theirs)
    optimizer = geoopt.optim.RiemannianAdam([weight], lr=0.05)
    for weight.grad in grads.clone():
        optimizer.step()
    close(run(manopt.Adam(ours), [0.05] * 15, start, grads), weight.data)


@pytest.mark.parametrize(
    ("manifold", "batch"),
    [
        *((m, ()) for m in MANIFOLDS if not isinstance(m, (Product, Euclidean))),
        (Stiefel(65, 32), ()),
        (Stiefel(3, 3), (50,)),
        (Sphere(64), (3, 30)),
    ],
    ids=repr,
)
def test_adam_is_its_rule_in_the_public_geometry(manifold, batch, device, either_path):
    x = start = manifold.random_point(*batch, dtype=F64, device=device)
    grads = torch.randn(3, *x.shape, dtype=x.dtype, device=device)
    m, v = torch.zeros_like(x), 0
    for t, egrad in enumerate(grads, 1):
        g = manifold.riemannian_gradient(x, egrad)
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * manifold.inner(x, g, g).view(*batch, *[1] * len(manifold.shape))
        y = manifold.retract(x, -0.1 * m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8))
        x, m = y, manifold.transport(x, y, m)
    end = run(manopt.Adam(manifold), [0.1] * 3, start, grads)
    close(end, x)
    assert end.is_contiguous() or getattr(manifold, "retraction", "polar") != "polar"


@every_stepper
@over([Stiefel(6, 3), Orthogonal(4), Grassmann(6, 2)])
def test_one_point_equals_a_batch_of_one(make, manifold):
    x = manifold.random_point(dtype=F64)
    grads = torch.randn(6, *x.shape, dtype=F64)
    rates = [0.1, 0.01, 30.0, 0.0, 1.0, 0.1]
    close(
        run(make(manifold), rates, x, grads),
        run(make(manifold), rates, x[None], grads[:, None])[0],
        1e-10,
    )


@every_stepper
@over(MANIFOLDS)
def test_descends_without_changing_its_arguments(make, manifold, dtype, device):
    stepper = make(manifold)
    x = start = manifold.random_point(2, dtype=dtype, device=device)
    cost, state = wavy_cost(manifold, x), None
    for _ in range(4):
        given_ = (x, manopt.gradient(cost)(x), state)
        kept = copy.deepcopy(given_)
        x, state = stepper.step(0.002, *given_)
        same(given_, kept)
    assert (cost(x) < cost(start)).all()
    assert manifold.contains(x).all()
    assert state["step"] == 4
    assert {(type(name), type(value)) for name, value in state.items()} == {(str, torch.Tensor)}


@every_stepper
@over(MANIFOLDS)
def test_zero_gradient_and_empty_batch(make, manifold, either_path):
    allowed = 1e-6 if is_open(manifold) else 5e-7  # There entries are not bounded by 1.
    for batch in ((), (3,), (0,)):
        x = manifold.random_point(*batch)
        close(run(make(manifold), [1.0] * 2, x, [scaled(0, x)] * 2), x, allowed)


@over(MANIFOLDS)
def test_first_momentum_step_is_the_plain_step(manifold, either_path):
    x = manifold.random_point(dtype=F64)
    grad = noise(x)
    expected = manifold.retract(x, scaled(-0.1, manifold.riemannian_gradient(x, grad)))
    close(manopt.Momentum(manifold, dampening=0.5).step(0.1, x, grad)[0], expected)


@every_stepper
def test_state_does_not_alias_the_gradient(make):
    grad = torch.ones(3)
    result = make(Euclidean(3), weight_decay=0.0).step(0.1, torch.zeros(3), grad)
    kept = copy.deepcopy(result)
    grad.zero_()
    same(result, kept)


@every_stepper
def test_weight_decay_spares_the_gradient_and_warns_once_where_it_is_idle(make):
    manifold = Product((Sphere(3), Stiefel(3, 2), Euclidean(2)))
    with pytest.warns(UserWarning, match="weight_decay is left out on Sphere") as caught:
        stepper = make(manifold, weight_decay=0.5)
    assert len(caught) == 1
    x = manifold.random_point(dtype=F64)
    grad = noise(x)
    kept = copy.deepcopy(grad)
    y, _ = stepper.step(0.1, x, grad)
    same(grad, kept)
    close(y, make(manifold).step(0.1, x, (*grad[:2], grad[2] + 0.5 * x[2]))[0])


@every_stepper
def test_a_factor_without_a_gradient_sits_the_step_out(make, either_path):
    manifold = Product({"u": Stiefel(4, 2), "s": Euclidean(2)})
    x = manifold.random_point(dtype=F64)
    first, second, third = (noise(x) for _ in range(3))
    y = run(make(manifold), [0.1] * 3, x, [first, {**second, "u": None}, third])
    same(y["u"], run(make(Stiefel(4, 2)), [0.1] * 2, x["u"], [first["u"], third["u"]]))
    same(
        y["s"], run(make(Euclidean(2)), [0.1] * 3, x["s"], [g["s"] for g in (first, second, third)])
    )


@every_built_in_stepper
def test_procrustes_on_square_stiefel(make):
    manifold = Stiefel(5, 5)
    target = manifold.random_point(dtype=F64)
    start = manifold.exp(target, 2 * manifold.random_tangent(target))
    rates = manopt.schedules.exponential(0.2, 0.985)
    close(make(manifold).many_steps(rates, 1000, lambda x: x - target, start)[0], target, 1e-5)


def test_moments_per_element_reach_the_true_optimum():
    a = torch.diag(torch.logspace(2, -1, 12, dtype=F64))
    stepper = manopt.Adam(Stiefel(12, 3), second_moment="element")
    start = stepper.manifold.random_point(dtype=F64)
    x, state = stepper.many_steps(
        manopt.schedules.cosine(0.05, 1000), 1000, lambda x: -a @ x, start
    )
    assert (x.T @ a @ x).trace().item() == pytest.approx(a.diag()[:3].sum().item(), rel=1e-8)
    assert state["second_moment"].shape == (12, 3)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_small_steps_add_up_in_half_precision(half, either_path):
    stepper = manopt.Adam(Stiefel(8, 2))
    x, grad = stepper.manifold.random_point(dtype=half), torch.randn(8, 2).to(half)
    narrow = run(stepper, [2e-4] * 300, x, [grad] * 300)
    wide = run(stepper, [2e-4] * 300, stepper.manifold.project(x.float()), [grad.float()] * 300)
    assert narrow.dtype == half
    close(narrow.float(), wide, torch.finfo(half).eps / 2)
    assert (wide - x).abs().max() > 0.02


def test_adam_at_the_optimum_where_its_direction_is_only_rounding(either_path):
    stepper = manopt.Adam(Stiefel(16, 4))
    x = stepper.manifold.random_point()
    assert stepper.manifold.contains(stepper.many_steps(1e-3, 30, lambda x: 100 * x, x)[0])


@every_stepper
@over(MANIFOLDS)
def test_config_and_pickle_round_trip(make, manifold):
    stepper = make(manifold, nonfinite="skip")
    text = json.dumps(stepper.to_config(), sort_keys=True)
    x = manifold.random_point()
    for rebuilt in (
        manopt.Stepper.from_config(json.loads(text)),
        pickle.loads(pickle.dumps(stepper)),
    ):
        assert rebuilt == stepper
        same(rebuilt.step(0.1, x, x), stepper.step(0.1, x, x))


@every_stepper
def test_state_follows_the_point(make, device):
    stepper = make(Product((Stiefel(4, 2), Euclidean(2))))
    x = stepper.manifold.random_point()
    x, state = stepper.step(0.1, x, noise(x))
    grad = noise(x)
    expected = stepper.step(0.1, x, grad, state)
    moved = stepper.step(0.1, *each(lambda a: a.to(device, F64), (x, grad)), state)
    close(each(lambda a, b: a.to(b), moved, expected), expected, rounding(torch.float32))
    ghost = stepper.step(0.1, *each(lambda a: a.to("meta"), (x, grad)), state)
    assert all(a.is_meta for a in leaves(ghost))


@over([Stiefel(6, 2), Stiefel(300, 30), Orthogonal(3)])
@pytest.mark.parametrize("lr", [0.1, 1e3])
def test_autocast_does_not_reach_the_step(manifold, lr, device):
    stepper, x = manopt.Adam(manifold), manifold.random_point(device=device)
    grad = torch.randn_like(x)
    with torch.autocast(device.type, torch.bfloat16):
        inside = stepper.step(lr, x, grad)
    same(inside, stepper.step(lr, x, grad))


@over([Sphere(6), Stiefel(6, 2), manopt.SpecialOrthogonal(4)])
def test_momentum_turned_into_an_untouched_coordinate_takes_no_leap(manifold, either_path):
    stepper, state = manopt.Adam(manifold, second_moment="element"), None
    x = torch.eye(manifold.shape[0], math.prod(manifold.shape[1:])).view(manifold.shape)
    grad = torch.zeros_like(x)
    grad[2, ...] = 1
    for scale in (1, 0, 0, 0):
        y, state = stepper.step(1e-3, x, scale * grad, state)
        assert 0 < (y - x).abs().max() < 0.02
        x = y
