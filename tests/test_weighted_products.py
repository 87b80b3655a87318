"""Products with weights, against the same problems with their variables rescaled by hand."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
from support import F64, STEPPERS, close, each, leaves, noise, same

import manopt
from manopt import Euclidean, Positive, Product, Sphere, Stiefel

# The sphere has the weight 9 in all, and the plane 1/16.
WEIGHTED = Product(
    {"flat": Euclidean(2), "rest": Product((Sphere(3), Euclidean()), (4.5, 0.5))},
    {"rest": 2, "flat": 1 / 16},
)
RESCALED = Product({"flat": Euclidean(2), "rest": Product((Sphere(3, radius=3), Euclidean()))})
ROOTS = {"flat": 0.25, "rest": (3, 1)}


def up(x):
    return each(torch.mul, x, ROOTS)


def down(x):
    return each(torch.div, x, ROOTS)


def gradient(x):
    return each(lambda a: a.cos() + 1.5, x)


def rescaled_gradient(z):
    return down(gradient(down(z)))


def test_every_operation_is_that_of_the_rescaled_variables():
    x, y = (WEIGHTED.random_point(4, dtype=F64) for _ in range(2))
    u, v = (WEIGHTED.to_tangent(x, noise(x)) for _ in range(2))
    egrad, ehess_v = noise(x), noise(x)
    for name, arguments in {"inner": (x, u, v), "norm": (x, v), "dist": (x, y)}.items():
        close(getattr(WEIGHTED, name)(*arguments), getattr(RESCALED, name)(*map(up, arguments)))
    vectors = {"exp": (x, v), "retract": (x, v), "log": (x, y), "parallel_transport": (x, y, v)}
    for name, arguments in vectors.items():
        close(up(getattr(WEIGHTED, name)(*arguments)), getattr(RESCALED, name)(*map(up, arguments)))
    close(
        up(WEIGHTED.riemannian_gradient(x, egrad)), RESCALED.riemannian_gradient(up(x), down(egrad))
    )
    close(
        up(WEIGHTED.riemannian_hessian(x, egrad, ehess_v, v)),
        RESCALED.riemannian_hessian(up(x), down(egrad), down(ehess_v), up(v)),
    )
    close(RESCALED.norm(up(x), up(WEIGHTED.random_tangent(x))), torch.ones(4, dtype=F64))
    close(up(WEIGHTED.frechet_mean(x)), RESCALED.frechet_mean(up(x)), 1e-10)


def test_a_length_does_not_overflow_with_its_square():
    manifold, x = Product([Euclidean(), Euclidean()], [1e60, 1]), (torch.ones(()), torch.ones(()))
    close(manifold.norm(x, x), torch.tensor(1e30), rtol=1e-6)


@pytest.mark.parametrize("name", sorted({*STEPPERS} - {"element"}))
def test_steps_are_those_of_the_rescaled_variables(name, either_path):
    start = WEIGHTED.random_point(3, dtype=F64)
    expected, _ = STEPPERS[name](RESCALED).many_steps(0.05, 6, rescaled_gradient, up(start))
    stepper = STEPPERS[name](WEIGHTED)
    x, state = stepper.many_steps(0.05, 5, gradient, start)
    close(up(stepper.step(0.05, x, gradient(x), state)[0]), expected)


@pytest.mark.parametrize("factor", [Stiefel(4, 2), Stiefel(3, 3), manopt.SPD(2)], ids=repr)
@pytest.mark.parametrize(
    ("make", "power"), [(manopt.Momentum, 1), (lambda m: manopt.Adam(m, eps=0), 0.5)]
)
def test_a_weight_divides_the_rate_of_its_factor(factor, make, power, either_path):
    start, weight = factor.random_point(dtype=F64), 1e-4
    expected, _ = make(factor).many_steps(0.4, 3, gradient, start)
    stepper = make(Product([factor], [weight]))
    close(stepper.many_steps(0.4 * weight**power, 3, gradient, (start,))[0], (expected,), 1e-10)


def test_weight_decay_is_part_of_the_euclidean_gradient():
    stepper = manopt.GradientDescent(Product([Euclidean()], [4]), weight_decay=0.5)
    x, _ = stepper.step(1.0, (torch.tensor(2.0),), (torch.tensor(3.0),))
    same(x, (torch.tensor(2 - (3 + 0.5 * 2) / 4),))


@pytest.mark.slow
@pytest.mark.parametrize("callback", [None, lambda *_: None], ids=["fused", "single"])
def test_compiled_steps_follow_the_weights(callback, compiler):
    start = (torch.randn(3, dtype=F64),)
    for weight in (4, 25):
        stepper, root = manopt.Adam(Product([Euclidean(3)], [weight])), math.sqrt(weight)
        x, _ = stepper.many_steps(0.1, 9, gradient, start, callback=callback, compile=True)
        z, _ = manopt.Adam(Euclidean(3)).many_steps(
            0.1, 9, lambda z, root=root: gradient(z / root) / root, root * start[0]
        )
        close(x, (z / root,))


def test_weights_are_part_of_the_value():
    factors = Sphere(3), Positive(2)
    manifold = Product(factors, [2, 3])
    assert manifold.weights == (2, 3)
    assert WEIGHTED.weights == {"flat": 1 / 16, "rest": 2}
    assert len({manifold, Product(factors, np.array([2, 3])), Product(factors, (2.0, 3.0))}) == 1
    assert len({manifold, Product(factors, [3, 2]), Product(factors)}) == 3
    assert len({Product(factors), Product(factors, torch.ones(2))}) == 1
    assert Product(factors, [1, 1]).to_config().keys() == {"type", "factors", "names"}
    for given in (manifold, WEIGHTED):
        config = json.loads(json.dumps(given.to_config(), sort_keys=True))
        assert manopt.Manifold.from_config(config) == given
        assert eval(repr(given), vars(manopt).copy()) == pickle.loads(pickle.dumps(given)) == given


def test_a_checkpoint_resumes_with_its_weights(tmp_path):
    stepper, start = manopt.Adam(WEIGHTED), WEIGHTED.random_point(dtype=F64)
    manopt.save(tmp_path / "run.pt", stepper, *stepper.many_steps(0.1, 2, gradient, start))
    loaded, x, state = manopt.load(tmp_path / "run.pt")
    resumed = loaded.many_steps(0.1, 2, gradient, x, state)
    same(leaves(resumed[0]), leaves(stepper.many_steps(0.1, 4, gradient, start)[0]))


PAIR, NAMED = (Sphere(2), Sphere(3)), {"a": Sphere(2), "b": Sphere(3)}


@pytest.mark.parametrize(
    ("factors", "weights", "error", "message"),
    [
        (PAIR, [1], ValueError, "weights must be a tuple of 2"),
        (PAIR, 2.0, TypeError, "weights must be a tuple of 2"),
        (PAIR, {"a": 1, "b": 2}, TypeError, "weights must be a tuple of 2"),
        (NAMED, [1, 2], TypeError, "weights must be a dict with the keys"),
        (NAMED, {"a": 1, "c": 2}, ValueError, "weights must be a dict with the keys"),
        (NAMED, {"a": 1, "b": 0}, ValueError, r"weights\['b'\] must be positive"),
        (PAIR, [-1, 1], ValueError, r"weights\[0\] must be positive"),
        (PAIR, [1, math.nan], ValueError, r"weights\[1\] must be positive"),
        (PAIR, [1, math.inf], ValueError, r"weights\[1\] must be finite"),
        (PAIR, [1, "2"], TypeError, r"weights\[1\] must be a number"),
        (PAIR, torch.ones(2, requires_grad=True), ValueError, "requires grad"),
        ([Product(PAIR, [1, 1e200])], [1e200], ValueError, r"nested weights .* \[0, 1\]"),
    ],
)
def test_bad_weights_are_named(factors, weights, error, message):
    with pytest.raises(error, match=message):
        Product(factors, weights)


def test_a_config_with_too_few_weights_is_refused():
    with pytest.raises(ValueError, match="does not describe a Product"):
        Product.from_config({**WEIGHTED.to_config(), "weights": [2]})
