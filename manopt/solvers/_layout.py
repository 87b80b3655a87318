"""Where the tensors of a point lie in a row."""

import functools
import math

import torch
from torch import Tensor

from ..manifolds import Manifold
from ..manifolds._inputs import real_dtype
from ..manifolds.base import Point
from ..manifolds.product import leaf_weights, unflatten


class Layout:
    """Rows have the shape (count, width), and may be stacked along further leading axes."""

    def __init__(
        self,
        manifold: Manifold,
        leaves: list[Manifold],
        tensors: list[Tensor],
        batch: tuple[int, ...],
    ) -> None:
        self.manifold, self.leaves = manifold, leaves
        self.batch, self.count = batch, math.prod(batch)
        self.shapes = [tuple(tensor.shape) for tensor in tensors]
        # A complex entry takes two places in a row.
        self.sizes = [math.prod(a.shape[len(batch) :]) * (1 + a.is_complex()) for a in tensors]
        self.width = sum(self.sizes)
        self.dtype, self.device = real_dtype(tensors[0]), tensors[0].device
        self.wide = torch.float64
        self.real = not any(leaf._complex for leaf in leaves)
        self.simple = len(leaves) == 1 and self.real
        self.leaf_weights = leaf_weights(manifold)
        #: What the metric is multiplied by at each entry; None if that is 1 throughout.
        self.weights: Tensor | None = None
        if set(self.leaf_weights) != {1}:
            pairs = zip(self.leaf_weights, self.sizes, strict=True)
            entries = [torch.full((1, n), w, dtype=self.wide, device=self.device) for w, n in pairs]
            self.weights = torch.cat(entries, -1)

    @functools.cached_property
    def axes(self) -> Tensor:
        """The stack of the unit vectors along the entries of one row."""
        return torch.eye(self.width, dtype=self.wide, device=self.device).unsqueeze(1)

    def parts(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The columns of each factor."""
        return (rows,) if len(self.sizes) == 1 else rows.split_with_sizes(self.sizes, -1)

    def split(self, rows: Tensor) -> list[Tensor]:
        """The tensors of the point or vector in `rows`, shaped as the user has them."""
        stack = rows.shape[:-2] if rows.ndim > 2 else ()
        if self.simple:
            shape = stack + self.shapes[0]
            return [rows.view(*shape) if shape and rows.is_contiguous() else rows.reshape(shape)]
        parts = self.parts(rows)
        if not self.real:
            parts = tuple(
                torch.complex(a[..., ::2], a[..., 1::2]) if leaf._complex else a
                for leaf, a in zip(self.leaves, parts, strict=True)
            )
        return [a.reshape(stack + shape) for a, shape in zip(parts, self.shapes, strict=True)]

    def join(self, tensors: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        first = tensors[0]
        axes = first.ndim - len(self.shapes[0])
        stack = first.shape[:axes] if axes else ()
        if self.simple:
            return first.contiguous().view(*stack, self.count, self.width)
        if not self.real:
            tensors = [
                torch.view_as_real(a.resolve_conj()) if a.is_complex() else a for a in tensors
            ]
        parts = [a.reshape(*stack, self.count, n) for a, n in zip(tensors, self.sizes, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def point(self, rows: Tensor) -> Point:
        """A copy of `rows` as the user has points, so that writing into it does no harm."""
        return unflatten(self.manifold, iter(self.split(rows.to(self.dtype, copy=True))))

    def unweighted(self, v: Tensor) -> Tensor:
        """`v` divided by the weights of a product."""
        return v if self.weights is None else v / self.weights
