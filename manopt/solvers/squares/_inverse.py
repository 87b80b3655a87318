"""Chosen columns of (JᵀJ)⁻¹, for each form that a Jacobian takes.

A column is infinite if the residuals do not bound the variance of its coordinate.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from ...manifolds._linalg.factorisations import svd
from .._equilibration import equilibrate
from .._hessian import Operator
from .._objective import Sample
from .._truncated_cg import truncated_cg
from ..problem import Problem
from ._chart import Chart
from ._cholesky import Factoriser, NotDefinite
from ._dense import Dense
from ._sparse import Sparse, on_tensors

#: From some coordinates to their columns, as (problems, columns, size).
Columns: TypeAlias = Callable[[Tensor], Tensor]


def of_dense(model: Dense) -> tuple[Columns, Tensor]:
    """By the SVD of R with unit columns; returns the rank too."""
    norms, eps = model.norms.where(model.norms > 0, 1), model.chart.space.eps
    _, values, vh = svd((model.r / norms.unsqueeze(-2)).nan_to_num(0, 0, 0))
    null = (values <= 30 * eps * values[:, :1]).unsqueeze(-1)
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
    squares, pattern = model.norms.square(), model.algebra.pattern
    # The least eigenvalue, for unit columns, that is told from a gauge.
    softest = max(1e-17, (30 * model.chart.space.eps) ** 2)
    least = max(1e-14, softest)
    for share in (least, 1e2 * least, 1e4 * least):
        shift = (share * squares).where(squares > 0, 1)
        try:
            solve = model.factorised(Factoriser(pattern.landmarks()), shift)
            break
        except NotDefinite:
            continue
    else:
        return lambda chosen: squares.new_full((1, len(chosen), pattern.size), torch.inf)

    flat = Problem(model.algebra.flat._objective)  # One without a deadline.

    def refined(unit: Tensor) -> Tensor:
        found = truncated_cg(
            flat,
            flat.start,
            model.product,
            unit.unsqueeze(0),
            flat.column(True),
            goal=1e-5,
            max_products=100,
            least=softest / (softest + share),
            precondition=lambda b: on_tensors(solve, b),
        )
        return found.step.where(found.solved & ~found.flat, torch.inf)[0]

    def columns(chosen: Tensor) -> Tensor:
        units = squares.new_zeros(len(chosen), pattern.size).scatter_(1, chosen[:, None], 1)
        total = term = on_tensors(solve, units)
        held_back = (shift * total.square()).sum(-1) / (units * total).sum(-1)
        stiff = (held_back >= 0) & (held_back < 1e-3)
        worst = error = float(held_back.where(stiff, 0).max())
        while error > 1e-8:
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
