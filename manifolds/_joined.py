"""The factors of a product as one geometry, for a search that does not separate by factor."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._linalg.products import safe_length
from ._mean_search import Geometry


class Joined:
    """Points are real rows that hold all factors, each with its metric times its weight."""

    def __init__(self, name: str, factors: Sequence[Geometry], weights: Sequence[float]) -> None:
        self.name, self.factors, self.weights = name, factors, weights
        self.sizes = [math.prod(m.shape) * (1 + m._complex) for m in factors]
        self.shape: tuple[int, ...] = (sum(self.sizes),)
        self.dim = sum(m.dim for m in factors)

    def __repr__(self) -> str:
        return self.name

    @property
    def _unchecked(self) -> Any:
        return self

    def split(self, rows: Tensor) -> list[Tensor]:
        return [
            (torch.complex(a[..., ::2], a[..., 1::2]) if m._complex else a).reshape(
                rows.shape[:-1] + m.shape
            )
            for m, a in zip(self.factors, rows.split(self.sizes, -1), strict=True)
        ]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        rows = [
            (torch.view_as_real(a.resolve_conj()) if m._complex else a).reshape(
                *a.shape[: a.ndim - len(m.shape)], size
            )
            for m, a, size in zip(self.factors, parts, self.sizes, strict=True)
        ]
        if len(rows) == 1:
            return rows[0]
        batch = torch.broadcast_shapes(*(a.shape[:-1] for a in rows))
        return torch.cat([a.expand(*batch, -1) for a in rows], -1)

    def each(self, operation: str, *rows: Tensor, power: float = 0) -> list[Tensor]:
        """The operation on each factor, times that power of its weight."""
        values = []
        for m, weight, *parts in zip(
            self.factors, self.weights, *map(self.split, rows), strict=True
        ):
            value = getattr(m._unchecked, operation)(*parts)
            values.append(value if weight**power == 1 else value * weight**power)
        return values

    def __getattr__(self, operation: str) -> Callable[..., Tensor]:
        """Points and vectors that no weight changes: `exp`, `log`, `project` and the like."""
        return partial(self._by_factor, operation)

    def _by_factor(self, operation: str, *rows: Tensor) -> Tensor:
        return self.join(self.each(operation, *rows))

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        first, *rest = self.each("inner", x, u, v, power=1)
        return sum(rest, first)

    def norm(self, x: Tensor, v: Tensor) -> Tensor:
        first, *rest = self.each("norm", x, v, power=0.5)
        return safe_length(torch.stack([first, *rest], -1), 1) if rest else first

    def riemannian_gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return self.join(self.each("riemannian_gradient", x, egrad, power=-1))

    def _stride(self, x: Tensor, noise: Tensor) -> Tensor:
        parts = zip(self.each("_stride", x, noise), self.split(noise), strict=True)
        return self.join([own if stride is None else stride for stride, own in parts])

    def _limit(self, dtype: torch.dtype) -> str:
        return "; ".join(filter(None, (m._limit(dtype) for m in self.factors)))
