"""A line search for each problem of a batch, which works below the rounding of the cost."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ._objective import Objective, Sample
from ._progress import Progress
from ._space import Numbers

_SUFFICIENT = 1e-4
_MOST_TRIALS = 40
# A product below this may have underflowed in float32.
_LEAST = 1e-30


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
    progress: Progress,
    flatness: float | None,
) -> Landing:
    """Search along `d`, on which the cost falls at the rate `slope`, from the trial step `t`.

    A step must lower the cost enough (Armijo) and, unless `flatness` is None, reduce the slope to
    that fraction (strong Wolfe). Where the cost changes by less than its noise, the slopes judge
    the decrease instead, as in Hager and Zhang (2005). A trial that is not finite is too long.
    """
    space, noise = objective.space, progress.noise
    # Within tolerance, a search is only there to find a fall that the gradient hides.
    content = progress.norm <= progress.tolerated
    longest = space.longest_multiple(now.x, d)
    t = np.fmin(t, longest)
    best, taken, searching = now, np.zeros_like(t), active
    # The bracket: `low` is short of a minimum, and `high` past it.
    low, low_cost, low_slope, high = taken, now.cost, slope, np.full_like(t, np.inf)
    high_cost = high_slope = high
    for count in range(_MOST_TRIALS):
        step = space.only(searching, space.scale(t, d))
        trial = objective.sample(space.among(searching, "retract", now.x, step), searching)
        new_slope = space.inner(trial.x, trial.grad, space.carry(now.x, trial.x, d))
        rise = trial.cost - now.cost
        fell, level, lower = _judge(t, slope, rise, new_slope, noise)
        done = searching & lower
        if flatness is not None:
            # A retraction flattens out far from its base, where a longer step gains nothing.
            spent = (t >= longest) | (trial.cost - low_cost > 0.1 * (t - low) * new_slope)
            done &= _is_flatter(slope, new_slope, flatness) | (fell & spent & (new_slope < 0))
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
        if count:
            searching = searching & ~(content & (-slope * high <= noise))
        if not searching.any():
            break
        inside = _interpolate(high - low, high_cost - low_cost, low_slope, high_slope, noise)
        beyond = np.where(low_slope > slope, slope / (slope - low_slope), 10).clip(1.2, 10)
        t = np.where(np.isinf(high), np.fmin(low * beyond, longest), low + inside * (high - low))
    return Landing(best, taken)


def quick_search(
    objective: Objective,
    x: Numbers,
    grad: Numbers,
    d: Numbers,
    progress: Progress,
    bound: float,
    flatness: float,
) -> tuple[Numbers, float, Numbers, Numbers, float] | None:
    """What `line_search` finds for a single problem, if a trial or one shorter one will do.

    That is the point, its cost, gradient and Euclidean gradient, and the gradient's norm. Rows are
    arrays here, and `bound` is the space's `least_bounded_square`.
    """
    space, slope, noise, square = objective.space, float(grad.dot(d)), progress.noise, d.dot(d)
    if not slope < -_LEAST or (square > bound and len(space.leaves) > 1):
        return None
    t = 1.0 if square <= bound else math.sqrt(bound / square)
    for _ in range(2):
        y = space.retract_array(x, d if t == 1 else t * d)
        cost, egrad = objective.sample_array(y)
        grad = space.tangent_array(y, egrad)
        rise, new_slope, square = cost - progress.cost, float(grad.dot(d)), float(grad.dot(grad))
        fell, level, lower = _judge(t, slope, rise, new_slope, noise)
        if lower and _is_flatter(slope, new_slope, flatness) and square > _LEAST:
            return y, cost, grad, egrad, math.sqrt(square)
        if fell or (level and new_slope < 0):
            break
        t *= float(_interpolate(*map(np.float64, (t, rise, slope, new_slope, noise))))  # type: ignore[arg-type]
    return None


def _judge(t: Any, slope: Any, rise: Any, new_slope: Any, noise: Any) -> tuple[Any, Any, Any]:
    """Whether the cost fell enough, whether it stayed level, and whether the step is a decrease.

    The arguments are arrays, or plain numbers.
    """
    finite = abs(rise + new_slope) < math.inf
    fell = finite & (rise <= _SUFFICIENT * t * slope) & (rise < -noise)
    level = finite & (abs(rise) <= noise)
    return fell, level, fell | (level & (new_slope <= -0.8 * slope))


def _is_flatter(slope: Any, new_slope: Any, flatness: float) -> Any:
    return abs(new_slope) <= -flatness * slope


def _interpolate(
    width: Numbers, rise: Numbers, left: Numbers, right: Numbers, noise: Numbers
) -> Numbers:
    """Where in a bracket, as a fraction, its ends suggest that the minimum lies."""
    by_slopes = left / (left - right)
    by_costs = -left * width / (2 * (rise - left * width))
    trust_costs = (rise > noise) & ~((right > 0) & (by_slopes < by_costs))
    fraction = np.where(trust_costs, by_costs, np.where(right > 0, by_slopes, 0.5))
    return np.where(np.isfinite(rise + right + fraction), fraction.clip(0.05, 0.9), 0.2)
