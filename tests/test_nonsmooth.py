"""Kinks inside the cost, against closed forms and linear programming."""

import math

import numpy as np
import pytest
import scipy.optimize
import torch
from penalised_optima import Largest
from support import F64, MANIFOLDS, close, each, invariants, scaled

import manopt
from manopt import SPD, Euclidean, Lorentz, Product, SpecialOrthogonal, Sphere, Status
from manopt.solvers.nonsmooth._hull import shortest_combination
from manopt.solvers.nonsmooth.quasi_newton import Nonsmooth

slow = pytest.mark.slow


def solve(cost, manifold, x0, memory=None, **options):
    x0 = torch.tensor(x0, dtype=F64) if isinstance(x0, list) else x0
    return manopt.minimize(cost, manifold, x0, method=Nonsmooth(memory), **options)


def valley(x, steepness=10):
    return (1 - x[0]) ** 2 + steepness * (x[1] - x[0] ** 2).abs()


def regression(n, *batch):
    """Least absolute deviations, and their minimum by the dual linear programme."""
    a, b = torch.randn(*batch, 5 * n, n, dtype=F64), torch.randn(*batch, 5 * n, dtype=F64)
    best = [
        -scipy.optimize.linprog(-bi, A_eq=ai.T, b_eq=np.zeros(n), bounds=(-1, 1)).fun
        for ai, bi in zip(a.view(-1, 5 * n, n).numpy(), b.view(-1, 5 * n).numpy(), strict=True)
    ]

    def cost(x):
        return ((a.to(x) @ x[..., None])[..., 0] - b.to(x)).abs().sum(-1)

    return cost, torch.tensor(best, dtype=F64).view(batch)


def test_the_shortest_combination_meets_its_optimality_condition(device):
    vectors = (torch.randn(6, 9, 3, dtype=F64) + torch.arange(6).view(6, 1, 1) / 3).to(device) / 5
    vectors[:, 1] = vectors[:, 0]
    present = (torch.arange(9, device=device) != 4).expand(6, 9)
    weights = shortest_combination(vectors @ vectors.mT, present)
    assert (weights >= 0).all()
    assert (weights[:, 4] == 0).all()
    shortest = (weights[..., None] * vectors).sum(1, keepdim=True)
    assert (((vectors - shortest) * shortest).sum(-1)[present] > -1e-13).all()


def test_a_curved_valley():
    result = solve(valley, Euclidean(2), [-1.2, 1])
    assert result.status == Status.CONVERGED
    assert result.cost < 1e-12
    assert result.grad_norm < 1e-4


def test_a_batch_of_regressions(device, blind):
    cost, best = regression(2, 3)
    result = solve(cost, Euclidean(2), torch.zeros(3, 2, device=device))
    assert result.success.all()
    assert result.x.device.type == device.type
    close(result.cost.cpu().double(), best, 1e-5)


@pytest.mark.parametrize("seed", [0, *(pytest.param(i, marks=slow) for i in range(1, 8))])
def test_units_origins_rotations_and_offsets_change_nothing(seed):
    torch.manual_seed(seed)
    cost, best = regression(3)
    unit, scale = 10 ** (8 * torch.rand(3, dtype=F64) - 4), 10 ** (20 * torch.rand(()).item() - 10)
    origin, turn = 1e3 * torch.randn(3, dtype=F64), SpecialOrthogonal(3).random_point(dtype=F64)

    def plain(x):
        return cost(turn @ (x / unit - origin))

    result = solve(lambda x: scale * (plain(x) + 1e6), Euclidean(3), origin * unit)
    assert result.success
    assert plain(result.x) - best < 1e-8


@pytest.mark.parametrize(
    ("cost", "best"),
    [
        (lambda x: x.cos().sum(), -2),
        (lambda x: (x.abs() - 1).abs().sum(), 0),
        (lambda x: x.square().sum().sqrt() + 2 * (x - 1).square().sum().sqrt(), math.sqrt(2)),
    ],
    ids=["maximum", "kink", "nan"],
)
def test_a_start_with_no_useful_gradient_is_left(cost, best):
    result = solve(cost, Euclidean(2), torch.zeros(2))
    assert result.success
    assert result.cost - best < 1e-5


def test_a_start_at_the_minimum_stays():
    result = solve(lambda x: x.abs().sum(), Euclidean(2), torch.zeros(2))
    assert result.success
    assert result.x.tolist() == [0, 0]


def test_limits_and_callbacks():
    assert solve(valley, Euclidean(2), [-1.2, 1], max_iterations=3).iterations == 3
    assert solve(valley, Euclidean(2), [-1.2, 1], max_time=0).status == Status.MAX_TIME
    result = solve(valley, Euclidean(2), [-1.2, 1], callback=lambda i, x, entry: i == 2)
    assert result.status == Status.STOPPED
    assert result.cost < result.history.cost[0]
    assert solve(lambda x: x.log().sum(), Euclidean(1), [-1.0]).status == Status.NON_FINITE


@pytest.mark.parametrize(
    "option",
    [
        {"hessp": lambda x, v: v},
        {"preconditioner": lambda x, v: v},
        {"grad": "finite-differences"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_for_smooth_costs_are_refused(option):
    with pytest.raises(ValueError, match=f"takes no {next(iter(option))}="):
        solve(valley, Euclidean(2), [-1.2, 1], **option)


def test_gtol_ends_a_solve_where_the_cost_is_smooth():
    result = solve(lambda x: (x - 1).cosh().sum(), Euclidean(2), [-1.2, 3], gtol=0.01)
    assert result.success
    assert 1e-9 < (result.x - 1).sinh().norm() <= 0.01


def test_an_unbounded_cost_ends_at_once():
    result = solve(lambda x: x[0].abs() - x[1], Euclidean(2), [1.0, 1], max_iterations=20)
    assert result.status == Status.STALLED
    assert "unbounded" in result.message
    assert result.error == math.inf


@pytest.mark.parametrize(
    ("kinks", "dtype"), [(1, torch.float32), *(pytest.param(k, F64, marks=slow) for k in range(3))]
)
def test_the_error_is_near_the_true_distance(kinks, dtype):
    best, turn = torch.randn(20, 2, dtype=dtype), SpecialOrthogonal(2).random_point(dtype=dtype)

    def cost(x):
        y = (x - best) @ turn
        return (y.abs() + y / 3)[:, :kinks].sum(-1) + y[:, kinks:].cosh().sum(-1)

    result = solve(cost, Euclidean(2), torch.zeros_like(best))
    distance = (result.x - best).norm(dim=-1)
    assert result.success.all()
    assert (distance <= 10 * result.error).all()
    assert (result.error / distance.clamp_min(torch.finfo(dtype).eps)).median() < 100


@slow
@pytest.mark.parametrize("seed", [1, 2])
def test_an_entry_that_has_faded_on_the_wrong_side_comes_back(seed):
    """The first descent takes an entry so near the boundary that it has no slope in the metric."""
    rng = np.random.default_rng(seed)
    a = rng.uniform(size=(20, 10))
    b = a @ (rng.uniform(size=10) * (rng.uniform(size=10) < 0.6)) + 0.05 * rng.normal(size=20)
    a, b, best = map(torch.tensor, (a, b, scipy.optimize.nnls(a, b)[0]))
    result = solve(lambda x: (a @ x - b).square().sum(), manopt.Positive(10), [1.0] * 10)
    assert result.success
    close(result.x, best, 1e-6)


def test_a_large_batch_keeps_no_full_matrices():
    target = torch.randn(200, 500)
    with Largest() as largest:
        result = solve(
            lambda x: (x - target).abs().sum(-1), Euclidean(500), 0 * target, max_iterations=1
        )
    assert (result.cost < result.history.cost[0]).all()
    assert largest.entries <= 100 * target.numel()


@slow
@pytest.mark.parametrize("memory", [None, 10])
def test_a_given_gradient_and_a_loose_tolerance(memory):
    def cost(x):
        return abs(x.numpy()[0] - 1) + (x.numpy()[1] - 2) ** 2

    def grad(x):
        return np.array([np.sign(x[0].item() - 1), 2 * (x[1].item() - 2)])

    result = solve(cost, Euclidean(2), [0.3, 0], memory, grad=grad, tol=1e-3)
    assert result.success
    close(result.x, torch.tensor([1, 2], dtype=F64), 1e-3)


@slow
@pytest.mark.parametrize(
    ("dtype", "steepness"), [(F64, 1e4), (F64, 1e8), (F64, 1e12), (torch.float32, 1e4)]
)
def test_the_floor_of_a_sharp_valley_is_no_success(dtype, steepness):
    x0 = torch.tensor([-1.2, 1], dtype=dtype)
    result = solve(lambda x: valley(x, steepness), Euclidean(2), x0, max_iterations=600)
    assert not result.success or result.cost < 100 * steepness * torch.finfo(dtype).eps


@slow
@pytest.mark.parametrize("shift", [-1, 1e4])
def test_a_valley_with_another_origin(shift):
    result = solve(lambda x: valley(x - shift), Euclidean(2), [shift - 1.2, shift + 1])
    assert result.success
    assert result.cost < 1e-8


@slow
def test_a_wrong_gradient_is_no_success():
    wrong = solve(valley, Euclidean(2), [-1.2, 1], grad=lambda x: x, max_iterations=2000)
    assert not wrong.success


@pytest.mark.parametrize(
    "cost",
    [
        lambda x: -1 / x.norm(),
        pytest.param(lambda x: (x - 1).abs().log().sum(), marks=slow),
        pytest.param(lambda x: x[0].abs().log() + x[1].abs(), marks=slow),
    ],
    ids=["inverse", "logarithms", "beside a kink"],
)
def test_a_pole_is_no_minimum(cost):
    assert solve(cost, Euclidean(2), torch.tensor([0.3, -0.7])).status == Status.STALLED


@slow
@pytest.mark.parametrize("shape", [torch.sqrt, lambda r: (r + 1e-3).log()], ids=["cusp", "well"])
def test_a_sharp_minimum_is_no_pole(shape, dtype):
    x0 = torch.tensor([0.3, -0.7], dtype=dtype)
    result = solve(lambda x: shape((x - 1).abs()).sum(), Euclidean(2), x0)
    assert result.success
    close(result.x, torch.ones_like(x0), 1e-5)


@slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("dtype", "apart"), [(torch.float32, 1e-4), (F64, 1e-8)])
def test_nearly_collinear_columns_are_followed_to_the_end(dtype, apart, seed):
    """The minimum is far along a valley whose slope is well below `tol`."""
    torch.manual_seed(seed)
    cost, best = regression(4)
    mix = torch.eye(4, dtype=F64)
    mix[0, 1], mix[1, 1] = 1, apart
    result = solve(lambda x: cost(mix.to(x) @ x), Euclidean(4), torch.zeros(4, dtype=dtype))
    # Thousands from the origin, float32's spacing may be too coarse for the certificate.
    assert result.success or (dtype == torch.float32 and result.status == Status.STALLED)
    assert cost(mix @ result.x.double()) - best < 30 * torch.finfo(dtype).eps / apart


@slow
def test_a_floor_without_an_end_keeps_the_point_near():
    result = solve(lambda x: (1 - x).relu().sum(), Euclidean(2), [0.0, 0])
    assert result.success
    assert result.cost == 0
    assert result.x.max() < 10


@slow
@pytest.mark.parametrize(("origin", "tol"), [(1e6, 1e-2), (1e9, 1e-3)])
def test_a_far_origin_does_not_loosen_tol(origin, tol):
    cost, best = regression(5)
    result = solve(lambda x: cost(x - origin), Euclidean(5), [origin] * 5, tol=tol)
    assert result.success
    assert result.cost - best < tol


@slow
def test_a_start_far_below_the_unit_takes_little_longer():
    cost, best = regression(5)
    result = solve(lambda x: cost(x / 1e9), Euclidean(5), [1.0] * 5, max_iterations=600)
    assert result.success
    assert result.cost - best < 1e-11


@slow
def test_chebyshev_approximation():
    """The best quartic for t⁵ misses it by T₅/16, whose extremes are among these points."""
    t = torch.linspace(0, math.pi, 21, dtype=F64).cos()
    powers = t[:, None] ** torch.arange(5)
    result = solve(lambda x: (powers @ x - t**5).abs().max(), Euclidean(5), [0.0] * 5)
    assert result.success
    close(result.x, torch.tensor([0, -5, 0, 20, 0], dtype=F64) / 16, 1e-10)


@slow
def test_least_absolute_deviations(dtype):
    cost, best = regression(20)
    result = solve(cost, Euclidean(20), torch.zeros(20, dtype=dtype))
    assert result.success
    assert cost(result.x.double()) - best < 1e3 * torch.finfo(dtype).eps * best


@slow
@pytest.mark.parametrize(("n", "kinks"), [(30, 30), (3000, 2)])
def test_a_penalty_in_the_cost_thresholds(n, kinks):
    a, weights = torch.randn(n, dtype=F64), (torch.arange(n) < kinks).double()
    result = solve(lambda x: (x - a).square().sum() / 2 + weights @ x.abs(), Euclidean(n), 0 * a)
    assert result.success
    close(result.x, a.sign() * (a.abs() - weights).relu(), 1e-6)


@slow
@pytest.mark.parametrize("manifold", [Sphere(4), SPD(3), Lorentz(3)], ids=repr)
def test_the_smallest_enclosing_ball(manifold, dtype):
    centre = manifold.random_point(dtype=dtype)
    v, *rest = (manifold.random_tangent(centre) for _ in range(7))
    points = manifold.exp(centre, 0.7 * torch.stack([v, -v, *(0.8 * u for u in rest)]))
    result = solve(lambda x: manifold.dist(x, points).max(), manifold, points[3])
    assert result.success
    assert abs(result.cost - 0.7) < 1e3 * torch.finfo(dtype).eps


@slow
def test_the_largest_eigenvalue():
    """With a zero diagonal, a diagonal of trace zero cannot improve on the symmetric choice."""
    a = torch.eye(4, dtype=F64) - 1
    result = solve(
        lambda x: torch.linalg.eigvalsh(a + (x - x.mean()).diag())[-1],
        Euclidean(4),
        torch.randn(4, dtype=F64),
    )
    assert result.success
    assert abs(result.cost - 1) < 1e-11


@slow
def test_rotation_averaging_ignores_an_outlier(dtype):
    group = SpecialOrthogonal(3)
    truth = group.random_point(5, dtype=dtype)
    i, j = torch.triu_indices(5, 5, 1)
    measured = truth[i].mT @ truth[j]
    measured[0] = group.random_point(dtype=dtype)
    x0 = group.retract(truth, 0.2 * group.random_tangent(truth))
    result = solve(lambda x: group.dist(x[i].mT @ x[j], measured).sum(), group, x0)
    assert result.success
    close(result.x[0].mT @ result.x, truth[0].mT @ truth, 1e4 * torch.finfo(dtype).eps)


@slow
@pytest.mark.parametrize(
    "manifold",
    [*MANIFOLDS, Product((Sphere(3), Euclidean(2)), weights=(1e-4, 1e3))],
    ids=repr,
)
def test_every_manifold_finds_the_tip_of_a_cone(manifold, blind):
    tip = manifold.random_point(2, dtype=F64)
    x0 = each(torch.clone, manifold.retract(tip, scaled(1e-3, manifold.random_tangent(tip))))

    def cost(x):
        pairs = zip(invariants(manifold, x), invariants(manifold, tip), strict=True)
        return sum((a - b).abs().sum(-1) for a, b in pairs)

    result = solve(cost, manifold, x0, tol=1e-4)
    assert result.success.all()
    assert (result.cost < 1e-7).all()


@slow
def test_steps_that_undo_each_other_end_a_descent():
    """At the minimum, one entry hops between two neighbouring numbers."""
    a = torch.tensor([[1.0, 0], [0, 0], [1, -1], [0, -1], [-1, 0], [0, -1]])
    b = torch.tensor([0.0, 1, -2, 0, 0, -2])

    def cost(x):
        residuals = (a * x).sum(-1) - b
        return torch.maximum(0.9 * residuals, -0.1 * residuals).sum()

    result = solve(cost, Euclidean(2), torch.zeros(2), max_iterations=1000)
    assert result.success
    assert (result.x - torch.tensor([0, 2])).abs().max() < 1e-5


@slow
def test_regressions_on_nearly_dependent_columns():
    cost, best = regression(5, 4)
    turn = torch.linalg.qr(torch.randn(5, 5, dtype=F64)).Q
    mix, start = turn * torch.logspace(0, -5, 5, dtype=F64), torch.zeros(4, 5, dtype=F64)
    result = solve(lambda x: cost(x @ mix), Euclidean(5), start, max_iterations=1200)
    assert result.success.all()
    assert (result.cost - best).abs().max() < 1e-8
