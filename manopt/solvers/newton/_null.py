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


def with_null_direction(subspace: Subspace, start: Tensor, mask: Array, most: int) -> Subspace:
    """Conjugate gradients on ⟨u, Hu⟩, in at `most` steps, leave the null part of `start`."""
    local = subspace.local
    space, variables, x = local.space, local.objective.variables, local.here.x
    curvatures = np.where(subspace.weights.any(1), np.abs(subspace.curvatures), np.nan)
    top, least = (f.reduce(curvatures, -1, keepdims=True) for f in (np.fmax, np.fmin))
    u, image = start, local.hessian(start)
    accuracy, first = read(local.accuracy, variables.extent(x, u))
    going, found = mask & (least > CLEAR * accuracy * top), np.zeros_like(mask)
    direction, last = torch.zeros_like(u), space.ones
    for _ in range(most):
        z = local.precondition(image)
        square = space.inner(x, image, z)
        # No less than this is the length of u in the metric in which the directions have length 1.
        length = space.inner(x, u, u) / space.inner(x, u, local.precondition(u)).sqrt()
        rise, pull, size, extent = read(
            space.inner(x, u, image), square, length, variables.extent(x, u)
        )
        going &= (share := extent / first) > _LEAST_PART / local.dim**0.5
        found |= going & (np.abs(rise) * share <= accuracy * top * size**2)
        # Along a curved set of minima, what is left has a curvature of its own.
        if not some(going := going & ~found & (CLEAR**2 * pull > least * rise) & (rise > 0)):
            break
        direction, last = (square / last).nan_to_num_(0, 0, 0) * direction - z, square
        bent = local.hessian(direction)
        t = (square / space.inner(x, direction, bent)).where(space.column(going), 0)
        u, image = u + t * direction, image + t * bent
    if not some(found):
        return subspace
    count, n, k = subspace.weights.shape
    weights = np.zeros((count, n + 1, k + 1))
    weights[:, 0, :1], weights[:, 1:, 1:] = np.where(found, 1 / size, 0), subspace.weights
    frame = torch.cat([u.where(space.column(found), 0)[None], subspace.frame])
    values = np.hstack([np.where(found, 0, largest(subspace.curvatures)), subspace.curvatures])
    return Subspace(local, frame, weights, values, np.hstack([0 * top, subspace.slopes]))
