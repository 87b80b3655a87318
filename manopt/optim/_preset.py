"""What the optimizers share that stand in for one of torch's: its state, and its kernels."""

import functools
from typing import Any, ClassVar

from torch import Tensor

from ..manifolds._motion import Scalar
from ._plain import Call, TorchKernel
from .base import RiemannianOptimizer


class Preset(RiemannianOptimizer):
    """Steps unconstrained dense parameters by torch's own kernel, to the same result."""

    # So that tools which read an optimizer's state still work.
    _torch_keys: ClassVar[dict[str, str]] = {
        "velocity": "momentum_buffer",
        "square_average": "square_avg",
        "mean": "grad_avg",
        "first_moment": "exp_avg",
        "second_moment": "exp_avg_sq",
        "max_second_moment": "max_exp_avg_sq",
    }

    def _kernel(self, options: dict[str, Any], call: Call) -> None:
        raise NotImplementedError

    def _can_mask(self, options: dict[str, Any], like: Tensor) -> bool:
        """Whether a fused kernel, which can be called off on the device, may take the group."""
        return options.get("fused") is not False

    def _torch_kernel_for(
        self, options: dict[str, Any], lr: Scalar, like: Tensor, masked: bool
    ) -> TorchKernel | None:
        # Past these bounds a weight could overflow, or be divided by zero, which no kernel notices.
        if isinstance(lr, Tensor):  # Its value is judged on the device.
            tame = not like.is_meta
        else:
            tame = lr < 1e6 and lr * options["weight_decay"] <= 1
        if (
            not tame
            or ("eps" in self.defaults and options["eps"] < 1e-30)
            or (masked and not self._can_mask(options, like))
        ):
            return None
        return functools.partial(self._kernel, options)


def kernel_choice(options: dict[str, Any], call: Call) -> dict[str, Any]:
    """Torch's arguments that choose a kernel. The fused one is the quickest, on the CPU too."""
    free = options["fused"] is options["foreach"] is None
    if call.found_inf is not None or (free and call.grads[0].is_cpu):
        return {"fused": True, "foreach": False, "found_inf": call.found_inf}
    return {"fused": options["fused"], "foreach": options["foreach"]}


def check_torch_options(options: dict[str, Any]) -> None:
    if options.get("differentiable"):
        raise ValueError("the Riemannian optimizers do not support differentiable=True")
    if options.get("fused") and options["foreach"]:
        raise ValueError("fused and foreach cannot both be True")
