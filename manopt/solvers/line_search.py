"""A line search for each problem of a batch, which works below the rounding of the cost."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..manifolds._inputs import integer, number
from ._algebra import Plain
from ._arrays import Array, every, numbers, some
from .problem import Problem
from .sample import Sample

# Where costs are level, a slope that has turned by less than this share still means a decrease.
_OVERSHOOT = 0.8
# A retraction flattens out far from its base: there the cost falls by less than this share of
# what the slope predicts, and a longer step gains nothing.
_FLATTENED = 0.1
# A bracket of this relative width has closed on a kink.
_NARROW = 1e-4
# The least and the most by which a step that was too short is multiplied.
_GROWTH = (1.2, 10.0)
# A trial stays within these fractions of its bracket, and is at the third if costs say nothing.
_INSIDE, _BLIND = (0.05, 0.9), 0.2


@dataclass(frozen=True)
class LineSearch:
    """A search for a step that meets the strong Wolfe conditions, by bracketing.

    The step must give the share `decrease` of the fall that the slope predicts (Armijo) and, unless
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
        sample, taken = self.search(problem, here, d, slope, t, active)
        return sample, problem.column(taken)

    def search(
        self, problem: Problem, here: Sample, d: Tensor, slope: Tensor, t: Tensor, active: Tensor
    ) -> tuple[Sample, Array]:
        """The same, with the multiples on the host."""
        # The first trial goes ahead of the read that fetches the arguments with its results.
        algebra, line = problem.space.algebra, _Line(problem, here, d)
        t, longest = algebra.view(t), problem.bounds.longest(line.d)
        t = algebra.fmin(t, longest) if problem.variables.any_compact else t
        t = problem.bounds.first_trial(problem.plain(here)[0], line.d, t)
        t = t if active is problem.everywhere else t * algebra.view(active)
        trial, along = line.at(t)
        new_slope, s, step, most = problem.measure(trial, along, slope, t, longest)
        rise, noise = problem.read(trial).cost - problem.read(here).cost, problem.host_noise(here)
        fell, flatter = self._wolfe(*numbers(s, noise, step, rise, new_slope))
        if every(fell & flatter):
            return trial, step
        return self._narrow(line, _Bracket(s, most), trial, step, new_slope)

    def _wolfe(self, s: Any, noise: Any, step: Any, rise: Any, new_slope: Any) -> tuple[Any, Any]:
        """Whether a step from the slope `s` has lowered the cost enough, and the slope too."""
        sound = (step > 0) & (s < 0) & (abs(rise + new_slope) < np.inf)
        fell = sound & (rise < self.decrease * step * s) & (rise < -noise)
        return fell, abs(new_slope) <= -(self.curvature or np.inf) * s

    def _narrow(
        self, line: "_Line", bracket: "_Bracket", trial: Sample, step: Array, new_slope: Array
    ) -> tuple[Sample, Array]:
        """Go on from a first trial that some problem has not clearly passed."""
        problem, best, s = line.problem, line.here, bracket.slope
        start, noise = problem.read(best), problem.host_noise(best)
        searching = (step > 0) & (s < 0)
        taken = lowest = np.zeros(step.shape)
        for remaining in reversed(range(self.max_trials)):
            now = problem.read(trial)
            rise = now.cost - start.cost
            if some(lost := ~np.isfinite(rise + new_slope)):
                problem.objective.mends |= some(np.isnan(now.norm) & np.isfinite(rise))
                rise[lost] = np.nan
            fell, flatter = self._wolfe(s, noise, step, rise, new_slope)
            fell &= (unbeaten := rise <= lowest + noise)  # A longer step may have leapt a well.
            if every(fell & flatter):
                return trial, step
            level, moved = unbeaten & (np.abs(rise) <= noise), ~now.same(start)
            done = searching & moved & (fell | (level & (new_slope <= -_OVERSHOOT * s)))
            if some(searching & ~(done & flatter)):
                done &= flatter | (fell & (new_slope < 0) & bracket.spent(step, rise, new_slope))
            # A true decrease is kept, in case no step turns out to meet both conditions.
            keep = done | (searching & fell & (rise < lowest))
            best, taken = trial.where(keep, best), np.where(keep, step, taken)
            if not (remaining and some(searching := searching & ~done)):
                break
            lowest = np.where(keep, rise, lowest)
            short = (fell | level) & (new_slope < 0) & (rise <= bracket.low[1] + noise)
            bracket.add(short, np.stack([step, rise, new_slope]))
            if not some(searching := searching & ~bracket.closed & (moved | bracket.open)):
                break
            step = np.where(searching, bracket.next(noise), 0)
            trial, along = line.at(problem.space.algebra.view(problem.column(step)))
            (new_slope,) = problem.measure(trial, along)
        return best, taken


class _Line:
    """The points that the multiples of a tangent vector lead to."""

    def __init__(self, problem: Problem, here: Sample, d: Tensor) -> None:
        space, view = problem.space, problem.space.algebra.view
        self.problem, self.here, self.vector, self.d = problem, here, d, view(d)
        self.w = space.coordinates(here.x, d) if space.orthonormal else d

    def at(self, t: Plain) -> tuple[Sample, Plain]:
        """The sample at this multiple, and the slope there."""
        problem, x, w = self.problem, self.here.x, self.w
        space, algebra = problem.space, problem.space.algebra
        trial = problem.sample(
            problem.retract_from(self.here, algebra.tensor(algebra.finite(t * self.d)))
        )
        if not space.orthonormal:
            return trial, space.inner(trial.x, trial.grad, space.transport(x, trial.x, w))
        w = space.carry(x, trial.x, w) if space.turns else w
        along = self.d if w is self.vector else algebra.view(w)
        return trial, algebra.dot(problem.plain(trial)[1], along)


class _Bracket:
    """`low` is short of a minimum, and `high` past it. Each is a step, a rise and a slope."""

    def __init__(self, slope: Array, longest: Array) -> None:
        self.slope, self.longest = slope, longest
        self.low: Array = np.zeros((3, *slope.shape))
        self.low[2] = slope
        self.high: Array = self.low + np.inf

    def add(self, short: Array, trial: Array) -> None:
        self.low, self.high = np.where(short, trial, self.low), np.where(short, self.high, trial)

    @property
    def open(self) -> Array:
        flags: Array = np.isinf(self.high[0])
        return flags

    @property
    def closed(self) -> Array:
        flags: Array = np.fmin(self.high[0], self.longest) <= (1 + _NARROW) * self.low[0]
        return flags

    def spent(self, t: Array, rise: Array, slope: Array) -> Array:
        """Whether a step longer than `t` is barred, or would gain nothing."""
        flattened = rise - self.low[1] > _FLATTENED * (t - self.low[0]) * slope
        flags: Array = (t >= self.longest) | flattened
        return flags

    def next(self, noise: Array) -> Array:
        """The step at which the ends suggest that the minimum lies."""
        (low, _, left), right = self.low, self.high[2]
        growth = np.where(left > self.slope, self.slope / (self.slope - left), np.inf)
        width, rise = self.high[:2] - self.low[:2]
        by_slopes, by_costs = left / (left - right), -left * width / (2 * (rise - left * width))
        trust_costs = (rise > noise) & ~((right > 0) & (by_slopes < by_costs))
        fraction = np.where(trust_costs, by_costs, np.where(right > 0, by_slopes, 0.5))
        fraction = np.where(np.isfinite(rise + right + fraction), fraction.clip(*_INSIDE), _BLIND)
        beyond = np.fmin(self.longest, low * growth.clip(*_GROWTH))
        step: Array = np.where(self.open, beyond, low + fraction * width)
        return step
