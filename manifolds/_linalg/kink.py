"""The derivatives of a length that is zero or very short.

Across the vector, the Hessian of f(d) has the factor f′(d) / d. At zero that is 0 / 0, and near
zero rounding may be all that is left of f′. If f is smooth, L'Hôpital's rule gives f″ in its place.
Only a backward pass sees f′, so the first derivative must be taken by one. The second then lets the
length grow at a rate that is never zero, and divides the rise of f′ by that rate.

A `pair` has the axes (..., 2, n) and holds a real vector v and the metric applied to it, Gv. Under
the Euclidean metric it has one row. Lengths have the axes (..., 1, 1).
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._torch import transforms_active
from .autograd import ASIDE, apply, later_refusal, passes, refusal, refuse

# A length of this many roundings of the points cannot be told from zero.
_FEW = 16
# The root of the largest value that a kernel is taken to have. A pole such as 1 / d is far steeper.
_AMPLITUDE = 100
# The rate that stands in for none, where a derivative by the change itself may follow.
_CREEP = 2.0**-60
_AT_KINK = (
    "dist has no second derivative at x = y or at an antipode, nor has norm at zero, and rounding "
    "cannot tell these arguments from such; at x = y and at zero, their squares have one. For a "
    "kernel that is far wider than the points are large, use float64"
)
_WRONG_MODE = (
    "this way of nesting derivatives cannot find the second derivative of a function of dist or "
    "norm at or near zero; use torch.func.hessian, or torch.autograd.grad twice"
)
_TOO_HIGH = (
    "at or near a length of zero, the fourth derivative of a function of dist or norm is not "
    "supported, nor is the third of a product of two such lengths"
)


class _Setting(NamedTuple):
    eps: float
    #: Whether the entries of the vector are lengths themselves.
    of_lengths: bool
    #: The `passes` that follow the length.
    modes: list[str]

    @property
    def forward_of_reverse(self) -> bool:
        return self.modes[-2:] == ["forward", "reverse"] and self.modes.count("forward") == 1


def short_length(d: Tensor, pair: Tensor, rounding: Tensor, eps: float, of_lengths: bool) -> Tensor:
    """`d`, with the derivatives of the length of `pair`. The points are known to a `rounding`."""
    d, null = d[..., None, None], _FEW * rounding[..., None, None]
    return apply(_Length, d, pair, null, _Setting(eps, of_lengths, passes(pair)))[0][..., 0, 0]


def _lowered(pair: Tensor) -> Tensor:
    """The gradient of half the squared length."""
    return pair.flip(-2) / 2 if pair.shape[-2] == 2 else pair


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (_lowered(a) * b).sum((-2, -1), keepdim=True)


def _speed(change: Tensor) -> Tensor:
    scale = change.abs().amax((-2, -1), keepdim=True)
    unit = change / scale.where(scale > 0, 1)
    square = _dot(unit, unit)
    return torch.where(square > 0, scale * square.where(square > 0, 1).sqrt(), 0)


def _rate(direction: Tensor, change: Tensor, is_null: Tensor, eps: float) -> Tensor:
    """How fast a length is taken to grow. From zero, that is the speed of its vector."""
    along, speed = _dot(direction, change), _speed(change)
    least = eps**0.5 * speed
    return speed.where(is_null, along.where(along.abs() >= least, least))


def _is_smooth(slope: Tensor, second: Tensor, d: Tensor, null: Tensor, eps: float) -> Tensor:
    """Whether f′ vanishes at zero, as far as rounding lets one tell from f′(d) and f″(d)."""
    at_zero = (slope - d * second).abs()
    small = at_zero < null * second.abs()
    gentle = at_zero.minimum(slope.abs()) <= _FEW * _AMPLITUDE * eps * second.abs().sqrt()
    return (small & gentle) | ((slope == 0) & ((d <= null) | ((d <= eps) & (second != 0))))


def _is_lost(slope: Tensor, second: Tensor, d: Tensor, null: Tensor, eps: float) -> Tensor:
    """Whether f′(d) / d means nothing: d is rounding, or too short for f′ to have left zero."""
    return (d <= null) | ((slope == 0) & (second != 0) & (d * second.abs().sqrt() <= _FEW * eps))


def _factor(
    slope: Tensor, second: Tensor, d: Tensor, null: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """f′(d) / d, and where there is a kink instead."""
    smooth = _is_smooth(slope, second, d, null, eps)
    kink = ~smooth & _is_lost(slope, second, d, null, eps)
    return second.where(smooth, slope / d.masked_fill(smooth | kink, math.inf)), kink


class _Length(torch.autograd.Function):
    """The length, and a mailbox: zeros whose gradient is what `_Reverse` has to tell."""

    @staticmethod
    def forward(d: Tensor, pair: Tensor, null: Tensor, _: _Setting) -> tuple[Tensor, Tensor]:
        return d.clone(), d.new_zeros(*pair.shape[:-1], pair.shape[-1] + 3)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.setting = inputs[3]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:3], *output)

    @staticmethod
    def tangent(ctx: Any, _: None, change: Tensor, *__: None) -> tuple[Tensor, Tensor]:
        pair, null, d, mailbox = ctx.saved_tensors
        direction = pair / d.where(d > 0, 1)
        if ctx.setting.forward_of_reverse:
            return _rate(direction, change, d <= null, ctx.setting.eps), torch.zeros_like(mailbox)
        direction = direction + refusal(pair, change.any((-2, -1), True), _WRONG_MODE, always=True)
        return _dot(direction, change), torch.zeros_like(mailbox)

    @staticmethod
    def backward(ctx: Any, slope: Tensor | None, mail: Tensor | None) -> tuple[Any, ...]:
        pair, null, d, _ = saved = ctx.saved_tensors  # A checkpoint gives them only once.
        slope = torch.zeros_like(d) if slope is None else slope
        if mail is None:
            return None, _gradient(saved, ctx.setting, slope, first=not ASIDE.active), None, None
        # In the second pass, `slope` is the rate times what the first one's `guess` lacked of f″.
        change, (rate, first, guess) = mail[..., :-3], mail[..., :1, -3:].split(1, -1)
        moved, eps = rate != 0, ctx.setting.eps
        factor, kink = _factor(first, guess + slope / rate.where(moved, math.inf), d, null, eps)
        turn = _lowered(change - rate * (pair / d.where(d > 0, 1)).detach())
        missed = (d <= null) & (slope.abs() > eps**0.5 * (guess * rate).abs())
        # A right guess has all the derivatives already, and `slope` would add false ones.
        with torch.no_grad():
            residue = factor - guess
        gradient = (factor - guess).where(missed, residue).where(moved, 0) * turn
        # The mail of several first passes is summed, and then serves only if each guess was right.
        several = missed & (rate > 1.001 * _speed(change))
        real = rate.abs() > 1000 * _CREEP * torch.is_grad_enabled()
        for where, why in (kink, _AT_KINK), (several, _WRONG_MODE):
            gradient = gradient + refuse(change, where & real, why)
        gradient = gradient + refusal(change, kink, _AT_KINK)
        # Nor does a stand-in rate say how fast one length grows beside another.
        gradient = gradient + refusal(change, missed & moved & ~real, _WRONG_MODE)
        if torch.is_grad_enabled():
            gradient = gradient + refusal(pair, missed & real, _TOO_HIGH, always=True)
            gradient = gradient + later_refusal(pair, real, _TOO_HIGH)
        return None, gradient + _gradient(saved, ctx.setting, slope, first=False), None, None


def _gradient(saved: tuple[Tensor, ...], setting: _Setting, slope: Tensor, first: bool) -> Tensor:
    """f′(d) times the direction, ready to be differentiated. A `first` pass opens the mailbox."""
    pair, null, d, mailbox = saved
    eps, of_lengths, modes = setting
    direction = pair / d.where(d > 0, 1)
    eager = not transforms_active()
    dual = eager and unpack_dual(pair).tangent is not None
    if not (len(modes) > 1 or dual or (eager and torch.is_grad_enabled())):
        return slope * _lowered(direction)
    direction = direction.detach()
    along, turn = slope * _lowered(direction), _lowered(pair - d * direction)
    turn = turn - turn.detach()
    if setting.forward_of_reverse:
        return along + apply(_Forward, *torch.broadcast_tensors(slope, d, null), turn, eps)
    if dual or "forward" in modes:
        return along + refusal(pair, torch.ones_like(d, dtype=torch.bool), _WRONG_MODE)
    doubtful, second = torch.ones_like(d, dtype=torch.bool), torch.zeros_like(d)
    trusted = d > null
    if len(modes) < 2 and not ASIDE.active:  # A transform would have freed the graph of f′.
        second = _second(slope, d, create_graph=first)
        smooth = _is_smooth(slope, second, d, null, eps)
        doubtful = smooth | _is_lost(slope, second, d, null, eps)
        trusted = ~doubtful
        if of_lengths and first:  # Only their own vectors know if they move, so they get the kink.
            along = along + slope.where((d == 0) & ~smooth, 0)
    divisor = d.where(trusted, math.inf)
    across = second.masked_fill(trusted, 0) * turn + slope * (turn / divisor)
    guess = (slope / divisor).where(trusted, second).where(doubtful, 0)
    if not first:
        return along + across
    errand = _Errand(setting)
    gradient = along + across + apply(_Rest, slope - guess * (d - d.detach()), errand)
    with torch.no_grad():  # `vectorize=True` has no `detach`.
        notes = slope.clone(), guess.clone(), direction, d <= null, doubtful
    return gradient + apply(_Reverse, mailbox, *notes, errand)


def _second(slope: Tensor, d: Tensor, create_graph: bool) -> Tensor:
    """f″ from the graph of f′. That leaves out what other lengths add, as in a product of two."""
    if not slope.requires_grad:
        return torch.zeros_like(d)
    ASIDE.active = True
    try:
        (second,) = torch.autograd.grad(
            slope.sum(), d, None, True, create_graph, materialize_grads=True
        )
    finally:
        ASIDE.active = False
    return second.nan_to_num(0, 0, 0)


class _Forward(torch.autograd.Function):
    """f′(d) / d times the `turn` of the vector, which is zero, for a forward second pass."""

    @staticmethod
    def forward(slope: Tensor, d: Tensor, null: Tensor, turn: Tensor, eps: float) -> Tensor:
        return torch.zeros_like(turn)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.eps = inputs[4]
        ctx.save_for_backward(*inputs[:4])

    @staticmethod
    def tangent(ctx: Any, rise: Tensor, rate: Tensor, _: Any, change: Tensor, __: None) -> Tensor:
        slope, d, null, turn = ctx.saved_tensors
        factor, kink = _factor(slope, rise / rate.where(rate != 0, math.inf), d, null, ctx.eps)
        third = refusal(turn, rate != 0, _WRONG_MODE)
        return factor * change + refuse(change, kink, _AT_KINK) + third

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return None, None, None, refuse(grad, grad != 0, _WRONG_MODE), None


class _Errand:
    """What `_Reverse` leaves for `_Rest`, in a pass that goes on to the vector and in no other."""

    def __init__(self, setting: _Setting) -> None:
        self.setting, self.extra = setting, list[Tensor]()


class _Reverse(torch.autograd.Function):
    """Zeros in a gradient, to which a second backward pass brings the change of the vector."""

    @staticmethod
    def forward(mailbox: Tensor, *_: Any) -> Tensor:
        return torch.zeros_like(mailbox[..., :-3])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.errand = inputs[-1]
        ctx.save_for_backward(*inputs[:-1])

    @staticmethod
    def tangent(ctx: Any, mailbox: Tensor, *_: Any) -> Tensor:
        return torch.zeros_like(mailbox[..., :-3])

    @staticmethod
    def backward(ctx: Any, change: Tensor) -> tuple[Any, ...]:
        if ASIDE.active:
            return (None,) * 7
        mailbox, slope, guess, direction, is_null, doubtful = ctx.saved_tensors
        eps, _, modes = ctx.errand.setting
        change = change.where(doubtful, 0)
        along = _dot(direction, change)
        with torch.no_grad():
            rate = _rate(direction, change, is_null, eps)
            if change.requires_grad:  # `functional.hvp` passes zeros, and differentiates by them.
                rate = rate.masked_fill(doubtful & (rate == 0), _CREEP)
            extra = rate - along
        if len(modes) > 1:  # With no guess, a third derivative would lack a term.
            moved = is_null & (rate > 1000 * _CREEP)
            extra = extra + refusal(mailbox[..., :1, :1], moved, _WRONG_MODE, always=True)
        ctx.errand.extra.append(extra)
        notes = torch.cat([a.where(rate != 0, 0) for a in (along + extra, slope, guess)], -1)
        return torch.cat([change, notes.expand(*change.shape[:-1], 3)], -1), *[None] * 6


class _Rest(torch.autograd.Function):
    """Zeros that have what the guess leaves of f′ differentiated at the full `_rate`."""

    @staticmethod
    def forward(rest: Tensor, errand: _Errand) -> Tensor:
        return torch.zeros_like(rest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Errand], output: Tensor) -> None:
        ctx.extra = inputs[1].extra

    @staticmethod
    def tangent(ctx: Any, change: Tensor, _: None) -> Tensor:
        return torch.zeros_like(change)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        return ctx.extra.pop() if ctx.extra else None, None
