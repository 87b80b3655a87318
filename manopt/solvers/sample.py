"""A point of each problem, and what is known there."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..manifolds._host import can_look
from ._algebra import Plain
from ._arrays import Array, every, on_device, some

# From so many problems on, a CPU copies the rows that differ more quickly than it selects entries.
_MANY = 1000


class Reading(NamedTuple):
    """The numbers of a sample that steer a solve, on the host."""

    cost: Array
    #: The norm of the Riemannian gradient, and the plain length of the point.
    norm: Array
    size: Array
    #: Σ |xᵢ ∂f/∂xᵢ|. Times eps, it is what rounding the point does to the cost.
    sensitivity: Array

    def same(self, other: "Reading") -> Array:
        """Whether nothing tells the two samples apart."""
        if not some(level := self.cost == other.cost):
            return level  # type: ignore[no-any-return]
        differs = (np.abs(self.norm - other.norm) > 0) | (self.size != other.size)
        flags: Array = level & ~differs
        return flags


class _Fields(NamedTuple):
    x: Tensor
    cost: Tensor
    grad: Tensor
    egrad: Tensor


class Sample(_Fields):
    """A point of each problem, with its cost and its Riemannian and Euclidean gradients.

    For a solver that uses no gradient, those are NaN.
    """

    #: What `Problem.measure` has fetched, if it has.
    reading: Reading | None = None
    #: What `Problem.plain` has made, if it has.
    plain: tuple[Plain, Plain] | None = None

    def where(self, mask: Tensor | Array, other: "Sample") -> "Sample":
        """This sample for the problems in `mask`, and `other` for the rest."""
        if isinstance(mask, Tensor):
            if not (can_look(mask) and self.x.shape == other.x.shape):
                return self._merged(mask, other)
            mask = mask.numpy()
        if every(mask):
            return self
        if not some(mask):
            return other
        if len(mask) >= _MANY and self.x.is_cpu and self.x.shape[:-1] == (len(mask),):
            most, few, rows = (self, other, ~mask) if mask.mean() > 0.5 else (other, self, mask)
            merged = most._replaced(torch.from_numpy(rows.nonzero()[0]), few)
        else:
            merged = self._merged(on_device(mask, self.x.device), other)
        if self.reading and other.reading:
            pairs = zip(self.reading, other.reading, strict=True)
            merged.reading = Reading(*(np.where(mask, a, b) for a, b in pairs))
        return merged

    def _merged(self, mask: Tensor, other: "Sample") -> "Sample":
        return Sample(*(torch.where(mask, a, b) for a, b in zip(self, other, strict=True)))

    def _replaced(self, rows: Tensor, other: "Sample") -> "Sample":
        pairs = zip(self, other, strict=True)
        return Sample(*(a.index_copy(0, rows, b.index_select(0, rows).to(a)) for a, b in pairs))

    @classmethod
    def without_gradient(cls, x: Tensor, cost: Tensor) -> "Sample":
        """A sample of points whose cost alone is known."""
        unknown = torch.full_like(cost, torch.nan).expand_as(x)
        return cls(x, cost, unknown, unknown)
