"""The lengths that an error is compared with, for each variable."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._variables import Variables

# A range is at least so many roundings.
_LAST_DIGITS = 1000


class Scales(NamedTuple):
    """A variable's scale is its distance to zero or to its start, whichever is greater.

    A point of a curved manifold has a scale of its own.
    """

    scale: Tensor
    #: The scale, but with the distance to zero counted only up to 1 or its last digits, so that
    #: a far origin plays little part in `tol`.
    range: Tensor
    #: The range, but with the way from the start counted only as far as curvature makes sensible,
    #: so that a tiny minimiser is told from zero. Probes are sized by it.
    own: Tensor
    resolution: Tensor

    @classmethod
    def at(cls, variables: Variables, x: Tensor) -> "Scales":
        sizes, resolution = variables.sizes(x), variables.resolution(x)
        if not variables.any_flat:
            return cls(sizes, sizes, sizes, resolution)
        way = variables.way(x) * (sizes > 0)
        if variables.farthest is not None:
            way = way.fmax(variables.farthest)
        # An entry that has never left zero has no scale but 1.
        way = way.maximum(((way == 0) & (x == 0) & (sizes > 0) & variables.flat).to(way))
        scale = sizes.maximum(way)
        bounded = scale.minimum(way.maximum(_LAST_DIGITS * resolution).clamp_min_(1))
        if not variables.all_flat:
            bounded = bounded.where(variables.flat, sizes)
        # The square of a probe stays in range.
        least = torch.finfo(torch.float32 if variables.space.single else x.dtype).tiny ** 0.25
        return cls(scale, bounded, sizes.clamp(least * bounded, bounded), resolution)
