"""Helpers for functions with derivatives of their own."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._torch import never_compiled
from .nested import nested


def apply(function: Any, *arguments: Any) -> Tensor:
    """The result of a `torch.autograd.Function` whose forward-mode rule is named `tangent`.

    Its tensors must have equal batch axes, which `vmap` then extends.
    """
    if not torch.compiler.is_compiling():
        call = _with_transforms(function).apply
    elif _in_forward_mode():
        # The compiler would differentiate `forward` itself, which fails where values repeat.
        return _apply_eagerly(function, *arguments)
    elif torch.is_grad_enabled() and any(getattr(a, "requires_grad", False) for a in arguments):
        call = function.apply
    else:
        call = function.forward
    result: Tensor = call(*arguments)
    return result


_apply_eagerly = never_compiled(apply)


def _in_forward_mode() -> bool:
    probe = torch.empty(())
    return unpack_dual(probe).primal is not probe  # Within a dual level it is a view.


@functools.cache
def _with_transforms(function: Any) -> Any:
    # A subclass, since the compiler refuses a function that has a `jvp`.
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        function.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*ctx.to_save or ())

    def vmap(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
        stacked = [
            _stack(a, axis, info.batch_size) for a, axis in zip(arguments, axes, strict=True)
        ]
        return apply(function, *stacked), 0

    jvp = nested(function.tangent)
    rules: dict[str, Any] = {"setup_context": setup_context, "jvp": jvp, "vmap": vmap}
    return type(function.__name__, (function,), {k: staticmethod(v) for k, v in rules.items()})


def _stack(a: Any, axis: int | None, size: int) -> Any:
    if not isinstance(a, Tensor):
        return a
    return a.expand(size, *a.shape) if axis is None else a.movedim(axis, 0)


def with_value(formula: Tensor, value: Tensor) -> Tensor:
    """`value`, a more accurate result of `formula`, with the derivatives of `formula`."""
    if torch.compiler.is_compiling() and not torch.is_grad_enabled():
        # A fused multiply-add could leave a residue of the difference below.
        return value.where(formula.isfinite(), torch.nan)
    return value.detach() + (formula - formula.detach())


def zero_where_equal(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    """The matrix `v` that leads from `x` to `y`, without its rounding where they are equal."""
    return with_value(v, torch.where((x == y).flatten(-2).all(-1)[..., None, None], 0, v))


NO_SECOND = "log, dist and parallel_transport have no second derivative on this manifold"


def first_order_only(grad: Tensor, argument: Tensor, why: str = NO_SECOND) -> Tensor:
    """`grad`, made to raise if it is differentiated with respect to `argument`.

    With torch's `once_differentiable`, `autograd.grad` would prune the error, and a term with it.
    """
    return apply(_FirstOrderOnly, grad, argument, why)


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(grad: Tensor, argument: Tensor, why: str) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
        ctx.why = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError(ctx.why)

    @staticmethod
    def tangent(ctx: Any, change: Tensor, *_: Any) -> None:
        _FirstOrderOnly.backward(ctx, change)
