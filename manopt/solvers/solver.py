"""The base class of every method of `minimize`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ._arrays import Array, some
from .line_search import LineSearch
from .newton_test import NewtonTest, estimate_error
from .problem import Problem
from .sample import Sample
from .stopping import Polish, State, Stopping, Verdict

# Toward a singular minimum a Newton step leaves 0.3 of the slope, and a longer one is better.
_POLISHING = LineSearch(curvature=0.25, max_trials=20)
_AT_THE_FLOOR = LineSearch(max_trials=4)
# The most corrections of one step, and the share of its predicted decrease that they must reach.
_CORRECTIONS, _SUFFICIENT = 5, 0.1


@dataclass(frozen=True)
class Solver:
    """Frozen options, with a state that the solver starts, steps and judges.

    A subclass must give `step`. Pass an instance to `minimize` as its `method`.
    """

    #: Whether the first sample has a gradient.
    uses_gradient: ClassVar[bool] = True
    #: Whether the cost must be differentiable, so that a start with no gradient is a failure.
    smooth: ClassVar[bool] = True
    #: Whether Newton steps may take over a small problem on which the method crawls.
    hybrid: ClassVar[bool] = False
    #: The default of `minimize`.
    max_iterations: ClassVar[int] = 10_000

    stopping: Stopping = field(default=NewtonTest(), kw_only=True)

    @property
    def name(self) -> str:
        """What the result calls the method."""
        return type(self).__name__

    def start(self, problem: Problem, here: Sample) -> State:
        """The state at the start, and after the point has been moved for the solver."""
        return State(here)

    def step(self, problem: Problem, state: Any, active: Tensor) -> State:
        """The state after one iteration, which may be the same object.

        Whatever it does to the points of problems that are not `active` is undone.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def judge(self, problem: Problem, state: Any, running: Tensor) -> Verdict:
        """Which of the running problems have ended; by default, what `stopping` says."""
        return self.stopping.judge(problem, state, running)

    def polish(self, problem: Problem, here: Sample, polish: Polish) -> tuple[Sample, Array]:
        """Search along Newton steps; returns the new sample and the multiples that were taken."""
        if polish.correction is not None:
            sample, found = _corrected(problem, here, polish, polish.correction)
            if some(rest := polish.mask & ~found):
                other, taken = self.polish(
                    problem, here, polish._replace(mask=rest, correction=None)
                )
                return sample.where(found, other), np.where(found, 1, taken)
            return sample, 1.0 * found
        slope = problem.inner(here.x, here.grad, polish.step)
        if some(polish.concave):  # From a saddle, the mean slope over the step is what descends.
            slope = slope.minimum(problem.column(np.where(polish.concave, -polish.gain, np.inf)))
        active = problem.column(polish.mask)
        search = _POLISHING if some(polish.real & polish.mask) else _AT_THE_FLOOR
        return search.search(problem, here, polish.step, slope, problem.ones, active)

    def error(self, problem: Problem, here: Sample, mask: Array) -> Array:
        """The distance to the minimiser, for problems that ended without an estimate of it."""
        if self.uses_gradient and self.smooth:
            return estimate_error(problem, here, mask)
        return np.full(mask.shape, np.inf)


def _corrected(
    problem: Problem, here: Sample, polish: Polish, correction: Callable[[Sample], Tensor]
) -> tuple[Sample, Array]:
    """The whole step with second-order corrections, and where that has lowered the cost.

    A straight step leaves a curved valley, so a line search would cut it short.
    """
    noise, cost = problem.host_noise(here), problem.read(here).cost
    goal = cost - _SUFFICIENT * polish.gain + noise
    trial = problem.sample(
        problem.retract_from(here, polish.step.where(problem.column(polish.mask), 0))
    )
    pending = polish.mask & np.isfinite(problem.read(trial).cost + problem.read(trial).norm)
    for _ in range(_CORRECTIONS):
        if not some(pending):
            break
        step = correction(trial).where(problem.column(pending), 0).nan_to_num_(0, 0, 0)
        further = problem.sample(problem.retract_from(trial, step))
        now, last = problem.read(further), problem.read(trial)
        pending = pending & (now.cost < last.cost + noise) & np.isfinite(now.norm)
        trial = further.where(pending, trial)
        # The nearer the floor, the more the next Hessian shows of the valley itself.
        pending = pending & ((now.cost > goal) | (2 * now.norm < last.norm))
    reached = problem.read(trial)
    return trial, polish.mask & (reached.cost <= goal) & np.isfinite(reached.cost + reached.norm)
