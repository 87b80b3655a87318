"""A line search for each problem of a batch, which works below the rounding of the cost."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ._objective import Objective, Sample
from ._space import Numbers

_SUFFICIENT = 1e-4
_MOST_TRIALS = 40


class Landing(NamedTuple):
    sample: Sample
    #: The multiple of the direction that was taken; zero where no step was found.
    t: Numbers


def line_search(
    objective: Objective,
    now: Sample,
    d: Tensor,
    slope: Numbers,
    t: Numbers,
    active: Numbers,
    noise: Numbers,
    flatness: float | None,
) -> Landing:
    """Search along `d`, on which the cost falls at the rate `slope`, from the trial step `t`.

    A step must lower the cost enough (Armijo) and, unless `flatness` is None, reduce the slope to
    that fraction (strong Wolfe). Where the cost changes by less than its `noise`, the slopes judge
    the decrease instead, as in Hager and Zhang (2005). A trial that is not finite is too long.
    """
    space = objective.space
    longest = space.longest_multiple(now.x, d)
    t = np.fmin(t, longest)
    best, taken, searching = now, np.zeros_like(t), active
    # The bracket: `low` is short of a minimum, and `high` past it.
    low, low_cost, low_slope, high = taken, now.cost, slope, np.full_like(t, np.inf)
    high_cost = high_slope = high
    for _ in range(_MOST_TRIALS):
        trial = objective.sample(space.retract(now.x, space.only(searching, space.scale(t, d))))
        new_slope = space.inner(trial.x, trial.grad, space.carry(now.x, trial.x, d))
        rise = trial.cost - now.cost
        finite = np.isfinite(rise + new_slope)
        fell = finite & (rise <= _SUFFICIENT * t * slope) & (rise < -noise)
        level = finite & (np.abs(rise) <= noise)
        done = searching & (fell | (level & (new_slope <= -0.8 * slope)))
        if flatness is not None:
            # A retraction flattens out far from its base, where a longer step gains nothing.
            spent = (t >= longest) | (trial.cost - low_cost > 0.1 * (t - low) * new_slope)
            done &= (np.abs(new_slope) <= -flatness * slope) | (fell & spent & (new_slope < 0))
        if done.all():
            return Landing(trial, t)
        # A true decrease is kept, in case no step turns out to meet both conditions.
        keep = done | (searching & fell & (trial.cost < best.cost))
        best, taken = best.replace(space, keep, trial), np.where(keep, t, taken)
        searching = searching & ~done
        if not searching.any():
            break
        short = (fell | level) & (new_slope < 0) & (trial.cost <= low_cost + noise)
        low, low_cost, low_slope = np.where(
            short, (t, trial.cost, new_slope), (low, low_cost, low_slope)
        )
        high, high_cost, high_slope = np.where(
            short, (high, high_cost, high_slope), (t, trial.cost, new_slope)
        )
        searching = searching & ~(np.fmin(high, longest) - low <= 1e-4 * low)
        if not searching.any():
            break
        inside = _interpolate(high - low, high_cost - low_cost, low_slope, high_slope, noise)
        beyond = np.where(low_slope > slope, slope / (slope - low_slope), 10).clip(1.2, 10)
        t = np.where(np.isinf(high), np.fmin(low * beyond, longest), low + inside * (high - low))
    return Landing(best, taken)


def _interpolate(
    width: Numbers, rise: Numbers, left: Numbers, right: Numbers, noise: Numbers
) -> Numbers:
    """Where in a bracket, as a fraction, its ends suggest that the minimum lies."""
    by_slopes = left / (left - right)
    by_costs = -left * width / (2 * (rise - left * width))
    trust_costs = (rise > noise) & ~((right > 0) & (by_slopes < by_costs))
    fraction = np.where(trust_costs, by_costs, np.where(right > 0, by_slopes, 0.5))
    return np.where(np.isfinite(rise + right + fraction), fraction.clip(0.05, 0.9), 0.2)
