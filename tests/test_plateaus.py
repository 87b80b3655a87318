"""Directions in which a cost looks constant: symmetries, floors, plateaus and runaway variables."""

import pytest
import torch
from support import F64
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.nn.functional import one_hot, softplus

import manopt
from manopt import Euclidean, Status, least_squares, minimize

F32 = torch.float32
NO_MINIMUM = (Status.DIVERGING, Status.NO_DIGITS_LEFT)


def by_minimize(residual, manifold, start, **options):
    return minimize(lambda x: residual(x).square().sum() / 2, manifold, start, **options)


fits = pytest.mark.parametrize("fit", [by_minimize, least_squares], ids=["cost", "residuals"])


def rotation(n):
    return torch.linalg.qr(torch.randn(n, n, dtype=F64)).Q


def first_through(shape, u):
    return torch.cat([shape(u[:1]), u[1:]])


def logistic(n, dtype, separated):
    """With a factor of five levels. If the first has only ones, no coefficients are best."""
    x, level = torch.randn(10 * n, n - 5), torch.arange(10 * n) % 5
    a = torch.cat([x, torch.ones(10 * n, 1), one_hot(level)[:, 1:]], 1).to(dtype)
    ones = (torch.rand(10 * n) < x[:, 0].sigmoid()) | ((level == 0) & separated)
    return lambda w: softplus((1 - 2 * ones) * (a @ w), threshold=50).mean()


@pytest.mark.parametrize("method", ["lbfgs", "trust-regions"])
@pytest.mark.parametrize("n", [12, 200])
def test_a_level_of_a_factor_that_separates_the_classes(n, method, dtype):
    start = torch.zeros(n, dtype=dtype)
    ends = [minimize(logistic(n, dtype, s), Euclidean(n), start, method=method) for s in (0, 1)]
    assert ends[0].success
    assert ends[1].status in NO_MINIMUM


@fits
@pytest.mark.parametrize(("n", "unit"), [(3, 1), (3, 1e-3), (200, 1)])
def test_an_oblique_infimum_at_infinity(fit, n, unit):
    q, origin = rotation(n), 100 * torch.randn(n, dtype=F64)
    result = fit(
        lambda x: first_through(lambda t: (-t).exp(), (x - origin) @ q / unit),
        *(Euclidean(n), origin + unit * torch.randn(n, dtype=F64)),
    )
    assert result.status in NO_MINIMUM


@fits
@pytest.mark.parametrize(("n", "unit", "shift"), [(2, 1, 0), (2, 1e-3, 1e4), (200, 1, 0)])
def test_a_start_where_a_mixture_of_the_variables_is_saturated(fit, n, unit, shift):
    q, origin, u = rotation(n), shift * torch.randn(n, dtype=F64), torch.randn(n, dtype=F64) / 3
    u[0] = -23
    result = fit(
        lambda x: first_through(torch.tanh, (x - origin) @ q / unit),
        *(Euclidean(n), origin + unit * q @ u),
    )
    assert result.success
    assert (result.x - origin).norm() < 1e-6 * unit


def test_a_first_step_that_leaps_over_the_well():
    result = least_squares(lambda x: first_through(torch.tanh, x), Euclidean(2), [-8.8856, 0.1694])
    assert result.success
    assert result.x.abs().max() < 1e-5


@fits
@pytest.mark.parametrize("n", [6, 200])
def test_a_line_of_minima_is_a_success_that_says_so(fit, n, dtype):
    a = torch.randn(3 * n, n, dtype=F64)
    a[:, -1] = a[:, 0]
    b = torch.randn(3 * n, dtype=F64)
    result = fit(lambda x: a.to(x) @ x - b.to(x), Euclidean(n), torch.zeros(n, dtype=dtype))
    assert result.success
    assert "one of many" in result.message
    best = a @ torch.linalg.pinv(a) @ b
    assert (a @ result.x.double() - best).norm() < 1e3 * torch.finfo(dtype).eps ** (2 / 3)


@pytest.mark.parametrize("power", [1, 2])
def test_the_floor_of_a_hinge_is_a_success(power, dtype):
    a = torch.randn(30, 4, dtype=dtype)
    a *= a[:, :1].sign()
    a[:, 0] += 0.5
    result = minimize(
        lambda w: (1 - a @ w).relu().pow(power).sum(), Euclidean(4), torch.zeros(4, dtype=dtype)
    )
    assert result.success
    assert result.cost < torch.finfo(dtype).eps


@pytest.mark.parametrize("n", [2, 13])
def test_residuals_that_are_rounded_to_zero_far_from_the_minimiser(n, dtype):
    level = torch.randn(2 * n, dtype=dtype) / torch.finfo(dtype).eps / 10
    a = rotation(2 * n)[:, :n].to(dtype)
    ends = [
        least_squares(lambda x: (a @ x + level) - level, Euclidean(n), torch.randn(n, dtype=dtype))
        for _ in range(4)
    ]
    assert [float(end.x.norm()) for end in ends if end.x.norm() > 10 * end.error] == []


@pytest.mark.parametrize("seed", [9, 42, 43, 61, 84, 90, 96])
def test_students_t_has_no_best_fit_to_uniform_data(seed):
    """In float32 the slope in the degrees of freedom is a sawtooth of roundings."""
    data = torch.rand(200, dtype=F32, generator=torch.Generator().manual_seed(seed))

    def cost(p):
        return -torch.distributions.StudentT(p[2].exp(), p[0], p[1].exp()).log_prob(data).mean()

    assert not minimize(cost, Euclidean(3), torch.zeros(3, dtype=F32)).success


@pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions"])
@pytest.mark.parametrize(("n", "k"), [(2, 1), (5, 2), (20, 2)])
def test_fourth_powers_beside_squares_in_float32(n, k, method):
    best, weights = torch.randn(n, dtype=F32), torch.linspace(1, 3, n, dtype=F32)

    def cost(x):
        u = weights * (x - best)
        return u[:k].pow(4).sum() + u[k:].square().sum()

    result = minimize(cost, Euclidean(n), torch.randn(n, dtype=F32), method=method)
    assert result.success
    assert (result.x - best).norm() < min(10 * result.error, 1e-3)


@pytest.mark.parametrize("n", [10, 200])
@pytest.mark.parametrize("tiny", [1e-90, 1e-200])
def test_a_positive_entry_whose_square_underflows_leaves_zero(n, tiny):
    a, best = torch.randn(3 * n, n, dtype=F64), torch.rand(n, dtype=F64) + 0.2
    start = torch.ones(n, dtype=F64)
    start[:2] = tiny
    result = minimize(lambda x: (a @ (x - best)).square().sum(), manopt.Positive(n), start)
    assert result.success
    assert (result.x - best).abs().max() < 1e-8


@pytest.mark.parametrize("seed", range(3))
def test_a_dummy_variable_that_saturates_a_stock_loss(seed, dtype):
    """Its slope is rounded to exactly zero, one Newton step after a point that had a curvature."""
    torch.manual_seed(seed)
    a = torch.randn(200, 5, dtype=dtype)
    a[:, 0], a[:, 4] = 1, torch.arange(200) < 8
    y = ((torch.rand(200) < a[:, 1].sigmoid()) | (a[:, 4] > 0)).to(dtype)
    result = minimize(lambda w: cross_entropy(a @ w, y), Euclidean(5), torch.zeros(5, dtype=dtype))
    assert result.status == Status.DIVERGING


def test_separable_classes_under_a_stock_loss_do_not_blame_the_gradient():
    torch.manual_seed(1)
    a = torch.randn(60, 3, dtype=F64)
    y = (a[:, 0] + a[:, 1] > 0).double()
    result = minimize(lambda w: cross_entropy(a @ w, y), Euclidean(3), torch.zeros(3, dtype=F64))
    assert result.status in NO_MINIMUM


@fits
def test_a_tail_that_is_short_beside_the_distance_to_the_origin(fit):
    q, origin = rotation(2), torch.tensor([2e5, 3e5], dtype=F64)
    result = fit(
        lambda x: first_through(lambda t: 1 + (-t).sigmoid(), (x - origin) @ q),
        Euclidean(2),
        origin,
    )
    assert result.status in NO_MINIMUM


def test_a_minimum_far_down_a_tail_is_a_success():
    result = minimize(lambda x: ((-x).exp() + 1e-20 * x).sum(), Euclidean(2), [0.0, 1], dtype=F64)
    assert result.success
    assert (result.x + torch.tensor(1e-20, dtype=F64).log()).abs().max() < 1e-8


@pytest.mark.slow
def test_a_saturated_level_among_two_hundred_redundant_dummies():
    torch.manual_seed(13)
    first, second = torch.arange(3000) % 100, torch.randint(100, (3000,))
    rest = torch.ones(3000, 1), torch.randn(3000, 2, dtype=F64)
    a = torch.cat([one_hot(first), one_hot(second), *rest], 1).float()
    y = ((torch.rand(3000) < 0.5) | (first == 0)).float()
    result = minimize(lambda w: cross_entropy(a @ w, y), Euclidean(203), torch.zeros(203))
    assert result.status in NO_MINIMUM
