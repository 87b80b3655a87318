"""A line search for each problem of a batch, which works below the rounding of the cost."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..manifolds._host import can_look
from ..manifolds._inputs import integer, number
from ._objective import Sample
from .problem import Problem


@dataclass(frozen=True)
class LineSearch:
    """A search for a step that meets the strong Wolfe conditions, by bracketing.

    The step must give the share `decrease` of the fall that the slope promises (Armijo) and, unless
    `curvature` is None, reduce the slope to that share. Where the cost changes by less than its
    noise, the slopes judge the decrease instead, as in Hager and Zhang (2005). A trial that is not
    finite is too long.
    """

    curvature: float | None = 0.9
    decrease: float = 1e-4
    max_trials: int = 40

    def __post_init__(self) -> None:
        if self.curvature is not None:
            number("curvature", self.curvature, below=1)
        number("decrease", self.decrease, below=1)
        integer("max_trials", self.max_trials, 1)

    def __call__(
        self, problem: Problem, here: Sample, d: Tensor, slope: Tensor, t: Tensor, active: Tensor
    ) -> tuple[Sample, Tensor]:
        """Search along `d`, on which the cost has the negative `slope`, from the trial step `t`.

        Returns the new sample, and the multiple of `d` that led there: zero where none was found.
        """
        noise, longest = problem.noise(here), problem.longest_step(here.x, d)
        t = t.fmin(longest)
        if problem._variables.any_flat:
            t = t.fmin(_longest_leap(problem, here.x, d))
        searching = active & (slope < 0)
        best, taken = here, torch.zeros_like(t)
        # The bracket: `low` is short of a minimum, and `high` past it.
        low, low_rise, low_slope = taken, taken, slope
        high = high_rise = high_slope = torch.full_like(t, torch.inf)
        for _ in range(self.max_trials):
            trial = problem.sample(problem.retract(here.x, (t * d).where(searching, 0)))
            along = d if problem.ambient_metric else problem.transport(here.x, trial.x, d)
            rise, new_slope = trial.cost - here.cost, problem.inner(trial.x, trial.grad, along)
            finite = (rise + new_slope).isfinite()
            fell = finite & (rise <= self.decrease * t * slope) & (rise < -noise)
            level = finite & (rise.abs() <= noise)
            moved = (trial.x != here.x).any(-1, keepdim=True)
            done = searching & moved & (fell | (level & (new_slope <= -0.8 * slope)))
            if self.curvature is not None:
                # A retraction flattens out far from its base, where a longer step gains nothing.
                spent = (t >= longest) | (rise - low_rise > 0.1 * (t - low) * new_slope)
                flatter = new_slope.abs() <= -self.curvature * slope
                done = done & (flatter | (fell & spent & (new_slope < 0)))
            if can_look(done) and done.all():
                return trial, t
            # A true decrease is kept, in case no step turns out to meet both conditions.
            keep = done | (searching & fell & (trial.cost < best.cost))
            best, taken = trial.where(keep, best), t.where(keep, taken)
            short = (fell | level) & (new_slope < 0) & (rise <= low_rise + noise)
            low, high = t.where(short, low), high.where(short, t)
            narrow = high.fmin(longest) - low <= 1e-4 * low
            searching = searching & ~done & ~narrow & (moved | high.isinf())
            if not searching.any():
                break
            low_rise, high_rise = rise.where(short, low_rise), high_rise.where(short, rise)
            low_slope, high_slope = (
                new_slope.where(short, low_slope),
                high_slope.where(short, new_slope),
            )
            inside = _interpolate(high - low, high_rise - low_rise, low_slope, high_slope, noise)
            beyond = (slope / (slope - low_slope)).where(low_slope > slope, 10).clamp(1.2, 10)
            t = torch.where(high.isinf(), longest.fmin(low * beyond), low + inside * (high - low))
        return best, taken


def _longest_leap(problem: Problem, x: Tensor, d: Tensor) -> Tensor:
    """A leap of many times the size that the start suggests tends to land on a far plateau."""
    sizes = x.abs().maximum((x - problem.start).abs())
    counted = problem.flat_entries & (problem.start != 0) & (d != 0)
    return -1 / (-(d.abs() / sizes).where(counted, torch.nan)).nanmedian(-1, keepdim=True).values


def _interpolate(width: Tensor, rise: Tensor, left: Tensor, right: Tensor, noise: Tensor) -> Tensor:
    """Where in a bracket, as a fraction, its ends suggest that the minimum lies."""
    by_slopes = left / (left - right)
    by_costs = -left * width / (2 * (rise - left * width))
    trust_costs = (rise > noise) & ~((right > 0) & (by_slopes < by_costs))
    fraction = torch.where(trust_costs, by_costs, by_slopes.where(right > 0, 0.5))
    return fraction.clamp(0.05, 0.9).where((rise + right + fraction).isfinite(), 0.2)
