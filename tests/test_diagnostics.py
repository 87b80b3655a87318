"""The checks pass what is right, and catch planted errors."""

import math

import pytest
import torch
from support import F64, MANIFOLDS, Cylinder, over, wavy_cost

from manopt import Euclidean, Manifold, Sphere, check_gradient, check_hessian, check_manifold

A = torch.tensor([[2.0, 1, 0, -1], [1, 3, 1, 0], [0, 1, -1, 2], [-1, 0, 2, 5]], dtype=F64)
SKEW = A.triu(1) - A.tril(-1)


def cost(x):
    return x @ A @ x + (x**3).sum()


def grad(x):
    return 2 * A @ x + 3 * x**2


def hessp(x, v):
    return 2 * A @ v + 6 * x * v


@over(MANIFOLDS)
@pytest.mark.slow
def test_autograds_derivatives_pass(manifold, dtype):
    x = manifold.random_point(2, dtype=dtype)
    wavy = wavy_cost(manifold, x)
    assert check_gradient(wavy, manifold, x)
    assert check_hessian(wavy, manifold, x)


@pytest.mark.parametrize("scale", [1e-10, 1, 1e10])
def test_right_derivatives_have_slopes_two_and_three(scale):
    functions = {"grad": lambda x: scale * grad(x), "hessp": lambda x, v: scale * hessp(x, v)}
    first = check_gradient(lambda x: scale * cost(x), Sphere(4), grad=functions["grad"])
    second = check_hessian(lambda x: scale * cost(x), Sphere(4), **functions)
    assert (first.passed, second.passed) == (True, True)
    assert (first.slope, second.slope) == pytest.approx((2, 3), abs=0.1)


def test_a_model_that_is_exact_passes():
    report = check_hessian(lambda x: x @ A @ x, Euclidean(4))
    assert (report.passed, report.slope) == (True, math.inf)


@pytest.mark.parametrize(
    "wrong",
    [lambda x: A @ x + 3 * x**2, lambda x: -grad(x), lambda x: 1.0001 * grad(x), lambda x: 0 * x],
)
def test_a_wrong_gradient_is_caught(wrong):
    report = check_gradient(cost, Sphere(4), grad=wrong)
    assert not report
    assert report.slope == pytest.approx(1, abs=0.1)
    assert "FAILED  gradient: slope" in repr(report)


def test_a_gradient_that_is_not_finite_is_caught():
    assert not check_gradient(cost, Sphere(4), grad=lambda x: x * math.nan)


@pytest.mark.parametrize(
    ("wrong", "failure"),
    [
        (lambda x, v: 2 * A @ v, "Hessian"),
        (lambda x, v: 1.01 * hessp(x, v), "Hessian"),
        (lambda x, v: hessp(x, v) + SKEW @ v, "Hessian is symmetric"),
    ],
)
def test_a_wrong_hessian_is_caught(wrong, failure):
    assert check_hessian(cost, Sphere(4), grad=grad, hessp=wrong).failures == [failure]


@pytest.mark.parametrize(
    ("base", "planted", "failure"),
    [
        (Cylinder, {"dim": 3}, "dim is"),
        (Cylinder, {"to_tangent": lambda m, x, a: a}, "retract follows"),
        (
            Cylinder,
            {"to_tangent": lambda m, x, a: 2 * Cylinder().to_tangent(x, a)},
            "to_tangent leaves",
        ),
        (Cylinder, {"project": lambda m, a: 1.01 * a}, "project leaves"),
        (Cylinder, {"retract": lambda m, x, v: x + v}, "retract stays"),
        (Cylinder, {"inner": lambda m, x, u, v: 2 * (u * v).sum(-1)}, "gradient gives"),
        (Cylinder, {"transport": lambda m, x, y, v: v}, "transport gives"),
        (Sphere, {"project": lambda m, a: a / a.norm()}, "project treats a batch"),
        (Sphere, {"exp": lambda m, x, v: m.retract(x, v)}, "exp keeps its speed"),
        (Sphere, {"log": lambda m, x, y: m.to_tangent(x, y)}, "log inverts"),
        (Sphere, {"dist": lambda m, x, y: (x - y).norm(dim=-1)}, "dist is"),
        (Sphere, {"parallel_transport": lambda m, x, y, v: m.to_tangent(y, v)}, "keeps lengths"),
        (
            Sphere,
            {"riemannian_hessian": lambda m, x, g, h, v: m.to_tangent(x, h)},
            "riemannian_hessian",
        ),
    ],
)
def test_a_planted_error_in_a_manifold_is_caught(base, planted, failure):
    report = check_manifold(type("Planted", (base,), planted)(*([3] if base is Sphere else [])))
    assert not report
    assert any(failure in name for name in report.failures), report


def test_no_evidence_is_no_pass():
    a = A.float()
    report = check_gradient(lambda x: x @ a @ x + 1e6, Sphere(4), grad=lambda x: a @ x)
    assert not report
    assert math.isnan(report.slope)


def test_a_metric_of_ones_own_needs_no_hessian():
    class Stretched(Euclidean):
        riemannian_hessian = Manifold.riemannian_hessian

        def inner(self, x, u, v):
            return (u * v * (1 + x * x)).sum(-1)

        def riemannian_gradient(self, x, egrad):
            return egrad / (1 + x * x)

        def exp(self, x, v):
            raise NotImplementedError

    assert check_manifold(Stretched(3))
