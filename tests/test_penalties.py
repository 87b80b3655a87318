"""`minimize(..., penalty=)`, against closed forms, other solvers and the KKT conditions."""

import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.optimize
import torch
from penalised_optima import KINDS, Largest, groups, soft, solve_known, sparse
from support import F64, MANIFOLDS, Cylinder, each, leaves

import manopt
from manopt import Euclidean, Grassmann, Product, Sphere, Status, Stiefel, minimize
from manopt.manifolds.product import leaves_of
from manopt.penalties import L1, GroupL1

slow = pytest.mark.slow
NON_NEGATIVE = (lambda x: torch.where((x >= 0).all(-1), 0.0, math.inf), lambda x, t: x.clamp_min(0))


def unit(x, axis=-1):
    return x / x.norm(dim=axis, keepdim=True)


def agrees(x, exact, atol=1e-9):
    """With the very same zeros."""
    torch.testing.assert_close(x, exact, atol=atol, rtol=0)
    assert torch.equal(x == 0, exact == 0)


def regression(m=30, n=8):
    A, b = torch.randn(m, n, dtype=F64), torch.randn(m, dtype=F64)
    return A, b, lambda x: (x @ A.T - b).square().sum(-1) / 2, torch.zeros(n, dtype=F64)


def pca(n, p, m=20, dtype=F64):
    A = unit(torch.randn(m, n, dtype=F64), 0).to(dtype)
    start = torch.linalg.svd(A, full_matrices=False).Vh[:p].T.contiguous()
    return lambda X: -(A @ X).square().sum((-2, -1)), start


def kkt_error(M, cost, x, weight):
    """The least tangent part of the gradient plus a subgradient of L1, by bounded least squares."""
    egrad = torch.func.grad(cost)(x).flatten()
    P = M.to_tangent(x, torch.eye(x.numel(), dtype=F64).view(-1, *x.shape)).flatten(1)
    zero, b = x.flatten() == 0, P @ (egrad + weight * x.sign().flatten())
    if not zero.any():
        return b.norm()
    fit = scipy.optimize.lsq_linear(P[:, zero], -b, (-weight, weight), method="bvls", tol=1e-14)
    return np.linalg.norm(fit.fun)


def orthonormal(X):
    error = X.mH @ X - torch.eye(X.shape[-1], dtype=X.dtype, device=X.device)
    return error.abs().max() < 50 * torch.finfo(X.dtype).eps


# Independent answers.


def test_a_linear_cost_on_the_sphere_gives_the_thresholded_vector(device, dtype):
    c = torch.randn(3, 8, dtype=dtype, device=device)
    weight = torch.tensor([[0.1], [0.5], [0.8]])
    result = minimize(lambda x: -(c * x).sum(-1), Sphere(8), unit(c.flip(1)), penalty=L1(weight))
    assert result.success.all()
    assert result.x.device == c.device
    agrees(result.x, unit(soft(c, weight.to(c))), 1e-9 if dtype == F64 else 1e-5)
    torch.testing.assert_close(result.cost, -soft(c, weight.to(c)).norm(dim=-1))


@pytest.mark.parametrize("M", [Sphere(6, field="complex"), manopt.Oblique(6, 2)], ids=repr)
def test_the_same_holds_for_complex_entries_and_for_each_column(M):
    c = 3 * M.random_point(dtype=F64)
    result = minimize(lambda x: -(c.conj() * x).real.sum(), M, c / 3, penalty=L1(0.8))
    assert result.success
    agrees(result.x, unit(soft(c, 0.8), 0))


def test_the_lasso_is_scikit_learns_and_a_fixed_point_of_thresholding():
    linear_model = pytest.importorskip("sklearn.linear_model")
    A, b, cost, zeros = regression()
    result = minimize(cost, Euclidean(8), zeros, penalty=L1(3.0))
    theirs = linear_model.Lasso(3 / 30, fit_intercept=False, tol=1e-14).fit(A, b).coef_
    x = result.x
    assert result.success
    assert (x == 0).any()
    assert result.grad_norm < 1e-9
    agrees(x, torch.tensor(theirs))
    agrees(x, soft(x - A.T @ (A @ x - b), 3.0))
    assert result.cost == result.history.cost[-1] == pytest.approx(cost(x) + 3 * x.abs().sum())


@pytest.mark.parametrize("axis", [-1, 0])
def test_groups_are_thresholded_along_their_axis(axis, device):
    c = torch.randn(2, 4, 4, dtype=F64, device=device)
    weight = torch.tensor([0.0, 1, 2, 9], dtype=F64)
    result = minimize(
        lambda x: (x - c).square().sum((1, 2)) / 2,
        Euclidean(4, 4),
        c,
        penalty=GroupL1(weight, axis),
    )
    along = -1 if axis == -1 else -2
    lengths = soft(c.norm(dim=along), weight.to(c))
    agrees(result.x, unit(c, along) * lengths.unsqueeze(along))
    agrees(result.x, GroupL1(weight, along).prox(c, 1.0))


def test_sparse_pca_meets_the_kkt_conditions(either_path):
    cost, start = pca(10, 3)
    result = minimize(cost, Stiefel(10, 3), start, penalty=L1(0.4))
    assert result.success
    assert orthonormal(result.x)
    assert (result.x == 0).sum() > 8
    assert kkt_error(Stiefel(10, 3), cost, result.x, 0.4) < 1e-9


@slow
@pytest.mark.parametrize("seed", range(12))
def test_so_it_does_where_columns_barely_overlap(seed):
    torch.manual_seed(seed)
    (cost, start), weight = pca(24, 5), 0.3 + seed / 12
    result = minimize(cost, Stiefel(24, 5), start, penalty=L1(weight))
    assert result.success
    assert orthonormal(result.x)
    assert result.x[result.x != 0].abs().min() > 1e-9
    assert kkt_error(Stiefel(24, 5), cost, result.x, weight) < 1e-8


@slow
def test_slsqp_on_the_split_form_ends_at_the_same_point():
    cost, start = pca(8, 1)
    result = minimize(cost, Stiefel(8, 1), start, penalty=L1(0.5))
    theirs = scipy.optimize.minimize(
        lambda u: cost(torch.tensor(u[:8] - u[8:]).view(8, 1)).item() + 0.5 * u.sum(),
        torch.cat([start, -start]).clamp_min(0).flatten(),
        method="SLSQP",
        bounds=[(0, None)] * 16,
        constraints={"type": "eq", "fun": lambda u: ((u[:8] - u[8:]) ** 2).sum() - 1},
        options={"ftol": 1e-14, "maxiter": 1000},
    )
    assert result.cost.item() == pytest.approx(theirs.fun, abs=1e-9)
    np.testing.assert_allclose(result.x.flatten(), theirs.x[:8] - theirs.x[8:], atol=1e-5)


@slow
@pytest.mark.parametrize("M", MANIFOLDS, ids=repr)
def test_every_manifold_is_solved_or_refused_with_a_reason(M, dtype):
    start = M.random_point(dtype=dtype)
    target = each(torch.randn_like, start)

    def cost(x):
        pairs = zip(leaves(x), leaves(target), strict=True)
        return sum(((a - b) * (a - b).conj()).real.sum() for a, b in pairs)

    if not all(leaf._ambient_metric and not leaf._quotient for _, leaf in leaves_of(M)):
        with pytest.raises(ValueError, match=r"quotient|metric"):
            minimize(cost, M, start, penalty=L1(0.8))
        return
    result = minimize(cost, M, start, penalty=L1(0.8))
    assert result.success
    assert M.contains(result.x)
    assert result.grad_norm < (1e-7 if dtype == F64 else 1e-3)
    if dtype == F64 and not isinstance(M, Product) and not start.is_complex() and M.shape:
        assert kkt_error(M, cost, result.x, 0.8) < 1e-8


def test_a_manifold_of_the_users_own():
    target = torch.tensor([3.0, 0.3, 2.0], dtype=F64)
    result = minimize(lambda x: (x - target).square().sum(), Cylinder(), penalty=L1(1.0))
    assert result.success
    agrees(result.x, torch.tensor([2, 0, 1.5], dtype=F64))


@pytest.mark.parametrize("weights", [None, {"u": 1, "v": 30, "w": 0.1}])
def test_each_factor_of_a_product_has_its_own_penalty(weights):
    M = Product({"u": Sphere(5), "v": Euclidean(5), "w": Euclidean(5)}, weights)
    c = torch.tensor([2, -1, 0.3, 0.1, -0.7], dtype=F64)

    def cost(x):
        return -c @ x["u"] + ((x["v"] - c).square() + 1e6 * (x["w"] - c).square()).sum() / 2

    result = minimize(cost, M, penalty={"u": L1(0.5), "v": NON_NEGATIVE})
    assert result.success
    for key, exact in {"u": unit(soft(c, 0.5)), "v": c.clamp_min(0), "w": c}.items():
        agrees(result.x[key], exact)


@slow
def test_whole_rows_vanish_on_grassmann_as_on_stiefel():
    cost, start = pca(12, 2)
    a, b = (minimize(cost, M(12, 2), start, penalty=GroupL1(1.2)) for M in (Grassmann, Stiefel))
    assert a.success
    assert b.success
    assert (a.x == 0).all(-1).any()
    assert orthonormal(a.x)
    agrees(a.x @ a.x.T, b.x @ b.x.T, 1e-8)


@slow
def test_the_graphical_lasso_works_as_the_error_on_spd_advises():
    covariance = pytest.importorskip("sklearn.covariance")
    C, eye = torch.randn(6, 30, dtype=F64).cov(), torch.eye(6, dtype=F64)

    def cost(P):
        L, failed = torch.linalg.cholesky_ex(P)
        return math.inf if failed else (P * C).sum() - 2 * L.diagonal().log().sum()

    with pytest.raises(ValueError, match="use Symmetric"):
        minimize(cost, manopt.SPD(6), eye, penalty=L1(0.1))
    result = minimize(cost, manopt.Symmetric(6), eye, penalty=L1(0.1 * (1 - eye)))
    theirs = covariance.graphical_lasso(C.numpy(), 0.1, tol=1e-10, enet_tol=1e-12)[1]
    assert result.success
    agrees(result.x, torch.tensor(theirs), 1e-7)


# A penalty of the user's own.


def test_an_object_and_a_pair_in_numpy_agree_with_l1(dtype):
    c = torch.tensor([2, -1, 0.3, 0.1, -0.7], dtype=dtype)
    own = SimpleNamespace(value=lambda x: x.abs().sum() / 2, prox=lambda x, t: soft(x, t / 2))
    pair = (
        lambda x: np.abs(x.numpy()).sum() / 2,
        lambda x, t: x.numpy() - x.numpy().clip(-t.item() / 2, t.item() / 2),
    )
    for penalty in (own, pair):
        result = minimize(lambda x: -c @ x, Sphere(5), unit(c), penalty=penalty)
        assert result.success
        agrees(result.x, unit(soft(c, 0.5)), 1e-9 if dtype == F64 else 1e-5)


def test_a_constraint_as_a_penalty_starts_from_outside(device):
    c = torch.randn(3, 6, dtype=F64, device=device)
    start = unit(torch.stack([c[1], -c[1].abs(), c[2].abs()]))
    result = minimize(lambda x: -(c * x).sum(-1), Sphere(6), start, penalty=NON_NEGATIVE)
    assert result.success.all()
    agrees(result.x, unit(c.clamp_min(0)))


@pytest.mark.parametrize("seed", [2, *(pytest.param(i, marks=slow) for i in range(3, 9))])
def test_an_exact_fit_leaves_entries_at_a_bound_that_nothing_holds(seed):
    torch.manual_seed(seed)
    A, best = torch.randn(30, 12, dtype=F64), torch.randn(12, dtype=F64).clamp_min(0)
    b = A @ best
    result = minimize(
        lambda x: (A @ x - b).square().sum(),
        Euclidean(12),
        0 * best,
        penalty=NON_NEGATIVE,
        max_iterations=50,
    )
    assert result.success
    assert (result.x - best).norm() <= min(1e-9, 10 * result.error)


# Invariance.


@pytest.mark.parametrize(
    ("scale", "offset", "spread"),
    [(1e-20, 0, 0), (1e20, 1e33, 0), pytest.param(1, 0, 4, marks=slow)],
)
def test_scales_offsets_units_and_order_do_not_matter(scale, offset, spread):
    _, _, cost, zeros = regression()
    units, order = torch.logspace(-spread, spread, 8, dtype=F64), torch.randperm(8)
    plain = minimize(cost, Euclidean(8), zeros, penalty=L1(3.0))
    result = minimize(
        lambda x: scale * cost((x * units)[order]) + offset,
        Euclidean(8),
        zeros,
        penalty=L1(3 * scale * units),
    )
    assert result.success
    agrees((result.x * units)[order], plain.x)


@slow
def test_a_batch_agrees_with_its_problems_alone():
    (cost, start), M = pca(10, 2), Stiefel(10, 2)
    weights = torch.tensor([0.1, 0.4, 0.7, 5.0], dtype=F64)
    batch = minimize(cost, M, start.expand(4, -1, -1), penalty=L1(weights.view(4, 1, 1)))
    assert batch.success.all()
    for x, weight in zip(batch.x, weights, strict=True):
        agrees(x, minimize(lambda X: 1e9 * cost(X), M, start, penalty=L1(1e9 * weight)).x, 1e-8)


def test_one_problem_that_is_not_finite_leaves_the_others_alone():
    c = torch.tensor([[2, -1, 0.3], [math.nan, 0, 1]], dtype=F64)
    result = minimize(lambda x: -(c * x).sum(-1), Sphere(3), penalty=L1(0.5))
    assert result.status.tolist() == [Status.CONVERGED, Status.NON_FINITE]
    agrees(result.x[0], unit(soft(c[0], 0.5)))


# Verdicts and limits.


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize(
    ("dtype", "rows", "condition", "tol"),
    [
        (F64, 3, 1e3, 1e-3),
        pytest.param(torch.float32, 4, 1e2, None, marks=slow),
        pytest.param(F64, 8, 1e8, None, marks=slow),
        pytest.param(F64, 50, 1e2, None, marks=slow),
    ],
)
def test_the_error_is_near_the_true_distance(kind, dtype, rows, condition, tol):
    result, distance = solve_known(0, kind, dtype, rows, condition, tol=tol)
    assert result.success
    assert distance <= 10 * result.error
    assert result.error <= 100 * distance.clamp_min(torch.finfo(dtype).eps)


@pytest.mark.parametrize("kind", [sparse, groups])
def test_so_it_is_on_a_curved_manifold_and_after_gtol(kind):
    result, distance = solve_known(1, kind, unit_columns=True, gtol=1e-2)
    assert result.success
    assert distance / 10 <= result.error <= 100 * distance


@pytest.mark.parametrize(("m", "n", "most"), [(100, 20, 1), (20, 40, 1), (1000, 600, 25)])
def test_a_lasso_ends_with_an_early_newton_step(m, n, most, device):
    A, b = (a.to(device) for a in regression(m, n)[:2])
    weights = (A.T @ b).abs().max() * torch.tensor([[0.6], [0.7], [2.0]], device=device)
    result = minimize(
        lambda x: (x @ A.T - b).square().sum(-1) / 2,
        Euclidean(n),
        A.new_zeros(3, n),
        penalty=L1(weights),
    )
    assert result.success.all()
    assert result.iterations.max() <= most
    agrees(result.x, soft(result.x - (result.x @ A.T - b) @ A, weights))


@pytest.mark.parametrize("start", [0.0, 1.95, 5.0])
def test_a_detached_term_is_named(start, dtype):
    def cost(x):
        return ((x - 2) ** 2 + x.detach() ** 2 / 2).sum()

    result = minimize(cost, Euclidean(1), torch.tensor([start], dtype=dtype), penalty=L1(0.1))
    assert not result.success
    assert "gradient is not the derivative" in result.message


def test_a_stationary_start_that_is_no_minimum_is_left():
    start = torch.full((4,), 0.5, dtype=F64)
    result = minimize(lambda x: 0 * x.sum(), Sphere(4), start, penalty=L1(1.0))
    assert result.success
    assert result.cost == pytest.approx(1)
    assert (result.x == 0).sum() == 3
    assert result.grad_norm < 1e-12


@slow
def test_a_saddle_at_the_origin_is_left(dtype):
    zeros = torch.zeros(3, dtype=dtype)
    result = minimize(lambda x: (x**4 - x**2).sum(), Euclidean(3), zeros, penalty=L1(0))
    assert result.success
    assert result.cost == pytest.approx(-3 / 4)


@slow
@pytest.mark.parametrize("scale", [1e-8, 1, 1e4])
def test_a_non_negative_factorisation_leaves_zero(scale, dtype):
    Y = scale * torch.outer(torch.rand(5, dtype=dtype), torch.rand(4, dtype=dtype))
    result = minimize(
        lambda x: (torch.outer(*x) - Y).square().sum(),
        Product([Euclidean(5), Euclidean(4)]),
        (Y.new_zeros(5), Y.new_zeros(4)),
        penalty=(NON_NEGATIVE, NON_NEGATIVE),
    )
    assert result.success
    torch.testing.assert_close(torch.outer(*result.x) / scale, Y / scale)


@slow
def test_a_saddle_whose_way_out_has_one_side_is_left(device, dtype):
    c = torch.tensor([2, -1, 0.3, 0.1, -0.7], dtype=dtype, device=device)
    corners = torch.eye(5, dtype=dtype, device=device)
    result = minimize(lambda x: -x.square() @ c, Sphere(5), corners, penalty=NON_NEGATIVE)
    assert result.success.all()
    torch.testing.assert_close(result.x, corners[0].expand(5, 5))


@slow
def test_a_slight_slope_beside_a_steep_one_is_no_rounding_floor():
    # One variance of these data is 1e5, and the next 172.
    data = pytest.importorskip("sklearn.datasets").load_wine().data
    C, M = torch.tensor(data).T.cov(), Stiefel(13, 4)

    def solve(x0):
        return minimize(lambda X: -(X * (C.to(X) @ X)).sum(), M, x0, penalty=L1(2.0))

    rough = solve(torch.linalg.eigh(C)[1][:, -4:].float() @ Stiefel(4, 4).random_point())
    assert rough.success
    agrees(rough.x.double(), solve(M.project(rough.x.double())).x, 1e-3)


@slow
def test_a_free_entry_that_runs_away_is_no_success(dtype):
    start, penalty = torch.ones(2, dtype=dtype), L1([1e-3, 0])
    result = minimize(
        lambda x: (-x).exp().sum(), Euclidean(2), start, penalty=penalty, max_iterations=1500
    )
    assert not result.success


@slow
def test_nor_is_one_that_separates_the_classes(dtype):
    A = torch.randn(40, 3, dtype=dtype)
    A = A * A[:, :1].sign()

    def cost(x):
        return torch.nn.functional.softplus(-A @ x[:3]).sum() + (x[3] - 2) ** 2

    assert not minimize(cost, Euclidean(4), A.new_zeros(4), penalty=L1([0, 1, 1, 1])).success


@slow
def test_a_wrong_gradient_and_an_unbounded_cost_are_no_success():
    A, b, cost, zeros = regression()
    M, penalty = Euclidean(8), L1(1.0)
    for factor, status in ((1, Status.CONVERGED), (-1, Status.STALLED)):
        grad = lambda x, factor=factor: factor * A.T @ (A @ x - b)  # noqa: E731
        assert minimize(cost, M, zeros, grad=grad, penalty=penalty).status == status
    for unbounded in (lambda x: -x @ x, lambda x: -3 * x.sum()):
        assert not minimize(unbounded, M, zeros + 3, penalty=penalty).success


@slow
def test_derivatives_may_be_given_or_differenced():
    c, start = torch.tensor([2, -1, 0.3], dtype=F64), unit(torch.ones(3, dtype=F64))
    for given in (
        {"grad": "finite-differences"},
        {"grad": lambda x: -c, "hessp": lambda x, v: 0 * v},
    ):
        result = minimize(lambda x: -c @ x, Sphere(3), start, penalty=L1(0.5), **given)
        assert result.success
        agrees(result.x, unit(soft(c, 0.5)), 1e-8)


def test_every_iterate_is_sparse_and_on_the_manifold(dtype):
    (cost, start), seen = pca(10, 3, dtype=dtype), []
    result = minimize(
        cost,
        Stiefel(10, 3),
        start,
        penalty=L1(0.6),
        max_iterations=5,
        callback=lambda i, x, entry: seen.append((x, entry.cost)),
    )
    assert result.status == Status.MAX_ITERATIONS
    assert torch.equal(result.x, seen[-1][0])
    for x, total in seen:
        assert orthonormal(x)
        assert (x == 0).any()
        torch.testing.assert_close(total, cost(x) + L1(0.6).value(x))


def test_gtol_bounds_the_distance_from_stationarity():
    cost, start = pca(10, 2)
    result = minimize(cost, Stiefel(10, 2), start, penalty=L1(0.4), gtol=0.05)
    assert result.success
    assert kkt_error(Stiefel(10, 2), cost, result.x, 0.4) <= result.grad_norm <= 0.05


@slow
def test_large_sparse_pca_makes_nothing_of_size_n_by_n():
    # Ten noisy components of 40 variables each.
    truth = torch.eye(50, 10, dtype=F64).repeat_interleave(40, 0)
    scores = torch.linalg.qr(torch.randn(50, 10, dtype=F64)).Q * torch.linspace(1, 2, 10)
    A = scores @ truth.T + 0.01 * torch.randn(50, 2000, dtype=F64)
    start = torch.linalg.svd(A, full_matrices=False).Vh[:10].T
    with Largest() as largest:
        result = minimize(
            lambda X: -(A @ X).square().sum(), Stiefel(2000, 10), start, penalty=L1(4.0)
        )
    assert result.success
    assert result.iterations < 500
    assert orthonormal(result.x)
    assert largest.entries <= 2000**2 / 4  # Lanczos keeps a few dozen points.
    assert (result.x[400:] == 0).all()
    assert (result.x[:400] != 0).any(-1).all()


# Wrong calls.


@slow
def test_gradients_flow_as_the_error_on_differentiable_advises():
    c = torch.tensor([2, -1, 0.3, 0.1, -0.7], dtype=F64, requires_grad=True)
    start = minimize(lambda x: -c @ x, Sphere(5), penalty=L1(0.5)).x
    result = minimize(
        lambda x: -c @ x + 0.5 * x[start != 0].abs().sum(),
        Sphere(5),
        start,
        equality=lambda x: x[start == 0],
        differentiable=True,
    )
    ours, exact = (torch.autograd.grad(x.sum(), c) for x in (result.x, unit(soft(c, 0.5))))
    torch.testing.assert_close(ours, exact)


def l1(x):
    return x.abs().sum()


@pytest.mark.parametrize(
    ("given", "error", "text"),
    [
        ({"method": "cg"}, ValueError, "takes no penalty"),
        ({"method": "proximal-gradient", "penalty": None}, ValueError, "needs a penalty"),
        ({"memory": 3}, TypeError, "no option"),
        ({"differentiable": True}, ValueError, "differentiable="),
        ({"inequality": lambda x: -x}, ValueError, "into the penalty"),
        ({"preconditioner": lambda x, v: v}, ValueError, "preconditioner="),
        ({"penalty": 0.1}, TypeError, "value.x. and prox"),
        ({"penalty": L1}, TypeError, "value.x. and prox"),
        ({"penalty": [L1(1), GroupL1(1)]}, TypeError, "sum of penalties"),
        ({"penalty": (soft, l1)}, TypeError, "in that order"),
        ({"penalty": L1(torch.ones(4))}, ValueError, r"broadcast to the shape \(4, 2\)"),
        ({"penalty": GroupL1(1, axis=2)}, ValueError, "a point has 2 axes"),
        ({"penalty": (torch.abs, soft)}, ValueError, "one value for each problem"),
        ({"penalty": (l1, lambda x, t: x[0])}, ValueError, "must be like x"),
        ({"penalty": (l1, lambda x, t: x * math.nan)}, ValueError, "must be finite"),
        ({"penalty": (l1, lambda x, t: soft(x, t / 2))}, ValueError, "disagree"),
        ({"penalty": (l1, lambda x, t: soft(x, 1))}, ValueError, "disagree"),
        (
            {"penalty": (lambda x: math.inf if x.min() < 1 else 0, lambda x, t: x.clamp_min(1))},
            ValueError,
            "inf at the start",
        ),
        ({"manifold": Grassmann(4, 2)}, ValueError, "same point for every orthogonal Q"),
        ({"manifold": Grassmann(4, 2), "penalty": GroupL1(1, 0)}, ValueError, "quotient"),
        ({"manifold": manopt.FixedRank(4, 3, 2)}, ValueError, "quotient"),
        ({"manifold": Stiefel(4, 2, metric="canonical")}, ValueError, "default metric"),
        ({"manifold": Product([Sphere(2)] * 2), "penalty": (l1, soft)}, TypeError, "each of the 2"),
    ],
)
def test_a_wrong_call_says_what_to_do(given, error, text):
    arguments = {"manifold": Stiefel(4, 2), "penalty": L1(0.1), "dtype": F64, **given}
    with pytest.raises(error, match=text):
        minimize(lambda x: leaves(x)[0].sum(), **arguments)


@pytest.mark.parametrize("mask", [np.array([True, False]), torch.tensor([True, False])])
def test_a_mask_is_a_weight(mask):
    assert L1(mask).value(torch.tensor([-2.0, 3])) == 2


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf, torch.tensor([1.0, -1])])
def test_a_weight_is_finite_and_not_negative(weight):
    with pytest.raises(ValueError, match="weight"):
        L1(weight)


@slow
@pytest.mark.parametrize(("rows", "dtype", "atol"), [(4, F64, 1e-8), (10, torch.float32, 1e-2)])
def test_a_lasso_on_uncentred_data(rows, dtype, atol):
    """The intercept makes a valley, along which Newton's step passes many kinks."""
    features, b = torch.randn(rows, 7, dtype=F64), torch.randn(rows, dtype=F64)
    centred = features - features.mean(0)
    weight = 0.1 * (centred.T @ b).abs().max()
    exact = torch.zeros(7, dtype=F64)
    for _ in range(1000):  # Coordinate descent, with the intercept eliminated.
        for j, column in enumerate(centred.T):
            square = column @ column
            exact[j] = soft(exact[j] + column @ (b - centred @ exact) / square, weight / square)
    A = torch.cat([torch.ones(rows, 1), features + 30], 1).to(dtype)
    b = (b + (1e4 if dtype == F64 else 100)).to(dtype)
    result = minimize(
        lambda x: (A @ x - b).square().sum() / 2,
        Euclidean(8),
        torch.full((8,), 100, dtype=dtype),
        penalty=L1(weight * (torch.arange(8) > 0)),
        max_iterations=500,
    )
    assert result.success
    agrees(result.x[1:].double(), exact, atol)


def test_an_old_pickle_of_the_method_solves():
    old = (
        b"cmanopt.solvers.nonsmooth.proximal_gradient\nProximalGradient\n)\x81}Vstopping\n"
        b"cmanopt.solvers.nonsmooth.proximal_test\nProximalTest\n)\x81sb."
    )
    c, method = torch.tensor([2, -1, 0.3], dtype=F64), pickle.loads(old)
    result = minimize(lambda x: -c @ x, Sphere(3), unit(c), penalty=L1(0.5), method=method)
    agrees(result.x, unit(soft(c, 0.5)))
