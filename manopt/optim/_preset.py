"""What the optimizers share that stand in for one of torch's: its state, and its kernels."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._shards import local
from ..manifolds._motion import Scalar
from ..steppers._step import POINT, reconciled
from ._member import Member
from ._step import TorchKernel
from .base import RiemannianOptimizer


class Call(NamedTuple):
    """What a kernel is to step: each member's tensors by name, and its gradient."""

    tensors: list[dict[str, Tensor]]
    grads: list[Tensor]
    lr: Any
    #: If given, the step is taken only if this is zero on the device.
    found_inf: Tensor | None
    fused: bool

    def column(self, name: str) -> list[Any]:
        return [own[name] for own in self.tensors if name in own]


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

    def _can_mask(self, options: dict[str, Any]) -> bool:
        """Whether the group leaves us free to use a fused kernel, which can be called off."""
        return options.get("fused", False) is not False and options["foreach"] is None

    def _torch_kernel_for(
        self, options: dict[str, Any], lr: Scalar, masked: bool
    ) -> TorchKernel | None:
        # Past these bounds a weight could overflow, or be divided by zero, which no kernel notices.
        tame = isinstance(lr, Tensor) or (lr < 1e6 and lr * options["weight_decay"] <= 1)
        if (
            not tame
            or ("eps" in self.defaults and options["eps"] < 1e-30)
            or (masked and not self._can_mask(options))
        ):
            return None

        def kernel(members: list[Member], grads: list[Tensor], lr: Any, off: Tensor | None) -> None:
            tensors = [
                {name: _operand(member, a) for name, a in member.tensors().items()}
                for member in members
            ]
            halves = [(own[POINT], own["master"]) for own in tensors if "master" in own]
            for weight, master in halves:
                master.copy_(reconciled(master, weight))
            for own in tensors:
                own[POINT] = own.get("master", own[POINT])
            # Where torch has a fused kernel it is the quickest, on the CPU too.
            fused = (
                off is not None
                or options.get("fused")
                or (self._can_mask(options) and all(g.is_cpu for g in grads))
            )
            if fused:
                grads = [*map(_strided_like, grads, (own[POINT] for own in tensors))]
            self._kernel(
                options, Call(tensors, grads, lr, off if off is None else off.float(), bool(fused))
            )
            for weight, master in halves:
                weight.copy_(master)
            if fused:  # Such a kernel does not tell autograd that it writes.
                torch.autograd.graph.increment_version([member.weight for member in members])

        return kernel


def check_torch_options(options: dict[str, Any]) -> None:
    for name in ("capturable", "differentiable"):
        if options.get(name):
            raise ValueError(f"the Riemannian optimizers do not support {name}=True")
    if options.get("fused") and options["foreach"]:
        raise ValueError("fused and foreach cannot both be True")


def _operand(member: Member, a: Tensor) -> Tensor:
    return member.view(a if member.mesh is None else local(a))


def _strided_like(grad: Tensor, weight: Tensor) -> Tensor:
    """A fused kernel reads plain memory."""
    alike = grad.stride() == weight.stride() and grad.dtype is weight.dtype and not grad.is_neg()
    return grad if alike else torch.empty_like(weight).copy_(grad)
