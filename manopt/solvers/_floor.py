"""Entries of `Positive` whose minimiser is zero, which the metric puts infinitely far away."""

import math

import numpy as np
from torch import Tensor

from ..manifolds import Positive
from ._algebra import widened
from ._arrays import on_device
from ._variables import Variables

# An entry is on the floor below this power of eps of the greatest. One rounding would not do, since
# the cost may be far steeper in that entry. A step ends at the second share of that.
_DEPTH, _HEIGHT = 2, 0.1


class Floor:
    """An entry stops far below the greatest, and goes on only while the cost feels it.

    It would soon underflow otherwise, and that would cut every step short.
    """

    def __init__(self, variables: Variables, entries: Tensor) -> None:
        self.variables = variables
        #: A row of flags for the entries of `Positive`.
        self.entries = entries

    @classmethod
    def of(cls, variables: Variables) -> "Floor | None":
        space = variables.space
        flags = [isinstance(leaf, Positive) for leaf in space.leaves]
        if not any(flags):
            return None
        return cls(variables, on_device(np.repeat(flags, space.sizes)[None], space.device))

    def below(self, x: Tensor, power: float = _DEPTH) -> Tensor:
        """The entries that are below the greatest by this power of eps."""
        share: float = self.variables.space.eps**power
        return (x < share * self.variables.entry_scale(x)) & self.entries

    def height(self, x: Tensor) -> Tensor:
        return self.variables.entry_scale(x) * (
            _HEIGHT * math.pow(self.variables.space.eps, _DEPTH)
        )

    def _felt(self, x: Tensor, cost: Tensor, egrad: Tensor) -> Tensor:
        return (x * egrad).abs() > self.variables.space.eps * cost.abs()

    def resting(self, x: Tensor, cost: Tensor, egrad: Tensor) -> Tensor:
        """The entries that lie on the floor."""
        return self.below(x) & ~self._felt(x, cost, egrad)

    def least_step(self, x: Tensor, cost: Tensor, egrad: Tensor) -> Tensor:
        """For each entry of a tangent vector."""
        free = ~self.entries | (self.below(x) & self._felt(x, cost, egrad))
        x = widened(x)
        return (x * (self.height(x) / x).log_().clamp_max_(0)).where(~free, -math.inf)
