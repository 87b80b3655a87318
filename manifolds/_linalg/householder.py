"""The Q factors of a whole batch at once, by a loop over the columns."""

from typing import Any

import torch
from torch import Tensor

from .autograd import apply
from .products import across, dot, gram, largest, matmul


def householder_q(a: Tensor) -> Tensor:
    """The Q of the thin QR factorisation whose R has no negative or complex diagonal entry.

    The reflections are LAPACK's, so Q is orthonormal whatever the rank or condition of `a`.
    """
    return apply(_Householder, a[..., : a.shape[-2]])


class _Householder(torch.autograd.Function):
    """The derivatives are in closed form, since autograd would keep the batch once a column."""

    @staticmethod
    def forward(a: Tensor) -> Tensor:
        q, reflections = torch.zeros_like(a), []
        for j in range(a.shape[-1]):
            v, w, sign = _reflection(a[..., :1])
            a = _reflected(a[..., 1:], w, v)[..., 1:, :]
            q[..., j, j] = sign[..., 0, 0]
            reflections.append((j, v, w))
        for j, v, w in reversed(reflections):
            q[..., j:, j:] = _reflected(q[..., j:, j:], v, w)
        return q

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        a, q = ctx.saved_tensors
        along = gram(q, grad)
        pulled = across(q, grad) + matmul(q, _lower_half(along - along.mH))
        result: Tensor = torch.linalg.solve_triangular(gram(a, q), pulled, upper=False, left=False)
        return result

    @staticmethod
    def tangent(ctx: Any, change: Tensor) -> Tensor:
        a, q = ctx.saved_tensors
        change = torch.linalg.solve_triangular(gram(q, a), change, upper=True, left=False)
        turn = _lower_half(gram(q, change))
        return across(q, change) + matmul(q, turn - turn.mH)


def _reflection(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The v and w of a unitary I − wvᴴ that takes the column `x` to ±‖x‖e₁; and that sign."""
    x = x / largest(x, 2, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)  # For its squares.
    head, size = x[..., :1, :], dot(x, x, 2, keepdim=True).sqrt()
    image, zero = -size.copysign(head.real), size == 0  # The sign with which nothing cancels.
    v = torch.cat([head - image, x[..., 1:, :]], -2)
    w = v / torch.where(zero, 1, image * (image - head))
    return v, w, torch.where(zero, 1, image.sign())


def _reflected(a: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """(I − left·rightᴴ)a, by entries, which TF32 does not round."""
    return a - left * (right.conj() * a).sum(-2, keepdim=True)


def _lower_half(a: Tensor) -> Tensor:
    """The lower triangle, with half of the diagonal."""
    return (a.tril() + a.tril(-1)) / 2
