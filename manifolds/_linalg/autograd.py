"""Helpers for functions with derivatives of their own."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._host import has_values, transform_depth
from .._torch import never_compiled, transforms_active
from .nested import nested


def apply(function: Any, *arguments: Any) -> Tensor:
    """The result of a `torch.autograd.Function` whose forward-mode rule is named `tangent`.

    Its tensors must have equal batch axes, which `vmap` then extends.
    """
    if not torch.compiler.is_compiling():
        call = _with_transforms(function).apply
    elif _in_forward_mode() or differentiated_twice(arguments[0]):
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


class _Aside(threading.local):
    #: Whether the backward pass in progress is one that a rule runs for itself. It moves no point.
    active = False


ASIDE = _Aside()


def refuse(change: Tensor, where: Tensor, why: str) -> Tensor:
    """Zeros; or an error, if there is a `change` anywhere in `where`. It works in transforms."""
    return apply(_Refusal, change, where, why, "now")


def refusal(a: Tensor, where: Tensor, why: str, always: bool = False) -> Tensor:
    """Zeros, whose derivative raises `where` it moves `a`; or `always` in a backward pass."""
    return apply(_Refusal, a, where, why, "any gradient" if always else "a change")


def later_refusal(a: Tensor, where: Tensor, why: str) -> Tensor:
    """Zeros, whose first derivative by `a` is a `refusal`, so that only the second raises."""
    return apply(_Refusal, a, where, why, "later")


def _raise_if_any(bad: Tensor, why: str) -> Tensor:
    if bad.any():
        raise NotImplementedError(why)
    return bad.clone()


# An operator, because only those get to read the batches of `vectorize=True`.
_CHECKS = torch.library.Library("manopt_checks", "FRAGMENT")
_CHECKS.define("refuse(Tensor bad, str why) -> Tensor")
_CHECKS.impl("refuse", _raise_if_any, "CompositeExplicitAutograd")


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, where: Tensor, why: str, when: str) -> Tensor:
        if when == "now" and has_values(a):
            torch.ops.manopt_checks.refuse(where & (a != 0), why)
        return torch.zeros_like(a)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.why, ctx.when = inputs[2:]
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def tangent(ctx: Any, change: Tensor, *_: Any) -> Tensor:
        a, where = ctx.saved_tensors
        if ctx.when == "later":
            return refusal(a, where, ctx.why, always=True)
        return refuse(change, where, ctx.why)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if ASIDE.active:
            return None, None, None, None
        change = torch.ones_like(grad) if ctx.when == "any gradient" else grad
        return _Refusal.tangent(ctx, change), None, None, None


def differentiated_twice(a: Tensor) -> bool:
    """Whether two transforms, or both modes of `torch.autograd`, are following `a`."""
    if torch.compiler.is_compiling():
        if not transforms_active():
            return False
        from ._tracing import traced_depth

        return bool(traced_depth() > 1)
    if not transforms_active():
        return a.requires_grad and unpack_dual(a).tangent is not None
    return len(passes(a)) > 1


def only_first_gradient(a: Tensor) -> bool:
    """Whether one reverse transform follows `a`, and nothing can differentiate its result."""
    return a.requires_grad and transform_depth() == 1 and passes(a) == ["reverse"]


def passes(a: Tensor) -> list[str]:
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
