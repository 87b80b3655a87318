"""What derivatives at one point cannot show: lower ground and runaway variables."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, read, some
from .._space import magnitude
from .._variables import greatest_ratio
from ..local import Local
from ..problem import Problem
from ._estimate import Assessment
from ._noise import CLEAR
from ._ray import Lower

#: The longer of the two probes along flat directions, as a share of each variable's scale.
LONG = 0.1
# A variable has run away if it has grown by the first factor; after a failure, by the second.
GROWN, GROWN_IN_VAIN = 50, 10
# One step may take it there before the cost has settled. Beyond this factor the start is rounding.
_LEAP = 1e16


def look_further(assessment: Assessment, local: Local, step: Tensor | None, least: Array) -> Lower:
    """Moves that lower the cost by more than `least`, as past a point of inflection.

    They go on along the `step`, and both ways where the curvature is unknown.
    """
    problem, model, own = assessment.problem, assessment.model, assessment.scales.own
    x, short = local.here.x, problem.eps**0.25
    lower = Lower(torch.zeros_like(local.here.grad), np.zeros_like(least))

    def extent(v: Tensor) -> Tensor:
        return greatest_ratio(problem.variables.lengths(x, v), own)

    def fall_along(move: Tensor) -> Array:
        nonlocal lower
        move = move.nan_to_num(0, 0, 0)
        (fall,) = read(local.here.cost - local.far_cost(move))
        lower = lower.or_take(local, move, fall, least)
        return fall

    if step is not None:  # A point of inflection is two Newton steps away.
        fall_along(step * (short / extent(step)).clamp_min(CLEAR))
    directions = [model.flat_direction()] if some(model.doubtful & (least < np.inf)) else []
    if some((assessment.noise.rough | ~model.present[:, :1]) & (least < np.inf)):
        directions.append(assessment.noise.long)
    for v in directions:
        v = v / extent(v)
        ahead, behind = fall_along(LONG * v), fall_along(-LONG * v)
        # A term of third or fourth order may prevail over a short move, if it can be seen there.
        ratio = short / LONG
        seen = ratio**3 * np.abs(ahead - behind) + ratio**4 * np.abs(ahead + behind)
        if some(~(seen <= least) & (least < np.inf)) or some(assessment.noise.rough):
            fall_along(short * v)
            fall_along(-short * v)
    return lower


def require_definite(assessment: Assessment, local: Local, least: Array) -> None:
    """Raise if the plain gradient leads lower than the user's preconditioner lets Lanczos see."""
    problem, here = assessment.problem, local.here
    extent = greatest_ratio(problem.variables.lengths(here.x, here.grad), assessment.scales.own)
    move = (here.grad * (-(problem.eps ** (1 / 3)) / extent)).nan_to_num_(0, 0, 0)
    if some(read(here.cost - local.cost(move))[0] > least):
        raise ValueError(
            "preconditioner must be positive definite, but it drops a part of the gradient along "
            "which the cost still falls; to hold a variable, leave it out of the point"
        )


def runs_away(problem: Problem, x: Tensor, direction: Tensor, factor: float) -> Array:
    """Whether `direction` moves entries that have grown by `factor` while the cost has settled."""
    variables = problem.variables
    growth = x.abs() / problem.start.abs().clamp_min(1)
    shares = (variables.lengths(x, direction) / variables.sizes(x)).nan_to_num_(0, 0)
    own, leapt, whole = read(*((shares * (growth > a)).amax(-1, True) for a in (factor, _LEAP, -1)))
    moved: Array = own > LONG * whole
    return moved & (problem.progress.settled() | (leapt > LONG * whole)) if some(moved) else moved


def escaped(assessment: Assessment, local: Local, mask: Array, noise: Array) -> Array:
    """Whether variables have run away along the directions that now look flat.

    They have not if the cost is the same where those lead back to the start.
    """
    problem, model, x = assessment.problem, assessment.model, local.here.x
    if some(mask := mask & runs_away(problem, x, v := model.flat_direction(), GROWN_IN_VAIN)):
        back = model.flat_part(problem.toward(x, problem.start))
        mask &= ~(np.abs(read(local.far_cost(back) - local.here.cost)[0]) <= noise)
    return mask & ~ignores_scale(assessment, model.flat_part, v) if some(mask) else mask


def ignores_scale(
    assessment: Assessment, flat_part: Callable[[Tensor], Tensor], v: Tensor
) -> Array:
    """Whether `v` moves only entries whose common scale plays no part, as in a cosine.

    Steps let such entries grow, and their slopes fade as they do, but that is no plateau. It shows
    by Euler's identity, at a point that has a gradient.
    """
    problem, local = assessment.problem, assessment.local
    x = local.here.x.double() * problem.variables.flat
    scaled = (flat_part(problem.to_tangent(local.here.x, x)) - x).abs() < LONG * x.abs()
    moves = scaled * assessment.scales.range * assessment.noise.directions / 2
    samples = [local.far_sample(local.retract(move)) for move in moves]
    terms = torch.stack([there.egrad * there.x * scaled for there in samples])
    total, size, rest, whole = read(
        *(terms.sum(-1, True).abs().sum(0), terms.abs().sum(-1, True).sum(0)),
        *(magnitude(v * ~scaled), magnitude(v)),
    )
    flags: Array = (total < problem.eps ** (1 / 3) * size) & (rest < LONG * whole)
    return flags
