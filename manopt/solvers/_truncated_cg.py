"""Conjugate gradients on a Hessian, within a ball (Steihaug and Toint)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._hessian import Operator
from ._space import Numbers, Space


class Solution(NamedTuple):
    step: Tensor
    #: The Hessian applied to `step`.
    image: Tensor
    #: Whether the residual reached its goal, inside the ball.
    solved: Numbers
    #: Whether a direction was found whose curvature is at most `least`; it is in `direction`.
    flat: Numbers
    direction: Tensor
    on_boundary: Numbers


def truncated_cg(
    space: Space,
    x: Tensor,
    hessian: Operator,
    b: Tensor,
    active: Numbers,
    *,
    goal: Numbers | float,
    most: int,
    radius: Numbers | None = None,
    least: Numbers | float = 0.0,
    precondition: Operator | None = None,
) -> Solution:
    """Solve `hessian(step) = b` for the `active` problems, to the relative residual `goal`.

    With a `radius`, a step that would leave the ball, or meets a flat direction, ends on the
    boundary. The ball is measured in the inverse of the preconditioner.
    """
    residual = space.only(active, b)
    step, image = torch.zeros_like(b), torch.zeros_like(b)
    square = space.inner(x, residual, residual)
    enough = goal**2 * square
    solved, flat, on_boundary = active & (square == 0), np.zeros_like(active), np.zeros_like(active)
    going = active & (square > 0)
    p = precondition(residual) if precondition else residual
    rz = space.inner(x, residual, p)
    # The products of step and direction in the ball's metric, by recurrence.
    ss, sp, pp = np.zeros_like(rz), np.zeros_like(rz), rz
    for _ in range(most):
        if not going.any():
            break
        hp = space.only(going, hessian(space.only(going, p)))
        curvature = space.inner(x, p, hp)
        going = going & np.isfinite(curvature)
        flat = flat | (going & (curvature <= least * pp))
        alpha = rz / curvature
        if radius is None:
            going = going & ~flat
            moving = going
        else:
            leaving = going & (flat | (ss + alpha * (2 * sp + alpha * pp) >= radius**2))
            alpha = np.where(leaving, (np.sqrt(sp**2 + pp * (radius**2 - ss)) - sp) / pp, alpha)
            moving, going, on_boundary = going, going & ~leaving, on_boundary | leaving
        step = step + space.only(moving, space.scale(alpha, p))
        change = space.only(moving, space.scale(alpha, hp))
        image = image + change
        # Rounding would otherwise leave a normal part, on which the Hessian looks flat.
        residual = space.tangent(x, residual - change)
        square = space.inner(x, residual, residual)
        solved = solved | (going & (square <= enough))
        going = going & ~solved
        z = precondition(residual) if precondition else residual
        old, rz = rz, space.inner(x, residual, z) if precondition else square
        beta = rz / old
        ss, sp, pp = ss + alpha * (2 * sp + alpha * pp), beta * (sp + alpha * pp), rz + beta**2 * pp
        p = space.where(going, z + space.scale(beta, p), p)
    return Solution(step, image, solved, flat, p, on_boundary)
