"""Closed forms for rotations of the plane and of space. They read no value on the host."""

import torch
from torch import Tensor

from . import series
from .products import dot, identity, length, matmul, skew, sym


def small_exp(turn: Tensor) -> Tensor:
    """The exponential of a real skew matrix with at most three rows, by Rodrigues' formula."""
    square = dot(turn, turn, 2, keepdim=True) / 2
    versine = series.sinc(square / 4) ** 2 / 2
    return identity(turn) + series.sinc(square) * turn + versine * matmul(turn, turn)


def small_log(change: Tensor) -> Tensor:
    """A skew matrix of least norm whose exponential is the 2 × 2 or 3 × 3 rotation `I + change`."""
    sine = skew(change)
    cos = 1 + change.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None] / 2
    if change.shape[-1] == 2:
        quarter = identity(change).flip(0).tril()
        return torch.atan2(sine[..., 1:, :1], cos) * (quarter - quarter.T)
    acute = cos > 0
    square = torch.where(acute, dot(sine, sine, 2, keepdim=True) / 2, 0)
    ratio = series.even(square, lambda sin: torch.atan2(sin, cos) / sin, 1 / 6, 3 / 40)
    # Toward a half turn the skew part vanishes, but the symmetric part is (1 − cos θ)aaᵀ + cos θ·I.
    eye = identity(change)
    outer = torch.where(acute, eye, sym(change) + (1 - cos) * eye)
    best = outer.diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None]
    axis = outer.take_along_dim(best, -2)
    axis = axis / length(axis, 1, keepdim=True)
    unit = torch.linalg.cross(*torch.broadcast_tensors(eye, axis))
    angle = torch.atan2(dot(unit, sine, 2, keepdim=True) / 2, cos)
    return torch.where(acute, ratio * sine, angle * unit)
