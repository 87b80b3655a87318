"""Helpers for functions with derivatives of their own."""

from typing import Any

import torch
from torch import Tensor


def apply(function: Any, *arguments: Any) -> Tensor:
    """The result of a `torch.autograd.Function`, which is recorded only if something needs it."""
    tracked = any(isinstance(a, Tensor) and a.requires_grad for a in arguments)
    call = function.apply if tracked and torch.is_grad_enabled() else function.forward
    result: Tensor = call(*arguments)
    return result


def first_order_only(grad: Tensor, argument: Tensor) -> Tensor:
    """`grad`, made to raise if it is differentiated with respect to `argument`.

    With torch's `once_differentiable`, `autograd.grad` would prune the error, and a term with it.
    """
    return apply(_FirstOrderOnly, grad, argument)


class _FirstOrderOnly(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(grad: Tensor, argument: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(
            "log, dist and parallel_transport on matrix manifolds have no second derivative"
        )
