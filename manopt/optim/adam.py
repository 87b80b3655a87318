"""Adam."""

from typing import Any

from torch import Tensor
from torch.optim.adam import adam

from ..steppers import Adam
from ..steppers._rule import SecondMoment
from ._kernels import Plain, fused_is_allowed
from .base import NonFinite, Params, Recipe, RiemannianOptimizer


class RiemannianAdam(RiemannianOptimizer):
    """`torch.optim.Adam`, which on constrained parameters steps as `manopt.Adam` does.

    `params` is a model, its parameters (named or not), or groups, which may name a "manifold".
    With `second_moment="point"` a whole point moves by about `lr` a step; with "element" each of
    its entries does, as in torch. `stabilize=k` projects onto a manifold that is not built in every
    k steps. `nonfinite` is as for steppers, and `compile` compiles the constrained steps.
    """

    _signature = "betas"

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
        second_moment: SecondMoment = "point",
        stabilize: int | None = None,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "foreach": foreach,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "second_moment": second_moment,
            "stabilize": stabilize,
        }
        super().__init__(params, defaults, nonfinite, compile)

    def _rule(self, options: dict[str, Any]) -> Recipe:
        arguments = {name: options[name] for name in ("eps", "amsgrad", "second_moment")}
        arguments["betas"] = tuple(map(float, options["betas"]))
        return Recipe(Adam, arguments, options["weight_decay"], options["decoupled_weight_decay"])

    def _kernel(
        self, options: dict[str, Any], plain: Plain, lr: Any, found_inf: Tensor | None
    ) -> None:
        shared = ("eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")
        adam(
            plain.weights(),
            plain.grads,
            plain.slot("exp_avg"),
            plain.slot("exp_avg_sq"),
            plain.slot("max_exp_avg_sq"),
            plain.steps(),
            lr=lr,
            beta1=float(options["betas"][0]),
            beta2=float(options["betas"][1]),
            foreach=options["foreach"],
            fused=options["fused"] if found_inf is None else True,
            found_inf=found_inf,
            **{name: options[name] for name in shared},
        )

    def _kernel_can_mask(self, options: dict[str, Any]) -> bool:
        return fused_is_allowed(options)
