"""Symmetric and skew-symmetric matrices."""

from dataclasses import dataclass

from torch import Tensor

from .._inputs import check_sizes
from .._linalg.products import skew, sym
from ..euclidean import Linear


@dataclass(frozen=True, repr=False)
class _Matrices(Linear):
    n: int

    def __post_init__(self) -> None:
        check_sizes(self, "n")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, self.n)


@dataclass(frozen=True, repr=False)
class Symmetric(_Matrices, reference=True):
    """The n × n matrices with xᵀ = x."""

    @property
    def dim(self) -> int:
        return self.n * (self.n + 1) // 2

    def project(self, a: Tensor) -> Tensor:
        return sym(a)


@dataclass(frozen=True, repr=False)
class SkewSymmetric(_Matrices, reference=True):
    """The n × n matrices with xᵀ = −x."""

    @property
    def dim(self) -> int:
        return self.n * (self.n - 1) // 2

    def project(self, a: Tensor) -> Tensor:
        return skew(a)
