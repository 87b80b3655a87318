"""The Lyapunov equation."""

from typing import Any

import torch
from torch import Tensor

from .._torch import transforms_active
from .autograd import apply
from .factorisations import eigh
from .products import gram, matmul
from .spectral import in_eigenbasis


def lyapunov(p: Tensor, c: Tensor) -> Tensor:
    """The solution Z of PZ + ZP = C for Hermitian P, differentiable to any order."""
    return Lyapunov(p).solve(c)


class Lyapunov:
    """The equations PZ + ZP = C for one Hermitian P.

    In the eigenbasis of P, an entry of Z is zero where λᵢ + λⱼ is no larger than `floor`.
    """

    def __init__(self, p: Tensor, floor: Tensor | float = 0.0) -> None:
        # Within `torch.func` the compiler drops a function's own rules, and needs those of `eigh`.
        plain = torch.compiler.is_compiling() and transforms_active()
        values, self.vectors = eigh(p if plain else p.detach())
        sums = values.unsqueeze(-1) + values.unsqueeze(-2)
        self.p, self.weights = p, torch.where(sums.abs() <= floor, 0, 1 / sums)

    def solve(self, c: Tensor) -> Tensor:
        return apply(_Solve, *torch.broadcast_tensors(self.p, c, self.vectors, self.weights))

    def solve_skew(self, c: Tensor) -> Tensor:
        """For a skew C. A real one has a diagonal of zeros, whose rounding is not divided by 2λ."""
        weights = self.weights if c.is_complex() else self.weights.triu(1) + self.weights.tril(-1)
        return apply(_Solve, *torch.broadcast_tensors(self.p, c, self.vectors, weights))


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(p: Tensor, c: Tensor, vectors: Tensor, weights: Tensor) -> Tensor:
        return in_eigenbasis(vectors, weights, c)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        p, z, *basis = ctx.saved_tensors
        w = apply(_Solve, p, grad, *basis)
        return -matmul(w, z.mH) - gram(z, w), w, None, None

    @staticmethod
    def tangent(ctx: Any, dp: Tensor, dc: Tensor, *_: Tensor) -> Tensor:
        p, z, *basis = ctx.saved_tensors
        return apply(_Solve, p, dc - matmul(dp, z) - matmul(z, dp), *basis)
