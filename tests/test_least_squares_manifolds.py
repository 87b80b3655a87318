"""`least_squares` on every manifold of the catalogue, by each form of its linear algebra."""

import pytest
import torch
from support import F64, MANIFOLDS, close, each, invariants, over, scaled

import manopt


def features(manifold, x):
    return torch.cat(invariants(manifold, x), -1)


def near(manifold, x, length):
    v = manifold.to_tangent(x, each(torch.randn_like, x))
    return manifold.retract(x, scaled(length / manifold.norm(x, v).max().item(), v))


def targets(manifold, count):
    """Points, and features that no point fits exactly."""
    x = manifold.random_point(count, dtype=F64)
    exact = features(manifold, x)
    return x, exact + 0.01 * exact.abs().mean() * torch.randn_like(exact)


@pytest.mark.parametrize("linear_solver", [None, pytest.param("iterative", marks=pytest.mark.slow)])
@over([m for m in MANIFOLDS if m.shape != ()])
@pytest.mark.slow
def test_a_batch_of_nearest_points_is_that_of_minimize(manifold, linear_solver):
    x, wanted = targets(manifold, 2)
    result = manopt.least_squares(
        lambda y: features(manifold, y) - wanted,
        *(manifold, near(manifold, x, 0.2)),
        linear_solver=linear_solver,
    )
    other = manopt.minimize(
        lambda y: (features(manifold, y) - wanted).square().sum(-1) / 2, manifold, x
    )
    assert result.success.all(), result
    close(result.cost, other.cost, 1e-16, 1e-8)
    close(result.residuals, features(manifold, other.x) - wanted, 1e-7)
    assert result.covariance(scaled=False).isfinite().all()


@pytest.mark.slow
@over([m for m in MANIFOLDS if m.shape != ()])
def test_a_chain_has_the_answer_and_covariance_of_its_dense_form(manifold):
    x, wanted = targets(manifold, 3)
    i, j, start = torch.tensor([0, 1]), torch.tensor([1, 2]), near(manifold, x, 0.2)

    def between(a, b):
        return features(manifold, b) - features(manifold, a) - (wanted[j] - wanted[i])

    def whole(y):
        return between(each(lambda a: a[i], y), each(lambda a: a[j], y)).flatten()

    sparse = manopt.least_squares(manopt.Residuals(between, i, j), manifold, start, fixed=0)
    dense = manopt.least_squares(whole, manifold, start, fixed=0)
    assert sparse.success, sparse
    assert dense.success, dense
    close(each(lambda a: a[0], sparse.x), each(lambda a: a[0], start), 0)
    close(features(manifold, sparse.x), features(manifold, dense.x), 1e-7)
    # The trace is the same for every form of a point of a quotient.
    close(*(a.covariance(2, scaled=False).trace() for a in (sparse, dense)), 0, 1e-2)
