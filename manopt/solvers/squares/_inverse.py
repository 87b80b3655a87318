"""Chosen columns of (JᵀJ)⁻¹, for each form that a Jacobian takes.

A column is infinite if the residuals do not bound the variance of its coordinate.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...manifolds._linalg.factorisations import svd
from .._equilibration import equilibrate
from .._hessian import Operator
from .._truncated_cg import truncated_cg
from ..problem import Problem
from ..sample import Sample
from ._chart import Chart
from ._cholesky import Factoriser, NotDefinite
from ._dense import DEPENDENT, Dense
from ._sparse import Sparse, on_tensors

#: From some coordinates to their columns, as (problems, columns, size).
Columns: TypeAlias = Callable[[Tensor], Tensor]

# An eigenvalue of a sparse JᵀJ with a unit diagonal is told from a gauge if it is over this.
_SOFTEST = 1e-17
# The shifts that are tried, until one outweighs the rounding of the factorisation.
_SHIFTS = (1e-14, 1e-12, 1e-10)
# The Neumann series is summed where its ratio is below the first, until it errs by the second.
_STIFF, _SERIES_ERROR = 1e-3, 1e-8
# Elsewhere conjugate gradients have so many products to reduce their residual to this share.
_SOFT_PRODUCTS, _SOFT_ERROR = 100, 1e-5


def softest(eps: float) -> float:
    return max(_SOFTEST, (DEPENDENT * eps) ** 2)


def of_dense(model: Dense) -> tuple[Columns, Tensor]:
    """By the SVD of R with unit columns; returns the rank too."""
    chart, eps = model.chart, model.chart.space.eps
    norms = chart.put(np.where(model.norms > 0, model.norms, 1))
    _, values, vh = svd((chart.put(model.r) / norms.unsqueeze(-2)).nan_to_num(0, 0, 0))
    null = (values <= DEPENDENT * eps * values[:, :1]).unsqueeze(-1)
    loose = (vh * null).square().sum(-2) > 100 * eps
    half = (vh / values.unsqueeze(-1)).where(~null, 0) / norms.unsqueeze(-2)

    def columns(chosen: Tensor) -> Tensor:
        return (half[..., chosen].mT @ half).where(~loose[:, chosen, None], torch.inf)

    return columns, (~null).sum(-2)


def of_sparse(model: Sparse) -> Columns:
    """From a factorisation that is shifted by a few roundings, so that a free gauge has one.

    The Neumann series undoes the shift. Its second term gives the share of a variance that the
    shift has held back. Where that is large, the variance is either unbounded or only soft, as at
    the far end of a large graph; conjugate gradients tell which, since they see J and not JᵀJ.
    """
    squares, pattern = model.squares, model.algebra.pattern
    soft = softest(model.chart.space.eps)
    for share in (a * max(1, soft / _SHIFTS[0]) for a in _SHIFTS):
        shift = (share * squares).where(squares > 0, 1)
        try:
            solve = model.factorised(Factoriser(pattern.landmarks()), shift)
            break
        except NotDefinite:
            continue
    else:
        return lambda chosen: squares.new_full((1, len(chosen), pattern.size), torch.inf)

    flat = Problem(model.algebra.flat.objective)  # One without a deadline.

    def refined(unit: Tensor) -> Tensor:
        found = truncated_cg(
            flat,
            flat.start,
            model.product,
            unit.unsqueeze(0),
            flat.column(True),
            goal=_SOFT_ERROR,
            max_products=_SOFT_PRODUCTS,
            least=soft / (soft + share),
            precondition=lambda b: on_tensors(solve, b),
        )
        return found.step.where(found.solved & ~found.flat, torch.inf)[0]

    def columns(chosen: Tensor) -> Tensor:
        units = squares.new_zeros(len(chosen), pattern.size).scatter_(1, chosen[:, None], 1)
        total = term = on_tensors(solve, units)
        held_back = (shift * total.square()).sum(-1) / (units * total).sum(-1)
        stiff = (held_back >= 0) & (held_back < _STIFF)
        worst = error = float(held_back.where(stiff, 0).max())
        while error > _SERIES_ERROR:
            term = on_tensors(solve, shift * term)
            total, error = total + term, error * worst
        for k in (~stiff).nonzero()[:, 0].tolist():
            total[k] = refined(units[k])
            if total[k].isinf().any():  # One is enough to refuse them all.
                return total.fill_(torch.inf).unsqueeze(0)
        return total.unsqueeze(0)

    return columns


def of_operator(problem: Problem, here: Sample, operator: Operator, chart: Chart) -> Columns:
    """By conjugate gradients, a solve for each column. The chart's vectors are orthogonal."""
    ones = problem.column(1).expand(-1, sum(chart.sizes))
    squares, every = chart.lowered(chart.rows(ones)), here.cost.isfinite()
    scales = problem.column(1)
    if here.x.numel():
        scales = equilibrate(problem.variables, here, operator, scales, every)

    def column(k: Tensor) -> Tensor:
        found = truncated_cg(
            problem,
            here.x,
            operator,
            chart.rows(torch.zeros_like(ones).index_fill_(1, k, 1) / squares),
            every,
            goal=problem.eps**0.5,
            max_products=100 + 10 * here.x.shape[-1],
            least=problem.eps ** (2 / 3),
            precondition=lambda v: v / scales,
        )
        return (chart.lowered(found.step) / squares).where(found.solved, torch.inf)

    return lambda chosen: torch.stack([column(k) for k in chosen], 1)
