"""Frames with xᴴBx = I, for a B that is known only by its products and solves.

The geometry is that of a dense B. In place of a change of coordinates by a factor of B, every inner
product of columns in the usual formulas is taken with B, and only a gradient needs B⁻¹.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._image import Image
from .._inputs import per_point
from .._linalg.definite import cholesky
from .._linalg.polar import polar, q_factor
from .._linalg.products import add_product, dot, gram, identity, largest, matmul, sym, widen
from .._operator import Operator
from ._base import Frames


class Weighted(Frames):
    """Mixed into a class of frames, this makes the inner product of columns aᴴBb."""

    if TYPE_CHECKING:
        _weight: Operator

    _ambient_metric = False

    def _weighed(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """`a` and `b`, with B applied to the one that has fewer entries."""
        if a.numel() <= b.numel():
            return self._weight._times(a), b
        return a, self._weight._times(b)

    def _gram(self, a: Tensor, b: Tensor) -> Tensor:
        return gram(*self._weighed(a, b))

    def _dot(self, u: Tensor, v: Tensor) -> Tensor:
        return dot(*self._weighed(u, v), 2)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self._dot(u, v)

    def project(self, a: Tensor) -> Tensor:
        # This is a(aᴴBa)^(−1/2), without squaring the condition number of a.
        basis = self._q_factor(a)
        return matmul(basis, polar(self._gram(basis, a)))

    def _orthonormalize(self, y: Tensor, reach: float | None) -> Tensor:
        return self._unchecked.project(y)

    def _q_factor(self, a: Tensor) -> Tensor:
        q = q_factor(a)
        for _ in range(2):  # The first pass may lose as many digits as B's condition number has.
            root = cholesky(sym(self._gram(q, q)))
            q = matmul(q, torch.linalg.solve_triangular(root.mH, identity(root), upper=True))
        return q

    def _polished(self, x: Tensor) -> Tensor:
        return add_product(x, x, self._gram(x, x) - identity(x), -0.5)


class WeightedImage(Image, reference=True):
    """`core` in double precision, with B⁻¹ turning a Euclidean gradient into its own."""

    def __init__(self, core: Weighted, weight: Operator) -> None:
        object.__setattr__(core, "_weight", weight)
        self.core: Weighted = core

    @property
    def shape(self) -> tuple[int, ...]:
        return self.core.shape

    def _up(self, z: Tensor) -> Tensor:
        return z

    def _down(self, x: Tensor) -> Tensor:
        return x

    def _pull(self, egrad: Tensor) -> Tensor:
        return self.core._weight._solve(egrad)

    def _stride(self, x: Tensor, noise: Tensor) -> Tensor:
        size = per_point(self, self._unchecked.norm(x, noise))
        return super()._stride(x, noise / size * math.sqrt(math.prod(self.shape)))

    def _defect(self, x: Tensor) -> Tensor:
        x = widen(x)
        # An ill-conditioned B magnifies the rounding of x, which is like x with scrambled signs.
        rows = torch.arange(1, x.shape[-2] + 1, dtype=x.real.dtype, device=x.device)
        scrambled = x * rows.square().sin().sign().unsqueeze(-1)
        magnified = largest(self.core._gram(scrambled, scrambled), 2).sqrt()
        return largest(self.core._gram(x, x) - identity(x), 2) / (magnified / 30).clamp_min(1)
