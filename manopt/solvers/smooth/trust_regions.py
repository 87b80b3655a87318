"""Riemannian trust regions (Absil, Baker and Gallivan, 2007)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...manifolds._inputs import integer
from .._objective import Sample
from .._truncated_cg import truncated_cg
from ..newton_test import NewtonTest
from ..problem import Problem
from ..solver import Solver
from ..stopping import State, Stopping

# Shares of the predicted reduction, as in Nocedal and Wright's Algorithm 4.1: the least that is
# accepted, and those below which the radius shrinks and above which it grows.
_ACCEPTED, _POOR, _GOOD = 0.1, 0.25, 0.75
# The first radius allows at least this share of a long way.
_FIRST = 0.25
# The share of the residual that conjugate gradients may leave lies between these.
_FORCING = (1e-3, 0.1)


@dataclass
class _State(State):
    #: In the inverse of the preconditioner, in which the first gradient had the square `first`.
    radius: NDArray[Any]
    first: Tensor
    #: Whether the last step was accepted, and whether it was refused and more than a long way.
    accepted: NDArray[Any] | bool = field(default=False, kw_only=True)
    overshot: NDArray[Any] | bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class TrustRegions(Solver):
    """Each step takes up to `max_inner_iterations` Hessian products."""

    max_iterations: ClassVar[int] = 1000

    max_inner_iterations: int = 1000
    stopping: Stopping = field(default=NewtonTest(spare_products=200), kw_only=True)

    def __post_init__(self) -> None:
        integer("max_inner_iterations", self.max_inner_iterations, 1)

    def start(self, problem: Problem, here: Sample) -> _State:
        z = problem.precondition(here.x, here.grad)
        first = problem.inner(here.x, here.grad, z)
        square, extent = problem.measure(here, first, problem.extent(here.x, z))
        return _State(here, np.sqrt(square) * np.maximum(_FIRST / extent, 1), first)

    def step(self, problem: Problem, state: _State, active: Tensor) -> _State:
        """A long step that fails after a good one shows that the variables' curvatures are stale.

        One whose curvature has grown would otherwise shrink the radius for all the others.
        """
        hessian = problem.hessian(state.here)
        new = self._step_with(hessian, problem, state, active)
        divisors, stale = problem.scaling.divisors, np.logical_and(state.accepted, new.overshot)
        if divisors is None or divisors.shape[-1] == 1 or not stale.any():
            return new
        (unequal,) = problem.measure(new.here, (divisors != divisors[:, :1]).any(-1, keepdim=True))
        if (stale := stale & (unequal > 0)).any():
            problem.equilibrate(state.here, problem.column(stale), hessian)
            new.radius = np.where(stale, self.start(problem, new.here).radius, new.radius)
        return new

    def _step_with(
        self, hessian: Callable[[Tensor], Tensor], problem: Problem, state: _State, active: Tensor
    ) -> _State:
        here, x = state.here, state.here.x
        # Solving more exactly as the gradient shrinks gives fast convergence.
        square = problem.inner(x, here.grad, problem.precondition(x, here.grad))
        found = truncated_cg(
            problem,
            x,
            hessian,
            -here.grad,
            active,
            goal=(square / state.first).pow_(1 / 4).clamp_(*_FORCING),
            max_products=min(self.max_inner_iterations, 2 * x.shape[-1]),
            radius=state.radius,
        )
        step = found.step
        trial = problem.sample(problem.retract_from(here, step))
        along = step if problem.ambient_metric else problem.transport(x, trial.x, step)
        slope, left, new_slope, extent, differs, length, on_boundary, stepped = problem.measure(
            trial,
            problem.inner(x, here.grad, step),
            problem.inner(x, found.residual, step),
            problem.inner(trial.x, trial.grad, along),
            problem.extent(x, step),
            (trial.x != x).any(-1, keepdim=True),
            *(found.length, found.on_boundary, active),
        )
        predicted, actual = (left - slope) / 2, problem.read(here).cost - problem.read(trial).cost
        # Where the cost cannot tell the two points apart, the trapezoid rule on the slopes can.
        actual = np.where(abs(actual) <= problem.host_noise(here), -(slope + new_slope) / 2, actual)
        ratio = actual / predicted
        ratio = np.where(np.isfinite(ratio + new_slope) & (predicted > 0), ratio, 0)
        grown = state.radius * (1 + (ratio > _GOOD) * on_boundary)
        radius = np.where((stepped > 0) & (ratio < _POOR), length / 4, grown)
        moved, accepted = (differs > 0) & (extent > problem.eps), ratio > _ACCEPTED
        new = _State(trial.where(accepted, here), radius, state.first, exhausted=~moved)
        new.accepted, new.overshot = accepted, ~accepted & (extent > 1)
        return new
