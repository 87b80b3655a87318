"""`minimize` with `equality=` and `inequality=`."""

import math
import pickle

import numpy as np
import pytest
import scipy.optimize
import torch
from hock_schittkowski import PROBLEMS
from hypothesis import given, settings
from hypothesis import strategies as st
from support import F64, MANIFOLDS, close, invariants, over

import manopt
from manopt import Euclidean, Product, Sphere, Status, Stiefel, minimize
from manopt.solvers import LBFGS, ConjugateGradient, TrustRegions
from manopt.solvers.constrained import _normals

slow = pytest.mark.slow


def tensor(*values):
    return torch.tensor(values, dtype=F64)


def solve_numbered(number, **options):
    problem = PROBLEMS[number]
    cost, h, g = problem.functions()
    space, start = Euclidean(len(problem.start)), tensor(*problem.start)
    return minimize(cost, space, start, equality=h, inequality=g, **options)


def require_kkt(result, cost, h, g, manifold):
    """By autograd, apart from the solver."""
    x = result.x.clone().requires_grad_()
    (egrad,) = torch.autograd.grad(total := cost(x), x, retain_graph=True)
    for function, multipliers in zip((h, g), result.multipliers, strict=True):
        if function:
            total = total + (multipliers * function(x)).sum()
    residual = manifold.to_tangent(result.x, torch.autograd.grad(total, x)[0])
    assert residual.norm() <= 1e-7 * (1 + egrad.norm())
    close(residual.norm(), result.grad_norm, 1e-12 * (1 + egrad.norm().item()))
    assert h is None or h(x).abs().max() <= result.violation <= 1e-8
    if g:
        assert g(x).max() <= result.violation <= 1e-8
        assert (result.multipliers.inequality >= 0).all()
        assert (result.multipliers.inequality * g(x)).abs().max() <= result.kkt_residual


@pytest.mark.parametrize("number", PROBLEMS)
def test_hock_and_schittkowski(number):
    result, problem = solve_numbered(number), PROBLEMS[number]
    assert result.success, result
    assert result.cost.item() == pytest.approx(problem.least, rel=1e-8, abs=1e-9)
    assert result.evaluations.cost < 50 or number == 26  # That minimum is singular.
    require_kkt(result, *problem.functions(), Euclidean(len(problem.start)))


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[slow] * (n not in (19, 71, 104))) for n in PROBLEMS]
)
def test_hock_and_schittkowski_in_float32(number):
    problem = PROBLEMS[number]
    cost, h, g = problem.functions()
    start = torch.tensor(problem.start, dtype=torch.float32)
    result = minimize(cost, Euclidean(len(start)), start, equality=h, inequality=g)
    assert result.success, result
    assert result.cost.item() == pytest.approx(problem.least, rel=1e-5, abs=1e-5)
    assert (result.x - solve_numbered(number).x).norm() <= 10 * result.error


@pytest.mark.parametrize(
    ("number", "method"),
    [
        pytest.param(n, method, marks=[slow] * (n not in (7, 71)), id=f"{n}-{method.name}")
        for n in PROBLEMS.keys() - {15}  # From its start, these find its other minimum.
        for method in [(LBFGS(), ConjugateGradient(), TrustRegions())[n % 3]]
    ],
)
def test_hock_and_schittkowski_by_the_augmented_lagrangian(number, method):
    result, problem = solve_numbered(number, method=method), PROBLEMS[number]
    assert result.success, result
    assert result.cost.item() == pytest.approx(problem.least, rel=1e-8, abs=1e-9)
    require_kkt(result, *problem.functions(), Euclidean(len(problem.start)))


def convex_programme(seed, dtype):
    """Built around its solution; by turns with units, a weak or double constraint, or a valley."""
    torch.manual_seed(seed)
    n, kind = 4 + seed % 7, seed % 5
    equal, active = n // 4, n // 2
    units = 10 ** (torch.randn(n, dtype=dtype) * 2 * (kind == 1))
    scales, solution = 10 ** (2 * torch.randn(n, dtype=dtype)), torch.randn(n, dtype=dtype)
    slopes, bends = torch.randn(n, n, dtype=dtype), torch.rand(n, n, dtype=dtype)
    multipliers, slack = 0.01 + torch.rand(2, n, dtype=dtype)
    bends[:equal], multipliers[active:], slack[:active] = 0, 0, 0
    multipliers[equal] *= kind != 2
    if kind == 3:
        slopes[-1], bends[-1], slack[-1] = slopes[equal], bends[equal], 0
    spectrum = torch.logspace(0, -1.5 if kind == 4 else -0.5, n, dtype=dtype)
    root = Stiefel(n, n).random_point(dtype=dtype) * spectrum

    def cost(x):
        d = x / units - solution
        return (d @ root).square().sum() + (d @ root).pow(4).sum() / 10 - multipliers @ slopes @ d

    def values(x):
        d = x / units - solution
        return scales * (slopes @ d + bends @ d**2 - slack)

    given = {"equality": lambda x: values(x)[:equal], "inequality": lambda x: values(x)[equal:]}
    return cost, units * (solution + 3 * torch.randn(n, dtype=dtype)), given, units * solution


@pytest.mark.parametrize("method", ["lbfgs", pytest.param("trust-regions", marks=slow)])
def test_the_error_is_about_the_distance_to_the_solution(dtype, method):
    ratios = []
    for seed in range(10):
        cost, start, given, solution = convex_programme(seed, dtype)
        result = minimize(cost, Euclidean(len(start)), start, method=method, **given)
        assert result.success, (seed, result)
        ratios.append((result.x - solution).norm() / result.error)
    assert max(ratios) <= 10
    assert np.median(ratios) >= 0.01


def test_a_convex_quadratic_programme_takes_one_step():
    assert solve_numbered(35).iterations == 1


def saddle(x):
    return (x[0] - 1) * (x[0] - 2) * (x[0] - 3) + x[2]


def entropy(x):
    return (x * x.log()).sum() + 5 * x[1] + 12 * x[2]


# The cost, the start, the equality, the inequality and the least cost.
DEGENERATE = {
    "maximum on a bound": (lambda x: -(x[0] ** 2), [0], None, lambda x: [x, -x - 1], -1),
    "saddle in a corner": (lambda x: x[0] * x[1], [0, 0], None, torch.neg, 0),
    "inflection on a bound": (lambda x: x[0] ** 3, [0], None, torch.neg, 0),
    "saddle on a bound": (
        *(saddle, [0, 0, 3], None),
        *(lambda x: [x[0] ** 2 + x[1] ** 2 - x[2] ** 2, 4 - x @ x, -x], 2**0.5 - 6),
    ),
    "ring of minima": (lambda x: x[2], [1, 2, 3], lambda x: x @ x - 1, lambda x: -0.5 - x[2], -0.5),
    "face of minima": (
        *(lambda x: 0.3 * x[0] + 0.7 * x[1], [1, 2], None),
        *(lambda x: [1 - 0.3 * x[0] - 0.7 * x[1], -x], 1),
    ),
    "no cost": (lambda x: 0 * x.sum(), [1, 2, 3], lambda x: x @ x - 1, lambda x: x[0] - 0.1, 0),
    "no gradient at the start": (lambda x: x[0], [0, 0], lambda x: x @ x - 1, None, -1),
    "endless curvature on a bound": (
        *(entropy, [0.3, 0.3, 0.4], lambda x: x.sum() - 1, torch.neg),
        -math.log(1 + math.exp(-5) + math.exp(-12)),
    ),
}


@pytest.mark.parametrize("name", DEGENERATE)
def test_a_degenerate_problem(name, dtype):
    cost, start, h, g, least = DEGENERATE[name]
    start = torch.tensor(start, dtype=dtype)
    result = minimize(cost, Euclidean(len(start)), start, equality=h, inequality=g)
    assert result.success, result
    assert result.cost.item() == pytest.approx(least, abs=1e-8 if dtype == F64 else 1e-4)


def test_a_large_problem_without_a_cost():
    result = minimize(
        *(lambda x: 0 * x.sum(), Euclidean(150), torch.arange(1, 151, dtype=F64)),
        equality=ball,
        inequality=lambda x: x[0] - 0.1,
    )
    assert result.success, result
    assert abs(ball(result.x)) <= 1e-8
    assert result.x[0] <= 0.1 + 1e-8


def test_a_constraint_that_the_manifold_implies():
    result = minimize(lambda x: x @ A, Sphere(3), tensor(0.6, 0.8, 0), equality=ball)
    assert result.success
    close(result.x, -ON_BALL, 1e-9)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


@pytest.mark.parametrize("first", [0, 1])
def test_a_constraint_without_a_second_derivative(first):
    def h(x):
        return x[:first].square().sum() + Square.apply(x[first:]).sum() - 1

    result = minimize(from_a, Euclidean(3), torch.ones_like(A), equality=h)
    assert result.success
    close(result.x, ON_BALL, 1e-8)


@pytest.mark.parametrize(
    ("cost", "text"),
    [
        (lambda x: from_a(x) + 3 * x.detach()[0] ** 2, "gradient"),
        pytest.param(lambda x: from_a(x) + torch.randn_like(x) @ x / 100, "random", marks=slow),
        pytest.param(lambda x: (x - tensor(0.1, 3, 2)).abs().sum(), "kink", marks=slow),
    ],
)
def test_a_faulty_cost_is_named(cost, text):
    result = minimize(cost, Euclidean(3), torch.ones_like(A), inequality=ball)
    assert not result.success
    assert text in result.message


def test_a_users_solver_minimises_the_rounds():
    steps = []

    class Counted(LBFGS):
        def step(self, problem, state, active):
            steps.append(1)
            return super().step(problem, state, active)

    result = minimize(from_a, Euclidean(3), 0 * A, inequality=ball, method=Counted())
    assert result.success
    assert len(steps) > result.iterations
    close(result.x, ON_BALL, 1e-8)


def test_multipliers_are_those_of_trust_constr():
    cost, h, g = PROBLEMS[71].functions()

    def on_arrays(function):
        return lambda x: function(torch.tensor(x)).numpy()

    limits = [
        scipy.optimize.NonlinearConstraint(on_arrays(f), low, 0, "3-point")
        for f, low in ((h, 0), (g, -np.inf))
    ]
    theirs = scipy.optimize.minimize(
        *(on_arrays(cost), PROBLEMS[71].start),
        method="trust-constr",
        constraints=limits,
        options={"gtol": 1e-7},
    )
    ours = solve_numbered(71)
    close(ours.x, torch.tensor(theirs.x), 1e-4)
    close(list(ours.multipliers), [*map(torch.tensor, theirs.v)], 1e-4)


def test_non_negative_pca_is_that_of_slsqp(device):
    data = torch.randn(60, 12, dtype=F64) + 0.5 * torch.randn(12, dtype=F64)
    c, start = data.T @ data / 60, torch.ones(12, dtype=F64) / 12**0.5
    there = c.to(device)
    ours = minimize(lambda x: -x @ there @ x, Sphere(12), start.to(device), inequality=torch.neg)
    theirs = scipy.optimize.minimize(
        *(lambda x: -x @ c.numpy() @ x, start.numpy()),
        method="SLSQP",
        bounds=[(0, None)] * 12,
        constraints={"type": "eq", "fun": lambda x: x @ x - 1},
        tol=1e-14,
    )
    assert ours.success
    assert (theirs.x < 1e-12).any()
    close(ours.x.cpu(), torch.tensor(theirs.x), 1e-6)


@slow
def test_a_batch_of_projections_onto_the_simplex(either_path, dtype):
    a = torch.randn(3, 5, 6, dtype=dtype)
    result = minimize(
        lambda x: (x - a).square().sum(-1) / 2,
        Euclidean(6),
        equality=lambda x: x.sum(-1) - 1,
        inequality=torch.neg,
        dtype=dtype,
    )
    sums = (a.sort(descending=True).values.cumsum(-1) - 1) / torch.arange(1, 7)
    level, allowed = sums.amax(-1), 1e-8 if dtype == F64 else 1e-4
    assert result.success.all()
    close(result.x, (a - level[..., None]).clamp_min(0), allowed)
    close(result.multipliers.equality, level, allowed)
    close(result.multipliers.inequality, (level[..., None] - a).clamp_min(0), allowed)


@slow
def test_thousands_of_bounds():
    a, b = torch.randn(2500, 2000, dtype=F64), torch.randn(2500, dtype=F64)
    result = minimize(lambda x: (a @ x - b).square().sum(), Euclidean(2000), inequality=torch.neg)
    assert result.success
    assert result.violation <= 1e-8
    exact, free = torch.zeros_like(result.x), result.x > 1e-8
    exact[free] = torch.linalg.lstsq(a[:, free], b).solution
    slopes = 2 * a.T @ (a @ exact - b)
    assert slopes.min() > -1e-9  # So that is the minimum.
    close(result.x, exact, 1e-8)
    close(result.multipliers.inequality, slopes, 1e-5)


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.integers(-6, 6), st.sampled_from([0, 1e4]))
def test_units_origins_and_rotations_change_nothing(seed, exponent, origin):
    """The nearest point to `a` of a ball that is cut by a plane, with each said twice."""
    torch.manual_seed(seed)
    turn, scales = (
        Stiefel(4, 4).random_point(dtype=F64),
        10.0 ** torch.randint(-6, 3, (4,)).double(),
    )
    a = torch.cat([torch.randn(1, dtype=F64), 3 * Sphere(3).random_point(dtype=F64)])

    def own(x):
        return turn @ (x - origin)

    result = minimize(
        lambda x: 10.0**exponent * (own(x) - a).square().sum(),
        *(Euclidean(4), origin + 3 * torch.randn(4, dtype=F64)),
        equality=lambda x: scales[:2] * (own(x)[0] - 0.6),
        inequality=lambda x: scales[2:] * (own(x).square().sum() - 1),
    )
    assert result.success, result
    close(own(result.x), torch.cat([tensor(0.6), 0.8 * a[1:] / 3]), 1e-8)


@slow
@over([m for m in MANIFOLDS if m.shape != () and m.dim > 1])
def test_a_level_set_on_every_manifold(manifold):
    """The constraint holds at the cost's only zero, and so must not keep the solve from that."""
    target = manifold.random_point(dtype=F64)
    wanted = torch.cat(invariants(manifold, target))
    normal, shift = torch.randn_like(wanted), 0.01 * torch.randn_like(wanted)

    def offset(x):
        return torch.cat(invariants(manifold, x)) - wanted

    result = minimize(
        lambda x: (offset(x) - shift).square().sum(),
        *(manifold, target),
        equality=lambda x: normal @ offset(x),
    )
    multiplier = result.multipliers.equality
    relaxed = minimize(
        lambda x: (offset(x) - shift).square().sum() + multiplier * (normal @ offset(x)),
        *(manifold, target),
    )
    assert result.success, result
    assert result.violation <= 1e-8
    close(offset(result.x), offset(relaxed.x), 1e-6)


IMPOSSIBLE = {
    "bounds": (Euclidean(2), None, lambda x: [x[0], 1 - x[0]], 0.5),
    "narrowly": (Euclidean(2), None, lambda x: [x[0], 2e-5 - x[0]], 1e-5),
    "off the sphere": (Sphere(3), lambda x: x[0] - 2, None, 1),
    "no real root": (Euclidean(2), lambda x: x @ x + 1, None, 1),
    "constant": (Sphere(3), lambda x: x @ x, None, 1),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n != "bounds")) for n in IMPOSSIBLE]
)
def test_an_impossible_problem(name):
    manifold, h, g, least = IMPOSSIBLE[name]
    result = minimize(
        lambda x: (x - 0.3).square().sum(), manifold, equality=h, inequality=g, dtype=F64
    )
    assert result.status == Status.INFEASIBLE
    assert not result.success
    assert result.violation.item() == pytest.approx(least, rel=1e-3)


def test_one_impossible_problem_leaves_the_rest_of_its_batch():
    heights = tensor(0.6, 2, math.nan, -1e-3)
    result = minimize(
        lambda x: x[..., 1],
        Sphere(3),
        Sphere(3).random_point(4, dtype=F64),
        equality=lambda x: x[..., 0] - heights,
    )
    assert result.status.tolist()[1:3] == [Status.INFEASIBLE, Status.NON_FINITE]
    assert result.success.tolist() == [True, False, False, True]
    close(result.cost[[0, 3]], -(1 - heights[[0, 3]] ** 2).sqrt(), 1e-9)


def test_a_start_on_a_plateau_of_the_violation():
    a = tensor(1, 2, 2) / 3
    result = minimize(lambda x: -((a @ x) ** 2), Sphere(3), -a, inequality=torch.neg)
    assert result.success
    close(result.x, a, 1e-8)


def test_the_feasible_component_wins():
    result = minimize(
        lambda q: -q.trace(), manopt.Orthogonal(2), equality=lambda q: q.det() + 1, dtype=F64
    )
    assert result.success
    close(result.x.det(), tensor(-1)[0])


@slow
def test_a_cusp_is_no_false_success():
    """Hock and Schittkowski's 13, whose solution (1, 0) has no multipliers."""
    result = minimize(
        lambda x: (x[0] - 2) ** 2 + x[1] ** 2,
        *(Euclidean(2), tensor(-2, -2)),
        inequality=lambda x: [x[1] - (1 - x[0]) ** 3, -x],
    )
    assert result.status != Status.INFEASIBLE
    close(result.x, tensor(1, 0), 1e-6 if result.success else 1e-2)


@slow
def test_an_unbounded_problem_fails():
    result = minimize(lambda x: x[0], Euclidean(2), tensor(0, 0), equality=lambda x: x[1] - 1)
    assert not result.success
    assert result.status != Status.INFEASIBLE


A = tensor(3, 4, 1)
ON_BALL = A / A.norm()


def from_a(x):
    return (x - A).square().sum()


def ball(x):
    return x @ x - 1


# The cost, the start, the inequality and the solution.
AWKWARD = {
    "endless bounds": (from_a, 0, lambda x: x - tensor(1, math.inf, 1e300), tensor(1, 4, 1)),
    "far start": (from_a, 1e8, ball, ON_BALL),
    "tiny ball": (from_a, 1, lambda x: x @ x - 1e-12, 1e-6 * ON_BALL),
    "pole outside": (lambda x: x.log().sum(), 1, lambda x: 0.01 - x, 0 * A + 0.01),
    "steep start": (lambda x: -x.sum(), 30, lambda x: x.exp().sum() - 3, 0 * A),
    "all is zero": (lambda x: -x.sum(), 1, lambda x: x.exp().sum() - 3, 0 * A),
    "writes into x": (from_a, 0, [lambda x: x.sub_(2), lambda x: x[2] - 0.5], tensor(2, 2, 0.5)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n != "endless bounds")) for n in AWKWARD]
)
def test_an_awkward_inequality(name):
    cost, start, g, solution = AWKWARD[name]
    result = minimize(cost, Euclidean(3), 0 * A + start, inequality=g)
    assert result.success, result
    assert result.violation <= 1e-8
    assert result.kkt_residual <= 1e-6
    close(result.x, solution, 1e-8)


@pytest.mark.parametrize(
    ("seed", "n", "power"), [(13, 5, 1), pytest.param(0, 120, 2, marks=slow)], ids=["SQP", "rounds"]
)
def test_a_tiny_ball_far_from_the_origin(seed, n, power):
    torch.manual_seed(seed)
    centre, c, start = (torch.randn(n, dtype=F64) for _ in range(3))

    def inside(x):
        return (x - centre).norm() ** power - 1e-6**power

    result = minimize(lambda x: -c @ x, Euclidean(n), start, inequality=inside)
    assert result.success, result
    close(result.x, centre + 1e-6 * c / c.norm(), 1e-10)


@pytest.mark.parametrize("linear", [True, False])
@pytest.mark.parametrize(("n", "far", "radius"), [(2, 1e3, 1e-8), (5, 1e3, 1e-6), (2, 1, 1e-10)])
def test_short_steps_around_a_tiny_ball_are_not_taken_for_rounding(n, far, radius, linear):
    torch.manual_seed(0)
    centre, c = far * torch.randn(n, dtype=F64), torch.randn(n, dtype=F64)

    def cost(x):
        return -c @ x if linear else (x - centre - c).square().sum()

    result = minimize(cost, Euclidean(n), 0 * c, inequality=lambda x: (x - centre).norm() - radius)
    assert result.success, result
    assert (result.x - centre - radius * c / c.norm()).norm() < radius / 10


@slow
def test_a_constraint_without_digits_is_not_impossible():
    result = minimize(from_a, Euclidean(3), 0 * A, equality=lambda x: (x @ x + 1e9) - 1e9 - 1.3)
    assert result.status == Status.ROUNDING_FLOOR
    assert 1e-9 < (result.x - 1.3**0.5 * ON_BALL).norm() <= 10 * result.error <= 1e-5


@slow
def test_a_start_at_the_maximum():
    result = minimize(lambda x: x[0], Euclidean(3), tensor(1, 0, 0), equality=ball)
    assert result.success
    close(result.x, tensor(-1, 0, 0), 1e-8)


@slow
@pytest.mark.parametrize("unit", [1e-3, 1, 1e4, 1e6, 1e8])
def test_a_linear_programme_from_zero(unit):
    a, b, gains = torch.rand(4, 7, dtype=F64), 1 + torch.rand(4, dtype=F64), torch.rand(7).double()
    theirs = scipy.optimize.linprog(-gains.numpy(), a.numpy(), b.numpy())
    ours = minimize(
        *(lambda x: -gains @ x / unit, Euclidean(7), torch.zeros_like(gains)),
        inequality=lambda x: [a @ x / unit - b, -x],
    )
    assert ours.success, ours
    assert ours.evaluations.cost < 1000
    close(ours.x / unit, torch.tensor(theirs.x), 1e-7)
    close(ours.multipliers.inequality[0], -torch.tensor(theirs.ineqlin.marginals), 1e-6)


@slow
def test_a_vertex_of_a_large_simplex():
    """Nearly all entries start at zero and end there."""
    a = torch.randn(5000, dtype=F64)
    result = minimize(
        *(lambda x: (x - a).square().sum(), Euclidean(5000), torch.zeros_like(a)),
        equality=lambda x: x.sum() - 1,
        inequality=torch.neg,
    )
    level = ((a.sort(descending=True).values.cumsum(0) - 1) / torch.arange(1, 5001)).max()
    assert result.success
    assert result.evaluations.cost < 2000
    close(result.x, (a - level).clamp_min(0), 1e-8)


@slow
def test_a_cost_that_writes_into_the_point():
    result = minimize(
        *(lambda x: x.sub_(A - 2).square().sum(), Euclidean(3), torch.zeros_like(A)),
        inequality=lambda x: x,
        grad="finite-differences",
        max_time=60,
    )
    close(result.x, tensor(0, 0, -1), 1e-6)


@slow
def test_lists_within_lists():
    g = [lambda x: [x[0] - 1, x[1] - 1], torch.neg]
    result = minimize(from_a, Euclidean(3), torch.zeros_like(A), inequality=g)
    (first, second), third = result.multipliers.inequality
    close([first, second, third], [*tensor(4, 6), 0 * A], 1e-7)


def test_a_point_that_cannot_move():
    x = tensor(1, -1)[:, None]
    result = minimize(lambda x: x[..., 0], Sphere(1), x, inequality=lambda x: x)
    assert result.status.tolist() == [Status.INFEASIBLE, Status.CONVERGED]


@slow
def test_gradients_at_a_vertex():
    total = tensor(2).requires_grad_()
    result = minimize(
        *(lambda x: -A @ x, Euclidean(3), torch.zeros_like(A)),
        equality=lambda x: x.sum() - total,
        inequality=lambda x: [-x, x - math.inf],
        differentiable=True,
    )
    close(torch.autograd.grad(result.x @ tensor(1, 2, 3), total)[0], tensor(2), 1e-8)


DERIVATIVES = {
    "grad": (
        lambda x: (x.numpy() - A.numpy()) @ (x.numpy() - A.numpy()),
        {"grad": lambda x: 2 * (x.numpy() - A.numpy())},
    ),
    "paired": (lambda x: ((x - A) @ (x - A), 2 * (x - A)), {"grad": True}),
    "hessp": (
        lambda x: (x - A) @ (x - A),
        {"hessp": lambda x, v: 2 * v, "method": "trust-regions"},
    ),
    "differences": (lambda x: (x - A) @ (x - A), {"grad": "finite-differences"}),
    "preconditioner": (lambda x: (x - A) @ (x - A), {"preconditioner": lambda x, v: v * A}),
    "gtol": (lambda x: (x - A) @ (x - A), {"gtol": 1e-9, "method": "gradient-descent"}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[slow] * (n != "grad")) for n in DERIVATIVES]
)
def test_the_users_derivatives(name):
    cost, options = DERIVATIVES[name]
    result = minimize(
        *(cost, Euclidean(3), torch.zeros_like(A)),
        equality=lambda x: x[2],
        inequality=lambda x: x @ x - 1,
        **options,
    )
    assert result.success
    close(result.x, tensor(0.6, 0.8, 0), 1e-7)
    close(list(result.multipliers), [*tensor(2, 4)], 1e-6)


def test_lists_of_constraints_on_a_product():
    result = minimize(
        lambda x: x["u"][0] + x["t"].square().sum(),
        Product({"u": Sphere(2), "t": Euclidean(2, 2)}),
        {"u": tensor(0.6, 0.8), "t": torch.zeros(2, 2, dtype=F64)},
        inequality=[lambda x: 1 - x["t"], lambda x: -x["u"][0]],
    )
    assert result.multipliers.equality is None
    close(result.multipliers.inequality, [torch.full((2, 2), 2.0, dtype=F64), tensor(1)[0]], 1e-7)
    assert "violation" in repr(result)
    close(pickle.loads(pickle.dumps(result)).multipliers.inequality, result.multipliers.inequality)


def test_an_interrupted_solve_has_its_multipliers():
    def interrupt(i, x, entry):
        if i == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        solve_numbered(7, callback=interrupt)
    limited = solve_numbered(7, max_iterations=4)
    assert limited.status == Status.MAX_ITERATIONS
    close(caught.value.result.multipliers.equality, limited.multipliers.equality, 0)
    close(limited.history.cost[-1], PROBLEMS[7].functions()[0](limited.x))


def capped(a, height, radius, manifold=Sphere(3), **options):  # noqa: B008
    """The nearest unit vector to `a` with one entry given, another bounded and a third slack."""
    return minimize(
        lambda x: (x - a).square().sum(-1),
        *(manifold, manifold.project(a.detach())),
        equality=lambda x: x[..., 0] - height,
        inequality=lambda x: [x[..., 1] ** 2 - radius**2, x[..., 2] - 5],
        differentiable=True,
        **options,
    )


def test_gradients_through_the_solution():
    a = torch.tensor([[1, 2, 1, 0.5], [1, 0.1, 2, 1]], dtype=F64, requires_grad=True)
    height, radius = (tensor(v).requires_grad_() for v in (0.3, 0.4))
    result = capped(a, height, radius, Sphere(4))
    free = (1 - height**2).sqrt() * a[:, 1:] / a[:, 1:].norm(dim=1, keepdim=True)
    second = free[:, :1].clamp_max(radius)
    rest = (1 - height**2 - second**2).sqrt() * a[:, 2:] / a[:, 2:].norm(dim=1, keepdim=True)
    exact = torch.cat([height.expand(2, 1), second, rest], 1)
    close(result.x, exact, 1e-10)
    weights = torch.randn(2, 4, dtype=F64)
    for ours, theirs in (
        (weights * result.x, weights * exact),
        (result.cost, (exact - a).square()),
    ):
        both = [
            torch.autograd.grad(b.sum(), (a, height, radius), None, True) for b in (ours, theirs)
        ]
        close(*both, 1e-8)


@slow
@pytest.mark.parametrize(
    ("inequality", "why"),
    [(lambda x: x[0] - 1, "no multiplier"), (lambda x: [x[0], 2 * x[0]], "redundant")],
)
def test_no_gradient_at_an_irregular_solution(inequality, why):
    a = tensor(1, 2).requires_grad_()
    with pytest.warns(UserWarning, match=why):
        result = minimize(
            lambda x: (x - a).square().sum(),
            Euclidean(2),
            inequality=inequality,
            differentiable=True,
        )
    with pytest.raises(RuntimeError, match=why):
        result.x.sum().backward()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"equality": 0.0}, TypeError, "equality must be a function"),
        ({"inequality": {"type": "ineq"}}, TypeError, "inequality must be a function"),
        ({"inequality": lambda x: x >= 0}, TypeError, "a - b"),
        ({"equality": lambda x: x.sum()}, ValueError, "begin with the shape"),
        ({"equality": lambda x: x.detach()}, ValueError, "does not depend on x"),
        ({"equality": lambda x: x.numpy()}, ValueError, "NumPy"),
        ({"equality": lambda x: x - x.mean(0)}, ValueError, "own point alone"),
        ({"equality": torch.neg, "method": "nelder-mead"}, ValueError, "takes no equality="),
    ],
)
def test_bad_constraints(options, error, text):
    with pytest.raises(error, match=text):
        minimize(lambda x: x.square().sum(-1), Euclidean(3), torch.randn(2, 3), **options)


@slow
def test_the_multiplier_of_a_small_cap_in_float32():
    """The constraint is nearly level along the sphere, so its rounding comes from across it."""
    sphere, height = Sphere(10), 0.9999
    centre, start, a = sphere.random_point(3, 8, dtype=torch.float32)
    result = minimize(
        lambda x: -(a * x).sum(-1),
        sphere,
        start,
        inequality=lambda x: height - (centre * x).sum(-1),
    )
    along = (a * centre).sum(-1)
    exact = (1 - along**2).sqrt() * height / math.sqrt(1 - height**2) - along
    assert result.success.all()
    assert (result.multipliers.inequality / exact - 1).abs().max() < 0.03


def test_projections_on_many_bounds_take_few_products(monkeypatch):
    calls, times = [], _normals.Jacobian.times
    monkeypatch.setattr(_normals.Jacobian, "times", lambda *a: calls.append(1) or times(*a))
    target = torch.randn(600, dtype=F64)
    start = torch.full_like(target, 600**-0.5)
    result = minimize(lambda x: -target @ x, manopt.Sphere(600), start, inequality=torch.neg)
    assert result.success
    assert (result.x - target.relu() / target.relu().norm()).norm() < 1e-8
    assert 0 < len(calls) < 250


@pytest.mark.parametrize("n", [2, 5])
def test_a_vertex_of_the_simplex_on_positive(n, dtype):
    target = torch.linspace(2, -1, n, dtype=dtype) ** 3
    result = minimize(
        lambda x: (x - target).square().sum(),
        *(manopt.Positive(n), torch.full_like(target, 1 / n)),
        equality=lambda x: x.sum() - 1,
    )
    assert result.success
    assert (result.x - torch.eye(n)[0]).norm() < 1e-5
