"""Near the boundary of an open manifold, its metric hides ways that its entries still have."""

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, read, some
from .._variables import greatest_ratio
from ..local import Local
from ..problem import Problem
from ..sample import Sample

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
    """Small entries of `Positive` moved to its floor, or from it to `tol`, as their slopes say.

    They must still slope so there, and the cost must not rise. Steps in the metric would change
    them only by a constant factor. None if no problem has such entries.
    """
    floor, here, x = problem.objective.floor, local.here, local.here.x
    assert floor is not None
    falling = floor.below(x, _SMALL) & ~floor.below(x, 1) & (here.egrad > 0)
    rising = floor.resting(x, here.cost, here.egrad) & (here.egrad < 0)
    raised = problem.default_tol / 2 * problem.variables.entry_scale(x)
    for _ in range(_TRIES):
        chosen = (falling | rising) & problem.column(mask)
        if not some(mask := read(chosen.any(-1, True))[0] > 0):
            return None
        there = local.far_sample(raised.where(rising, floor.height(x)).where(chosen, x))
        turned = (falling | rising) & ~(there.egrad * here.egrad.sign() > 0)
        (any_turned,) = problem.measure(there, turned.any(-1, True))
        rise = problem.read(there).cost - problem.read(here).cost
        if some(done := mask & (any_turned == 0) & (rise <= problem.host_noise(here))):
            return there.where(done, here)
        mask, falling, rising = mask & (any_turned > 0), falling & ~turned, rising & ~turned
    return None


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
