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
