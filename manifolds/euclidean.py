"""Flat space."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ._inputs import Field, integer
from ._linalg.products import largest
from ._motion import EmbeddedMotion, Motion
from .base import Manifold


@dataclass(frozen=True, init=False, repr=False)
class Euclidean(Manifold):
    """All tensors of the given shape, with no constraint: `Euclidean(3)`, `Euclidean(4, 5)`."""

    _shape: tuple[int, ...]
    field: Field

    def __init__(self, *shape: int, field: Field = "real") -> None:
        sizes = tuple(integer("each size in shape", size, 0) for size in shape)
        object.__setattr__(self, "_shape", sizes)
        object.__setattr__(self, "field", field)
        self._sizes()

    def __repr__(self) -> str:
        arguments = [*map(str, self.shape), *["field='complex'"] * self._complex]
        return f"Euclidean({', '.join(arguments)})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dim(self) -> int:
        return math.prod(self.shape) * (1 + self._complex)

    def project(self, a: Tensor) -> Tensor:
        return a

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return a

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        return ehess_v

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return x + v

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def parallel_transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v

    def _defect(self, x: Tensor) -> Tensor:
        return torch.where(largest(x, len(self.shape)).isfinite(), 0.0, math.inf)

    def _motion(self, ambient: bool) -> Motion:
        return EmbeddedMotion(self) if self._is_plain() else Motion(self)

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        rest = dict(arguments)
        return cls(*rest.pop("shape", None), **rest)
