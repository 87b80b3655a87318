"""Orthonormal coordinates at one point of each problem, which is factorised once."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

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

    def __init__(
        self,
        layout: Layout,
        sources: list[Framed[Any] | None],
        x: Tensor,
        known: Sequence[Any] = (),
    ) -> None:
        """Some of the `places` may be `known`."""
        self.layout, self.sources, self.points = layout, sources, layout.split(x)
        columns = itertools.zip_longest(sources, self.points, known)
        #: What each `Framed` factor knows of its point.
        self.places = [at or (source and source._place(point)) for source, point, at in columns]
        self._small = layout.count == 1 and layout.width <= _MOST_ENTRIES
        self._matrices: dict[str, Tensor] = {}
        #: The points that vectors were last carried to, and the matrix that did it.
        self._carried: tuple[list[Tensor], Tensor] | None = None

    def whiten(self, v: Tensor) -> Tensor:
        """The coordinates of a tangent vector, but for the weights of a product."""
        return v @ self._matrix("_whiten") if self._small else self._by_factor("_whiten", v)

    def unwhiten(self, w: Tensor) -> Tensor:
        return w @ self._matrix("_unwhiten") if self._small else self._by_factor("_unwhiten", w)

    def stride(self, noise: Tensor) -> Tensor:
        """`Manifold._stride`, where all factors are `Framed`."""
        return self._by_factor("_stride_at", noise)

    def _matrix(self, name: str) -> Tensor:
        if name not in self._matrices:
            self._matrices[name] = self._by_factor(name, self.layout.axes).squeeze(1)
        return self._matrices[name]

    def _by_factor(self, name: str, v: Tensor) -> Tensor:
        parts = zip(self.sources, self.places, self.layout.split(v), strict=True)
        return self.layout.join(
            [getattr(source, name)(at, part) if source else part for source, at, part in parts]
        )

    def gradient(self, egrad: Tensor) -> Tensor:
        if self._small and all(self.sources):  # Its coordinates come by the adjoint of `unwhiten`.
            return self.unwhiten(linear(egrad, self._matrix("_unwhiten")))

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

    def retract(
        self, v: Tensor, otherwise: Callable[[Manifold, Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Sequence[Any]]:
        """Points in the layout's dtype, and those of their places that were found on the way.

        The factors that are not `Framed` move `otherwise`.
        """
        layout, ends = self.layout, []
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
                ends.append(source._arrive(source._step(at, w).to(dtype)))
            else:
                ends.append((otherwise(leaf, x.to(dtype), w.to(dtype)), None))
        points, places = zip(*ends, strict=True)
        return layout.join(list(points)), places

    def carry(self, to: "Frame", w: Tensor) -> Tensor:
        """The coordinates in the frame `to` of the transported vector whose coordinates are `w`."""
        if not self._small:
            return self._carry(to, w)
        if self._carried is None or self._carried[0] is not to.points:
            self._carried = to.points, self._carry(to, self.layout.axes).squeeze(1)
        return w @ self._carried[1]

    def _carry(self, to: "Frame", w: Tensor) -> Tensor:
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
