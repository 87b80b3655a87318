"""Flat spaces."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ._group import Group
from ._inputs import Field, check_sizes, integer
from ._linalg.products import largest
from .base import Manifold


class Linear(Manifold):
    """A linear subspace, which a subclass gives by `project`."""

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return self._unchecked.project(a)

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        return self._unchecked.project(ehess_v)

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self._unchecked.project(x + v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self._unchecked.project(y - x)

    def parallel_transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v

    def _squares(self, x: Tensor, v: Tensor) -> Tensor:
        return v.abs().square()

    def _flat_entries(self, x: Tensor) -> bool:
        return True


@dataclass(frozen=True, init=False, repr=False)
class AnyShape(Manifold):
    """A manifold whose constructor takes the sizes of a point, however many."""

    _shape: tuple[int, ...]

    def __init__(self, *shape: int) -> None:
        sizes = tuple(integer("each size in shape", size, 0) for size in shape)
        object.__setattr__(self, "_shape", sizes)

    def __repr__(self) -> str:
        arguments = [*map(str, self.shape), *["field='complex'"] * self._complex]
        return f"{type(self).__name__}({', '.join(arguments)})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dim(self) -> int:
        return math.prod(self.shape) * (1 + self._complex)

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        rest = dict(arguments)
        return cls(*rest.pop("shape", None), **rest)


@dataclass(frozen=True, init=False, repr=False)
class Euclidean(Linear, AnyShape, Group, reference=True):
    """All tensors of the given shape, with no constraint: `Euclidean(3)`, `Euclidean(4, 5)`.

    It is a group under addition.
    """

    field: Field

    def __init__(self, *shape: int, field: Field = "real") -> None:
        super().__init__(*shape)
        object.__setattr__(self, "field", field)
        check_sizes(self)

    def project(self, a: Tensor) -> Tensor:
        return a

    def _neutral(self, zeros: Tensor) -> Tensor:
        return zeros

    def _compose(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def _inverse(self, x: Tensor) -> Tensor:
        return -x

    def _group_exp(self, v: Tensor) -> Tensor:
        return v

    def _group_log(self, x: Tensor) -> Tensor:
        return x

    def _defect(self, x: Tensor) -> Tensor:
        return torch.where(largest(x, len(self.shape)).isfinite(), 0.0, math.inf)
