"""A line search that steps across a kink, on which a strong Wolfe search would close in."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .._arrays import Array, some
from ..line_search import LineSearch
from ..problem import Problem
from ..sample import Sample

# The shares of a step that was too long between which the next trial lies.
_INSIDE = (0.1, 0.5)


@dataclass(frozen=True)
class WeakWolfe(LineSearch):
    """A step that lowers the cost, and ends on a slope above `curvature` times the first.

    It doubles and bisects, as in Lewis and Overton (2013). Where the cost changes by less than its
    noise, the slopes judge: a convex cost rises by no more than the slope at the end of a stretch
    times its length.
    """

    curvature: float = 0.5
    max_trials: int = 50

    def search(
        self, problem: Problem, here: Sample, d: Tensor, slope: Tensor, t: Tensor, active: Tensor
    ) -> tuple[Sample, Array]:
        d = _held_back(problem, here, d)
        columns = slope, t * active, problem.longest_step(here.x, d)
        s, step, longest = problem.measure(here, *(a.expand(problem.count, 1) for a in columns))
        noise, cost, step = (
            problem.host_noise(here),
            problem.read(here).cost,
            np.fmin(step, longest),
        )
        searching = (step > 0) & (s < 0)
        best, low, high = here, np.zeros_like(step), np.full_like(step, np.inf)
        taken = low_rise = low
        for _ in range(self.max_trials):
            move = (problem.column(np.where(searching, step, 0)) * d).nan_to_num_(0)
            trial = problem.sample(problem.retract(here.x, move))
            along = d if problem.ambient_metric else problem.transport(here.x, trial.x, d)
            new_slope, differs = problem.measure(
                trial, problem.inner(trial.x, trial.grad, along), (trial.x != best.x).any(-1, True)
            )
            rise, moved = problem.read(trial).cost - cost, differs > 0
            rise = np.where(np.abs(rise) <= noise, low_rise + (step - low) * new_slope, rise)
            fell = np.isfinite(rise + new_slope) & (rise <= self.decrease * step * s)
            keep = searching & fell & moved
            best, taken = trial.where(keep, best), np.where(keep, step, taken)
            low, low_rise = np.where(fell, step, low), np.where(fell, rise, low_rise)
            high = np.where(fell, high, step)
            done = fell & ((new_slope >= self.curvature * s) | (step >= longest))
            searching &= ~done & (high - low > problem.eps**0.5 * low) & (moved | np.isinf(high))
            if not some(searching) or problem.out_of_time():
                break
            parabola = np.nan_to_num(s * step / (2 * (s * step - rise))).clip(*_INSIDE)
            inside = np.where(low > 0, np.sqrt(low) * np.sqrt(high), parabola * high)
            beyond = np.fmin(longest, step * np.maximum(np.sqrt(step), 2))
            step = np.where(np.isinf(high), beyond, inside)
        return best, taken


def _held_back(problem: Problem, here: Sample, d: Tensor) -> Tensor:
    """`d`, but not in variables so near a boundary of the manifold that they count for nothing.

    BFGS would take them on to the end of the range, where they bar every step.
    """
    variables = problem.variables
    if variables.all_flat or variables.compact or variables.alone:
        return d
    faded = variables.lengths(here.x, here.grad) <= problem.eps * problem.noise(here)
    return d.where(~(faded & (here.egrad != 0) & ~variables.flat), 0)
