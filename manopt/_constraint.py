"""How a weight is read as points of a manifold."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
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

    Matrices may come after `batch_dims` axes, and be cut into equal `blocks`, each a point: along
    their first axis, or their second if `side_by_side`. Given `which`, the blocks that it does not
    list are free.
    """

    manifold: Manifold
    ndim: int
    layout: Literal["plain", "columns", "rows"] | int = "plain"
    scale: float = 1.0
    # A pickle that lacks these finds them on the class.
    batch_dims: int = 0
    blocks: int = 1
    which: tuple[int, ...] | None = None
    side_by_side: bool = False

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
        first = self.ndim - len(self.manifold.shape) if self.layout == "plain" else self.batch_dims
        return tuple(range(first, self.ndim))

    @property
    def dim(self) -> int:
        """The axis of the weight that is cut into blocks."""
        return self.batch_dims + self.side_by_side

    def one_for_each_point(self, shape: torch.Size) -> tuple[int, ...]:
        """The shape that `arrange` reads as one number a point, for a weight of this shape."""
        sizes = [1 if axis in self.axes else size for axis, size in enumerate(shape)]
        if self.blocks > 1:
            sizes[self.dim] = self.blocks
        return tuple(sizes)

    def runs(self) -> list[tuple[range, "Constraint | None"]]:
        """The runs of blocks that are all free or all constrained, and the constraint of each."""
        if self.which is None:
            return [(range(self.blocks), self)]
        runs = []
        for bound, group in itertools.groupby(range(self.blocks), self.which.__contains__):
            run = list(group)
            own = replace(self, blocks=len(run), which=None) if bound else None
            runs.append((range(run[0], run[-1] + 1), own))
        return runs

    def part(self, a: Tensor, run: range) -> Tensor:
        """A view of these blocks of a tensor that is laid out like the weight, or of a stack."""
        if len(run) == self.blocks:
            return a
        axis = self.dim - self.ndim
        size = a.shape[axis] // self.blocks
        return a.narrow(axis, run.start * size, len(run) * size)

    def rewrite(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """The last tensor, with each run of constrained blocks overwritten by the function's value.

        The function gets the run's constraint and that `part` of every tensor.
        """
        for run, own in self.runs():
            if own is not None:
                parts = [self.part(a, run) for a in tensors]
                parts[-1].copy_(function(own, *parts))
        return tensors[-1]

    def check(self, weight: Tensor, name: str) -> None:
        """Raise unless `weight` has a dtype and shape that this constraint fits."""
        check_dtype(name, weight.dtype, self.manifold._complex)
        if weight.ndim != self.ndim:
            raise ValueError(f"{name} had {self.ndim} axes when constrained, but has {weight.ndim}")
        if self.blocks > 1 and weight.shape[self.dim] % self.blocks:
            raise ValueError(
                f"{name} was constrained in {self.blocks} equal blocks, but has shape "
                f"{tuple(weight.shape)}"
            )
        check_shape(name, self.arrange(torch.empty(weight.shape, device="meta")), self.manifold)

    def arrange(self, a: Tensor) -> Tensor:
        """A tensor laid out like the weight, or a stack of them, laid out like points."""
        if isinstance(self.layout, int):
            return a.movedim(self.layout, -1)
        if self.layout == "plain":
            return a
        matrix = a.flatten(self.batch_dims + 1 - self.ndim)
        if self.blocks > 1:
            axis = -1 if self.side_by_side else -2
            count = min(self.blocks, matrix.shape[axis])  # An axis of size 1 broadcasts.
            matrix = matrix.unflatten(axis, (count, matrix.shape[axis] // count))
            matrix = matrix.movedim(axis - 1, -3)
        if self.which is not None:
            matrix = torch.stack([matrix.select(-3, block) for block in self.which], -3)
        return matrix.mT if self.layout == "rows" else matrix

    def restore(self, a: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `arrange`, for a tensor that had this shape and no free blocks."""
        if isinstance(self.layout, int):
            return a.movedim(-1, self.layout)
        if self.layout == "plain":
            return a
        matrix = a.mT if self.layout == "rows" else a
        if self.side_by_side and self.blocks > 1:
            matrix = matrix.movedim(-3, -2)
        return matrix.reshape(shape)

    def to_points(self, weight: Tensor) -> Tensor:
        return self.arrange(weight if self.scale == 1 else weight / self.scale)

    def to_weight(self, points: Tensor, shape: torch.Size) -> Tensor:
        return self.restore(points if self.scale == 1 else points * self.scale, shape)
