"""Heavy-ball and Nesterov momentum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..manifolds._inputs import flag, number
from ._rule import Context, Slot, State, declare
from .base import Stepper


@dataclass(frozen=True)
class Momentum(Stepper):
    """`v = (1 − dampening) g + momentum v`, from `v = g` at the first step.

    The direction is `v`, or `g + momentum v` with `nesterov`.
    """

    momentum: float = 0.9
    dampening: float = 0.1
    nesterov: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "momentum", number("momentum", self.momentum, below=1))
        object.__setattr__(self, "dampening", number("dampening", self.dampening))
        if self.dampening > 1:
            raise ValueError(f"dampening must be in [0, 1], got {self.dampening}")
        object.__setattr__(self, "nesterov", flag("nesterov", self.nesterov))
        super().__post_init__()

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"velocity": Slot("tangent")}

    @declare(pointwise=True, coordinate_free=True, pure=True)
    def direction(self, g: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        damped = (1 - self.dampening * (context.step.clamp_max(2) - 1)) * g if self.dampening else g
        v = torch.add(damped, state["velocity"], alpha=self.momentum)
        return torch.add(g, v, alpha=self.momentum) if self.nesterov else v, {"velocity": v}
