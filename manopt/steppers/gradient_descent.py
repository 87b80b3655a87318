"""Gradient descent."""

from dataclasses import dataclass

from torch import Tensor

from ..manifolds._motion import Direction, Scalar
from ._rule import Slots, Square
from .base import Stepper


@dataclass(frozen=True)
class GradientDescent(Stepper):
    """Steps against the Riemannian gradient: `d = g`."""

    def _direction(
        self, g: Tensor, slots: Slots, count: Scalar, square: Square
    ) -> tuple[Direction, Slots]:
        return Direction(g), {}
