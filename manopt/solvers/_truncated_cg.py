"""Conjugate gradients on a Hessian, within a ball (Steihaug and Toint)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ._hessian import Operator
from .problem import Problem

# Up to this many entries a point, residuals are kept orthogonal. Then `dim` products solve any
# system, where rounding would otherwise ask for thousands.
_FEW_ENTRIES = 128


class Solution(NamedTuple):
    """What `truncated_cg` found."""

    step: Tensor
    #: The right-hand side, less the Hessian applied to `step`.
    residual: Tensor
    #: The step's length in the inverse of the preconditioner.
    length: Tensor
    #: Whether the residual reached its goal, and whether the step reached the radius.
    solved: Tensor
    on_boundary: Tensor
    #: Whether the search ended at a `direction` whose `curvature`, pᵀHp, is at most `least`.
    flat: Tensor
    direction: Tensor
    curvature: Tensor


def truncated_cg(
    problem: Problem,
    x: Tensor,
    hessian: Operator,
    b: Tensor,
    active: Tensor,
    *,
    goal: Tensor | float | Callable[[Tensor], Tensor],
    max_products: Tensor | int,
    radius: Tensor | None = None,
    least: Tensor | float = 0.0,
    precondition: Operator | None = None,
) -> Solution:
    """Solve `hessian(step) = b` for the `active` problems, with one host read a product.

    `goal` is the share of the residual that may remain, or a function of the residual that says
    whether it will do. With a `radius`, a step that would leave the ball, or meets a flat
    direction, ends on the boundary. Lengths are measured in the inverse of `precondition`, which is
    by default the problem's.
    """
    apply = precondition or (lambda v: problem.precondition(x, v))
    residual, step = problem.to_tangent(x, b.where(active, 0)), torch.zeros_like(b)
    p = z = apply(residual)
    rz = first = problem.inner(x, residual, z)
    going, solved = active & (rz > 0), active & (rz == 0)
    flat = on_boundary = problem.column(False)
    # The products of step and direction in the ball's metric, by recurrence.
    ss, sp, pp, last = problem.column(0), problem.column(0), rz, problem.column(0)
    earlier: list[tuple[Tensor, Tensor]] | None = [] if b.shape[-1] <= _FEW_ENTRIES else None
    products = 0
    while going.any() and not (products % 16 == 15 and problem.out_of_time()):
        hp, products = hessian(p.where(going, 0)), products + 1
        curvature = problem.inner(x, p, hp)
        going, last = going & curvature.isfinite(), curvature.where(going, last)
        flat = flat | (going & (curvature <= least * pp))
        alpha = rz / curvature
        if radius is None:
            moving = going = going & ~flat
        else:
            leaving = going & (flat | (ss + alpha * (2 * sp + alpha * pp) >= radius**2))
            near = sp / pp
            alpha = alpha.where(~leaving, (near**2 + (radius**2 - ss) / pp).sqrt() - near)
            moving, going, on_boundary = going, going & ~leaving, on_boundary | leaving
        if earlier is not None:
            earlier.append(
                ((residual / rz.sqrt()).where(going, 0), (z / rz.sqrt()).where(going, 0))
            )
        step, ss = (
            (step + alpha * p).where(moving, step),
            (ss + alpha * (2 * sp + alpha * pp)).where(moving, ss),
        )
        # Rounding would otherwise leave a normal part, on which the Hessian looks flat.
        residual = problem.to_tangent(x, residual - alpha * hp).where(moving, residual)
        if earlier is not None:
            residuals, images = map(torch.stack, zip(*earlier, strict=True))
            overlap = (problem.inner(x, residual, images) * residuals).sum(0)
            residual = residual - overlap.where(going, 0)
        z = apply(residual)
        old, rz = rz, problem.inner(x, residual, z)
        reached = goal(residual) if callable(goal) else rz <= goal**2 * first
        complete = earlier is not None and products >= problem.space.most_dim
        solved = solved | (going & (reached | (rz == 0) | complete))
        going = going & ~solved & (rz > 0) & (products < max_products)
        beta = rz / old
        sp, pp = beta * (sp + alpha * pp), rz + beta**2 * pp
        p = (z + beta * p).where(going, p)
    return Solution(step, residual, ss.sqrt(), solved, on_boundary, flat, p, last)
