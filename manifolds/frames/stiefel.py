"""Orthonormal frames."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from .._host import has_values
from .._inputs import Field, choice, like_point, per_point, real_dtype
from .._linalg.angles import rotation_exp, rotation_log
from .._linalg.lengths import smooth_length
from .._linalg.products import add_product, dot, gram, matmul, skew, sym, widen
from .._motion import Motion
from .._operations import SET_BY_VARIANT, missing, use_variant
from ._base import Frames
from ._generalized import generalize
from ._motion import SkewMotion
from ._shooting import shoot
from ._weighted import Weighted


class StiefelGeometry(Frames):
    """Frames in which every column counts, so that square ones form a group."""

    @property
    def dim(self) -> int:
        if self._complex:
            return self.p * (2 * self.n - self.p)
        return self.n * self.p - self.p * (self.p + 1) // 2

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Projection onto the tangent space at `y`; for square matrices, the isometry `y xᴴ v`."""
        if self.n == self.p:
            return matmul(y, skew(self._gram(x, v)))
        return self._unchecked.to_tangent(y, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """By a search if n > p. Raises between a rotation and a reflection."""
        if self.n == self.p:
            return matmul(widen(x), self._generator(x, y)).to(x.dtype)
        return shoot(self, self._precise(x), self._precise(y)).to(x.dtype)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        """The length of `log`; inf between a rotation and a reflection."""
        if self.n > self.p:
            return self._unchecked.norm(x, self._unchecked.log(x, y))
        apart = _apart(x, y)
        turn = self._generator(x, torch.where(per_point(self, apart), x, y))
        size = smooth_length(turn, 2, lambda: self._magnitude(x))
        return torch.where(apart, math.inf, like_point(math.sqrt(self._turn_weight) * size, x))

    def parallel_transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Only square matrices have a closed form."""
        if self.n > self.p:
            raise missing(self, "parallel_transport")
        half = rotation_exp(self._generator(x, y) / 2)
        turned = gram(half, matmul(skew(self._gram(widen(x), widen(v))), half))
        return matmul(y, turned.to(y.dtype))

    def _generator(self, x: Tensor, y: Tensor) -> Tensor:
        """The skew matrix Ω of least norm with y = x exp(Ω), in double precision."""
        apart = _apart(x, y)
        if has_values(x) and apart.any():
            raise ValueError("no geodesic joins x and y: their determinants have opposite signs")
        x, y = self._precise(x), self._precise(y)
        return torch.where(per_point(self, apart), math.nan, rotation_log(self._gram(x, y - x)))

    def _precise(self, x: Tensor) -> Tensor:
        # Near a half turn the logarithm would magnify single precision's rounding.
        return x if real_dtype(x) == torch.float64 else self._polished(widen(x))

    def _components(self, x: Tensor) -> list[Tensor]:
        split = self.n == self.p and not self._complex
        return [x, torch.cat([-x[..., :1], x[..., 1:]], -1)] if split else [x]

    def _motion(self, own_coordinates: bool) -> Motion:
        square = self.n == self.p and self._turn_weight == 1
        return SkewMotion(self) if square and not own_coordinates else Motion(self)


@dataclass(frozen=True, repr=False)
class _Stiefel(StiefelGeometry):
    n: int
    p: int
    _: KW_ONLY
    field: Field = "real"
    retraction: str = "polar"


@dataclass(frozen=True, repr=False, kw_only=True)
class Stiefel(_Stiefel, reference=True):
    """The n × p matrices with orthonormal columns.

    `retraction` is "polar", "qr" or "cayley"; each costs O(np²). `metric` is "euclidean",
    trace(uᴴv), or "canonical", trace(uᴴ(I − xxᴴ/2)v). With a positive definite n × n matrix `B`,
    the points have xᴴBx = I, and B enters the metric likewise. `B` may be dense, a sparse matrix
    of SciPy or torch, or a SciPy `LinearOperator`; the last two are never made dense.
    """

    metric: Literal["euclidean", "canonical"] = "euclidean"
    B: Any = None
    _derived = SET_BY_VARIANT

    def __post_init__(self) -> None:
        super().__post_init__()
        choice("metric", self.metric, ("euclidean", "canonical"))
        if self.B is not None:
            canonical = self.metric == "canonical"
            generalize(self, Stiefel, _WeightedCanonical if canonical else _WeightedStiefel)
        elif self.metric == "canonical":
            use_variant(
                self, _Canonical(self.n, self.p, field=self.field, retraction=self.retraction)
            )


class _Canonical(_Stiefel, reference=True):
    _turn_weight: ClassVar[float] = 0.5
    _ambient_metric = False

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return self._dot(u, v) - dot(self._gram(x, u), self._gram(x, v), 2) / 2

    def riemannian_gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return add_product(egrad, x, self._gram(egrad, x), -1)

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        turning = (matmul(x, self._gram(v, egrad)) + matmul(egrad, self._gram(v, x))) / 2
        bending = matmul(self._across(x, v), sym(self._gram(x, egrad)))
        return self._unchecked.riemannian_gradient(x, ehess_v + turning - bending)


class _WeightedStiefel(_Stiefel, Weighted, reference=True):
    pass


class _WeightedCanonical(_Canonical, Weighted, reference=True):
    pass


def sign(x: Tensor) -> Tensor:
    """The sign of the determinant."""
    result: Tensor = torch.linalg.slogdet(x.detach()).sign
    return result


def _apart(x: Tensor, y: Tensor) -> Tensor:
    if x.is_complex():  # The unitary group is connected.
        return x.new_zeros((), dtype=torch.bool)
    return sign(x) * sign(y) < 0
