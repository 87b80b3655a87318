"""Stochastic gradient descent."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from ..steppers import GradientDescent, Momentum
from ._kernels import Plain, fused_is_allowed
from .base import NonFinite, Params, Recipe, RiemannianOptimizer


class RiemannianSGD(RiemannianOptimizer):
    """`torch.optim.SGD`, which on constrained parameters steps as `manopt.Momentum` does.

    The arguments that torch lacks are as in `RiemannianAdam`.
    """

    _signature = "nesterov"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        stabilize: int | None = None,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
            "stabilize": stabilize,
        }
        super().__init__(params, defaults, nonfinite, compile)

    def _rule(self, options: dict[str, Any]) -> Recipe:
        decay = float(options["weight_decay"])
        if options["momentum"] != 0:
            names = ("momentum", "dampening", "nesterov")
            return Recipe(Momentum, {name: options[name] for name in names}, decay)
        if options["nesterov"]:
            raise ValueError("nesterov=True needs a momentum above 0")
        return Recipe(GradientDescent, {}, decay)

    def _kernel(
        self, options: dict[str, Any], plain: Plain, lr: Any, found_inf: Tensor | None
    ) -> None:
        weights, steps = plain.weights(), plain.steps()
        buffers: list[Any] = plain.slot("momentum_buffer") or [None] * len(weights)
        # Our buffers start at zero, so a first step is one without dampening.
        dampenings = [
            options["dampening"] and (options["dampening"] if step else 0) for step in steps
        ]
        for dampening in set(dampenings):
            chosen = [i for i, own in enumerate(dampenings) if own == dampening]
            sgd(
                [weights[i] for i in chosen],
                [plain.grads[i] for i in chosen],
                [buffers[i] for i in chosen],
                lr=lr,
                dampening=dampening,
                weight_decay=float(options["weight_decay"]),
                foreach=options["foreach"],
                fused=options["fused"] if found_inf is None else True,
                found_inf=found_inf,
                **{name: options[name] for name in ("momentum", "nesterov", "maximize")},
            )
        torch._foreach_add_(
            steps,
            torch.ones_like(steps[0], device="cpu") if found_inf is None else 1 - found_inf,
            alpha=1,
        )

    def _kernel_can_mask(self, options: dict[str, Any]) -> bool:
        return fused_is_allowed(options) and not options["dampening"]
