"""Riemannian trust regions (Absil, Baker and Gallivan, 2007)."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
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
    #: In the inverse of the preconditioner, in which the first gradient had the length `first`.
    radius: Tensor
    first: Tensor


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
        length = problem.inner(here.x, here.grad, z).sqrt()
        return _State(here, length * (_FIRST / problem.extent(here.x, z)).clamp_min(1), length)

    def step(self, problem: Problem, state: _State, active: Tensor) -> _State:
        return self._step_with(problem.hessian(state.here), problem, state, active)

    def _step_with(
        self, hessian: Callable[[Tensor], Tensor], problem: Problem, state: _State, active: Tensor
    ) -> _State:
        here, x = state.here, state.here.x
        # Solving more exactly as the gradient shrinks gives fast convergence.
        shrunk = (
            problem.inner(x, here.grad, problem.precondition(x, here.grad)).sqrt() / state.first
        )
        found = truncated_cg(
            problem,
            x,
            hessian,
            -here.grad,
            active,
            goal=shrunk.sqrt().clamp(*_FORCING),
            max_products=min(self.max_inner_iterations, 2 * x.shape[-1]),
            radius=state.radius,
        )
        step = found.step
        slope = problem.inner(x, here.grad, step)
        predicted = (problem.inner(x, found.residual, step) - slope) / 2
        trial = problem.sample(problem.retract(x, step))
        new_slope = problem.inner(trial.x, trial.grad, problem.transport(x, trial.x, step))
        # Where the cost cannot tell the two points apart, the trapezoid rule on the slopes can.
        actual = here.cost - trial.cost
        actual = actual.where(~(actual.abs() <= problem.noise(here)), -(slope + new_slope) / 2)
        ratio = actual / predicted
        ratio = ratio.where((ratio + new_slope).isfinite() & (predicted > 0), 0)
        grown = torch.where((ratio > _GOOD) & found.on_boundary, 2 * state.radius, state.radius)
        radius = torch.where(ratio < _POOR, found.length / 4, grown).where(active, state.radius)
        moved = (trial.x != x).any(-1, keepdim=True) & (problem.extent(x, step) > problem.eps)
        return _State(trial.where(ratio > _ACCEPTED, here), radius, state.first, exhausted=~moved)
