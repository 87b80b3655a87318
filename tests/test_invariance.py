"""A cost that tells apart the tensors that stand for one point."""

import pytest
import torch
from support import F64

import manopt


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
def test_a_cost_of_the_entries_gets_a_warning(M, dtype):
    target = M.random_point(dtype=dtype)
    with pytest.warns(UserWarning, match="columns are rotated"):
        manopt.minimize(
            lambda x: (x - target).abs().square().sum(), M, dtype=dtype, max_iterations=9
        )


@pytest.mark.parametrize("linear_solver", ["direct", "iterative"])
def test_so_do_residuals_of_the_entries(linear_solver):
    M = manopt.KendallShape(5, 3)
    start, target = M.random_point(2, dtype=F64)
    with pytest.warns(UserWarning, match="columns are rotated"):
        manopt.least_squares(
            lambda x: (x - target).flatten(), M, start, linear_solver=linear_solver
        )
