"""The problems of Moré, Garbow and Hillstrom, against their published minima and MINPACK."""

import numpy as np
import pytest
import scipy.optimize
import torch
from more_garbow_hillstrom import PROBLEMS

from manopt import Euclidean, least_squares, minimize


def is_a_published_minimum(problem, x):
    """The paper gives six digits."""
    total = problem.residual(torch.as_tensor(x)).square().sum().item()
    return any(total == pytest.approx(least, rel=1e-5, abs=1e-16) for least in problem.minima)


def minpack(problem, start):
    def jacobian(x):
        return torch.func.jacrev(problem.residual)(torch.tensor(x)).numpy()

    return scipy.optimize.least_squares(
        *(lambda x: problem.residual(torch.tensor(x)).numpy(), np.asarray(start), jacobian),
        **{"method": "lm", "ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 1000},
    ).x


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_minpack_confirms_the_formulas(name):
    assert is_a_published_minimum(PROBLEMS[name], minpack(PROBLEMS[name], PROBLEMS[name].start))


@pytest.mark.parametrize(
    "method", ["least_squares", "lbfgs", pytest.param("trust-regions", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_standard_start(name, method):
    residual, start, _ = problem = PROBLEMS[name]
    space = Euclidean(len(start))
    if method == "least_squares":
        result = least_squares(residual, space, start, max_iterations=1000)
    else:
        result = minimize(
            lambda x: residual(x).square().sum(), space, start, method=method, max_iterations=1000
        )
    assert result.success, result.message
    assert is_a_published_minimum(problem, result.x)
