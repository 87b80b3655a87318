"""The logarithm on the Stiefel manifold, which has no closed form.

A geodesic stays in the span of its two ends, so the search has at most 2p rows, and starts at the
first p axes. There a velocity [A; B] has the generator Ω = [2βA, −Bᴴ; B, 0], and leads to the first
p columns of exp(Ω), times exp((1 − 2β)A), where β is the weight that the metric gives to A.

The first guess is from the iteration of Zimmermann (2017) for the canonical metric, which shortens
a rotation that takes one frame to the other. Levenberg–Marquardt steps then aim it at the target.
"""

from typing import Any

import torch
from torch import Tensor

from .._linalg.angles import dexp_weights, reweighted, rotation_exp, rotation_log
from .._linalg.autograd import apply, first_order_only, zero_where_equal
from .._linalg.krylov import conjugate_gradients
from .._linalg.polar import orient, polar, q_factor
from .._linalg.products import add_product, dot, gram, identity, length, matmul, skew
from ._base import Frames, flow

_GUESSES, _MOST_STEPS = 6, 100


def shoot(frames: Frames, x: Tensor, y: Tensor) -> Tensor:
    """A tangent vector at `x` whose geodesic ends at `y`."""
    x, y = torch.broadcast_tensors(x, y)
    p, weight = frames.p, frames._turn_weight
    beside = frames._q_factor(torch.cat([x, y], -1).detach())[..., p:]
    along = frames._gram(x, y)
    across = add_product(y, x, along, -1)
    within = frames._gram(beside, across)
    velocity = apply(_Shot, torch.cat([along, within], -2), weight)
    turn, leave = velocity[..., :p, :], velocity[..., p:, :]
    # This term is zero. Its derivative is the response to changes that leave the span.
    outside = add_product(across, beside, within, -1)
    spread = flow(turn.detach(), gram(leave, leave).detach(), weight)[1]
    response = torch.linalg.inv_ex(spread).inverse.nan_to_num(0, 0, 0)
    v = matmul(x, turn) + matmul(beside, leave) + matmul(outside - outside.detach(), response)
    return zero_where_equal(x, y, v)


class _Aim:
    """Where a velocity leads, and the derivative of that, in the frame of the geodesic's end."""

    def __init__(self, velocity: Tensor, weight: float) -> None:
        self.p, self.weight = velocity.shape[-1], weight
        generator, turn = self._generators(velocity, 2 * weight, 1)
        self.left, self.right = rotation_exp(generator), rotation_exp((1 - 2 * weight) * turn)
        self.outer = dexp_weights(generator)
        self.inner = dexp_weights((2 * weight - 1) * turn)

    def _generators(self, a: Tensor, top: float, bottom: float) -> tuple[Tensor, Tensor]:
        turn = skew(a[..., : self.p, :])
        columns = torch.cat([top * turn, 2 * bottom * a[..., self.p :, :]], -2)
        return skew(torch.nn.functional.pad(columns, (0, a.shape[-2] - self.p))), turn

    def seen_from_end(self, a: Tensor) -> Tensor:
        return matmul(gram(self.left, a), self.right.mH)

    def forward(self, change: Tensor) -> Tensor:
        generator, turn = self._generators(change, 2 * self.weight, 1)
        moved = reweighted(*self.outer, generator)[..., : self.p]
        return self._joined(moved, 1, 1, reweighted(*self.inner, turn))

    def adjoint(self, miss: Tensor) -> Tensor:
        generator, turn = self._generators(miss, 1, 1 / 2)
        moved = reweighted(self.outer[0], self.outer[1].conj(), generator)[..., : self.p]
        turned = reweighted(self.inner[0], self.inner[1].conj(), turn)
        return self._joined(moved, 2 * self.weight, 2, turned)

    def _joined(self, moved: Tensor, top: float, bottom: float, turned: Tensor) -> Tensor:
        first = top * moved[..., : self.p, :] + (1 - 2 * self.weight) * turned
        return torch.cat([first, bottom * moved[..., self.p :, :]], -2)

    def solve(self, b: Tensor, damping: Tensor | float, accuracy: Tensor | float) -> Tensor:
        """The solution of the normal equations."""
        return conjugate_gradients(
            lambda z: self.adjoint(self.forward(z)) + damping * z,
            _tangent(b),
            lambda u, v: dot(u, v, 2, keepdim=True),
            accuracy,
            min(4 * b.shape[-2] * self.p, 300),
        )[0]


def _tangent(a: Tensor) -> Tensor:
    p = a.shape[-1]
    return torch.cat([skew(a[..., :p, :]), a[..., p:, :]], -2)


def _first_guess(target: Tensor) -> Tensor:
    p, real = target.shape[-1], not target.is_complex()
    square = torch.nn.functional.pad(target, (0, target.shape[-2] - p))
    rotation = torch.cat([target, q_factor(square)[..., p:]], -1)
    rest = (orient(rotation) if real else rotation)[..., p:]
    rest = matmul(rest, polar(rest[..., p:, :].mH, proper=real))
    for _ in range(_GUESSES):
        generator = rotation_log(torch.cat([target, rest], -1) - identity(rotation))
        rest = matmul(rest, rotation_exp(-generator[..., p:, p:]))
    return generator[..., :p]


class _Shot(torch.autograd.Function):
    @staticmethod
    def forward(target: Tensor, weight: float) -> Tensor:
        if target.is_meta:
            return torch.empty_like(target)
        rows, p = target.shape[-2:]
        start = torch.eye(rows, p, dtype=target.dtype, device=target.device)
        known = length(target, 2, keepdim=True).isfinite()
        target = polar(torch.where(known, target, start))
        goal = 8 * rows * torch.finfo(target.dtype).eps

        def try_out(velocity: Tensor) -> tuple[_Aim, Tensor, Tensor]:
            aim = _Aim(velocity, weight)
            miss = aim.seen_from_end(target) - start
            return aim, miss, length(miss, 2, keepdim=True)

        velocity = _first_guess(target)
        aim, miss, error = try_out(velocity)
        caution = torch.full_like(error, 0.1)
        for _ in range(_MOST_STEPS):
            if (error <= goal).all():
                return torch.where(known, velocity, torch.nan)
            step = aim.solve(aim.adjoint(miss), caution * error, error.clamp(1e-6, 0.01))
            trial = velocity + torch.where(error <= goal, 0, step)
            outcome = try_out(trial)
            better = outcome[2] < error
            velocity = torch.where(better, trial, velocity)
            caution = torch.where(better, caution / 2, caution * 8).clamp_max(1e6)
            aim, miss, error = outcome if (better | (error <= goal)).all() else try_out(velocity)
        raise ValueError(
            f"log on the Stiefel manifold did not converge for {(~(error <= goal)).sum()} of "
            f"{error.numel()} pairs, and misses by up to {error.max():.2g}; they are too far apart"
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)
        ctx.weight = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        target, velocity = ctx.saved_tensors
        aim = _Aim(velocity.detach(), ctx.weight)
        miss = aim.forward(aim.solve(grad, 0, 1e-14))
        return first_order_only(matmul(matmul(aim.left, miss), aim.right), target), None

    @staticmethod
    def tangent(ctx: Any, change: Tensor, _: None) -> Tensor:
        target, velocity = ctx.saved_tensors
        aim = _Aim(velocity.detach(), ctx.weight)
        step = aim.solve(aim.adjoint(aim.seen_from_end(change)), 0, 1e-14)
        return first_order_only(step, target)
