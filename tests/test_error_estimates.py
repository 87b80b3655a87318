"""Problems that hide their minimiser from a short look at the Hessian, or hide that it is one."""

import pytest
import torch
from support import F64

import manopt
from manopt import Euclidean, Sphere, Status, minimize


def normal(*shape):
    return torch.randn(*shape, dtype=F64)


@pytest.mark.parametrize("weight", [1e-3, 1e-5])
def test_a_cluster_of_small_curvatures_that_the_method_has_met(weight):
    a, b = normal(60, 300), normal(60)
    best = a.T @ torch.linalg.solve(a @ a.T + weight * torch.eye(60, dtype=F64), b)
    result = minimize(
        lambda x: (a @ x - b).square().sum() + weight * x @ x, Euclidean(300), normal(300)
    )
    assert result.success
    assert (result.x - best).norm() < 1e-10


def test_one_small_curvature_that_the_method_has_not_met():
    u, weights = Sphere(400).random_point(dtype=F64), 1 + torch.rand(400, dtype=F64)

    def cost(x):
        along = u @ (x - 1)
        return weights @ (x - 1 - along * u) ** 2 + 1e-11 * along**2

    result = minimize(cost, Euclidean(400), torch.zeros(400, dtype=F64) + 2 * u)
    assert result.success
    assert (result.x - 1).norm() < 1e-6


def test_a_gentle_saddle_in_many_dimensions():
    weights, start = torch.arange(1, 2001, dtype=F64), torch.eye(2, 2000, dtype=F64)[1]
    result = minimize(lambda x: weights @ x**2, Sphere(2000), start)
    assert result.success
    assert result.x[1:].norm() <= 10 * result.error < 1e-8


def test_an_exact_fit_with_a_curved_set_of_minima(dtype):
    target = torch.einsum("i,j,k", *torch.randn(3, 4, dtype=dtype))
    result = minimize(
        lambda x: (torch.einsum("i,j,k", *x) - target).square().sum(),
        *(Euclidean(3, 4), torch.randn(3, 4, dtype=dtype)),
    )
    assert result.success
    assert result.cost < 1e-9


def test_one_variable_in_the_tail_of_a_well():
    result = minimize(
        lambda x: (x[1:] - 1).square().sum() - (-((x[0] - 12) ** 2)).exp(),
        *(Euclidean(6), torch.zeros(6, dtype=F64)),
    )
    assert result.success
    assert abs(result.x[0] - 12) < 1e-9


def test_a_cost_that_has_underflowed_is_on_a_plateau(dtype):
    start = torch.zeros(6, dtype=dtype)
    result = minimize(lambda x: -(-(x - 40).square().sum()).exp(), Euclidean(6), start)
    assert not result.success
    assert "plateau" in result.message


def test_a_failed_factorisation_at_a_trial_point_shortens_the_step():
    failures = []

    def cost(x):
        failures.append(bool(x[0] >= 1))
        return -torch.linalg.cholesky(1 - x[:, None])[0, 0].log() - 50 * x[0]

    result = minimize(cost, Euclidean(1), torch.tensor([-2.0], dtype=F64))
    assert any(failures)
    assert result.success
    assert abs(result.x - 0.99) < 1e-10
    with pytest.raises(torch.linalg.LinAlgError):
        minimize(cost, Euclidean(1), torch.tensor([2.0], dtype=F64))


def test_eigenvectors_turn_before_an_eigenvalue_reaches_the_boundary():
    target = torch.tensor([[1.0, 2, 0], [2, -1, 1], [0, 1, -2]], dtype=F64)
    values, vectors = torch.linalg.eigh(target)
    start = torch.eye(3, dtype=F64)
    result = minimize(
        lambda x: (x - target).square().sum(), manopt.SPD(3), start, max_iterations=40
    )
    assert (result.x - vectors * values.relu() @ vectors.T).norm() < 1e-3


def test_an_unbounded_problem_keeps_no_other_waiting():
    signs, seen = torch.tensor([1, -1], dtype=F64), []

    def cost(x):
        seen.append(x)
        return signs * (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(-1)

    result = minimize(cost, Euclidean(6), torch.zeros(2, 6, dtype=F64))
    assert result.status.tolist() == [Status.CONVERGED, Status.STALLED]
    assert len(seen) < 600


def test_a_feasible_set_smaller_than_the_tolerance_is_not_missed():
    a = 1e-9 * torch.randn(6)
    result = minimize(
        lambda x: (x - 3 * a).square().sum(),
        Euclidean(6),
        0 * a,
        inequality=lambda x: x @ x - a @ a,
    )
    assert not result.success or (result.x - a).norm() < 1e-3 * a.norm()


@pytest.mark.parametrize("seed", range(4))
def test_degrees_of_freedom_that_run_into_the_rounding_of_their_terms(seed, dtype):
    """Uniform data have no heavy tail, so the likelihood of Student's t has no maximum."""
    data = torch.rand(200, dtype=dtype, generator=torch.Generator().manual_seed(seed))

    def cost(p):
        return -torch.distributions.StudentT(p[0].exp(), p[1], p[2].exp()).log_prob(data).mean()

    assert not minimize(cost, Euclidean(3), torch.zeros(3, dtype=dtype)).success


def test_a_preconditioner_that_drops_a_variable():
    weights, mask = torch.linspace(1, 10, 300, dtype=F64), torch.arange(300) > 0
    with pytest.raises(ValueError, match="drops a part of the gradient"):
        minimize(
            *(lambda x: weights @ (x - 1) ** 2, Euclidean(300), 0 * weights),
            preconditioner=lambda x, v: mask * v / weights,
        )


@pytest.mark.parametrize("far", [25, 60])
def test_a_narrow_well_on_a_line_that_is_level_on_both_sides(far, dtype):
    def cost(x):
        return (x[0] + x[1] - 7).tanh() ** 2 + (x[0] - x[1]) ** 2

    result = minimize(cost, Euclidean(2), torch.full((2,), far / 2, dtype=dtype))
    assert result.success
    assert (result.x - 3.5).norm() <= 10 * result.error < 1e-3


@pytest.mark.parametrize("entry", [minimize, manopt.least_squares])
@pytest.mark.parametrize("seed", range(3))
def test_a_covariance_that_starts_nearly_singular_and_turned(entry, seed, dtype):
    torch.manual_seed(seed)
    manifold, turn = manopt.SPD(3), manopt.SpecialOrthogonal(3).random_point(dtype=F64)
    best = manifold.random_point(dtype=dtype)
    start = turn * torch.logspace(0, -3 if dtype != F64 else -8, 3, dtype=F64) @ turn.T

    def residual(x):
        return (x - best).flatten() if entry is not minimize else (x - best).square().sum()

    result = entry(residual, manifold, start.to(dtype))
    assert result.success
    assert (result.x - best).norm() < 1e3 * torch.finfo(dtype).eps ** (2 / 3)


def test_a_minimum_on_the_boundary_of_the_covariances_is_reached_and_named():
    a = normal(4, 4)
    values, vectors = torch.linalg.eigh(a := a + a.T)
    assert values[0] < 0
    result = minimize(lambda x: (x - a).square().sum(), manopt.SPD(4), torch.eye(4, dtype=F64))
    assert "boundary" in result.message
    assert result.iterations < 500
    assert (result.x - vectors * values.clamp_min(0) @ vectors.T).norm() < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_a_rank_above_that_of_the_minimiser(seed):
    torch.manual_seed(seed)
    target, manifold = normal(10, 2) @ normal(2, 8), manopt.FixedRank(10, 8, 3)
    start = manifold.random_point(dtype=F64)
    result = minimize(lambda x: (manifold.to_dense(x) - target).square().sum(), manifold, start)
    assert result.success
    assert (manifold.to_dense(result.x) - target).norm() < 1e-8


def test_a_free_gauge_is_named_and_a_single_minimiser_is_not():
    c = torch.diag(torch.arange(1, 7, dtype=F64))
    free, single = (
        minimize(lambda x: -torch.trace(x.T @ c @ x), family(6, 2))
        for family in (manopt.Stiefel, manopt.Grassmann)
    )
    assert free.success & single.success
    assert "one of many points" in free.message
    assert "one of many points" not in single.message


@pytest.mark.parametrize("seed", range(5))
def test_a_second_test_at_the_floor_sees_no_saddle_off_the_manifold(seed):
    torch.manual_seed(seed)
    c = torch.cov(normal(60, 300) * torch.linspace(1, 3, 60)[:, None])
    result = minimize(lambda x: -torch.trace(x.T @ c @ x), manopt.Stiefel(60, 4))
    assert result.success
    assert result.iterations < 80
    assert result.cost + torch.linalg.eigvalsh(c)[-4:].sum() < 1e-12
