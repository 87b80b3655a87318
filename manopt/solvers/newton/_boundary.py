"""Near the boundary of an open manifold, its metric hides ways that its entries still have."""

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, read, some
from .._variables import greatest_ratio
from ..local import Local
from ..problem import Problem
from ..sample import Sample
from ._noise import CLEAR

# Steps in the metric begin to crawl where it magnifies a rounding by this factor.
_MAGNIFIED = 100
# Each projected step is this share of the last one that was tried.
_SHORTER = 0.25
# Beside the greatest, an entry is small below this power of eps.
_SMALL = 1 / 6
# The sets of entries that are tried on the floor.
_TRIES = 3


def near_boundary(problem: Problem, x: Tensor, hard: bool) -> tuple[Tensor, Array]:
    """The variables whose rounding the metric magnifies, and the problems that have one.

    The factor is eps^(-1/3), or less for a solve that has been `hard`.
    """
    variables = problem.variables
    if problem.space.ambient or variables.all_flat:
        return problem.nowhere, np.zeros((problem.count, 1), np.bool_)
    factor = _MAGNIFIED if hard else problem.eps ** (-1 / 3)
    near = variables.resolution(x) > factor * problem.eps * variables.sizes(x)
    near = (near | _vanishing(problem, x)) & ~variables.flat & (variables.sizes(x) > 0)
    return near, read(near.any(-1, keepdim=True))[0] > 0


def _vanishing(problem: Problem, x: Tensor) -> Tensor:
    """The entries of `Positive` that are far below the greatest.

    Each is rounded by its own size, so only the others show how near it is to zero.
    """
    floor = problem.objective.floor
    return floor.below(x, 1 / 3) if floor else problem.nowhere


def to_the_floor(problem: Problem, local: Local, mask: Array) -> Sample | None:
    """Small entries of `Positive` put on its floor, or else raised from it, as their slopes say.

    Steps in the metric would change them only by a constant factor. None if no problem moves.
    """
    floor, here, x = problem.objective.floor, local.here, local.here.x
    assert floor is not None
    falling = floor.below(x, _SMALL) & ~floor.below(x) & (here.egrad > 0)
    for _ in range(_TRIES):
        if not some(trying := mask & (read(falling.any(-1, True))[0] > 0)):
            break
        there = local.far_sample(floor.height(x).where(falling & problem.column(trying), x))
        turned = falling & ~(there.egrad > 0)
        (any_turned,) = problem.measure(there, turned.any(-1, True))
        if some(done := trying & (any_turned == 0) & _is_no_higher(problem, there, here)):
            return there.where(done, here)
        falling = falling & ~turned & turned.any(-1, True)
    return _raised(problem, local, mask, floor.below(x, 1) & (here.egrad < 0))


def _raised(problem: Problem, local: Local, mask: Array, rising: Tensor) -> Sample | None:
    """The `rising` entries go to `tol` of the greatest, or to where their slopes vanish."""
    here, x, rising = local.here, local.here.x, rising & problem.column(mask)
    if not rising.any():
        return None
    way = (problem.default_tol * problem.variables.entry_scale(x) - x) * rising
    change = local.far_sample(x + way).egrad - here.egrad
    way = way * (-here.egrad / change).clamp_max_(1).where(change > 0, 1)
    # A slope that is only rounding would gain about the square of that.
    rising = rising & (way > CLEAR * x) & (-here.egrad * way > problem.eps**1.5 * here.cost.abs())
    if not some(mask := read(rising.any(-1, True))[0] > 0):
        return None
    there = local.far_sample((x + way).to(x.dtype).where(rising, x))
    done = mask & _is_no_higher(problem, there, here)
    return there.where(done, here) if some(done) else None


def _is_no_higher(problem: Problem, there: Sample, here: Sample) -> Array:
    flags: Array = problem.read(there).cost - problem.read(here).cost <= problem.host_noise(here)
    return flags


def projected_step(problem: Problem, here: Sample, near: Tensor, least: Array) -> Sample | None:
    """A step of the variables that are `near` against the Euclidean gradient, and a projection.

    A nearly singular matrix can then turn its eigenvectors, or leave the boundary. The sample is
    `here` for the problems whose cost it does not lower by `least`, and None if that is all.
    """
    space, x = problem.space, here.x
    # A projection would raise an entry that is rightly on its way to zero.
    near = near & ~(_vanishing(problem, x) & (here.egrad >= 0))
    slope = here.egrad.where(near, 0)
    step = (slope / greatest_ratio(slope.abs(), problem.variables.entry_scale(x))).nan_to_num_(
        0, 0, 0
    )
    (promise,) = read((step * slope).sum(-1, keepdim=True))
    best, fall, share = x, np.zeros_like(least), 1.0
    while share > problem.eps and some(share * promise > np.maximum(least, fall)):
        moved = space.each(lambda leaf, a: leaf._unchecked.project(a), x - share * step)
        trial = space.join(moved).where(near, x)
        (gain,) = read(here.cost - problem.cost(trial))
        lower = (gain > np.maximum(least, fall)) & (gain < np.inf)
        best, fall = torch.where(problem.column(lower), trial, best), np.where(lower, gain, fall)
        share *= _SHORTER
    if not some(fall > 0):
        return None
    there = problem.sample(best)
    there = there.where(np.isfinite(problem.read(there).norm), here)
    if not problem.variables.alone:  # In the metric that was a leap, which outdates the curvatures.
        problem.equilibrate(there, problem.column(fall > 0))
    return there
