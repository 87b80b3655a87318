"""Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

import functools
from typing import Any

from torch import Tensor

from ..steppers._rule import SecondMoment
from ._options import decays_by_default
from .adam import RiemannianAdam
from .base import NonFinite, Params


class RiemannianAdamW(RiemannianAdam):
    """`torch.optim.AdamW`, which on constrained parameters steps as `RiemannianAdam` does.

    Decay is left out where all points have one norm. The arguments that torch lacks are as in
    `RiemannianAdam`.
    """

    _rule = staticmethod(decays_by_default(functools.partial(RiemannianAdam._rule)))

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        second_moment: SecondMoment | None = None,
        stabilize: int | None = None,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            second_moment=second_moment,
            stabilize=stabilize,
            nonfinite=nonfinite,
            compile=compile,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # As in torch, also after the state of an Adam.
            group["decoupled_weight_decay"] = True
