"""What the low-rank manifolds share in raising the rank of a point.

Padded with zeros, a solution is off the larger manifold, or a saddle on it. So it gains small
singular values along random directions. Those are orthogonal to its own, since at a stationary
point the gradient has no part along its own.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._host import can_look
from .._inputs import as_tensors, working_dtype
from .._linalg.factorisations import svd, svdvals
from .._linalg.polar import q_factor
from .._linalg.products import matmul, widen
from ..base import Manifold, _noise


def checked_point(manifold: Manifold, given: Any) -> Tensor:
    """The argument `x`, which must be on the manifold, without its graph."""
    x = as_tensors(manifold, ["x"], [given])[0].detach()
    if can_look(x) and not manifold.contains(x).all():
        raise ValueError(f"x must be a point of {manifold!r} for its rank to be raised, but is not")
    return x


def new_columns(a: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """Random orthonormal columns that are orthogonal to those of `a`."""
    noise = _noise((*a.shape[:-1], count), generator, a.dtype, a.device)
    return q_factor(torch.cat([a, noise], -1))[..., a.shape[-1] :]


def new_value(a: Tensor, dtype: torch.dtype, degree: int = 1) -> Tensor:
    """A further singular value for `a`, whose power of this `degree` is that of the point.

    The point gains a hundredth of its least, so that what it has fitted is not undone; but at least
    √eps of its largest, so that a solver can tell it from the saddle.
    """
    values = svdvals(a).unsqueeze(-2)
    floor = math.pow(torch.finfo(dtype).eps, 0.5 / degree)
    return torch.maximum(math.pow(0.01, 1 / degree) * values[..., -1:], floor * values[..., :1])


def missing_directions(a: Tensor) -> Tensor:
    """What gives the factor `a` full rank and changes aaᴴ only by rounding; zero if it has that."""
    wide = widen(a.detach())
    u, values, vh = svd(wide)
    values = values.unsqueeze(-2)
    noise = a.shape[-1] * torch.finfo(working_dtype(a.dtype)).eps
    missing = values <= noise * values[..., :1]
    # Directions in general position, the same in every run and process.
    drawn = _noise(a.shape[-2:], torch.Generator().manual_seed(0), wide.dtype, a.device)
    size = math.sqrt(torch.finfo(a.dtype).eps) * values[..., :1]
    return matmul(q_factor(torch.where(missing, drawn, u)) * (size * missing), vh).to(a.dtype)
