"""The derivative of the exponential of a skew matrix, J(Ω)[δ] = exp(−Ω) Dexp(Ω)[δ]."""

import math
from typing import Any

import torch
from torch import Tensor

from .._inputs import tolerance
from .autograd import apply
from .factorisations import eigh
from .products import matmul, skew
from .spectral import in_eigenbasis

# J = Σ (−ad Ω)ᵏ / (k + 1)!. With angles up to π, ad Ω has norm 2π, and this many terms suffice.
_TERMS = 42


def dexp_weights(turn: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvectors of a skew matrix Ω, and the weights there of J(Ω)."""
    angles, vectors = eigh(-1j * turn)
    gaps = angles.unsqueeze(-1) - angles.unsqueeze(-2)
    return vectors, torch.exp(-0.5j * gaps) * torch.sinc(gaps / math.tau)


def reweighted(vectors: Tensor, weights: Tensor, turn: Tensor) -> Tensor:
    """The skew matrix `turn` under such weights."""
    change = in_eigenbasis(vectors, weights, turn.to(vectors.dtype))
    return skew(change if turn.is_complex() else change.real)


def inverse_dexp(log: Tensor, turn: Tensor) -> Tensor:
    """The change of `log` that multiplies its exponential on the right by `I + turn`.

    Two half turns can be taken in many pairs of planes, and J is singular. The pair is then held.
    """
    vectors, weights = dexp_weights(log.detach())
    weights = torch.where(weights.abs() <= tolerance(log.dtype), 0, 1 / weights)
    return apply(_Inverse, *torch.broadcast_tensors(log, turn, vectors, weights))


class _Inverse(torch.autograd.Function):
    """The z with J(Ω)[z] = `turn`. Its rules differentiate Horner's scheme for J(Ω)[z] by Ω."""

    @staticmethod
    def forward(log: Tensor, turn: Tensor, vectors: Tensor, weights: Tensor) -> Tensor:
        return reweighted(vectors, weights, turn)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        log, z, vectors, weights = ctx.saved_tensors
        w = apply(_Inverse, -log, skew(grad), vectors, weights.mT)  # J(−Ω) is the adjoint.
        total, pulled = torch.zeros_like(w), w
        for k, term in reversed(_horner(log, z)):
            total, pulled = total + _bracket(term, pulled, k), _bracket(log, pulled, k)
        return total, w, None, None

    @staticmethod
    def tangent(ctx: Any, step: Tensor, change: Tensor, *_: Tensor) -> Tensor:
        log, z, *basis = ctx.saved_tensors
        total = torch.zeros_like(z)
        for k, term in _horner(log, z):
            total = _bracket(term, step, k) + _bracket(total, log, k)
        return apply(_Inverse, log, change - total, *basis)


def _horner(log: Tensor, z: Tensor) -> list[tuple[int, Tensor]]:
    """Each k, falling to 2, with the tₖ of tₖ₋₁ = z + [tₖ, Ω] / k. Then t₁ is J(Ω)[z]."""
    terms = [(_TERMS, z)]
    for k in range(_TERMS, 2, -1):
        terms.append((k - 1, z + _bracket(terms[-1][1], log, k)))
    return terms


def _bracket(a: Tensor, b: Tensor, k: int) -> Tensor:
    """(ab − ba) / k, for skew matrices."""
    product = matmul(a, b)
    return (product - product.mH) / k
