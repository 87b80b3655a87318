"""Unconstrained dense parameters, gathered for torch's own in-place kernels."""

from typing import Any

import torch
from torch import Tensor

from .._shards import local, placed_like
from ..steppers._factor import reconciled
from ._member import Member


class Plain:
    """The lists that torch's functional optimizers take. Half precision goes by its master copy."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.grads = [_operand(member, member.weight.grad) for member in members]

    def align_gradients(self) -> None:
        """Give the gradients their weights' strides: a fused kernel reads plain memory."""
        for i, member in enumerate(self.members):
            weight, grad = _operand(member, member.weight), self.grads[i]
            if grad.stride() != weight.stride():
                self.grads[i] = torch.empty_like(weight, dtype=grad.dtype).copy_(grad)

    def weights(self) -> list[Tensor]:
        operands = []
        for member in self.members:
            weight = _operand(member, member.weight)
            if "master" in member.keys:
                master = _operand(member, member.state["master"])
                weight = master.copy_(reconciled(master, weight))
            operands.append(weight)
        return operands

    def slot(self, key: str) -> list[Tensor]:
        """The state tensors of this name; none if the rule does not keep it."""
        if key not in self.members[0].keys.values():
            return []
        return [_operand(member, member.state[key]) for member in self.members]

    def steps(self) -> list[Tensor]:
        return [member.state["step"] for member in self.members]

    def round_masters(self) -> None:
        for member in self.members:
            if "master" in member.keys:
                local(member.weight).copy_(local(member.state["master"]))


def _operand(member: Member, a: Any) -> Tensor:
    operand: Tensor = local(placed_like(a, member.weight)) if member.sharded else a
    return torch.view_as_real(operand.resolve_conj()) if operand.is_complex() else operand


def fused_is_allowed(options: dict[str, Any]) -> bool:
    """Whether a group leaves us free to use torch's fused kernel, which can mask a step."""
    return options["fused"] is not False and options["foreach"] is None
