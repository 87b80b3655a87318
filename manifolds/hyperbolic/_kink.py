"""A length whose square has the right second derivative at zero.

The gradient of f(|a|) is f′(|a|)/|a| times a. At zero the chain rule loses that ratio, and with it
the Hessian. By l'Hôpital's rule it is f″(0), which a backward pass that records its graph can find.
"""

from typing import Any

import torch
from torch import Tensor

from .._host import can_look
from .._linalg.products import length
from ._eager import is_eager


def chord_length(a: Tensor) -> Tensor:
    """The norm along the last axis, which is kept."""
    size = length(a, 1, keepdim=True)
    if not (size.requires_grad and is_eager(a)) or (can_look(a) and size.all()):
        return size
    return _Length.apply(a, size.detach())  # type: ignore[no-untyped-call, no-any-return]


class _Length(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, size: Tensor) -> Tensor:
        size = size.clone()
        ctx.save_for_backward(a, size)
        return size

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        a, size = ctx.saved_tensors
        zero = size == 0
        ratio = torch.where(zero, 0, grad / (size + zero))
        if torch.is_grad_enabled() and grad.requires_grad:
            # A function that is smooth in the vectors couples no two lengths that are both zero.
            (limit,) = torch.autograd.grad(grad, size, zero.to(grad), True, allow_unused=True)
            if limit is not None:
                ratio = torch.where(zero & limit.isfinite(), limit, ratio)
        return ratio * a, None
