"""Problems with known answers on each family, the options' errors, and the manual's table."""

import re
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch
from support import F64, MANIFOLDS, MASS, METRICS, PLANES, close, has, noise, over, parts

import manopt
from manopt import SPD, FixedRank, Grassmann, Sphere, Stiefel, minimize
from manopt.optim import RiemannianAdam

smooth = pytest.mark.parametrize("method", ["lbfgs", "cg", "trust-regions"])


def symmetric(n):
    a = torch.randn(n, n, dtype=F64)
    return a + a.T


def test_the_manuals_table_of_operations_is_true():
    page = (Path(__file__).parents[1] / "docs" / "manifolds.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+\(.*\))` \|.*\|((?: (?:yes|no) \|){4})$", page, re.MULTILINE)
    listed = set()
    for call, cells in rows:
        manifold = eval(
            call,
            {
                **vars(manopt),
                "n": 5,
                "m": 6,
                "p": 2,
                "rank": 2,
                "k1": 1,
                "k2": 3,
                "landmarks": 5,
                "dim": 3,
                "shape": (3, 3),
                "ranks": (2, 2),
                "B": MASS,
                "U": PLANES,
            },
        )
        found = [has(manifold, name) for name in ("exp", "log", "parallel_transport")]
        found.append(hasattr(manifold, "compose"))
        assert found == [cell == "yes" for cell in re.findall(r"\w+", cells)], call
        listed.add(type(manifold).__name__)
    assert listed == set(manopt.manifolds.__all__) - {
        "Curvature",
        "Manifold",
        "Product",
        "from_geoopt",
    }


@over([m for m in MANIFOLDS if not isinstance(m, (manopt.Product, manopt.Euclidean))])
def test_the_optimizer_takes_the_steppers_steps(manifold):
    x = manifold.random_point(3, dtype=F64)
    weights = [torch.nn.Parameter(point.clone()) for point in x]
    optimizer, state = RiemannianAdam([{"params": weights, "manifold": manifold}], 0.05), None
    stepper = manopt.Adam(
        manifold, second_moment="element" if manifold._ambient_metric else "point"
    )
    for _ in range(3):
        grads = noise(x)
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        optimizer.step()
        x, state = stepper.step(0.05, x, grads, state)
    close(torch.stack(weights), x, 1e-11)


@over([m for m in MANIFOLDS if hasattr(m, "compose")])
def test_groups_obey_their_laws(manifold):
    x, y, z = manifold.random_point(3, dtype=F64)
    e, times = manifold.identity(dtype=F64), manifold.compose
    close(times(times(x, y), z), times(x, times(y, z)))
    close(times(e, x), x)
    close(times(x, manifold.inverse(x)), e)
    assert manifold.contains(torch.stack([e, times(x, y), manifold.inverse(x)])).all()
    square = times(x, x)  # Never a reflection, and so it has a logarithm.
    half = manifold.group_exp(manifold.group_log(square) / 2)
    close(times(half, half), square)


def test_rigid_motions_compose_as_matrices():
    group = manopt.SpecialEuclidean(3)
    x, y = group.random_point(2, dtype=F64)
    close(group.compose(x, y), x @ y)
    close(group.inverse(x), x.inverse())


@smooth
def test_rigid_registration_far_from_the_origin(method):
    group = manopt.SpecialEuclidean(3)
    truth, cloud = group.random_point(dtype=F64), torch.randn(4, 30, dtype=F64)
    truth[:3, 3], cloud[3] = 1e3, 1
    result = minimize(lambda x: ((x - truth) @ cloud).square().sum(), group, method=method)
    close(result.x, truth, 1e-6)


@smooth
@pytest.mark.parametrize("kind", [Stiefel, Grassmann])
def test_generalized_eigenvalues(kind, method):
    a = symmetric(5)
    result = minimize(lambda x: (x * (a @ x)).sum(), kind(5, 2, B=MASS.numpy()), method=method)
    close(result.x.T @ MASS @ result.x, torch.eye(2, dtype=F64))
    assert result.cost.item() == pytest.approx(scipy.linalg.eigvalsh(a, MASS)[:2].sum(), abs=1e-11)


@pytest.mark.parametrize("complement", [False, True])
def test_the_least_eigenvalue_within_a_subspace(complement):
    a, sphere = symmetric(5), Sphere(5, radius=3, subspace=PLANES, complement=complement)
    basis = scipy.linalg.null_space(PLANES.T) if complement else scipy.linalg.orth(PLANES)
    least = np.linalg.eigvalsh(basis.T @ a.numpy() @ basis)[0]
    assert minimize(lambda x: x @ a @ x, sphere).cost.item() == pytest.approx(9 * least, abs=1e-10)


@smooth
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scale", [1, 1e-3, 1e3])
@pytest.mark.slow
def test_gaussian_likelihood_with_a_cost_that_factorises(metric, method, scale):
    covariance = scale * MASS

    def cost(x):
        root = torch.linalg.cholesky(x)
        return 2 * root.diagonal().log().sum() + torch.cholesky_solve(covariance, root).trace()

    result = minimize(cost, SPD(5, metric=metric), torch.eye(5, dtype=F64), method=method)
    assert result.success
    close(result.x / scale, MASS, 1e-6)


@smooth
def test_a_minimum_on_the_boundary_of_the_simplex(method):
    a, b = torch.randn(12, 8, dtype=F64), torch.randn(12, dtype=F64)
    result = minimize(lambda x: (a @ x - b).square().sum(), manopt.Simplex(8), method=method)
    heavy = np.vstack([a.numpy(), np.full(8, 1e5)])
    expected = scipy.optimize.nnls(heavy, np.append(b.numpy(), 1e5))[0]
    assert result.success
    assert (expected == 0).any()
    close(result.x, torch.from_numpy(expected), 1e-7)


@pytest.mark.parametrize("method", ["lbfgs", "trust-regions"])
@pytest.mark.parametrize("n", [4, 8])
@pytest.mark.slow
def test_an_assignment_is_a_corner_of_the_doubly_stochastic_matrices(method, n):
    prices = torch.rand(n, n, dtype=F64)
    result = minimize(lambda x: (prices * x).sum(), manopt.DoublyStochastic(n), method=method)
    best = prices[scipy.optimize.linear_sum_assignment(prices)].sum()
    assert result.success or method != "trust-regions"  # The others may stall at the tip.
    close(result.cost, best, 1e-9)


def test_scaling_agrees_with_sinkhorns_iteration():
    a = (3 * torch.randn(6, 6, dtype=F64)).exp()
    y = manopt.DoublyStochastic(6).project(a)
    for _ in range(3000):
        a = a / a.sum(0)
        a = a / a.sum(1, keepdim=True)
    close(y, a, 1e-11)


@smooth
def test_the_nearest_matrix_of_low_rank_is_the_truncated_svd(method):
    manifold, a = FixedRank(9, 7, 3), torch.randn(9, 7, dtype=F64)
    result = minimize(
        lambda x: (manifold.to_dense(x) - a).square().sum(), manifold, method=method, dtype=F64
    )
    u, s, vh = np.linalg.svd(a.numpy())
    expected = torch.from_numpy(u[:, :3] * s[:3] @ vh[:3])
    close(manifold.to_dense(result.x), expected, 1e-7)
    close(manifold.to_dense(manifold.from_dense(a)), expected)


def test_factors_and_entries():
    manifold = FixedRank(6, 5, 2)
    left, right = torch.randn(3, 6, 2, dtype=F64), torch.randn(5, 2, dtype=F64)
    x = manifold.from_factors(left, right.numpy())
    u, s, v = manifold.to_factors(x)
    assert manifold.contains(x).all()
    close(u @ s @ v.mT, left @ right.T)
    close(manifold.entries(x, [5, 0], np.array([1, 4])), (left @ right.T)[:, [5, 0], [1, 4]])
    with pytest.raises(IndexError, match=r"columns must be in \[0, 5\)"):
        manifold.entries(x, [0], [5])


@pytest.mark.slow
def test_a_matrix_of_ten_billion_entries():
    manifold = FixedRank(100_000, 100_000, 10)
    rows, columns = torch.randint(100_000, (2, 300_000))
    start = manifold.random_point()

    def cost(x):
        return (manifold.entries(x, rows, columns) - 1).square().sum()

    stepped, _ = manopt.Adam(manifold).many_steps(1.0, 3, manopt.gradient(cost), start)
    solved = minimize(cost, manifold, start, method="trust-regions", max_iterations=2).x
    assert manifold.contains(torch.stack([stepped, solved])).all()
    assert max(cost(stepped), cost(solved)) < cost(start)


@smooth
def test_semidefinite_optima_of_too_low_a_rank(method):
    a = symmetric(6)
    result = minimize(lambda y: (y * (a @ y)).sum(), manopt.Spectrahedron(6, 3), method=method)
    assert result.success
    close(result.cost, torch.linalg.eigvalsh(a)[0], 1e-11)
    # The best cut of a cycle of even length takes every edge, at rank 1.
    result = minimize(
        lambda y: (y * y.roll(1, 0)).sum(), manopt.Elliptope(6, 4), method=method, dtype=F64
    )
    assert result.success
    assert result.cost.item() == pytest.approx(-6, abs=1e-11)


def test_hermitian_pca_agrees_with_eigh():
    a = torch.randn(6, 6, dtype=torch.complex128)
    a, manifold = a @ a.mH, manopt.PSDFixedRank(6, 2, field="complex")
    result = minimize(lambda y: (manifold.to_dense(y) - a).abs().square().sum(), manifold)
    values, vectors = torch.linalg.eigh(a)
    close(manifold.to_dense(result.x), vectors[:, 4:] * values[4:] @ vectors[:, 4:].mH, 1e-6)


@over([m for m in MANIFOLDS if not all(leaf._ambient_metric for leaf in parts(m))])
def test_moments_of_single_entries_are_refused_under_another_metric(manifold):
    with pytest.raises(ValueError, match="second_moment='point'"):
        manopt.Adam(manifold, second_moment="element")


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Sphere(3, radius=0), ValueError, "radius must be positive"),
        (lambda: Sphere(3, complement=True), ValueError, "needs a subspace"),
        (lambda: Sphere(4, subspace=PLANES), ValueError, r"shape \(4, k\)"),
        (lambda: Sphere(3, subspace=torch.ones(3, 2)), ValueError, "independent"),
        (lambda: Sphere(2, subspace=np.eye(2), complement=True), ValueError, "holds no point"),
        (lambda: Sphere(2, subspace=[1j, 0]), TypeError, "field='complex'"),
        (lambda: Stiefel(5, 2, B=MASS.triu()), ValueError, "symmetric"),
        (lambda: Stiefel(5, 2, B=-MASS), ValueError, "positive definite"),
        (lambda: Grassmann(4, 2, B=MASS), ValueError, r"shape \(4, 4\)"),
        (lambda: Grassmann(5, 2, B=MASS.clone().requires_grad_()), ValueError, "requires grad"),
        (lambda: Stiefel(5, 2, metric="round"), ValueError, "metric must be one of"),
        (lambda: SPD(3, metric="stein"), ValueError, "metric must be one of"),
        (lambda: FixedRank(4, 2, 3), ValueError, "rank must be at most"),
        (lambda: manopt.Elliptope(4, 1), ValueError, "at least 2"),
        (lambda: manopt.PoincareBall(2, -1), ValueError, "c must be positive"),
        (lambda: manopt.Lorentz(2, torch.ones(2)), ValueError, "one real number"),
        (
            lambda: SPD(2, metric="bures-wasserstein").parallel_transport(*[np.eye(2)] * 3),
            NotImplementedError,
            r"SPD\(2, metric='bures-wasserstein'\)",
        ),
    ],
)
def test_errors_name_the_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_matrix_option_is_a_copy():
    b = MASS.clone()
    manifold = Stiefel(5, 2, B=b)
    b[0, 0] += 1
    assert manifold == Stiefel(5, 2, B=MASS.tolist()) != Stiefel(5, 2, B=b)


def test_the_simplex_refuses_counts_and_a_base_on_its_boundary():
    simplex, shares = manopt.Simplex(3), [0.2, 0.3, 0.5]
    assert simplex.dist([1, 0, 0], shares).item() == pytest.approx(2 * np.arccos(0.2**0.5))
    for call in (lambda: simplex.log([1, 0, 0], shares), lambda: simplex.dist([2, 3, 5], shares)):
        with pytest.raises(ValueError, match="positive and sum to 1"):
            call()


@pytest.mark.parametrize(
    ("kind", "sizes", "options"), [(SPD, (2,), {}), (Stiefel, (5, 2), {"B": MASS})]
)
def test_a_subclass_overrides_take_effect_once(kind, sizes, options):
    class Changed(kind):
        def inner(self, x, u, v):
            return 4 * super().inner(x, u, v)

    plain, changed = kind(*sizes, **options), Changed(*sizes, **options)
    x = plain.random_point(dtype=F64)
    assert changed.norm(x, plain.random_tangent(x)).item() == pytest.approx(2)


def test_a_config_cannot_name_a_private_class():
    with pytest.raises(ValueError, match="not a known Manifold"):
        manopt.Manifold.from_config({"type": "LogEuclidean", "n": -2})


@pytest.mark.parametrize("metric", ["euclidean", "canonical"])
@pytest.mark.parametrize(("n", "p"), [(3, 2), (6, 3), (20, 5)])
def test_stiefels_logarithm_reaches_as_far_as_the_manual_says(n, p, metric):
    manifold = Stiefel(n, p, metric=metric)
    x = manifold.random_point(40, dtype=F64)
    v = 2.7 * manifold.random_tangent(x)
    close(manifold.log(x, manifold.exp(x, v)), v, 1e-10)
