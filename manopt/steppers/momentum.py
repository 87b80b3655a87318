"""Heavy-ball and Nesterov momentum."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ..manifolds._inputs import number
from ..manifolds._motion import Direction, Scalar
from ._rule import Slots, Square
from .base import Stepper


@dataclass(frozen=True)
class Momentum(Stepper):
    """`v = (1 − dampening) g + momentum v`, from `v = g` at the first step.

    The direction is `v`, or `g + momentum v` with `nesterov`.
    """

    momentum: float = 0.9
    dampening: float = 0.1
    nesterov: bool = False

    _vectors: ClassVar[tuple[str, ...]] = ("velocity",)

    def __post_init__(self) -> None:
        self._set("momentum", number("momentum", self.momentum, below=1))
        self._set("dampening", number("dampening", self.dampening))
        if self.dampening > 1:
            raise ValueError(f"dampening must be in [0, 1], got {self.dampening}")
        self._flag("nesterov")
        super().__post_init__()

    def _direction(
        self, g: Tensor, slots: Slots, count: Scalar, square: Square
    ) -> tuple[Direction, Slots]:
        later = count.clamp_max(2) - 1 if isinstance(count, Tensor) else min(count, 2) - 1
        v = Direction(g, 1 - self.dampening * later).added_to(self.momentum * slots["velocity"])
        d = Direction(v, self.momentum).added_to(g) if self.nesterov else v
        return Direction(d), {"velocity": v}
