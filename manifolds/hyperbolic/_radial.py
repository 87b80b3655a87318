"""Maps that change the length of a vector and keep its direction, as exp and log do at the origin.

The vectors stay in their precision, and the one number that each needs is found in double. A
network calls these maps often and on small tensors, so in eager mode their gradients are by hand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._host import has_values
from .._inputs import has_double
from .._linalg import series
from .._linalg.products import row_dot, widen
from .._motion import Scalar


class Profile(NamedTuple):
    """An odd function h(θ) = gain · f(stretch · θ), with f(t) = t + first·t³ + second·t⁵ + …"""

    f: Callable[[Tensor], Tensor]
    #: The derivative of f.
    slope: Callable[[Tensor], Tensor]
    first: float
    second: float
    gain: float = 1.0
    stretch: float = 1.0


def radial(
    x: Tensor, c: Scalar, profile: Profile, max_norm: float | None = None
) -> tuple[Tensor, Tensor]:
    """`x` with its length r, cut to `max_norm`, changed to h(√c r)/√c; and that r, detached."""
    if not _is_eager(x, c):
        return _reference(x, c, profile, max_norm)
    length = _wide_length(x.detach())
    cut = length if max_norm is None else length.clamp_max(max_norm)
    return _Radial.apply(x, c, profile, max_norm, (length, cut)), cut  # type: ignore[no-untyped-call]


def wide_square(x: Tensor) -> Tensor:
    """|x|² in double precision, ready to broadcast against `x`."""
    if _is_eager(x):
        return _WideSquare.apply(x)  # type: ignore[no-untyped-call, no-any-return]
    wide = widen(x)
    return row_dot(wide, wide)


def shortening(square: Tensor, max_norm: float) -> Tensor:
    """The factor that cuts a vector with this squared length to `max_norm`."""
    return max_norm * square.clamp_min(max_norm**2).rsqrt()


def _reference(
    x: Tensor, c: Scalar, profile: Profile, max_norm: float | None
) -> tuple[Tensor, Tensor]:
    square, factor = wide_square(x), profile.gain * profile.stretch
    cut = 1.0 if max_norm is None else shortening(square, max_norm)
    square = square * cut**2
    ratio = series.even(
        square * (c * profile.stretch**2), lambda t: profile.f(t) / t, profile.first, profile.second
    )
    return x * (ratio * (factor * cut)).to(x.dtype), square.detach().sqrt()


def _is_eager(*values: Scalar) -> bool:
    """Whether nothing but a backward pass can ask for derivatives."""
    for a in values:
        if isinstance(a, Tensor) and not (has_values(a) and unpack_dual(a).tangent is None):
            return False
    return True


def _wide_length(x: Tensor) -> Tensor:
    dtype = torch.float64 if has_double(x) else None
    length: Tensor = torch.linalg.vector_norm(x, 2, -1, True, dtype=dtype)
    return length


class _WideSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _wide_length(x).square_()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return x * (grad + grad).to(x.dtype)  # type: ignore[no-any-return]


class _Radial(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        c: Scalar,
        profile: Profile,
        max_norm: float | None,
        lengths: tuple[Tensor, Tensor],
    ) -> Tensor:
        length, cut = lengths
        unit = c**0.5 * profile.stretch
        whole = _times(length, unit).clamp_min(1e-10)  # Below this f(t)/t is 1.
        t = whole if max_norm is None else _times(cut, unit).clamp_min(1e-10)
        ratio = profile.f(t).div_(whole)
        factor = _times(ratio, profile.gain * profile.stretch).to(x.dtype)
        ctx.save_for_backward(x, c if isinstance(c, Tensor) else None)
        ctx.known = profile, max_norm, unit, whole, t, ratio, factor, c
        return x * factor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, _ = ctx.saved_tensors
        profile, max_norm, unit, whole, t, ratio, factor, c = ctx.known
        needs_x, needs_c = ctx.needs_input_grad[:2]
        if torch.is_grad_enabled():  # For higher derivatives.
            # Views, since `x` may itself depend on `c`.
            x, c = x.view_as(x), c.view_as(c) if needs_c else c
            y = _reference(x, c, profile, max_norm)[0]
            wanted = [x] * needs_x + [c] * needs_c
            grads = torch.autograd.grad(y, wanted, grad, create_graph=True)
            return grads[0] if needs_x else None, grads[-1] if needs_c else None, None, None, None
        gain, along, slope = profile.gain * profile.stretch, row_dot(grad, x), profile.slope(t)
        by_x = by_c = None
        if needs_c:
            change = (slope if max_norm is None else slope * (t / whole)) - ratio
            by_c = (along * change).sum() * (gain / 2) / c
        if needs_x:
            # Where the length was cut, the result does not follow it.
            change = (slope if max_norm is None else slope * (t == whole)) - ratio
            radially = _times(change.div_(whole.square()), unit * unit) * along
            by_x = (grad * factor).addcmul_(x, radially.to(x.dtype), value=gain)
        return by_x, by_c, None, None, None


def _times(a: Tensor, factor: Scalar) -> Tensor:
    return a if isinstance(factor, float) and factor == 1 else a * factor
