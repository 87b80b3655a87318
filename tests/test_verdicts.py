"""A success is a minimum: on generated problems, and on those that once fooled a stopping rule."""

import dataclasses
import math

import composite_costs
import known_optima
import numpy as np
import pytest
import scipy.optimize
import torch
from support import F64, close, same

import manopt
from manopt import Euclidean, Product, SpecialEuclidean, Sphere, Status, minimize

SMOOTH = ["lbfgs", "cg", "gradient-descent", "trust-regions"]
DIRECT = ["nelder-mead", "particle-swarm"]
with_gradients = pytest.mark.parametrize("method", SMOOTH)
quick_methods = pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions"])


def rosenbrock(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def misses_and_ends(seeds):
    """A method that need not succeed is cut short."""
    cases = {seed: known_optima.case_of(seed) for seed in seeds}
    ends = {
        seed: case.judge(case.solve() if case.suited else case.solve(max_iterations=100))
        for seed, case in cases.items()
    }
    misses = [
        known_optima.describe(seed, cases[seed], ends[seed])
        for seed in seeds
        if any(end.misses for end in ends[seed])
    ]
    return misses, [end for batch in ends.values() for end in batch]


@pytest.mark.parametrize("kind", known_optima.KINDS)
def test_generated_problems_of_each_kind(kind):
    """One error in a hundred may be ten times too small, which only a larger sample can count."""
    kinds = known_optima.KINDS
    misses, ends = misses_and_ends(range(kinds.index(kind), 4 * len(kinds), len(kinds)))
    assert not any(end.false_success or end.false_failure for end in ends), misses
    assert not any(end.overestimate < 0.01 for end in ends), misses
    assert any(end.success for end in ends)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "method"),
    [(10110, "trust-regions"), (10263, "trust-regions"), (10101, "lbfgs"), (10452, "lbfgs")],
)
def test_positive_entries_reach_zero_or_leave_it(seed, method):
    case = known_optima.case_of(seed, method)
    assert all(end.success and not end.misses for end in case.judge(case.solve()))


@pytest.mark.slow
def test_many_generated_problems():
    """Rounding differs between machines, and with it which of the hardest problems are missed."""
    misses, ends = misses_and_ends(range(36, 216))
    assert sum(end.false_success for end in ends) <= 0.01 * len(ends), misses
    assert sum(end.false_failure for end in ends) <= 0.01 * len(ends), misses
    assert sum(end.underestimated for end in ends) <= 0.01 * len(ends), misses
    successes = [end for end in ends if end.success]
    assert len(successes) > 0.75 * len(ends)
    assert np.nanmedian([end.overestimate for end in successes]) < 100


@pytest.mark.parametrize("seed", range(16))
def test_the_judge_sees_a_wrong_status_and_a_wrong_error(seed):
    case = known_optima.Case(9 * (seed // 4) + (0, 1, 2, 7)[seed % 4])
    result = case.solve(max_iterations=0)
    status = torch.full(case.batch, Status.CONVERGED)
    claimed = dataclasses.replace(result, status=status, error=torch.zeros(case.batch))
    assert all(
        e.unresolvable or (e.false_success and e.underestimated) for e in case.judge(claimed)
    )


@pytest.mark.parametrize("seed", range(28))
def test_composite_problems(seed):
    assert not composite_costs.faults(seed, SMOOTH[seed % 4] if seed < 26 else DIRECT[0])[0]


@pytest.mark.slow
@pytest.mark.parametrize("method", SMOOTH + DIRECT)
def test_more_composite_problems(method):
    seeds = range(100, 160 if method in SMOOTH else 115)
    assert [seed for seed in seeds if composite_costs.faults(seed, method)[0]] == []


def test_the_judge_of_composite_problems_sees_an_unfinished_solve():
    cases = [composite_costs.Case(seed) for seed in range(20)]
    excesses = [
        case.excess(case.solve("lbfgs", max_iterations=1), "lbfgs") for case in cases if case.easy
    ]
    assert min(excess.min() for excess in excesses) > 1


@pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions", "nelder-mead"])
def test_a_fit_whose_parameters_differ_by_six_orders(method):
    t = torch.linspace(80, 800, 14, dtype=F64)
    y = 240 * -(-5.5e-4 * t).expm1() + 0.1 * torch.randn_like(t)

    def residuals(b):
        return b[0] * -(-b[1] * t).expm1() - y

    exact = scipy.optimize.least_squares(
        residuals, [240, 5.5e-4], x_scale="jac", method="lm", xtol=1e-15, ftol=1e-15
    )
    result = minimize(
        lambda b: residuals(b).square().sum(), Euclidean(2), [500, 1e-4], method=method
    )
    assert result.success
    np.testing.assert_allclose(result.x, exact.x, 1e-5)


@pytest.mark.parametrize("method", SMOOTH + DIRECT)
def test_a_large_coordinate_hides_no_other(method):
    target = torch.tensor([1e5, 2])
    result = minimize(
        lambda x: (x - target).square().sum(), Euclidean(2), torch.tensor([1e5, 1]), method=method
    )
    assert result.success
    close(result.x - target, torch.zeros(2), 1e-4)


@with_gradients
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_large_factor_hides_no_other(method, by_hand):
    pole = torch.tensor([0.0, 0.6, 0.8])

    def grad(x):
        return 2 * (x[0].numpy() - pole.numpy()), 2 * (x[1].numpy() - 1e5 - 0.003)

    result = minimize(
        lambda x: (x[0] - pole).square().sum() + (x[1] - 1e5 - 0.003).square().sum(),
        Product((Sphere(3), Euclidean(1))),
        (torch.eye(3)[0], torch.tensor([1e5 + 1])),
        method=method,
        grad=grad if by_hand else None,
    )
    assert result.success
    close(result.x, (pole, torch.tensor([1e5])), 1e-5)


@with_gradients
def test_a_far_translation_hides_no_rotation(method):
    manifold, shape = SpecialEuclidean(3), torch.randn(30, 3)
    truth, start = manifold.random_point(2)
    truth[:3, 3] += 1e6
    start[:3, 3] += 1e6

    def moved(motion):
        return shape @ motion[:3, :3].T + motion[:3, 3]

    result = minimize(
        lambda m: (moved(m) - moved(truth)).square().sum(), manifold, start, method=method
    )
    assert result.success
    close(result.x[:3] - truth[:3], torch.zeros(3, 4), 0.07)  # The data are rounded to 1/16.


@pytest.mark.parametrize("method", SMOOTH + DIRECT)
def test_a_shifted_valley_is_followed_down_to_rounding(method):
    start = torch.tensor([-1.2, 1]) + 1e4
    result = minimize(lambda x: rosenbrock(x - 1e4), Euclidean(2), start, method=method)
    assert result.success
    assert result.cost < 1e-3  # One rounding across the valley costs 4e-4.


@quick_methods
def test_a_shifted_pose_graph(method):
    manifold, n = SpecialEuclidean(2), 12
    truth = manifold.random_point(n, dtype=F64)
    i = torch.arange(n).repeat(2)
    j = (i + torch.tensor([1, 3]).repeat_interleave(n)) % n

    def relative(x):
        turn = x[i, :2, :2].mT
        return torch.cat([turn @ x[j, :2, :2], turn @ (x[j] - x[i])[:, :2, 2:]], -1)

    seen = relative(truth) + 0.05 * torch.randn(2 * n, 2, 3, dtype=F64)
    start = manifold.retract(truth, 0.3 * manifold.random_tangent(truth))
    far = start.clone()
    far[:, :2, 2] += 5e6
    here, there = (
        minimize(lambda x: (relative(x) - seen).square().sum(), manifold, x, method=method)
        for x in (start, far)
    )
    assert here.success
    assert there.success
    close(there.cost, here.cost, 1e-12)


@with_gradients
@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.slow
def test_a_stiff_direction_hides_no_other(method, offset, dtype):
    d = torch.cat([torch.arange(1.0, 50), torch.tensor([1e12])]).to(dtype)
    start = torch.full((50,), 50**-0.5, dtype=dtype)
    result = minimize(
        lambda x: d @ x**2 + offset, Sphere(50), start, method=method, max_iterations=300
    )
    solved = d @ result.x**2 < 1 + (1000 + offset) * torch.finfo(dtype).eps
    assert solved or not result.success
    assert result.success or dtype != F64 or method != "trust-regions"


@quick_methods
def test_a_line_against_timestamps(method):
    t = 1.7e9 + 3600 * torch.arange(50, dtype=F64)
    y = 3 + 1e-5 * (t - t[0]) + 0.1 * torch.randn_like(t)
    result = minimize(
        lambda b: (b[0] + b[1] * t - y).square().sum(), Euclidean(2), [0.0, 0], method=method
    )
    assert result.success
    assert result.x[1].item() == pytest.approx(np.polyfit(t - t[0], y, 1)[0], rel=1e-6)


@quick_methods
def test_powells_badly_scaled_function(method):
    def cost(x):
        return (1e4 * x[0] * x[1] - 1) ** 2 + ((-x).exp().sum() - 1.0001) ** 2

    result = minimize(cost, Euclidean(2), [0.0, 1], method=method)
    assert result.success
    assert result.cost < 1e-25


@with_gradients
@pytest.mark.parametrize("last", [3, -3])
def test_a_positive_entry_leaves_or_reaches_its_boundary(method, last, dtype):
    target = torch.tensor([1, 2, last], dtype=dtype)
    start = torch.tensor([1, 1, 1e-12 if last > 0 else 1], dtype=dtype)
    result = minimize(
        lambda x: (x - target).square().sum(), manopt.Positive(3), start, method=method
    )
    assert result.success
    close(result.x, target.clamp_min(0), 1e-4)


@pytest.mark.parametrize(
    "method", ["lbfgs", *(pytest.param(m, marks=pytest.mark.slow) for m in SMOOTH[1:])]
)
def test_a_completion_with_no_minimum_does_not_succeed(method, dtype):
    # The rank-1 matrices that tend to [[0, 1], [1, ?]] have a corner that tends to infinity.
    manifold = manopt.FixedRank(2, 2, 1)
    seen, target = torch.tensor([[1, 1], [1, 0.0]]), torch.tensor([[0, 1], [1, 0.0]])
    start = manifold.from_dense(torch.ones(2, 2, dtype=dtype))
    result = minimize(
        lambda x: (seen * (manifold.to_dense(x) - target)).square().sum(),
        manifold,
        start,
        method=method,
        max_iterations=120,
    )
    assert not result.success or result.cost < torch.finfo(dtype).eps  # The infimum is 0.


@pytest.mark.parametrize(
    ("method", "by_hand"), [*((m, False) for m in SMOOTH + DIRECT), ("lbfgs", True), ("cg", True)]
)
@pytest.mark.slow
def test_a_kink_is_no_minimum(method, by_hand):
    def grad(x):
        a, b = x.numpy()
        return np.array([2 * (a - 1), 0]) + 10 * np.sign(b - a * a) * np.array([-2 * a, 1])

    result = minimize(
        lambda x: (1 - x[0]) ** 2 + 10 * (x[1] - x[0] ** 2).abs(),
        Euclidean(2),
        [-1.2, 1],
        method=method,
        grad=grad if by_hand else None,
        max_iterations=None if method in SMOOTH else 1000,
    )
    assert result.cost < 1e-10 or result.status == (
        Status.STALLED if method in SMOOTH else Status.MAX_ITERATIONS
    )


@pytest.mark.parametrize(
    "options", [*({"method": m} for m in DIRECT), {"grad": "finite-differences"}], ids=str
)
def test_a_cost_with_no_digits_left(options):
    d = torch.tensor([1.0, 2, 4, 7])
    for cost, manifold, start in (
        (lambda x: d @ x**2 + 1e8, Sphere(4), torch.full((4,), 0.5)),
        (lambda x: (x - 1).square().sum() + 1e8, Euclidean(2), torch.zeros(2)),
    ):
        result = minimize(cost, manifold, start, **options)
        assert result.status == Status.NO_DIGITS_LEFT
        assert "no digits left" in result.message


@with_gradients
def test_a_cost_that_is_constant_on_the_manifold_succeeds_at_once(method, dtype):
    a = torch.randn(5, 5, dtype=dtype)
    for cost, manifold in (
        (lambda x: -(a @ x).square().sum(), manopt.Stiefel(5, 5)),
        (lambda x: -(a @ x).square().sum(), manopt.Grassmann(5, 5)),
        (lambda x: x @ x, Sphere(5)),
        (lambda x: x @ x - 1, Sphere(5)),
    ):
        result = minimize(cost, manifold, manifold.random_point(dtype=dtype), method=method)
        assert (result.success, result.iterations) == (True, 0)


@pytest.mark.parametrize("method", SMOOTH + DIRECT)
def test_every_method_leaves_a_saddle_and_passes_an_inflection(method):
    a = torch.tensor([[3.0, 0], [0, 1]], dtype=F64)
    zeros = torch.zeros(2, dtype=F64)
    saddle = minimize(lambda x: (x.outer(x) - a).square().sum(), Euclidean(2), zeros, method=method)
    assert saddle.cost.item() == pytest.approx(1, abs=1e-12)
    shelf = minimize(lambda x: x**3 + x**4 / 4, Euclidean(), 0.2, method=method)
    assert shelf.x.item() == pytest.approx(-3, abs=1e-6)


@with_gradients
def test_a_minimum_without_curvature(method, dtype):
    for offset in (0, 1):
        start = torch.tensor([2, -1], dtype=dtype)
        result = minimize(
            lambda x, c=offset: c + (x[0] - 1) ** 4 + x[1] ** 2, Euclidean(2), start, method=method
        )
        assert result.success
        assert result.cost - offset <= torch.finfo(dtype).eps


@with_gradients
@pytest.mark.slow
def test_a_plateau_at_infinity_is_no_success(method):
    result = minimize(
        lambda x: 1 + 1 / (1 + x**2), Euclidean(), 1.0, method=method, max_iterations=500
    )
    assert not result.success


@pytest.mark.parametrize("method", SMOOTH + DIRECT)
def test_functions_that_write_into_x_do_no_harm(method):
    d, start = torch.tensor([1.0, 2, 4], dtype=F64), torch.full((3,), 1 / math.sqrt(3), dtype=F64)
    kept = start.clone()

    def cost(x):
        return d @ x.square_()

    options = {"grad": lambda x: x.mul_(2 * d), "preconditioner": lambda x, v: v.div_(x.fill_(2))}
    result = minimize(
        cost,
        Sphere(3),
        start,
        method=method,
        callback=lambda i, x, entry: (x.zero_(), entry.cost.zero_()),
        **(options if method in SMOOTH else {}),
    )
    assert result.success
    close(result.x.abs(), torch.eye(3, dtype=F64)[0], 1e-6)
    same(start, kept)


@pytest.mark.parametrize("method", ["lbfgs", "cg"])
def test_softmax_regression_has_a_flat_direction_and_entries_near_zero(method):
    x, labels = torch.randn(12, 200, 10), torch.randint(4, (12, 200))

    def cost(w):
        return torch.nn.functional.cross_entropy((x.to(w) @ w).mT, labels, reduction="none").mean(
            -1
        )

    result = minimize(cost, Euclidean(10, 4), torch.zeros(12, 10, 4), method=method)
    assert result.success.all()
    assert manopt.gradient(cost)(result.x.double()).abs().max() < 1e-5


@quick_methods
@pytest.mark.parametrize("tol", [1e-3, 1e-4])
def test_a_constant_does_not_loosen_a_loose_tolerance(method, tol):
    def cost(x):
        return 1e6 + rosenbrock((x[:-1], x[1:])).sum()

    result = minimize(cost, Euclidean(6), torch.zeros(6, dtype=F64), method=method, tol=tol)
    assert result.success
    close(result.x, torch.ones(6, dtype=F64), 30 * tol)


@quick_methods
def test_a_float32_cost_of_a_float64_point(method):
    a, b = torch.randn(200, 10), torch.randn(200, 1)
    start = torch.zeros(10, 1, dtype=F64)
    result = minimize(
        lambda v: (a @ v.float() - b).square().mean(), Euclidean(10, 1), start, method=method
    )
    assert result.success
    close(result.x.float(), torch.linalg.lstsq(a, b).solution, 1e-5)


@pytest.mark.parametrize(
    ("cost", "manifold", "start", "end"),
    [
        (lambda x: (x - 1).square().sum(), Euclidean(2), [1e-17, 3], [1, 1]),
        (lambda x: ((x - 1).cosh() - 1).sum(), Euclidean(2), [2, 3], [1, 1]),
        (lambda x: (x.exp() - x - 1).sum(), Euclidean(2), [1, -1], [0, 0]),
        (lambda x: 1 - 0.6 * x[0] - 0.8 * x[1], Sphere(3), [0, 0, 1], [0.6, 0.8, 0]),
        (rosenbrock, Euclidean(2), [-1.2, 1], [1, 1]),
    ],
)
def test_differences_of_a_cost_that_cancels_or_at_a_tiny_entry(cost, manifold, start, end, dtype):
    result = minimize(cost, manifold, torch.tensor(start, dtype=dtype), grad="finite-differences")
    assert result.success
    close(result.x, torch.tensor(end, dtype=dtype), 3 * torch.finfo(dtype).eps ** 0.5)


@pytest.mark.parametrize("unit", [1e-9, 1e-12])
def test_differences_see_a_valley_whose_far_walls_point_to_the_start(unit):
    def cost(x):  # From afar it is x², but its minimum is at half a unit.
        return ((x / unit) ** 2 - (x / unit - 0.5).atan()).sum()

    result = minimize(cost, Euclidean(2), torch.zeros(2, dtype=F64), grad="finite-differences")
    assert result.success
    assert (result.x - unit / 2).norm() <= 3 * result.error <= 10 * unit


@quick_methods
def test_a_shallow_saddle_in_float32(method):
    d, start = torch.arange(1.0, 101), torch.ones(100) / math.sqrt(99)
    start[0] = 0
    result = minimize(lambda x: d @ x**2, Sphere(100), start, method=method)
    assert result.cost.item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("cost", [lambda x: (x.prod() - 1) ** 2, lambda x: (x**6 - x**4).sum()])
def test_a_start_with_neither_slope_nor_curvature(cost):
    start = torch.zeros(3, dtype=F64)
    assert minimize(cost, Euclidean(3), start).cost < cost(start) - 0.4


def test_the_zero_of_a_wrong_gradient_is_no_success():
    result = minimize(
        lambda x: (x - 1).square().sum(),
        Euclidean(3),
        [0.0, 0, 0],
        grad=lambda x: 2 * x - 1,
        max_iterations=50,
    )
    assert not result.success


@pytest.mark.parametrize(("kind", "scale"), [(torch.float32, 1e-10), (torch.float64, 1e-20)])
@pytest.mark.parametrize(
    "manifold", [manopt.FixedRank(6, 5, 2), manopt.Tucker((4, 4, 4), (2, 2, 2))], ids=repr
)
def test_tiny_data_of_low_rank_are_not_taken_for_zero(manifold, kind, scale):
    truth = manifold.to_dense(manifold.random_point(dtype=kind))
    result = manopt.minimize(
        lambda x: (manifold.to_dense(x) - scale * truth).square().sum(), manifold
    )
    assert result.success
    close(manifold.to_dense(result.x) / scale, truth, 1000 * torch.finfo(kind).eps)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [30866, 80555, 90672, 90891])
def test_slow_tails_wide_stairs_and_soft_valleys_do_not_mislead(seed):
    case = known_optima.case_of(seed)
    assert not any(end.false_success or end.underestimated for end in case.judge(case.solve()))
