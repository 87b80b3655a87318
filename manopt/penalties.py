"""Nonsmooth terms for `minimize(..., penalty=)`, which make a solution sparse."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .manifolds._inputs import as_tensor, number

__all__ = ["L1", "GroupL1", "Penalty"]


class Penalty(Protocol):
    """A convex function h of the point's entries, which is defined off the manifold too."""

    def value(self, x: Tensor) -> Any:
        """h(x), with one value for each problem of a batch; inf where a constraint is broken."""

    def prox(self, x: Tensor, t: Tensor) -> Any:
        """The z that minimises t h(z) + ‖z − x‖²/2, with no regard to the manifold.

        `t` holds a number for each problem, and broadcasts against `x`. Both come in float64,
        unless that makes the function fail.
        """


@dataclass(frozen=True, eq=False)
class _SumOfNorms:
    """Σ weight ‖group‖, over disjoint groups of entries."""

    weight: Any

    def __post_init__(self) -> None:
        if isinstance(self.weight, (int, float)):
            weight: Any = number("weight", self.weight)
        else:
            weight = as_tensor("weight", _as_real(self.weight)).detach()
            if weight.is_complex() or not (weight.isfinite() & (weight >= 0)).all():
                raise ValueError("weight must be real, finite and at least 0 in every entry")
        object.__setattr__(self, "weight", weight)

    def value(self, x: Tensor) -> Tensor:
        """The penalty, summed over all of `x`."""
        return (self._weights(x) * self._norms(x)).sum()

    def prox(self, x: Tensor, t: Tensor | float) -> Tensor:
        """Soft thresholding: each group shortened by `t` times its weight, or set to zero."""
        norms, threshold = self._norms(x), t * self._weights(x)
        return (x - threshold * (x / norms)).where(~(norms <= threshold), 0)

    def _norms(self, x: Tensor) -> Tensor:
        return x.abs()

    def _sums(self, a: Tensor) -> Tensor:
        """The sum over each group, ready to broadcast."""
        return a

    def _weights(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.weight, dtype=x.real.dtype, device=x.device)


@dataclass(frozen=True, eq=False)
class L1(_SumOfNorms):
    """Σ weight |x|, which sets single entries to zero. A complex entry counts by its modulus.

    `weight` is a number, or a tensor that broadcasts against `x`, batch included: for points of
    shape (batch, n), it has shape (n,) to weigh entries and (batch, 1) to weigh problems.
    """


@dataclass(frozen=True, eq=False)
class GroupL1(_SumOfNorms):
    """The weighted sum of the Euclidean norms along `axis`; by default it sets whole rows to zero.

    `axis` counts the axes of one point. `weight` is a number, or a tensor that broadcasts against
    the norms: for points of shape (batch, n, p), (n,) weighs rows and (batch, 1) weighs problems.
    """

    axis: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.axis, int) or isinstance(self.axis, bool):
            raise TypeError(f"axis must be an integer, got {self.axis!r}")

    def _norms(self, x: Tensor) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(x, dim=self.axis, keepdim=True)
        return norms

    def _sums(self, a: Tensor) -> Tensor:
        return a.sum(self.axis, keepdim=True)

    def _weights(self, x: Tensor) -> Tensor:
        weights = super()._weights(x)
        return weights[(None,) * (x.ndim - 1 - weights.ndim)].unsqueeze(self.axis)


def _as_real(weight: Any) -> Any:
    """A mask or a tensor of integers is a fair weight."""
    if isinstance(weight, np.ndarray) and weight.dtype == bool:
        return weight.astype(float)
    whole = isinstance(weight, Tensor) and not (weight.is_floating_point() or weight.is_complex())
    return weight.float() if whole else weight
