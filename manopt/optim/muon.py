"""Muon."""

from typing import Any

from torch import Tensor

from ..manifolds import Manifold
from ..steppers.muon import Adjustment, Muon
from ._options import decays_by_default
from .base import NonFinite, Params, RiemannianOptimizer


@decays_by_default
def _muon(
    manifold: Manifold,
    momentum: float,
    nesterov: bool,
    ns_coefficients: tuple[float, float, float],
    eps: float,
    ns_steps: int | None,
    adjust_lr_fn: Adjustment,
    ns_bfloat16: bool,
) -> Muon:
    iteration: Any = ns_coefficients, eps, ns_steps, adjust_lr_fn
    return Muon(manifold, momentum, nesterov, *iteration, ns_bfloat16=ns_bfloat16)


class RiemannianMuon(RiemannianOptimizer):
    """`torch.optim.Muon` for every parameter of a network: each steps as `manopt.Muon` does.

    A plain weight is one matrix: a filter bank is flattened after its first axis, and a bias is one
    column. Weight decay is decoupled, and is left out where all points have one norm.
    `ns_bfloat16=True` iterates in torch's precision. The other arguments that torch lacks are
    `RiemannianOptimizer`'s.
    """

    _rule = staticmethod(_muon)
    _telling = ("ns_steps",)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int | None = 5,
        adjust_lr_fn: Adjustment = None,
        *,
        ns_bfloat16: bool = False,
        maximize: bool = False,
        capturable: bool = False,
        stabilize: int | None = None,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
    ) -> None:
        super().__init__(
            params,
            _muon,
            lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            ns_bfloat16=ns_bfloat16,
            decoupled_weight_decay=True,
            maximize=maximize,
            capturable=capturable,
            stabilize=stabilize,
            nonfinite=nonfinite,
            compile=compile,
        )
