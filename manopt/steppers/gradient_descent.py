"""Gradient descent."""

from dataclasses import dataclass

from torch import Tensor

from ._rule import Context, State, declare
from .base import Stepper


@dataclass(frozen=True)
class GradientDescent(Stepper):
    """Steps against the Riemannian gradient: `d = g`."""

    @declare(pointwise=True, coordinate_free=True, pure=True)
    def direction(self, g: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        return g, {}
