"""Riemannian trust regions (Absil, Baker and Gallivan, 2007), with escape from saddles."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..manifolds._inputs import integer
from ..manifolds.base import Point
from ._hessian import Hessian, Operator
from ._method import RUNNING
from ._space import Numbers, fixed_generator
from ._stopping import GradientMethod
from ._truncated_cg import truncated_cg
from .result import Status


class TrustRegions(GradientMethod):
    default_iterations: ClassVar[int] = 1000

    def configure(
        self,
        *,
        preconditioner: Callable[[Point, Point], Point] | None = None,
        max_inner_iterations: int = 1000,
    ) -> None:
        if preconditioner is not None and not callable(preconditioner):
            raise TypeError(f"preconditioner must be callable, got {type(preconditioner).__name__}")
        self.preconditioner = preconditioner
        self.most = min(
            integer("max_inner_iterations", max_inner_iterations, 1), 2 * self.space.width
        )
        self.hessian = Hessian(self.objective, self.now)
        self.operator: Operator | None = None
        self.radius = self.span / 4
        # The problems at a saddle, and for each a unit direction along which the cost curves down.
        self.at_saddle, self.way_out = (
            np.zeros(self.space.count, bool),
            torch.zeros_like(self.now.x),
        )

    def restart(self, mask: Numbers) -> None:
        self.radius = np.where(mask, self.span / 4, self.radius)

    def verdict(self, active: Numbers) -> Numbers:
        verdicts = super().verdict(active)
        stationary = active & np.isin(verdicts, (Status.CONVERGED, Status.ROUNDING_FLOOR))
        unknown = stationary & ~self.at_saddle
        if unknown.any():
            self._look_for_way_out(unknown)
        # A way out whose radius has shrunk to nothing lowers the cost by less than its rounding.
        self.at_saddle &= stationary & (self.radius > self.space.eps**0.5 * self.span)
        return np.where(self.at_saddle, RUNNING, verdicts)

    def _look_for_way_out(self, mask: Numbers) -> None:
        # From a generic right-hand side, CG cannot converge without meeting negative curvature.
        space, x, hessian = self.space, self.now.x, self._operator()
        b = space.stride(x, space.noise(fixed_generator(1)))
        image = hessian(b)
        shift = 10 * space.eps**0.5 * space.norm(x, image) / space.norm(x, b)
        found = truncated_cg(
            space,
            x,
            lambda v: hessian(v) + space.scale(shift, v),
            b,
            mask & (shift > 0),
            goal=1e-4,
            most=min(self.most, 200),
        )
        unit = space.scale(1 / space.norm(x, found.direction), found.direction)
        self.way_out = space.where(found.flat, unit, self.way_out)
        self.at_saddle = self.at_saddle | found.flat
        self.restart(found.flat)

    def advance(self, active: Numbers) -> Numbers:
        space, now = self.space, self.now
        step, image, on_boundary = self._propose(active)
        slope = space.inner(now.x, now.grad, step)
        predicted = -slope - space.inner(now.x, step, image) / 2
        trial = self.objective.sample(space.retract(now.x, step))
        new_slope = space.inner(trial.x, trial.grad, space.carry(now.x, trial.x, step))
        # Where the cost cannot tell the two points apart, the trapezoid rule on the slopes can.
        actual = now.cost - trial.cost
        level = np.abs(actual) <= self.noise
        ratio = (
            np.where(level & ~self.at_saddle, -(slope + new_slope) / 2, actual * ~level) / predicted
        )
        ratio = np.where(np.isfinite(ratio + new_slope) & (predicted > 0), ratio, 0)

        accepted = active & (ratio > 0.1)
        if accepted.any():
            self.now, self.operator = now.replace(space, accepted, trial), None
        self.at_saddle = self.at_saddle & ~accepted
        used = self.radius if self.preconditioner else np.fmin(self.radius, space.norm(now.x, step))
        grown = np.where((ratio > 0.75) & on_boundary, 2 * self.radius, self.radius)
        self.radius = np.where(active, np.where(ratio < 0.25, used / 4, grown), self.radius)
        failed: Numbers = active & ~accepted & ~(self.radius > space.eps * self.span)
        return failed

    def _propose(self, active: Numbers) -> tuple[Tensor, Tensor, Numbers]:
        """A step, the Hessian applied to it, and whether it ends on the boundary."""
        space, now, hessian = self.space, self.now, self._operator()
        # Solving more exactly as the gradient shrinks gives fast convergence; past the tolerance
        # it would be wasted.
        relative = self.grad_norm / (self.span * self.curvature)
        goal = np.fmax(
            np.fmin(0.1, relative**0.5), np.fmin(0.5, 0.1 * max(self.tol, space.eps) / relative)
        )
        # Once within it, the solve is there to uncover any valley that the gradient hides.
        goal = np.where(self._small(), 0.01, goal)
        found = truncated_cg(
            space,
            now.x,
            hessian,
            -now.grad,
            active & ~self.at_saddle,
            goal=goal,
            most=self.most,
            radius=self.radius,
            precondition=self._precondition(),
        )
        if not self.at_saddle.any():
            return found.step, found.image, found.on_boundary
        downhill = np.where(
            space.inner(now.x, now.grad, self.way_out) > 0, -self.radius, self.radius
        )
        escape = space.only(self.at_saddle, space.scale(downhill, self.way_out))
        image = found.image + space.only(self.at_saddle, hessian(escape))
        return found.step + escape, image, found.on_boundary | self.at_saddle

    def _operator(self) -> Operator:
        if self.operator is None:
            self.operator = self.hessian.at(self.now)
        return self.operator

    def _precondition(self) -> Operator | None:
        if self.preconditioner is None:
            return None
        space, now, given = self.space, self.now, self.preconditioner

        def apply(v: Tensor) -> Tensor:
            result = given(space.point(now.x), space.point(v))
            return space.tangent(now.x, self.objective.rows("preconditioner(x, v)", result))

        # Scaled to leave the gradient's length alone, so that the radius keeps its meaning.
        along = space.inner(now.x, now.grad, apply(now.grad))
        if (along < 0).any():
            raise ValueError(
                "preconditioner must be positive definite, but it reverses the gradient"
            )
        factor = np.where(along > 0, self.grad_norm**2 / along, 1)
        return lambda v: space.scale(factor, apply(v))
