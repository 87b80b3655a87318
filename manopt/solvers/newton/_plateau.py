"""Whether a direction with no slope is a floor of the cost, or a plateau."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._gradient import filled
from ...manifolds._torch import gradients
from .._arrays import Array, finite, largest, read, some
from .._variables import greatest_ratio
from ..local import Local
from ._estimate import Assessment
from ._far import LONG, ignores_scale
from ._model import SIGNIFICANT, UNSURE
from ._noise import CLEAR
from ._null import null_part
from ._ray import RUNG, Lower, Ray, Side, first_rung

# The derivatives that are taken to see whether a cost is a polynomial.
_DEGREE = 5


class Plateau(NamedTuple):
    lower: Lower
    #: The problems that are on one, and those that have travelled there.
    fades: Array
    travelled: Array


def search_plateau(assessment: Assessment, lower: Lower, least: Array) -> Plateau:
    """Move where the cost has no slope at or near the point, until it has one.

    If it fades out, or rounding has made stairs of it, that is a plateau. If it ends at an edge, or
    never shows, that is the floor.
    """
    problem, model = assessment.problem, assessment.model
    lower, fades, travelled = _along_variables(assessment, lower, least)
    pending = largest(model.doubtful) & (least < np.inf) & (lower.fall == 0) & ~fades
    if not (problem.variables.any_flat and some(pending)):
        return Plateau(lower, fades, travelled)
    # The slope over a long way in the stiffest direction.
    unit = largest(np.abs(model.subspace.curvatures)) * model.reach

    def steepness(slopes: Array) -> Array:
        return largest(np.where(model.present, np.abs(slopes).max(1) / unit, 0))

    lines = _Lines(
        *(model.flat_direction(), model.flat_part),
        lambda grad: steepness(model.subspace.coordinates(grad[None])),
        *(steepness(model.samples), largest(finite(unit * model.span))),
    )
    found = _along_lines(assessment, lines, lower, least, pending)
    return Plateau(found.lower, fades | found.fades, np.where(fades, travelled, found.travelled))


def search_null_space(
    assessment: Assessment, lower: Lower, least: Array, mask: Array
) -> tuple[Plateau, Array]:
    """The same along a line that Lanczos could not see. Also the problems that have one."""
    problem, local, noise = assessment.problem, assessment.local, assessment.noise
    x, scales = local.here.x, assessment.scales
    u, found = null_part(local, noise.sized(scales.own, noise.directions[1]), mask)
    if not some(found):
        local.forget_hessian()
        return Plateau(lower, found, found), found

    def steepness(grad: Tensor) -> Array:
        return read(problem.extent(x, local.precondition(grad)))[0]

    def along(v: Tensor) -> Tensor:
        return u * (problem.inner(x, u, v) / problem.inner(x, u, u))

    residual = local.hessian(u / problem.extent(x, u))
    local.forget_hessian()
    jitter = steepness(noise.samples[0]) + steepness(residual)
    lines = _Lines(u, along, steepness, jitter, noise.stiffness)
    return _along_lines(assessment, lines, lower, least, found), found


def _along_variables(assessment: Assessment, lower: Lower, least: Array) -> Plateau:
    """The slope in a single variable is mixed with no noise, and shows until it underflows."""
    problem, local, scales = assessment.problem, assessment.local, assessment.scales
    variables, x, noise = problem.variables, local.here.x, assessment.noise
    limits = torch.finfo(torch.float32 if problem.space.single else x.dtype)
    movable = variables.lengths(x, noise.long) > 0
    idle = (noise.slopes < limits.tiny / limits.eps) & movable
    way = problem.start - x
    found, travelled = (a > 0 for a in read(idle.any(-1, True), (idle & (way != 0)).any(-1, True)))
    fades, pending = np.zeros_like(found), found & (least < np.inf)
    if not some(pending):
        return Plateau(lower, fades, travelled)
    u = scales.scale * noise.directions[0] * idle
    back = variables.flat & (way != 0)
    # The start is one of the rungs, since a variable that has moved had a slope there.
    rungs = (u.abs() / way.abs()).log().div_(math.log(RUNG)).round_()
    u = local.project(problem.to_tangent(x, torch.where(back & idle, way * RUNG**rungs, u)))

    def measure(t: Array) -> tuple[Array, Tensor, Array]:
        multiple = problem.column(t)
        move = u * multiple.where(variables.flat, multiple.clamp(-1, 1))
        change = local.far_change(move)
        steepest = (variables.lengths(x, change.grad) * idle).amax(-1, keepdim=True)
        size, fall = problem.measure(change.sample, steepest, local.here.cost - change.sample.cost)
        fall = np.where(np.abs(fall) > CLEAR * problem.host_noise(change.sample), fall, 0)
        return np.where((size >= limits.tiny / limits.eps) & (size < np.inf), size, 0), move, fall

    # With no slope in any variable, only an edge shows a floor: even a zero may be an underflow.
    (busy,) = read(((movable & ~idle) | (local.here.egrad != 0)).any(-1, True))
    # Under constraints it is the usual way to ask for any feasible point.
    asked = (problem.read(local.here).cost == 0) & (problem.progress.decrease == 0)
    barren = pending & (busy == 0) & ~(asked & (local.offset is not None))
    ray, first = Ray(local, measure, lower, least), first_rung(problem, x, u) * pending
    for sign in (1, -1):
        side = ray.climb(sign * first)
        barren &= side.high == 0
        if some(edged := (side.high != 0) & (ray.lower.fall == 0)):
            steepest = np.maximum(side.steepest, ray.at(sign * 1.0 * edged))
            faint = CLEAR * np.maximum(problem.eps * steepest, limits.tiny**0.5)
            fades |= edged & (ray.edge(side, edged) < faint)
    if some(barren) and not _is_polynomial(local):
        fades |= barren
    # A slope that autograd expects to change, and that does not, has been rounded to a stair.
    stairs = pending & local.whole
    if some(stairs):
        expected = local.second_order.by_autograd_alone(local.here, noise.long * idle)
        stairs &= read((expected.abs() * idle).amax(-1, True))[0] > limits.tiny**0.5
    if some(stairs):
        # A narrow one does no harm. Where all curvatures are known, the error includes its width.
        unknown = largest(assessment.model.doubtful)
        width = np.where(unknown, problem.eps ** (2 / 3), problem.eps ** (1 / 3) / CLEAR)
        stairs &= ray.at(width * stairs) == 0
    return Plateau(ray.lower, fades | stairs, travelled & fades)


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


class _Lines(NamedTuple):
    """Oblique directions that look flat."""

    #: One of them, and the projection on all.
    mixture: Tensor
    part: Callable[[Tensor], Tensor]
    #: The size of a gradient, and of its noise, where 1 is that of a long way uphill.
    steepness: Callable[[Tensor], Array]
    noise: Array
    #: What such a way adds to the cost.
    depth: Array


def _along_lines(
    assessment: Assessment, lines: _Lines, lower: Lower, least: Array, pending: Array
) -> Plateau:
    """Here the slope is soon lost in that of other directions, and so is that of a high power.

    So a plateau must also be endless on one side, as neither that nor a curved set of minima is.
    """
    problem, local, mixture = assessment.problem, assessment.local, lines.mixture
    variables, x, scale = problem.variables, local.here.x, assessment.scales.range
    # The way back to the start; or that to zero, where what saturates is steep; or any.
    back = lines.part(problem.toward(x, problem.start))
    inward = lines.part(problem.to_tangent(x, -x.double() * variables.flat))
    *shares, length, accuracy = read(
        *(greatest_ratio(variables.lengths(x, v), scale) for v in (back, inward, mixture)),
        local.accuracy,
    )
    travelled, outlying = shares[0] > LONG, shares[1] > 1
    if local.preconditioned and not assessment.dense:  # A large fit is likely to have a gauge.
        pending, outlying = pending & travelled, np.zeros_like(outlying)
    u = inward.where(problem.column(outlying), mixture / problem.column(length))
    u = back.where(problem.column(travelled), u).nan_to_num_(0, 0, 0)
    extent = np.where(travelled, shares[0], np.where(outlying, shares[1], 1))

    def measure(u: Tensor, extent: Array, t: Array) -> tuple[Array, Tensor, Array]:
        change = local.far_change(move := u * problem.column(t))
        size = lines.steepness(change.grad - local.here.grad)
        (fall,) = read(local.here.cost - change.sample.cost)
        # Rounding grows with the distance, and can make a constant cost fall.
        distance = 1 + extent * np.abs(t)
        floor = (SIGNIFICANT * lines.noise + UNSURE * accuracy) * distance
        size = np.nan_to_num(size, nan=np.inf) / floor
        real = (size > 1) | (fall > floor * distance * lines.depth)
        return np.where(size > 1, size, 0), move, np.where(real, fall, 0)

    ray = Ray(local, functools.partial(measure, u, extent), lower, least)
    first = first_rung(problem, x, u)
    # A curved set of minima has a slope at once, on both sides.
    if some(steep := pending & (ray.at(-first * pending) > 0)):
        pending = pending & ~(steep & (ray.at(first * steep) > 0))
    behind = ray.climb(first * pending)
    ahead = ray.climb(-first * (pending & ((behind.high != 0) | ~travelled)))
    steeper = behind.steepest > ahead.steepest
    side = Side(*(np.where(steeper, a, b) for a, b in zip(behind, ahead, strict=True)))
    other = Side(*(np.where(steeper, b, a) for a, b in zip(behind, ahead, strict=True)))
    # Far enough out, any line leaves its floor. The other side counts as endless beyond this.
    end = RUNG * np.fmax(RUNG * np.abs(side.high), 1 / extent)
    gentler = np.where(np.abs(other.high) <= end, other.steepest, 0)
    if some(edged := (gentler <= CLEAR) & (side.high != 0) & (ray.lower.fall == 0)):
        if some(edged & (gentler > 0)):
            gentler = np.maximum(gentler, ray.at(-RUNG * side.high * edged))
        edged &= ray.edge(side, edged) < CLEAR
        clear = ray.steepest > np.maximum(CLEAR, CLEAR**2 * gentler)
        # From far down a tail, the slope at the start is small beside a long way; its cost is not.
        if some(faint := edged & ~clear & travelled & (gentler == 0) & (side.high == 1)):
            clear |= faint & (read(local.far_cost(back) - local.here.cost)[0] > CLEAR * least)
        edged &= clear
    if some(edged):
        edged &= ~ignores_scale(assessment, lines.part, u)
    if some(level := pending & outlying & (side.high == 0)):
        ray = Ray(local, functools.partial(measure, inward, shares[1]), ray.lower, least)
        whole, part = read(problem.norm(x, x * variables.flat), problem.norm(x, inward))
        ray.comb(first_rung(problem, x, inward), np.fmin(2 * whole / part, RUNG**2), level)
    return Plateau(ray.lower, edged, travelled)
