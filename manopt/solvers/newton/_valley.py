"""Whether a direction that looks flat is so: walk along it, and back down to the floor."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from .._arrays import Array, on_device, read, some
from .._variables import greatest_ratio
from ._estimate import DEPTH, Assessment
from ._noise import CLEAR

# The length of the walk, as a share of each variable's own scale; and that of a second, if so many
# steps do not lead back down.
_LENGTH, _SHORTER, _CORRECTIONS = 0.1, 0.02, 5
# The powers of the distance by which a cost may rise: from a regular minimum to a very flat one.
_POWERS = (2, 8)


class Walk(NamedTuple):
    move: Tensor
    #: How far the cost has fallen, or zero.
    fall: Array
    #: Where it has risen, the share of the move within which the slope is lost in noise; or zero.
    share: Array
    #: Whether the floor of the valley was not found again.
    lost: Array

    @property
    def level(self) -> Array:
        flags: Array = self.fall + self.share == 0
        return flags

    def or_else(self, other: "Walk", mask: Array) -> "Walk":
        """With what `other` has found for the problems in `mask`, where this found nothing."""
        move = other.move.where(on_device(mask, self.move.device), self.move)
        fall, share = self.fall + mask * other.fall, self.share + mask * other.share
        return Walk(move, fall, share, self.lost & other.level)


def walk(assessment: Assessment, mask: Array, noise: Array) -> Walk:
    """A curvature may be lost in rounding at the point, and yet show in the cost further on.

    So it is at a singular minimum, and in a valley whose condition number is near 1 / eps.
    """
    own, whole = assessment.scales.own, assessment.scales.range
    first = _walk(assessment, mask, noise, _LENGTH, own)
    if some(first.lost):
        short = _walk(assessment, first.lost, noise, _SHORTER, own)
        first = first.or_else(short, first.lost)
    # Beside a minimiser at zero, the variables' own scales have shrunk with the distance.
    shrunk = greatest_ratio(_LENGTH * whole, own)
    if some(level := mask & ~first.lost & first.level & (read(shrunk)[0] > 1)):
        far = _walk(assessment, level, noise, _LENGTH, whole)
        first = first.or_else(far, level & ~far.level)
    return first


def _walk(assessment: Assessment, mask: Array, noise: Array, length: float, scale: Tensor) -> Walk:
    problem, local, model = assessment.problem, assessment.local, assessment.model
    x, cost = local.here.x, problem.read(local.here).cost
    if local.whole:  # The solve may have gone on since the model was made.
        cost = np.fmin(cost, problem.progress.readings[-1].cost)
    slopes = model.subspace.slopes
    mixture = np.where(slopes > 0, -1, 1) * model.span * model.doubtful * mask
    move = model.subspace.combine(mixture[:, None])[0]
    (extent,) = read(greatest_ratio(problem.variables.lengths(x, move), scale))
    mixture = np.where(extent > 0, mixture * (length / extent), 0)
    move = model.subspace.combine(mixture[:, None])[0]
    # What the slope, and what its noise, would make of the walk.
    fall, blur = (np.abs(mixture * a).sum(-1, keepdims=True) for a in (slopes, model.delta))
    visible = CLEAR * (noise + blur)
    # A valley is level enough if it curves by a few roundings of the stiff directions.
    slack = CLEAR * problem.eps * assessment.noise.stiffness * length**2
    if not assessment.dense:  # Lanczos knows the valley's direction only to its depth.
        visible = visible + DEPTH * assessment.noise.stiffness * length**2
    there, pending = local.far_sample(local.retract(move)), mask
    for remaining in reversed(range(_CORRECTIONS + 1)):
        rise = problem.read(there).cost - cost
        step, slopes, height = model.correction(there)
        fallen, risen = rise < -CLEAR * noise, (rise > visible) & (CLEAR * height < rise)
        level = (rise <= visible + slack) & (height <= np.maximum(rise, 0) + CLEAR * noise + slack)
        if not assessment.dense and some(risen):  # The way down may lie outside the Krylov space.
            grad = problem.transport(there.x, x, there.grad)
            (square,) = read(problem.inner(x, grad, local.precondition(grad)))
            unclear = risen & (square > rise * model.least_curvature())
            risen, level = risen & ~unclear, level | unclear
        if not (some(pending := pending & ~(fallen | risen | level)) and remaining):
            break
        step = step.where(problem.column(pending), 0)
        there = local.far_sample(problem.retract(there.x, step)).where(pending, there)
    power = ((mixture * slopes).sum(-1, keepdims=True) / rise).clip(*_POWERS)
    share = ((fall + blur) / (power * (rise + fall))) ** (1 / (power - 1))
    return Walk(move, np.where(mask & fallen, -rise, 0), np.where(mask & risen, share, 0), pending)
