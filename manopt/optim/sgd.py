"""Stochastic gradient descent."""

from typing import Any

from torch import Tensor
from torch.optim.sgd import sgd

from ..manifolds import Manifold
from ..steppers import GradientDescent, Momentum, Stepper
from ..steppers._step import POINT
from ._plain import Call
from ._preset import Preset, check_torch_options, kernel_choice
from .base import NonFinite, Params


def _sgd(
    manifold: Manifold, momentum: float, dampening: float, nesterov: bool, **rest: Any
) -> Stepper:
    check_torch_options(rest)
    if momentum != 0:
        return Momentum(manifold, momentum, dampening, nesterov)
    if nesterov:
        raise ValueError("nesterov=True needs a momentum above 0")
    return GradientDescent(manifold)


class RiemannianSGD(Preset):
    """`torch.optim.SGD`, which on constrained parameters steps as `manopt.Momentum` does.

    The arguments that torch lacks are as in `RiemannianAdam`.
    """

    _rule = staticmethod(_sgd)
    _telling = ("dampening",)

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
        capturable: bool = False,
        stabilize: int | None = None,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
    ) -> None:
        super().__init__(
            params,
            _sgd,
            lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
            capturable=capturable,
            stabilize=stabilize,
            nonfinite=nonfinite,
            compile=compile,
        )

    def _kernel(self, options: dict[str, Any], call: Call) -> None:
        weights, steps = call.column(POINT), call.column("step")
        buffers = call.column("velocity") or [None] * len(weights)
        # Our buffers start at zero, so a first step is one without dampening.
        dampenings = [
            options["dampening"] and (options["dampening"] if step else 0) for step in steps
        ]
        for dampening in set(dampenings):
            chosen = [i for i, own in enumerate(dampenings) if own == dampening]
            sgd(
                [weights[i] for i in chosen],
                [call.grads[i] for i in chosen],
                [buffers[i] for i in chosen],
                lr=call.lr,
                dampening=dampening,
                weight_decay=float(options["weight_decay"]),
                **kernel_choice(options, call),
                **{name: options[name] for name in ("momentum", "nesterov", "maximize")},
            )
        call.count_step()

    def _can_mask(self, options: dict[str, Any], like: Tensor) -> bool:
        # Only the device knows which step is the first, and torch has no such kernel for meta.
        return super()._can_mask(options, like) and not (options["dampening"] or like.is_meta)
