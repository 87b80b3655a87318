"""A line along which a large Hessian vanishes. No gradient has a part along it to show Lanczos."""

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, largest, read, some
from ._noise import CLEAR
from ._subspace import Subspace

# A random vector has at least this share of its usual part along a given line, but for one time in
# a hundred.
_LEAST_PART = 0.01
# The search ends once it is not on course to reach rounding in so many steps.
_STEPS = 100


def with_null_direction(subspace: Subspace, start: Tensor, mask: Array) -> Subspace:
    """Conjugate gradients on ⟨u, Hu⟩ leave the part of `start` in the null space."""
    local = subspace.local
    space, variables, x = local.space, local.objective.variables, local.here.x
    u, image = start, local.hessian(start)
    direction, last = torch.zeros_like(u), space.ones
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
        on_time = left <= CLEAR * first * goal ** (k / _STEPS)
        if not some(going := going & ~found & on_time):
            break
    if not some(found):
        return subspace
    # The other directions have length 1 in the metric of the inverse preconditioner.
    (size,) = read(space.inner(x, u, u) / space.inner(x, u, local.precondition(u)).sqrt())
    count, n, k = subspace.weights.shape
    weights = np.zeros((count, n + 1, k + 1))
    weights[:, 0, :1], weights[:, 1:, 1:] = np.where(found, 1 / size, 0), subspace.weights
    frame = torch.cat([u.where(space.column(found), 0)[None], subspace.frame])
    values = np.hstack([np.where(found, 0, largest(subspace.curvatures)), subspace.curvatures])
    return Subspace(local, frame, weights, values, np.hstack([0 * goal, subspace.slopes]))
