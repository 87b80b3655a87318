"""How a weight is read as points of a manifold."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ._start import as_manifold
from .manifolds import Manifold
from .manifolds._inputs import check_dtype, check_shape
from .manifolds.hyperbolic._base import Hyperbolic


@dataclass(frozen=True)
class Constraint:
    """A weight with `ndim` axes is `scale` times points of `manifold`, arranged by `layout`.

    "plain": the last axes are a point. "columns" and "rows": the weight, flattened after its first
    axis, is one matrix with those orthonormal. An int: the vectors along that (negative) axis.
    """

    manifold: Manifold
    ndim: int
    layout: Literal["plain", "columns", "rows"] | int = "plain"
    scale: float = 1.0

    @classmethod
    def plain(cls, manifold: object, weight: Tensor, name: str) -> "Constraint":
        known = as_manifold(manifold)
        if known._composite:
            raise TypeError(
                f"{name} is one tensor, but a point of {known!r} is several; "
                "constrain a parameter to each factor instead"
            )
        constraint = cls(known, weight.ndim)
        constraint.check(weight, name)
        if isinstance(constraint.curvature, Tensor) and constraint.curvature.requires_grad:
            raise ValueError(
                f"{name} would leave its manifold when c changes; to learn c, give it as a "
                "manopt.Curvature, which the optimizers step together with the points"
            )
        return constraint

    @property
    def curvature(self) -> object:
        """The `c` of a hyperbolic manifold, or None."""
        return self.manifold.c if isinstance(self.manifold, Hyperbolic) else None

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes of the weight that one point spans."""
        if isinstance(self.layout, int):
            return (self.ndim + self.layout,)
        first = self.ndim - len(self.manifold.shape) if self.layout == "plain" else 0
        return tuple(range(first, self.ndim))

    def check(self, weight: Tensor, name: str) -> None:
        """Raise unless `weight` has a dtype and shape that this constraint fits."""
        check_dtype(name, weight.dtype, self.manifold._complex)
        if weight.ndim != self.ndim:
            raise ValueError(f"{name} had {self.ndim} axes when constrained, but has {weight.ndim}")
        check_shape(name, self.arrange(torch.empty(weight.shape, device="meta")), self.manifold)

    def arrange(self, a: Tensor) -> Tensor:
        """A tensor laid out like the weight, or a stack of them, laid out like points."""
        if isinstance(self.layout, int):
            return a.movedim(self.layout, -1)
        if self.layout == "plain":
            return a
        matrix = a.flatten(1 - self.ndim)
        return matrix.mT if self.layout == "rows" else matrix

    def restore(self, a: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `arrange`, for a tensor that had this shape."""
        if isinstance(self.layout, int):
            return a.movedim(-1, self.layout)
        if self.layout == "plain":
            return a
        return (a.mT if self.layout == "rows" else a).reshape(shape)

    def to_points(self, weight: Tensor) -> Tensor:
        return self.arrange(weight if self.scale == 1 else weight / self.scale)

    def to_weight(self, points: Tensor, shape: torch.Size) -> Tensor:
        return self.restore(points if self.scale == 1 else points * self.scale, shape)
