"""RMSprop, with torch's options of centring and momentum."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop

from ..manifolds import Manifold
from ..manifolds._inputs import number
from ..manifolds._torch import quotients
from ..steppers import Context, RMSProp, Slot, declare
from ..steppers._rule import SecondMoment, State
from ..steppers._step import POINT
from ._plain import Call
from ._preset import Preset, check_torch_options
from ._second_moment import chosen
from .base import NonFinite, Params


@dataclass(frozen=True)
class _FullRMSProp(RMSProp):
    """Divides by the deviation from the mean gradient if `centered`, and sums with `momentum`."""

    momentum: float = 0.0
    centered: bool = False

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        slots = super().slots(shape)
        if self.centered:
            # Transport would mix the mean's entries, so that a variance could come out negative.
            slots["mean"] = Slot("free" if self.per_element else "tangent")
        return slots | {"velocity": Slot("tangent")} if self.momentum > 0 else slots

    def _longest(self) -> float:
        return math.inf if self.centered else super()._longest() / (1 - self.momentum)

    @declare(pointwise=True, coordinate_free=True, pure=True, longest=_longest)
    def direction(self, g: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        d, new = super().direction(g, state, context)
        if self.centered:
            new["mean"] = state["mean"].lerp(g, 1 - self.rho)
            variance = (new["square_average"] - context.square(new["mean"])).abs()
            d = g / (variance.sqrt() + self.eps)
        if self.momentum:
            d = new["velocity"] = torch.add(d, state["velocity"], alpha=self.momentum)
        return d, new


def _rmsprop(
    manifold: Manifold,
    alpha: float,
    eps: float,
    momentum: float,
    centered: bool,
    second_moment: SecondMoment | None,
    **rest: Any,
) -> RMSProp:
    check_torch_options(rest)
    second_moment = chosen(second_moment, manifold)
    rho, momentum = number("alpha", alpha, below=1), number("momentum", momentum, below=1)
    return _FullRMSProp(manifold, rho, eps, momentum, centered, second_moment=second_moment)


class RiemannianRMSprop(Preset):
    """`torch.optim.RMSprop`, which on constrained parameters steps as `manopt.RMSProp` does.

    The arguments that torch lacks are as in `RiemannianAdam`.
    """

    _rule = staticmethod(_rmsprop)
    _telling = ("alpha",)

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
        second_moment: SecondMoment | None = None,
        stabilize: int | None = None,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
    ) -> None:
        super().__init__(
            params,
            _rmsprop,
            lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            second_moment=second_moment,
            stabilize=stabilize,
            nonfinite=nonfinite,
            compile=compile,
        )

    def _can_mask(self, options: dict[str, Any], like: Tensor) -> bool:
        return not (options["momentum"] or options["centered"])

    def _kernel(self, options: dict[str, Any], call: Call) -> None:
        if call.found_inf is not None:
            return _as_fused_adam(options, call)
        shared = ("alpha", "eps", "weight_decay", "momentum", "centered", "foreach", "maximize")
        rmsprop(
            call.column(POINT),
            call.grads,
            call.column("square_average"),
            call.column("mean"),
            call.column("velocity"),
            call.column("step"),
            lr=call.lr,
            **{name: options[name] for name in shared},
        )


def _as_fused_adam(options: dict[str, Any], call: Call) -> None:
    """Torch has no fused RMSprop; but that is Adam with β₁ = 0, long after its start."""
    late = call.column("step")[0].new_full((), 1e30)
    adam(
        call.column(POINT),
        call.grads,
        quotients(call.grads, 1.0),  # Any finite first moment will do, and is overwritten.
        call.column("square_average"),
        [],
        [late] * len(call.grads),
        lr=call.lr,
        beta1=0.0,
        beta2=float(options["alpha"]),
        amsgrad=False,
        fused=True,
        found_inf=call.found_inf,
        **{name: options[name] for name in ("eps", "weight_decay", "maximize")},
    )
    call.count_step()
