"""The inverse of the small matrix that holds the singular values of a point."""

import torch
from torch import Tensor

from .._linalg.products import largest, widen


def inverse(s: Tensor) -> Tensor:
    """Taken in double precision, and not finite where `s` is singular."""
    result: Tensor = torch.linalg.inv_ex(widen(s)).inverse
    return result.to(s.dtype)


def is_invertible(s: Tensor) -> Tensor:
    return largest(inverse(widen(s)), 2).isfinite() & largest(s, 2).isfinite()
