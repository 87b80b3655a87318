"""A line along which a large Hessian vanishes. No gradient has a part along it to show Lanczos."""

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, read, some
from ..local import Local
from ._noise import CLEAR

# A random vector has at least this share of its usual part along a given line, but for one time in
# a hundred.
_LEAST_PART = 0.01
# The search ends once it is not on course to reach rounding in so many steps.
_STEPS = 100


def null_part(local: Local, u: Tensor, mask: Array) -> tuple[Tensor, Array]:
    """What conjugate gradients on ⟨u, Hu⟩ leave of `u`, and the problems for which that is null."""
    space, variables, x = local.space, local.objective.variables, local.here.x
    image, direction, last = local.hessian(u), torch.zeros_like(u), space.ones
    square = space.inner(x, image, z := local.precondition(image))
    accuracy, whole, first = read(local.accuracy, variables.extent(x, u), square)
    going, found, goal = mask, np.zeros_like(mask), (CLEAR * accuracy) ** 2
    for k in range(1, _STEPS + 1):
        direction, last = (square / last).nan_to_num_(0, 0, 0) * direction - z, square
        bent = local.hessian(direction)
        t = (square / space.inner(x, direction, bent)).where(space.column(going), 0)
        u, image = u + t * direction, image + t * bent
        square = space.inner(x, image, z := local.precondition(image))
        extent, left = read(variables.extent(x, u), square)
        going = going & (extent > _LEAST_PART * whole / local.dim**0.5)
        found |= going & (left <= goal * first)
        on_course = left <= CLEAR * first * goal ** (k / _STEPS)
        if not some(going := going & ~found & on_course):
            break
    return u.where(space.column(found), 0), found
