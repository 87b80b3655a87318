"""A line search that steps across a kink, on which a strong Wolfe search would close in."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._objective import Sample
from ..line_search import LineSearch
from ..problem import Problem


@dataclass(frozen=True)
class WeakWolfe(LineSearch):
    """A step that lowers the cost, and ends on a slope above `curvature` times the first.

    It doubles and bisects, as in Lewis and Overton (2013). Where the cost changes by less than its
    noise, the slopes judge: a convex cost rises by no more than the slope at the end of a stretch
    times its length.
    """

    curvature: float = 0.5
    max_trials: int = 50

    def __call__(
        self, problem: Problem, here: Sample, d: Tensor, slope: Tensor, t: Tensor, active: Tensor
    ) -> tuple[Sample, Tensor]:
        noise, longest = problem.noise(here), problem.longest_step(here.x, d)
        t = t.fmin(longest)
        searching = active & (slope < 0)
        best, low, high = here, torch.zeros_like(t), torch.full_like(t, math.inf)
        taken = low_rise = low
        for _ in range(self.max_trials):
            trial = problem.sample(problem.retract(here.x, (t * d).where(searching, 0)))
            along = d if problem.ambient_metric else problem.transport(here.x, trial.x, d)
            rise, new_slope = trial.cost - here.cost, problem.inner(trial.x, trial.grad, along)
            rise = (low_rise + (t - low) * new_slope).where(rise.abs() <= noise, rise)
            fell = (rise + new_slope).isfinite() & (rise <= self.decrease * t * slope)
            moved = (trial.x != best.x).any(-1, keepdim=True)
            keep = searching & fell & moved
            best, taken = trial.where(keep, best), t.where(keep, taken)
            low, low_rise, high = (
                t.where(fell, low),
                rise.where(fell, low_rise),
                high.where(fell, t),
            )
            done = fell & ((new_slope >= self.curvature * slope) | (t >= longest))
            searching = searching & ~done & (high - low > problem.eps**0.5 * low)
            searching = searching & (moved | high.isinf())
            if not searching.any():
                break
            parabola = (slope * t / (2 * (slope * t - rise))).nan_to_num(0).clamp(0.1, 0.5)
            inside = torch.where(low > 0, low.sqrt() * high.sqrt(), parabola * high)
            t = torch.where(high.isinf(), longest.fmin(t * t.sqrt().clamp_min(2)), inside)
        return best, taken
