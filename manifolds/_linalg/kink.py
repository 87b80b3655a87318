"""The derivatives of a length where it is zero.

A length d = √q has a kink there, yet d², cos d and a norm of several lengths are smooth. Their
Hessian is f′(d) / 2d times that of q, and the chain rule loses the ratio 0 / 0. Where f′(0) is not
zero the kink stays, and there is no second derivative across it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._host import has_values
from .._torch import transforms_active
from .autograd import apply, first_order_only

# Its square is zero in single precision, where it and its inverse leave fourteen decades of range.
_SLIVER = 2.0**-80
# At that length a smooth function has a smaller slope than this, and one with a kink a larger.
_TRACE = 2.0**-40
_AT_KINK = (
    "dist has no second derivative at x = y or at an antipode, nor has norm at zero; at x = y and "
    "at zero, their squares have one"
)
_MIXED = "within torch.func, take the second derivative of a length of zero by a transform too"


def length_at_zero(
    square: Tensor,
    form: Callable[[Tensor], Tensor],
    vector: Tensor,
    rank: int,
    of_lengths: bool = False,
) -> Tensor:
    """The length of a `vector` of zeros, from its `square`, which is `form(vector)`.

    The gradient is zero. Two backward passes of `torch.autograd` find the ratio by L'Hôpital's
    rule, and so does a forward transform of a reverse one. Other ways to a second derivative give
    no such chance, and get √(δ² + q) for a δ that no rounding can see.
    """
    if _passes(square) == ["forward", "reverse"]:
        vector = vector.expand(square.shape + vector.shape[vector.ndim - rank :])
        covector = torch.func.grad(lambda v: form(v).sum() / 2)(vector)
        return apply(_Ray, vector, covector, rank) + apply(_Kink, vector, rank, _TRACE)
    if differentiated_twice(square):
        sliver = square.new_full((), _SLIVER)  # torch would widen a scalar's tangent by a float.
        size, flat = sliver + square / (sliver + sliver), _TRACE
    elif torch.compiler.is_compiling():
        return square**1.5  # Zero with its gradient, and NaN to nested forward modes.
    else:
        size, flat = apply(_Zero, square), 0.0
    if torch.compiler.is_compiling():
        return size
    return size + (
        apply(_Relay, vector.sum(-1)) if of_lengths else apply(_Kink, vector, rank, flat)
    )


def differentiated_twice(a: Tensor) -> bool:
    """Whether two transforms, or both modes of `torch.autograd`, are following `a`."""
    if torch.compiler.is_compiling():  # They cannot be counted here.
        return transforms_active() and a.requires_grad
    if not transforms_active():
        return a.requires_grad and unpack_dual(a).tangent is not None
    return len(_passes(a)) > 1


def _passes(a: Tensor) -> list[str]:
    """The modes that follow `a` within eager transforms, from the outermost to the innermost."""
    if torch.compiler.is_compiling() or not transforms_active():
        return []
    count = _Count()
    apply(_Counted, a, count)
    return count.modes


class _Count:
    """Transforms would copy a bare list."""

    def __init__(self) -> None:
        self.modes: list[str] = []


class _Counted(torch.autograd.Function):
    """torch sets up a context for each reverse pass, and calls the rule for each forward one."""

    @staticmethod
    def forward(a: Tensor, count: _Count) -> Tensor:
        return a.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Count], output: Tensor) -> None:
        ctx.count = inputs[1]
        if ctx.needs_input_grad[0]:
            ctx.count.modes.append("reverse")

    @staticmethod
    def tangent(ctx: Any, change: Tensor, _: None) -> Tensor:
        ctx.count.modes.append("forward")
        return change


class _Zero(torch.autograd.Function):
    """A backward pass that is being recorded gets f′(d) with its graph, and so the limit f″(0)."""

    @staticmethod
    def forward(square: Tensor) -> Tensor:
        return torch.zeros_like(square)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Tensor:
        square, d = ctx.saved_tensors
        if not (torch.is_grad_enabled() and slope.requires_grad):
            return torch.zeros_like(slope)
        if not has_values(slope):  # Within torch.func that graph may be another transform's.
            return first_order_only(torch.zeros_like(slope), square, _MIXED)
        # A function that is smooth in the vectors couples no length of zero to another length.
        (second,) = torch.autograd.grad(slope.sum(), d, create_graph=True, materialize_grads=True)
        return torch.nan_to_num(second, 0, 0, 0) / 2

    @staticmethod
    def tangent(ctx: Any, change: Tensor) -> Tensor:
        return torch.zeros_like(change)


class _Ray(torch.autograd.Function):
    """Zeros that grow at the vector's speed. The `covector` is the metric applied to it."""

    @staticmethod
    def forward(vector: Tensor, covector: Tensor, rank: int) -> Tensor:
        return _Kink.forward(vector, rank, 0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
        ctx.rank = inputs[2]
        ctx.save_for_backward(inputs[1], output)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        covector, d = ctx.saved_tensors
        slope, d = (a.reshape((*a.shape, *[1] * ctx.rank)) for a in (slope, d))
        return apply(_Limit, slope, d, covector), None, None

    @staticmethod
    def tangent(ctx: Any, change: Tensor, cochange: Tensor, _: None) -> Tensor:
        terms = (change.conj() * cochange).real
        return (terms.flatten(-ctx.rank).sum(-1) if ctx.rank else terms).clamp_min(0).sqrt()


class _Limit(torch.autograd.Function):
    """The gradient f′(d) / d times the covector, where all three are zero."""

    @staticmethod
    def forward(slope: Tensor, d: Tensor, covector: Tensor) -> Tensor:
        return torch.zeros_like(covector)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
        """Nothing is kept."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(_MIXED)

    @staticmethod
    def tangent(ctx: Any, rise: Tensor, speed: Tensor, cochange: Tensor) -> Tensor:
        return torch.where(speed == 0, 0, rise / speed) * cochange


class _Kink(torch.autograd.Function):
    """Zeros. Where f′ is larger than `flat`, their gradient refuses to be differentiated."""

    @staticmethod
    def forward(vector: Tensor, rank: int, flat: float) -> Tensor:
        return vector.real.new_zeros(vector.shape[: vector.ndim - rank])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, float], output: Tensor) -> None:
        vector, ctx.rank, ctx.flat = inputs
        ctx.save_for_backward(vector)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        steep = (slope.abs() > ctx.flat).reshape((*slope.shape, *[1] * ctx.rank))
        return apply(_Refusal, ctx.saved_tensors[0], steep, False), None, None

    @staticmethod
    def tangent(ctx: Any, change: Tensor, *_: None) -> Tensor:
        return _Kink.forward(change, ctx.rank, ctx.flat)


class _Relay(torch.autograd.Function):
    """Zeros that hand a trace of their slope to lengths of zero, which so learn of a kink."""

    @staticmethod
    def forward(lengths: Tensor) -> Tensor:
        return torch.zeros_like(lengths)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        """Nothing is kept."""

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Tensor:
        return slope.detach() * _TRACE

    @staticmethod
    def tangent(ctx: Any, change: Tensor) -> Tensor:
        return torch.zeros_like(change)


class _Refusal(torch.autograd.Function):
    """Zeros, whose derivative raises if it moves a vector that is marked `steep`."""

    @staticmethod
    def forward(a: Tensor, steep: Tensor, is_change: bool) -> Tensor:
        if is_change and has_values(a) and steep.any() and (steep & (a != 0)).any():
            raise NotImplementedError(_AT_KINK)
        return torch.zeros_like(a)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Refusal.tangent(ctx, grad), None, None

    @staticmethod
    def tangent(ctx: Any, change: Tensor, *_: Any) -> Tensor:
        return apply(_Refusal, change, ctx.saved_tensors[0], True)
