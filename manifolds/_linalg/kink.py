"""A length whose square has its second derivative at zero too."""

from typing import Any

import torch
from torch import Tensor

from .._host import can_look, has_values
from .autograd import apply
from .nested import nested
from .products import safe_length

_NO_SECOND = (
    "dist has no second derivative at x = y, and that of its square can be taken there only by two "
    "backward passes of torch.autograd; M.inner(x, v, v) with v = M.log(x, y) has it in every mode"
)


def distance(w: Tensor, rank: int) -> Tensor:
    """`safe_length`, with a second derivative at zero that is right or raises."""
    size = safe_length(w, rank)
    zero = size.detach() == 0
    if torch.compiler.is_compiling() or (can_look(zero) and not zero.any()):
        return size
    mask = zero.reshape(*zero.shape, *[1] * rank)
    at_zero = apply(_Zero, w, mask).reshape(zero.shape)
    return torch.where(zero, at_zero, safe_length(torch.where(mask, 1, w), rank))


class _Zero(torch.autograd.Function):
    """The length d = |w| where it is zero.

    The gradient of f(d) is f′(d) w / d. If f′(0) = 0, that is f″(0) w to first order, by
    L'Hôpital's rule. A backward pass that is being recorded gets f′(d) with its graph, and so f″.
    """

    @staticmethod
    def forward(w: Tensor, mask: Tensor) -> Tensor:
        return w.real.new_zeros(mask.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        w, mask, d = ctx.saved_tensors
        if not has_values(slope):  # Within torch.func that graph may be another transform's.
            return apply(_Refusal, w, mask, mask, False), None
        result = apply(_Refusal, w, mask & (slope != 0), mask, False)
        if torch.is_grad_enabled() and slope.requires_grad and mask.any():
            (bend,) = torch.autograd.grad(slope.sum(), d, create_graph=True, materialize_grads=True)
            result = result + torch.where(mask, bend, 0) * w
        return result, None

    @staticmethod
    @nested
    def tangent(ctx: Any, *_: Any) -> Tensor:
        w, mask, d = ctx.saved_tensors
        return apply(_Refusal, w, mask, mask, False).real.sum_to_size(d.shape)


class _Refusal(torch.autograd.Function):
    """Zeros, whose derivative raises if the mask for its mode, reverse or forward, is set."""

    @staticmethod
    def forward(a: Tensor, reverse: Tensor, forward: Tensor, asked: bool) -> Tensor:
        if asked and not a.is_meta and reverse.any():
            raise NotImplementedError(_NO_SECOND)
        return torch.zeros_like(a)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        mask = ctx.saved_tensors[0]
        return apply(_Refusal, grad, mask, mask, True), None, None, None

    @staticmethod
    def tangent(ctx: Any, change: Tensor, *_: Any) -> Tensor:
        mask = ctx.saved_tensors[1]
        return apply(_Refusal, change, mask, mask, True)
