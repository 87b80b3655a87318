"""A manifold as a stepper sees it, and the place where a manifold offers its short cuts."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ._linalg.products import dot, length, stored

if TYPE_CHECKING:
    from .base import Manifold

# A Python number where the host knows the value, else a tensor on the point's device.
Scalar: TypeAlias = float | Tensor


class Direction(NamedTuple):
    """The vector `gain * vector / divisor`, unevaluated so that adding it takes one pass."""

    vector: Tensor
    gain: Scalar = 1.0
    divisor: Tensor | None = None

    @classmethod
    def over_root(cls, vector: Tensor, gain: Scalar, square: Tensor, eps: Scalar) -> "Direction":
        """`gain * vector / (sqrt(square) + eps)`."""
        if isinstance(square, ndarray):  # A single number, with which Python is quicker.
            divisor = math.sqrt(square.item()) + eps
            return cls(vector, gain / divisor if divisor else math.nan)
        return cls(vector, gain, square.sqrt().add_(eps))

    def evaluate(self) -> Tensor:
        gain = stored(self.gain) if isinstance(self.gain, Tensor) else self.gain
        if self.divisor is None:
            return self.vector * gain
        factor = gain / self.divisor
        return self.vector * (factor if factor.shape == self.vector.shape else stored(factor))

    def added_to(self, x: Tensor) -> Tensor:
        if isinstance(x, ndarray):
            return x + self.gain * self.vector
        # torch refuses a multiplier that overflows the dtype, and the step should report that.
        if isinstance(self.gain, Tensor) or not abs(self.gain) < 1e38:
            return x + self.evaluate()
        if self.divisor is None:
            return torch.add(x, self.vector, alpha=self.gain)
        return torch.addcdiv(x, self.vector, self.divisor, value=self.gain)


class Motion:
    """What a step asks of a manifold, on input that is already checked.

    Tangent vectors may be held in any linear coordinates, as long as the methods agree on them.
    """

    #: Whether one point on the host is best stepped as NumPy arrays, which the methods then accept.
    takes_arrays = False
    #: Whether a large batch on the host is best laid out with the batch axis last.
    tiny = False
    #: Whether a point is so small that the compiler is best given each entry on its own.
    entrywise = False
    #: Whether a point that `move` fails on, given a reach, is NaN in every entry.
    fails_whole = False
    #: Whether `squared_norm` has the point's own shape.
    moment_per_entry = False

    def __init__(self, manifold: "Manifold") -> None:
        self.manifold = manifold
        self.rank, self.plain = len(manifold.shape), manifold._is_plain()

    def locate(self, x: Tensor) -> Any:
        """What `gradient`, `squared_norm` and `travel` get in place of the point."""
        return x

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return self.manifold._raw_riemannian_gradient(x, egrad)

    def squared_norm(self, x: Tensor, v: Tensor) -> Tensor:
        """One number a point, with unit axes so that it broadcasts against the point."""
        return self.manifold._spread(self.manifold._raw_inner(x, v, v))

    def move(self, x: Tensor, step: Direction, reach: float | None) -> Tensor:
        """Retract along `step`.

        With a `reach` the result must be found without reading any value. It is exact for steps up
        to that length, and exact or NaN for longer ones.
        """
        v, manifold = step.evaluate(), self.manifold
        y = (
            manifold._raw_retract(x, v)
            if reach is None or not self.plain
            else manifold._blindly(x, v, reach)
        )
        # Where the step's square overflows, a formula like a / |a| gives a finite, wrong point.
        return torch.where(dot(v, v, v.ndim).isfinite(), y, math.nan)

    def carry(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Transport `v`, which the rule has just computed, and which may be overwritten."""
        return self.manifold._raw_transport(x, y, v)

    def travel(
        self,
        x: Tensor,
        step: Direction,
        reach: float | None,
        slots: dict[str, Tensor],
        names: tuple[str, ...],
    ) -> Tensor:
        """`move`, and replace the named vectors in `slots` by what `carry` makes of them."""
        y = self.move(x, step, reach)
        for name in names:
            slots[name] = self.carry(x, y, slots[name])
        return y

    def mend(self, x: Tensor, v: Tensor) -> Tensor:
        """`v`, less the part that rounding has taken out of the tangent space."""
        return self.manifold._raw_to_tangent(x, v)


class EmbeddedMotion(Motion):
    """For the metric of the surrounding space. By itself it moves as in flat space."""

    def squared_norm(self, x: Tensor, v: Tensor) -> Tensor:
        if isinstance(v, ndarray):
            return np.vdot(v, v)
        size = length(v, self.rank, keepdim=True)
        return size * size

    def move(self, x: Tensor, step: Direction, reach: float | None) -> Tensor:
        return step.added_to(x)
