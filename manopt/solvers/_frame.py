"""Orthonormal coordinates at one point of each problem, which is factorised once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..manifolds import Manifold
from ..manifolds._framed import Framed
from ._layout import Layout

# For one problem of up to so many entries, a matrix is quicker than a factor's own formula.
_MOST_ENTRIES = 64


def framed(leaf: Manifold) -> Framed[Any] | None:
    """What gives `leaf` its coordinates, if its metric is not that of the surrounding space."""
    source = leaf._variant or leaf
    return source if isinstance(source, Framed) else None


class Frame:
    """For built-in factors that are `Framed`, beside any whose entries are their coordinates.

    All rows are float64, and vectors may be stacks.
    """

    def __init__(self, layout: Layout, sources: list[Framed[Any] | None], x: Tensor) -> None:
        self.layout, self.sources, self.points = layout, sources, layout.split(x)
        pairs = zip(sources, self.points, strict=True)
        #: What each `Framed` factor knows of its point.
        self.places = [source and source._place(point) for source, point in pairs]
        self._matrices: dict[str, Tensor] = {}

    def whiten(self, v: Tensor) -> Tensor:
        """The coordinates of a tangent vector, but for the weights of a product."""
        return self._linear("_whiten", v)

    def unwhiten(self, w: Tensor) -> Tensor:
        return self._linear("_unwhiten", w)

    def _linear(self, name: str, v: Tensor) -> Tensor:
        layout = self.layout
        if layout.count != 1 or layout.width > _MOST_ENTRIES:
            return self._by_factor(name, v)
        if name not in self._matrices:
            axes = torch.eye(layout.width, dtype=layout.wide, device=layout.device)
            self._matrices[name] = self._by_factor(name, axes.unsqueeze(1)).squeeze(1)
        return v @ self._matrices[name]

    def _by_factor(self, name: str, v: Tensor) -> Tensor:
        parts = zip(self.sources, self.places, self.layout.split(v), strict=True)
        return self.layout.join(
            [getattr(source, name)(at, part) if source else part for source, at, part in parts]
        )

    def gradient(self, egrad: Tensor) -> Tensor:
        def formula(source: Framed[Any], at: Any, egrad: Tensor) -> Tensor:
            return source._unwhiten(at, source._white_gradient(at, egrad))

        return self._each(formula, "riemannian_gradient", egrad)

    def hessian(self, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        def formula(source: Framed[Any], at: Any, *vectors: Tensor) -> Tensor:
            return source._unwhiten(at, source._white_hessian(at, *vectors))

        return self._each(formula, "riemannian_hessian", egrad, ehess_v, v)

    def _each(self, formula: Callable[..., Tensor], operation: str, *rows: Tensor) -> Tensor:
        layout = self.layout
        columns = self.sources, layout.leaves, self.places, self.points, *map(layout.split, rows)
        return layout.join(
            [
                formula(source, at, *rest)
                if source
                else getattr(leaf._unchecked, operation)(x, *rest)
                for source, leaf, at, x, *rest in zip(*columns, strict=True)
            ]
        )

    def retract(self, v: Tensor, otherwise: Callable[[Manifold, Tensor, Tensor], Tensor]) -> Tensor:
        """Points in the layout's dtype. The factors that are not `Framed` move `otherwise`."""
        layout, points = self.layout, []
        columns = (
            self.sources,
            layout.leaves,
            self.places,
            self.points,
            layout.split(self.whiten(v)),
        )
        for source, leaf, at, x, w in zip(*columns, strict=True):
            dtype = layout.dtype.to_complex() if leaf._complex else layout.dtype
            if source:
                points.append(source._held(source._step(at, w).to(dtype)))
            else:
                points.append(otherwise(leaf, x.to(dtype), w.to(dtype)))
        return layout.join(points)

    def carry(self, to: "Frame", w: Tensor) -> Tensor:
        """The coordinates in the frame `to` of the transported vector whose coordinates are `w`."""
        layout = self.layout
        columns = self.sources, layout.leaves, self.places, to.places, self.points, to.points
        return layout.join(
            [
                source._carry(at, there, part) if source else leaf._unchecked.transport(x, y, part)
                for source, leaf, at, there, x, y, part in zip(
                    *columns, layout.split(w), strict=True
                )
            ]
        )
