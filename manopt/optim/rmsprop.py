"""RMSprop, with torch's options of centring and momentum."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.rmsprop import rmsprop

from ..manifolds import Euclidean
from ..manifolds._inputs import number
from ..manifolds._linalg.products import blend
from ..manifolds._motion import Direction, Scalar
from ..steppers import RMSProp
from ..steppers._rule import SecondMoment, Slots, Square
from ._kernels import Plain
from .base import NonFinite, Params, Recipe, RiemannianOptimizer


class RiemannianRMSprop(RiemannianOptimizer):
    """`torch.optim.RMSprop`, which on constrained parameters steps as `manopt.RMSProp` does.

    The arguments that torch lacks are as in `RiemannianAdam`.
    """

    _signature = "alpha"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        second_moment: SecondMoment = "point",
        stabilize: int | None = None,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
            "capturable": capturable,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "second_moment": second_moment,
            "stabilize": stabilize,
        }
        super().__init__(params, defaults, nonfinite, compile)

    def _rule(self, options: dict[str, Any]) -> Recipe:
        arguments = {name: options[name] for name in ("eps", "second_moment")}
        arguments["rho"] = number("alpha", options["alpha"], below=1)
        momentum, centered = number("momentum", options["momentum"], below=1), options["centered"]
        if not (momentum or centered):
            return Recipe(RMSProp, arguments, options["weight_decay"])
        arguments.update(momentum=momentum, centered=centered)
        return Recipe(_FullRMSProp, arguments, options["weight_decay"])

    def _kernel(
        self, options: dict[str, Any], plain: Plain, lr: Any, found_inf: Tensor | None
    ) -> None:
        shared = ("alpha", "eps", "weight_decay", "momentum", "centered", "foreach", "maximize")
        rmsprop(
            plain.weights(),
            plain.grads,
            plain.slot("square_avg"),
            plain.slot("grad_avg"),
            plain.slot("momentum_buffer"),
            plain.steps(),
            lr=lr,
            **{name: options[name] for name in shared},
        )


@dataclass(frozen=True)
class _FullRMSProp(RMSProp):
    """Divides by the deviation from the mean gradient if `centered`, and sums with `momentum`."""

    momentum: float = 0.0
    centered: bool = False

    def __post_init__(self) -> None:
        self._set("_vectors", ("mean",) * self.centered + ("velocity",) * (self.momentum > 0))
        if self.centered and self._per_element and not isinstance(self.manifold, Euclidean):
            # Transport mixes the mean's entries, so that a variance could come out negative.
            raise ValueError('centered=True needs second_moment="point" on constrained parameters')
        super().__post_init__()

    def _direction(
        self, g: Tensor, slots: Slots, count: Scalar, square: Square
    ) -> tuple[Direction, Slots]:
        d, new = super()._direction(g, slots, count, square)
        if self.centered:
            new["mean"] = blend(slots["mean"], g, 1 - self.rho)
            variance = abs(new["square_average"] - square(new["mean"]))
            d = Direction.over_root(g, 1.0, variance, self.eps)
        if self.momentum:
            new["velocity"] = d.added_to(self.momentum * slots["velocity"])
            d = Direction(new["velocity"])
        return d, new

    @property
    def _longest(self) -> float:
        return math.inf if self.centered else super()._longest / (1 - self.momentum)
