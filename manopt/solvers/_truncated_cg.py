"""Conjugate gradients on a Hessian, within a ball (Steihaug and Toint)."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._arrays import Array, every, read, some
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
    radius: Tensor | Array | None = None,
    least: Tensor | float = 0.0,
    precondition: Operator | None = None,
) -> Solution:
    """Solve `hessian(step) = b` for the `active` problems, with one host read a product.

    `goal` is the share of the residual that may remain, or a function of the residual that says
    whether it will do. With a `radius`, a step that would leave the ball, or meets a flat
    direction, ends on the boundary. Lengths are measured in the inverse of `precondition`, which is
    by default the problem's.
    """
    solver = _Iteration(problem, x, hessian, b.where(active, 0), precondition)
    with np.errstate(all="ignore"):
        solver.run(*_fetched(solver.square, active, goal, max_products, radius, least))
    numbers = solver.length, solver.solved, solver.on_boundary, solver.flat, solver.curvature
    length, solved, on_boundary, flat, curvature = map(problem.column, numbers)
    vectors = solver.step, solver.residual
    return Solution(*vectors, length, solved, on_boundary, flat, solver.direction, curvature)


def _fetched(*values: Any) -> list[Any]:
    """The tensors among these as arrays, in one read."""
    columns = torch.broadcast_tensors(*(a for a in values if isinstance(a, Tensor)))
    arrays = iter(read(*columns))
    return [next(arrays) if isinstance(a, Tensor) else a for a in values]


class _Iteration:
    """The vectors of a `Solution` on the device, and its numbers and flags on the host."""

    def __init__(
        self, problem: Problem, x: Tensor, hessian: Operator, b: Tensor, inverse: Operator | None
    ) -> None:
        self.problem, self.x, self.hessian = problem, x, hessian
        self.precondition = inverse or functools.partial(problem.precondition, x)
        self.residual, self.step = problem.to_tangent(x, b), torch.zeros_like(b)
        self.direction = self._z = self.precondition(self.residual)
        #: That of the residual, in the preconditioner.
        self.square = problem.inner(x, self.residual, self._z)
        self.length = self.curvature = np.zeros((problem.count, 1))
        self.solved = self.flat = self.on_boundary = self.length > 0
        self._orthogonal = b.shape[-1] <= _FEW_ENTRIES
        #: Stacks of the residuals so far, each over its square, and of their preconditioned images.
        self._earlier: tuple[Tensor, Tensor] | None = None

    def run(
        self, first: Array, active: Array, goal: Any, max_products: Any, radius: Any, least: Any
    ) -> None:
        """From a residual whose square is `first`."""
        problem, rz, products = self.problem, first, 0
        going, self.solved = (active > 0) & (rz > 0), (active > 0) & (rz == 0)
        # The products of step and direction in the ball's metric, by recurrence.
        ss, sp, pp = self.length, self.length, rz
        while some(going) and not (products % 16 == 15 and problem.out_of_time()):
            p, products = self.direction, products + 1
            hp = self.hessian(self._where(going, p, 0))
            # The next residual goes ahead of the read that says whether it is wanted.
            residual, bend = self._following(p, hp)
            enough = [goal(residual)] if callable(goal) else []
            curvature, new, *enough = read(bend, self.square, *enough)
            self.curvature, alpha = np.where(going, curvature, self.curvature), rz / curvature
            moving = going = going & np.isfinite(curvature)
            flat, further = going & (curvature <= least * pp), ss + alpha * (2 * sp + alpha * pp)
            self.flat = self.flat | flat
            if radius is None:
                moving = going = going & ~flat
            elif some(leaving := going & (flat | (further >= radius**2))):
                near = sp / pp
                alpha = np.where(leaving, np.sqrt(near**2 + (radius**2 - ss) / pp) - near, alpha)
                further, going = np.where(leaving, radius**2, further), going & ~leaving
                self.on_boundary = self.on_boundary | leaving
                last = self.residual - problem.column(alpha) * hp
                residual = self._where(leaving, problem.to_tangent(self.x, last), residual)
            step = self.step.addcmul(problem.column(alpha), p)
            self.step, ss = self._where(moving, step, self.step), np.where(moving, further, ss)
            self.residual = self._where(moving, residual, self.residual)
            reached = enough[0] > 0 if enough else new <= goal**2 * first
            complete = self._orthogonal and products >= problem.space.most_dim
            self.solved = self.solved | (going & (reached | (new == 0) | complete))
            if some(going := going & ~self.solved & (new > 0) & (products < max_products)):
                beta, rz = new / rz, new
                sp, pp = beta * (sp + alpha * pp), rz + beta**2 * pp
                self.direction = self._where(going, self._z.addcmul(problem.column(beta), p), p)
        self.length = np.sqrt(ss)

    def _following(self, p: Tensor, hp: Tensor) -> tuple[Tensor, Tensor]:
        """The residual after a whole step along `p`, and the curvature there."""
        problem, x = self.problem, self.x
        curvature = problem.inner(x, p, hp)
        alpha = (self.square / curvature).nan_to_num_(0, 0, 0)
        # Rounding would otherwise leave a normal part, on which the Hessian looks flat.
        residual = problem.to_tangent(x, self.residual.addcmul(alpha, hp, value=-1))
        if self._orthogonal:
            scaled, images = (self.residual / self.square)[None], self._z[None]
            if self._earlier is not None:
                scaled, images = map(torch.cat, zip(self._earlier, (scaled, images), strict=True))
            self._earlier = scaled, images
            residual = residual - (problem.inner(x, residual, images) * scaled).sum(0)
        # A problem that has ended, or ends here, must give the preconditioner no NaN.
        self._z = self.precondition(residual.nan_to_num_(0, math.inf, -math.inf))
        self.square = problem.inner(x, residual, self._z)
        return residual, curvature

    def _where(self, mask: Array, a: Tensor, b: Tensor | float) -> Tensor:
        return a if every(mask) else a.where(self.problem.column(mask), b)
