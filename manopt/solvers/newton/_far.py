"""What derivatives at one point cannot show: lower ground, plateaus and runaway variables."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._gradient import filled
from ...manifolds._torch import gradients
from .._arrays import Array, finite, largest, read, some
from .._variables import greatest_ratio
from ..local import Change, Local
from ..problem import Problem
from ..sample import Sample
from ._estimate import Assessment
from ._model import SIGNIFICANT, UNSURE
from ._noise import CLEAR

# The longer of the two probes along flat directions, as a share of each variable's scale.
_LONG = 0.1
# The multiples of its scale by which a variable without any slope is moved, to find one.
_RUNG = 4.0
_LADDER = [_RUNG**k for k in range(-2, 7)]
# Multiples a tenth apart, which meet a well up to about twenty of its widths away.
_COMB = [sign * 2 ** (k / 8) for k in range(8, -33, -1) for sign in (1, -1)]
# After so many bisections, a slope that rises from the edge as a square is still above rounding.
_BISECTIONS = 7
# A variable has run away if it has grown by the first factor; after a failure, by the second.
GROWN, GROWN_IN_VAIN = 50, 10
# One step may take it there before the cost has settled. Beyond this factor the start is rounding.
_LEAP = 1e16
# A cost may refuse a far point, as a distribution does a scale of zero. That is no fault of it.
_REFUSALS = (ValueError, ArithmeticError)
# The derivatives that are taken to see whether a cost is a polynomial.
_DEGREE = 5


class Lower(NamedTuple):
    """The best of the moves that were tried, and by how much it lowers the cost; or zero."""

    move: Tensor
    fall: Array

    def or_take(self, local: Local, move: Tensor, fall: Array, least: Array) -> "Lower":
        if not some(lower := (fall > np.maximum(least, self.fall)) & (fall < np.inf)):
            return self
        return Lower(
            move.where(local.space.column(lower), self.move), np.where(lower, fall, self.fall)
        )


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
        try:
            (fall,) = read(local.here.cost - local.cost(move))
        except _REFUSALS:
            return np.full_like(least, np.nan)
        lower = lower.or_take(local, move, fall, least)
        return fall

    if step is not None:  # A point of inflection is two Newton steps away.
        fall_along(step * (short / extent(step)).clamp_min(CLEAR))
    directions = [model.flat_direction()] if some(model.doubtful & (least < np.inf)) else []
    if some((assessment.noise.rough | ~model.present[:, :1]) & (least < np.inf)):
        directions.append(assessment.noise.long)
    for v in directions:
        v = v / extent(v)
        ahead, behind = fall_along(_LONG * v), fall_along(-_LONG * v)
        # A term of third or fourth order may prevail over a short move, if it can be seen there.
        ratio = short / _LONG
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


#: For multiples of a move: the slope there, or zero if it is nil; the move; and the cost's fall.
Ray = Callable[[Array], tuple[Array, Tensor, Array]]


def search_plateau(
    assessment: Assessment, lower: Lower, least: Array
) -> tuple[Lower, Array, Array]:
    """Move where the cost has no slope at or near the point, until it has one.

    If it fades out, that is a plateau. If it ends at an edge, or never shows, that is the floor.
    Returns lower ground, the problems on a plateau, and those that have travelled there.
    """
    lower, fades, travelled = _along_variables(assessment, lower, least)
    pending = largest(assessment.model.doubtful) & (least < np.inf) & (lower.fall == 0) & ~fades
    if assessment.dense and assessment.problem.variables.any_flat and some(pending):
        lower, oblique, moved = _along_flat_directions(assessment, lower, least, pending)
        return lower, fades | oblique, np.where(oblique, moved, travelled)
    return lower, fades, travelled


def _along_variables(
    assessment: Assessment, lower: Lower, least: Array
) -> tuple[Lower, Array, Array]:
    """The slope in a single variable is mixed with no noise, and shows until it underflows."""
    problem, local, scales = assessment.problem, assessment.local, assessment.scales
    variables, x, noise = problem.variables, local.here.x, assessment.noise
    limits = torch.finfo(torch.float32 if problem.space.single else x.dtype)
    idle = (noise.slopes < limits.tiny / limits.eps) & (variables.lengths(x, noise.long) > 0)
    way = problem.start - x
    found, travelled = (a > 0 for a in read(idle.any(-1, True), (idle & (way != 0)).any(-1, True)))
    fades, pending = np.zeros_like(found), found & (least < np.inf)
    if not some(pending):
        return lower, fades, travelled
    u = scales.scale * noise.directions[0] * idle
    back = variables.flat & (way != 0)
    u = local.project(problem.to_tangent(x, torch.where(back, u.copysign(way), u)))

    def ray(t: Array) -> tuple[Array, Tensor, Array]:
        multiple = problem.column(t)
        move = u * multiple.where(variables.flat, multiple.clamp(-1, 1))
        change = _change(local, move)
        steepest = (variables.lengths(x, change.grad) * idle).amax(-1, keepdim=True)
        size, fall = read(steepest, local.here.cost - change.sample.cost)
        return np.where((size >= limits.tiny / limits.eps) & (size < np.inf), size, 0), move, fall

    # With no slope in any variable, only an edge shows a floor: even a zero may be an underflow.
    movable = variables.lengths(x, noise.long) > 0
    (busy,) = read(((movable & ~idle) | (local.here.egrad != 0)).any(-1, True))
    # Under constraints it is the usual way to ask for any feasible point.
    asked = (problem.read(local.here).cost == 0) & (problem.progress.decrease == 0)
    barren = pending & (busy == 0) & ~(asked & (local.offset is not None))
    for sign in (1, -1):
        lower, low, high, strongest = _climb(local, ray, sign * pending, lower, least)
        barren &= high == 0
        if some(edged := (high != 0) & (lower.fall == 0)):
            size = _past_the_edge(ray, low * edged, high * edged)
            fades |= edged & (size < CLEAR * np.maximum(problem.eps * strongest, limits.tiny**0.5))
    if some(barren) and _is_polynomial(local):
        return lower, fades, travelled
    return lower, fades | barren, travelled


def _is_polynomial(local: Local) -> bool:
    """Whether autograd runs out of derivatives. Such a cost does not fade: flat is constant."""
    if not local.objective.functions.automatic:
        return False
    leaves, _, derivatives = local.objective.differentiate(local.here.x, keep_graph=True)
    with torch.enable_grad(), contextlib.suppress(RuntimeError):  # One may not be implemented.
        for _ in range(_DEGREE):
            if not (terms := [a.real.sum() for a in derivatives if a.requires_grad]):
                return True
            total = torch.stack(terms).sum()
            derivatives = filled(gradients(total, torch.ones_like(total), leaves, True), leaves)
    return False


def _along_flat_directions(
    assessment: Assessment, lower: Lower, least: Array, pending: Array
) -> tuple[Lower, Array, Array]:
    """Here the slope is soon lost in that of other directions, and so is that of a high power.

    So a plateau must also be endless on one side, as neither that nor a curved set of minima is.
    """
    problem, local, model = assessment.problem, assessment.local, assessment.model
    variables, x, scale = problem.variables, local.here.x, assessment.scales.range
    # The way back to the start; or that to zero, where what saturates is steep; or any.
    back, inward = (
        model.flat_part(v)
        for v in (
            problem.toward(x, problem.start),
            problem.to_tangent(x, -x.double() * variables.flat),
        )
    )
    mixture = model.flat_direction()
    *shares, length, accuracy = read(
        *(greatest_ratio(variables.lengths(x, v), scale) for v in (back, inward, mixture)),
        local.accuracy,
    )
    travelled, outlying = shares[0] > _LONG, shares[1] > 1
    u = inward.where(problem.column(outlying), mixture / problem.column(length))
    u = back.where(problem.column(travelled), u).nan_to_num_(0, 0, 0)
    # How long a way `u` is, and the slope over a long way in the stiffest direction.
    extent = np.where(travelled, shares[0], np.where(outlying, shares[1], 1))
    unit = largest(np.abs(model.subspace.curvatures)) * model.reach

    def steepness(grads: Tensor) -> Array:
        slopes = np.abs(model.subspace.coordinates(grads)).max(1)
        return largest(np.where(model.present, slopes / unit, 0))

    noise = steepness(assessment.noise.samples)

    def ray(t: Array) -> tuple[Array, Tensor, Array]:
        change = _change(local, move := u * problem.column(t))
        size = steepness((change.grad - local.here.grad)[None])
        (fall,) = read(local.here.cost - change.sample.cost)
        # Rounding grows with the distance, and can make a constant cost fall.
        distance = 1 + extent * np.abs(t)
        floor = (SIGNIFICANT * noise + UNSURE * accuracy) * distance
        size = np.nan_to_num(size, nan=np.inf) / floor
        real = (size > 1) | (fall > floor * distance * largest(finite(unit * model.span)))
        return np.where(size > 1, size, 0), move, np.where(real, fall, 0)

    # A curved set of minima has a slope at once, on both sides.
    first = np.full_like(least, _LADDER[0])
    if some(steep := pending & (ray(-first * pending)[0] > 0)):
        pending = pending & ~(steep & (ray(first * steep)[0] > 0))
    lower, *behind = _climb(local, ray, 1 * pending, lower, least)
    lower, *ahead = _climb(
        local, ray, -1 * (pending & ((behind[1] != 0) | ~travelled)), lower, least
    )
    low, high, strongest = (
        np.where(behind[1] == 0, a, b) for a, b in zip(ahead, behind, strict=True)
    )
    edged = ((ahead[1] == 0) != (behind[1] == 0)) & (strongest > CLEAR) & (lower.fall == 0)
    if some(edged):
        edged &= _past_the_edge(ray, low * edged, high * edged) < CLEAR
    # Far out along a level line, a narrow well may lie between two rungs.
    level = pending & outlying & (ahead[1] == 0) & (behind[1] == 0)
    for t in _COMB:
        if not some(level := level & (lower.fall == 0)):
            break
        lower = lower.or_take(local, *ray(t * level)[1:], least)
    return lower, edged, travelled


def _change(local: Local, move: Tensor) -> Change:
    try:
        return local.change(move)
    except _REFUSALS:
        lost = Sample.without_gradient(local.here.x, local.space.column(torch.nan))
        return Change(lost, lost.grad, lost.cost)


def _climb(
    local: Local, ray: Ray, signs: Array, lower: Lower, least: Array
) -> tuple[Lower, Array, Array, Array]:
    """The last multiple without a slope, the first with one or else zero, and the steepest slope.

    One rung beyond the first slope shows how steep the cost becomes.
    """
    low, high, strongest = np.zeros_like(least), np.full_like(least, np.inf), np.zeros_like(least)
    for t in _LADDER:
        if not some(climbing := (signs != 0) & (t <= _RUNG * high)):
            break
        size, move, fall = ray(signs * t * climbing)
        lower, strongest = lower.or_take(local, move, fall, least), np.maximum(strongest, size)
        high = np.where(climbing & (size > 0), np.minimum(high, t), high)
        low = np.where(high == np.inf, t, low)
    return lower, signs * low, signs * np.where(high < np.inf, high, 0), strongest


def _past_the_edge(ray: Ray, low: Array, high: Array) -> Array:
    """The slope just past where it begins, between these multiples; inf if it begins at once."""
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        active = ray(middle)[0] > 0
        low, high = np.where(active, low, middle), np.where(active, middle, high)
    return np.where(low == 0, np.inf, ray(2 * high - low)[0])


def runs_away(problem: Problem, x: Tensor, direction: Tensor, factor: float) -> Array:
    """Whether `direction` moves entries that have grown by `factor` while the cost has settled."""
    variables = problem.variables
    growth = x.abs() / problem.start.abs().clamp_min(1)
    shares = (variables.lengths(x, direction) / variables.sizes(x)).nan_to_num_(0, 0)
    own, leapt, whole = read(*((shares * (growth > a)).amax(-1, True) for a in (factor, _LEAP, -1)))
    moved: Array = own > _LONG * whole
    return moved & (problem.progress.settled() | (leapt > _LONG * whole)) if some(moved) else moved
