"""A cost that tells apart the tensors that stand for one point."""

import pytest
import torch
from support import F64

import manopt


def assert_refuted(result):
    assert result.status == manopt.Status.STALLED
    assert "columns are rotated" in result.message
    assert result.error == torch.inf


@pytest.mark.parametrize("dtype", [F64, pytest.param(torch.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "M",
    [
        manopt.Flag(5, (2, 3)),
        manopt.KendallShape(5, 3),
        manopt.Grassmann(4, 2, field="complex"),
        manopt.Elliptope(4, 2),
        manopt.FixedRank(4, 3, 2),
        manopt.Tucker((3, 3, 3), (2, 2, 2)),
    ],
    ids=repr,
)
def test_a_cost_of_the_entries_is_a_failure(M, dtype):
    target = M.random_point(dtype=dtype)
    assert_refuted(
        manopt.minimize(
            lambda x: (x - target).abs().square().sum(), M, dtype=dtype, max_iterations=9
        )
    )


@pytest.mark.parametrize("linear_solver", ["direct", "iterative"])
def test_so_do_residuals_of_the_entries(linear_solver):
    M = manopt.KendallShape(5, 3)
    start, target = M.random_point(2, dtype=F64)
    assert_refuted(
        manopt.least_squares(
            lambda x: (x - target).flatten(), M, start, linear_solver=linear_solver
        )
    )


BY_VALUES = [{"grad": "finite-differences"}, {"method": "nelder-mead"}]


class Measured(manopt.Grassmann):
    def dist(self, x, y):
        return (x @ x.mT - y @ y.mT).norm(dim=(-2, -1))


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize(
    ("M", "options"), [*((manopt.Grassmann(3, 2), a) for a in BY_VALUES), (Measured(3, 2), {})]
)
def test_the_check_needs_no_gradient_and_covers_a_subclass(M, options, dtype):
    start, target = M.random_point(2, dtype=dtype)
    assert_refuted(
        manopt.minimize(
            lambda x: 1e-6 * (x - target).square().sum(), M, start, max_iterations=2, **options
        )
    )


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("columns", [2, 3])
def test_rounding_is_not_taken_for_a_slope(columns, dtype):
    M = manopt.Grassmann(3, columns)
    target = M.random_point(500, dtype=dtype)
    result = manopt.minimize(
        lambda x: columns - (x.mT @ target).square().sum((-2, -1)),
        M,
        target,
        method="nelder-mead",
        max_iterations=1,
    )
    assert "rotated" not in result.message
    assert result.cost.abs().max() < 100 * torch.finfo(dtype).eps
