"""The logarithm on the Stiefel manifold, which has no closed form, and two derivatives of it.

A shortest geodesic stays in the span of its two ends, so the search has at most 2p rows.

The derivatives are those of Newton's iteration for exp(x, v) = y, started at the solution and with
the Jacobian held. Its steps are zero, and each makes one more order of derivatives exact.
"""

from typing import Any

import torch
from torch import Tensor

from .._host import is_differentiated
from .._linalg.autograd import apply, zero_where_equal
from .._linalg.factorisations import svd
from .._linalg.nested import nested
from .._linalg.products import add_product, gram, length, matmul
from .._torch import never_compiled
from ._aim import Aim, Derivative, weighted
from ._base import Frames, flow
from ._search import shortest

_ORDERS = 2
# At a conjugate point the Jacobian is singular. This holds the choice among the geodesics there.
_DAMPING = 1e-18


@never_compiled
def shoot(frames: Frames, x: Tensor, y: Tensor) -> Tensor:
    """The velocity of the shortest geodesic from `x` to `y`."""
    raw, weight = frames._unchecked, frames._turn_weight
    x, y = torch.broadcast_tensors(x, y)
    start, end = raw.project(x), raw.project(y)
    here, there = start.detach(), end.detach()
    beside = frames._q_factor(torch.cat([here, there], -1))[..., frames.p :]
    across = frames._gram(beside, frames._across(here, there))
    velocity = apply(_Search, torch.cat([frames._gram(here, there), across], -2), weight)
    span = torch.cat([here, beside], -1)
    v = matmul(span, velocity)
    if is_differentiated(start) or is_differentiated(end):
        response = _response(velocity, weight)
        for _ in range(_ORDERS):
            miss = end - raw.exp(start, raw.to_tangent(start, v))
            miss = miss - miss.detach()
            within = frames._gram(span, miss)
            v = v + matmul(span, apply(_Correction, within, velocity, weight, False))
            v = v + matmul(add_product(miss, span, within, -1), response)
        change = raw.to_tangent(start, v) + apply(_Remainder, x + y, _ORDERS)
        v = v.detach() + (change - change.detach())
    return zero_where_equal(x, y, v)


def _response(velocity: Tensor, weight: float) -> Tensor:
    """The matrix by which a change of the end that leaves the span changes the velocity."""
    turn, leave = velocity.nan_to_num().tensor_split([velocity.shape[-1]], -2)
    u, values, vh = svd(flow(turn, gram(leave, leave), weight)[1])
    return matmul(vh.mH * (values / (values.square() + _DAMPING)).unsqueeze(-2), u.mH)


class _Search(torch.autograd.Function):
    """A function of constants. It is here to see the values under `vmap`."""

    @staticmethod
    def forward(target: Tensor, weight: float) -> Tensor:
        return torch.empty_like(target) if target.is_meta else shortest(target, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        pass

    tangent = None


class _Correction(torch.autograd.Function):
    """The linear map from a change of the end to that of a fixed velocity; or its adjoint."""

    @staticmethod
    def forward(b: Tensor, velocity: Tensor, weight: float, adjoint: bool) -> Tensor:
        return _corrected(b, velocity, weight, adjoint)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, float, bool], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.weight, ctx.adjoint = inputs[2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (velocity,) = ctx.saved_tensors
        return apply(_Correction, grad, velocity, ctx.weight, not ctx.adjoint), None, None, None

    @staticmethod
    @nested
    def tangent(ctx: Any, change: Tensor, *_: Any) -> Tensor:
        return apply(_Correction, change, *ctx.saved_tensors, ctx.weight, ctx.adjoint)


def _corrected(b: Tensor, velocity: Tensor, weight: float, adjoint: bool) -> Tensor:
    if b.is_meta:
        return torch.empty_like(b)
    aim, root = Aim(velocity, weight), weight ** (-0.5 if adjoint else 0.5)
    b = weighted(b if adjoint else aim.seen_from_end(b), root)
    damping = torch.full_like(length(velocity, 2, keepdim=True), _DAMPING)
    z, found = Derivative(aim, adjoint).solve(b, damping, 1e-14, 20 * b.shape[-2] * b.shape[-1])
    known = length(b + velocity, 2, keepdim=True).isfinite()
    if not found.all() and (known & ~found).any():
        raise ValueError(
            "the derivative of log on the Stiefel manifold did not converge; "
            "x and y are too near a pair that many shortest geodesics join"
        )
    z = weighted(torch.where(known, z, torch.nan), 1 / root)
    return aim.seen_from_start(z) if adjoint else z


class _Remainder(torch.autograd.Function):
    """Zero, with so many derivatives of zero. One more raises, where it would be wrong."""

    @staticmethod
    def forward(a: Tensor, orders: int) -> Tensor:
        if orders < 0:
            raise NotImplementedError(
                "log and dist have no third derivative on the Stiefel manifold with n > p"
            )
        return torch.zeros_like(a)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.orders = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * apply(_Remainder, *ctx.saved_tensors, ctx.orders - 1), None

    @staticmethod
    @nested
    def tangent(ctx: Any, change: Tensor, _: None) -> Tensor:
        return _Remainder.backward(ctx, change)[0]
