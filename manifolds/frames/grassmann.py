"""Subspaces."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._inputs import Field, like_point, tolerance
from .._linalg.angles import ANGLE_OVER_SINE
from .._linalg.polar import polar
from .._linalg.products import add_product, gram, identity, matmul, sym, widen
from .._linalg.spectral import spectrum
from .._operations import SET_BY_VARIANT
from ._base import Frames
from ._generalized import generalize
from ._weighted import Weighted


@dataclass(frozen=True, repr=False)
class Grassmann(Frames, reference=True):
    """The p-dimensional subspaces of Rⁿ or Cⁿ, each held as an n × p orthonormal basis.

    A cost must depend on the span alone. Tangent vectors at `x` are the `v` with xᴴv = 0, and the
    distance is the norm of the principal angles. `retraction` and `B` are as on `Stiefel`.
    """

    n: int
    p: int
    _: KW_ONLY
    field: Field = "real"
    retraction: str = "polar"
    B: Any = None
    _derived = SET_BY_VARIANT
    _quotient: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.B is not None:
            generalize(self, Grassmann, _WeightedGrassmann)

    @property
    def dim(self) -> int:
        return self.p * (self.n - self.p) * (1 + self._complex)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return self._across(x, a)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`exp(x, log(x, y))` spans what `y` spans, in the basis that is nearest to `x`."""
        here, there = widen(x), widen(y)
        return _lengthened(self._sines(here, there), self._gram(there, here)).to(x.dtype)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        """The norm of the principal angles."""
        if self._replaced:
            return self._unchecked.norm(x, self._unchecked.log(x, y))
        # Near a right angle the derivative of `log` is huge and that of its length is not. For the
        # terms to cancel, the bases are made orthonormal and the vector is not rounded.
        here, there = widen(x), widen(y)
        left, right = (1.5 * identity(a) - self._gram(a, a) / 2 for a in (there, here))
        overlap = matmul(matmul(left, self._gram(there, here)), right)
        v = _lengthened(matmul(self._sines(here, there), left), overlap)
        return like_point(self._unchecked.norm(here, v), x)

    def _toward(self, x: Tensor, y: Tensor) -> Tensor:
        """The chord to the basis of `y` that is nearest to `x`."""
        return matmul(y, polar(self._gram(y, x))) - x

    def _sines(self, x: Tensor, y: Tensor) -> Tensor:
        # y − x has the same tangent part as y, and is exact for close bases.
        return self._unchecked.to_tangent(x, self._unchecked.to_tangent(x, y - x))

    def parallel_transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        dtype = x.dtype
        x, y, v = widen(x), widen(y), widen(v)
        rotation, cosines = _align(self._gram(y, x))
        aligned = matmul(y, rotation)
        inverse = torch.linalg.inv_ex(identity(cosines) + cosines).inverse
        weights = matmul(inverse, self._gram(aligned, v))
        return matmul(add_product(v, x + aligned, weights, -1), rotation.mH).to(dtype)


class _WeightedGrassmann(Weighted, Grassmann, reference=True):
    pass


def _lengthened(sines: Tensor, overlap: Tensor) -> Tensor:
    """The logarithm, from the tangent part of y and from yᴴx."""
    rotation, cosines = _align(overlap)
    return matmul(matmul(sines, rotation), spectrum(cosines).of(ANGLE_OVER_SINE))


def _align(overlap: Tensor) -> tuple[Tensor, Tensor]:
    """From yᴴx: the R that brings yR nearest to x, and xᴴyR, with the cosines as eigenvalues."""
    rotation = polar(overlap, floor=tolerance(overlap.dtype))
    return rotation, sym(gram(rotation, overlap))
