"""Gradients by hand, for functions that a network calls often and on small tensors.

There the cost is that of calling operations and recording them. The plain formula still serves
the compiler, `torch.func`, forward mode and higher derivatives.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._host import has_values
from .._inputs import has_double
from .._linalg.products import row_dot, widen
from .._motion import Scalar
from .curvature import Curvature

Gradients = Sequence[Tensor | None]


class Rule(Protocol):
    """One call of a function of the curvature and some tensors."""

    #: The plain formula, which takes c and the tensors.
    @property
    def formula(self) -> Callable[..., Tensor]: ...

    #: It takes the tensors, and gives the same value, and the tensors to save.
    @property
    def forward(self) -> Callable[..., tuple[Tensor, Sequence[Tensor]]]: ...

    #: It takes the cotangent, which gradients are needed, the tensors and what was saved.
    #: It gives the gradients of log c and of the tensors. The cotangent may be under `vmap`.
    @property
    def backward(self) -> Callable[..., Gradients]: ...


def evaluate(rule: Rule, manifold: Any, *tensors: Tensor) -> Tensor:
    """`rule` at these tensors and the curvature of `manifold`."""
    c = manifold.c
    log_c = c.log_c if type(c) is Curvature else None  # A subclass may give another c.
    if (log_c is None and not isinstance(c, float)) or not is_eager(*tensors, log_c):
        return rule.formula(manifold._curvature_beside(tensors[0]), *tensors)
    return _ByHand.apply(rule, c, log_c, *tensors)  # type: ignore[no-untyped-call, no-any-return]


def wide_length(x: Tensor) -> Tensor:
    """|x| in double precision, detached, and ready to broadcast against `x`."""
    dtype = torch.float64 if has_double(x) else None
    length: Tensor = torch.linalg.vector_norm(x.detach(), 2, -1, True, dtype=dtype)
    return length


def wide_square(x: Tensor) -> Tensor:
    """|x|² likewise, with all derivatives."""
    if is_eager(x):
        return _WideSquare.apply(x)  # type: ignore[no-untyped-call, no-any-return]
    wide = widen(x)
    return row_dot(wide, wide)


def is_eager(first: Tensor, *others: Tensor | None) -> bool:
    """Whether nothing but a backward pass can ask for derivatives."""
    if not has_values(first) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    return all(a is None or unpack_dual(a).tangent is None for a in (first, *others))


class _ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rule, c: Scalar, log_c: Tensor | None, *tensors: Tensor) -> Tensor:
        y, saved = rule.forward(*tensors)
        ctx.save_for_backward(log_c, *tensors, *saved)
        ctx.rule, ctx.c = rule, c
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return None, None, *ctx.rule.backward(grad, needs, *saved[1:])
        # Views, since one of the tensors may itself depend on another.
        inputs: list[Any] = [a if a is None else a.view_as(a) for a in saved[: len(needs)]]
        log_c, *tensors = inputs
        c = ctx.c if log_c is None else widen(log_c.to(grad.device)).exp()
        wanted = [a for a, need in zip(inputs, needs, strict=True) if need]
        found = iter(torch.autograd.grad(ctx.rule.formula(c, *tensors), wanted, grad, True, True))
        return None, None, *[next(found) if need else None for need in needs]


class _WideSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return wide_length(x).square_()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return x * (grad + grad).to(x.dtype)  # type: ignore[no-any-return]
