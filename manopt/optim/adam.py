"""Adam."""

from typing import Any

from torch import Tensor
from torch.optim.adam import adam

from ..manifolds import Manifold
from ..steppers import Adam
from ..steppers._rule import SecondMoment
from ..steppers._step import POINT
from ._plain import Call
from ._preset import Preset, check_torch_options, kernel_choice
from ._second_moment import chosen
from .base import NonFinite, Params


def _adam(
    manifold: Manifold,
    betas: Any,
    eps: float,
    amsgrad: bool,
    second_moment: SecondMoment | None,
    **rest: Any,
) -> Adam:
    check_torch_options(rest)
    betas = tuple(map(float, betas))
    return Adam(manifold, betas, eps, amsgrad, second_moment=chosen(second_moment, manifold))


class RiemannianAdam(Preset):
    """`torch.optim.Adam`, which on constrained parameters steps as `manopt.Adam` does.

    With `second_moment="element"` each entry moves by about `lr` a step, as in torch; with "point"
    a whole point does. None chooses for each weight: "element" under the metric of the surrounding
    space, and "point" under any other and on geoopt's manifolds. The other arguments that torch
    lacks are `RiemannianOptimizer`'s.
    """

    _rule = staticmethod(_adam)
    _telling = ("betas",)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        second_moment: SecondMoment | None = None,
        stabilize: int | None = None,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
    ) -> None:
        super().__init__(
            params,
            self._rule,
            lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
            second_moment=second_moment,
            stabilize=stabilize,
            nonfinite=nonfinite,
            compile=compile,
        )

    def _kernel(self, options: dict[str, Any], call: Call) -> None:
        shared = ("eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")
        adam(
            call.column(POINT),
            call.grads,
            call.column("first_moment"),
            call.column("second_moment"),
            call.column("max_second_moment"),
            call.column("step"),
            lr=call.lr,
            beta1=float(options["betas"][0]),
            beta2=float(options["betas"][1]),
            **kernel_choice(options, call),
            **{name: options[name] for name in shared},
        )
