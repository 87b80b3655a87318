"""The Lyapunov equation."""

from typing import Any

import torch
from torch import Tensor

from .autograd import apply
from .factorisations import eigh
from .products import gram, matmul
from .spectral import in_eigenbasis


def lyapunov(p: Tensor, c: Tensor) -> Tensor:
    """The solution Z of PZ + ZP = C for Hermitian P, differentiable to any order."""
    return apply(_Lyapunov, *torch.broadcast_tensors(p, c))


class _Lyapunov(torch.autograd.Function):
    @staticmethod
    def forward(p: Tensor, c: Tensor) -> Tensor:
        values, vectors = eigh(p)
        sums = values.unsqueeze(-1) + values.unsqueeze(-2)
        return in_eigenbasis(vectors, torch.where(sums == 0, 0, 1 / sums), c)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        p, z = ctx.saved_tensors
        w = apply(_Lyapunov, p, grad)
        return -matmul(w, z.mH) - gram(z, w), w

    @staticmethod
    def tangent(ctx: Any, dp: Tensor, dc: Tensor) -> Tensor:
        p, z = ctx.saved_tensors
        return apply(_Lyapunov, p, dc - matmul(dp, z) - matmul(z, dp))
