"""Positive numbers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._framed import Framed
from .._group import Group
from .._inputs import tolerance
from .._linalg.products import largest, zero_or_nan
from .._volume import Volume
from ..euclidean import AnyShape


@dataclass(frozen=True, init=False, repr=False)
class Positive(Framed[Tensor], AnyShape, Group, reference=True):
    """Tensors of the given shape with positive entries, as flat space in their logarithms.

    It is a group under multiplication.
    """

    _flat_chart = True

    def project(self, a: Tensor) -> Tensor:
        """Entries that are not positive become a sliver of the largest; all zeros go to 1."""
        return raised(a, len(self.shape))

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return a

    def _locate(self, x: Tensor) -> Tensor:
        return self._held(x)

    def _held(self, y: Tensor) -> Tensor:
        return torch.where((y > 0) & (y < math.inf), y, math.nan)

    def _whiten(self, at: Tensor, v: Tensor) -> Tensor:
        return v / at

    def _unwhiten(self, at: Tensor, w: Tensor) -> Tensor:
        return at * w

    def _white_gradient(self, at: Tensor, egrad: Tensor) -> Tensor:
        return at * egrad

    def _white_hessian(self, at: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        return at * ehess_v + v * egrad

    def _exp(self, at: Tensor, w: Tensor) -> Tensor:
        return at * w.exp()

    def _log(self, at: Tensor, to: Tensor) -> Tensor:
        near = (to - at).abs() < at / 2
        return torch.where(near, (torch.where(near, to - at, 0) / at).log1p(), to.log() - at.log())

    def _parallel(self, at: Tensor, to: Tensor, w: Tensor) -> Tensor:
        return w

    def _squares(self, x: Tensor, v: Tensor) -> Tensor:
        return (v / x).square()

    def _volume(self) -> Volume:
        return Volume("Lebesgue measure in the entries", torch.log)

    def _neutral(self, zeros: Tensor) -> Tensor:
        return zeros + 1

    def _compose(self, x: Tensor, y: Tensor) -> Tensor:
        return self._held(x * y)

    def _inverse(self, x: Tensor) -> Tensor:
        return self._held(1 / x)

    def _group_exp(self, v: Tensor) -> Tensor:
        return self._held(v.exp())

    def _group_log(self, x: Tensor) -> Tensor:
        return self._held(x).log()

    def _draw(self, noise: Tensor) -> Tensor:
        return (noise / 2).exp()

    def _defect(self, x: Tensor) -> Tensor:
        return zero_or_nan(largest(self._held(x), len(self.shape)))

    def _limit(self, dtype: torch.dtype) -> str:
        return f"entries must be positive, and neither overflow nor underflow {dtype}"


def raised(a: Tensor, rank: int) -> Tensor:
    """`a` with the entries that are not positive replaced, at a size that counts as rounding."""
    scale = largest(a.detach(), rank, keepdim=True)
    sliver = (tolerance(a.dtype) * scale).clamp_min(torch.finfo(a.dtype).tiny)
    return torch.where(a > 0, a, torch.where(scale > 0, sliver, 1))
