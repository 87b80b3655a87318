"""What derivatives at one point cannot show: lower ground, plateaus, and variables that run away."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, read, some
from .._variables import greatest_ratio
from ..local import Local
from ..problem import Problem
from ._estimate import Assessment
from ._noise import CLEAR

# The longer of the two probes along flat directions, as a share of each variable's scale.
_LONG = 0.1
# The multiples of its scale by which a variable without any slope is moved, to find one.
_LADDER = [4.0**k for k in range(-2, 7)]
# After so many bisections, a slope that rises from the edge as a square is still above rounding.
_BISECTIONS = 7
# A variable has run away if it has grown by the first factor; after a failure, by the second.
GROWN, GROWN_IN_VAIN = 50, 10


class Lower(NamedTuple):
    """The best of the moves that were tried, and by how much it lowers the cost; or zero."""

    move: Tensor
    fall: Array

    def or_try(self, local: Local, move: Tensor, least: Array) -> "Lower":
        return self.or_take(
            local, move, read(local.here.cost - local.change(move).sample.cost)[0], least
        )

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

    def stretched(v: Tensor) -> Tensor:
        return (v / greatest_ratio(problem.variables.lengths(x, v), own)).nan_to_num_(0, 0, 0)

    if step is not None:
        lower = lower.or_try(local, short * stretched(step), least)
    directions = [model.flat_direction()] if some(model.doubtful & (least < np.inf)) else []
    if some((assessment.noise.rough | ~model.present[:, :1]) & (least < np.inf)):
        directions.append(assessment.noise.long)
    for v in map(stretched, directions):
        for t in (short, -short, _LONG, -_LONG):
            lower = lower.or_try(local, t * v, least)
    return lower


def search_plateau(
    assessment: Assessment, lower: Lower, least: Array
) -> tuple[Lower, Array, Array]:
    """Move the variables that have no slope at or near the point, until they have one.

    If it fades out, they are on a plateau. If it ends at an edge, or never shows, they are on the
    floor. Returns lower ground, the problems on a plateau, and those that have travelled there.
    """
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

    def slope(t: Array) -> tuple[Array, Tensor, Array]:
        multiple = problem.column(t)
        move = u * multiple.where(variables.flat, multiple.clamp(-1, 1))
        change = local.change(move)
        steepest = (variables.lengths(x, change.grad) * idle).amax(-1, keepdim=True)
        size, fall = read(steepest, local.here.cost - change.sample.cost)
        return np.where((size >= limits.tiny / limits.eps) & (size < np.inf), size, 0), move, fall

    for sign in (1, -1):
        low, high, strongest = (
            np.zeros_like(least),
            np.full_like(least, np.inf),
            np.zeros_like(least),
        )
        for t in _LADDER:
            # One rung beyond the first slope shows how steep the cost becomes.
            if not some(climbing := pending & (t <= _LADDER[1] / _LADDER[0] * high)):
                break
            size, move, fall = slope(sign * t * climbing)
            lower, strongest = lower.or_take(local, move, fall, least), np.maximum(strongest, size)
            high = np.where(climbing & (size > 0), np.minimum(high, t), high)
            low = np.where(high == np.inf, t, low)
        if some(edged := pending & (high < np.inf) & (lower.fall == 0)):
            high = np.where(edged, high, low)
            for _ in range(_BISECTIONS):
                middle = (low + high) / 2
                active = slope(sign * middle * edged)[0] > 0
                low, high = np.where(active, low, middle), np.where(active, middle, high)
            size = slope(sign * (2 * high - low) * edged)[0]
            fades |= edged & (size < CLEAR * np.maximum(problem.eps * strongest, limits.tiny**0.5))
    return lower, fades, travelled


def runs_away(problem: Problem, x: Tensor, direction: Tensor, factor: float) -> Array:
    """Whether `direction` moves entries that have grown by `factor` while the cost has settled."""
    variables = problem.variables
    grown = x.abs() > factor * problem.start.abs().clamp_min(1)
    shares = (variables.lengths(x, direction) / variables.sizes(x)).nan_to_num_(0, 0)
    own, whole = read((shares * grown).amax(-1, True), shares.amax(-1, True))
    moved: Array = own > _LONG * whole
    return moved & problem.progress.settled() if some(moved) else moved
