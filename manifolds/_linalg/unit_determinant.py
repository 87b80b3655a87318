"""Unitary matrices with determinant 1: the nearest to a matrix, and a cheaper one by its phase."""

import math
from typing import Any

import torch
from torch import Tensor

from .._host import can_look
from .autograd import apply
from .factorisations import eigh, svd
from .nested import nested
from .newton_schulz import newton_schulz_step
from .products import dot, gram, identity, largest, matmul, skew, sym

# Newton's method needs a handful, but beside a tie it only doubles or halves a length each time.
_MOST_ITERATIONS = 40


def traceless(a: Tensor) -> Tensor:
    """`a`, less its multiple of the identity."""
    return a - a.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] * identity(a)


def without_phase(q: Tensor) -> Tensor:
    """The unitary matrix `q`, divided by the principal n-th root of its determinant."""
    return q * torch.exp(apply(_Phase, q) * (-1j / q.shape[-1]))


class _Phase(torch.autograd.Function):
    """The angle of the determinant. torch's own rule is wrong when forward mode is nested."""

    @staticmethod
    def forward(a: Tensor) -> Tensor:
        angle: Tensor = torch.linalg.slogdet(a).sign[..., None, None].angle()
        return angle

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * _Phase.slope(*ctx.saved_tensors)

    @staticmethod
    @nested
    def tangent(ctx: Any, change: Tensor) -> Tensor:
        return dot(_Phase.slope(*ctx.saved_tensors), change, 2, keepdim=True)

    @staticmethod
    def slope(a: Tensor) -> Tensor:
        inverse: Tensor = torch.linalg.inv_ex(a).inverse
        return 1j * inverse.mH


def nearest_special_unitary(a: Tensor) -> Tensor:
    """A nearest unitary matrix to `a` with determinant 1; NaN if `a` is not finite."""
    scale = largest(a.detach(), 2, keepdim=True)
    finite = scale.isfinite()
    a = torch.where(finite, a / torch.where(finite & (scale > 0), scale, 1), 0)
    return torch.where(finite, apply(_Nearest, a), math.nan)


class _Nearest(torch.autograd.Function):
    """For a = UΣVᴴ it is Q = U diag(exp iθ) Vᴴ. Its rules differentiate Qᴴa = H + iλI."""

    @staticmethod
    def forward(a: Tensor) -> Tensor:
        u, values, vh = svd(a)
        excess = _Phase.forward(matmul(u, vh))[..., 0]
        angles = _shares(values, excess.abs()).copysign(-excess)
        return newton_schulz_step(matmul(u * torch.exp(1j * angles).unsqueeze(-2), vh))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        a, q = ctx.saved_tensors
        return 2 * matmul(q, skew(apply(_TracelessLyapunov, sym(gram(q, a)), skew(gram(q, grad)))))

    @staticmethod
    @nested
    def tangent(ctx: Any, change: Tensor) -> Tensor:
        return _Nearest.backward(ctx, change)  # A projection's derivative is self-adjoint.


def _shares(values: Tensor, total: Tensor) -> Tensor:
    """The angles θ with this `total` in [0, π] that make Σ σⱼ cos θⱼ greatest, for falling σ.

    There σⱼ sin θⱼ is the same for all j, and only the last angle t can be obtuse. The sum of the
    angles is a concave function of t, so Newton's method rises from zero to its first root.
    """
    others, rounding = values[..., :-1], 4 * torch.finfo(values.dtype).eps * total
    ratios = torch.where(others > 0, values[..., -1:] / others, 0)
    last = torch.zeros_like(total)
    for _ in range(_MOST_ITERATIONS):
        rates = ratios * last.cos()
        cosines = ((1 - ratios) * (1 + ratios) + rates.square()).sqrt()
        angles = torch.atan2(ratios * last.sin(), cosines)
        rest = total - angles.sum(-1, keepdim=True)
        slope = 1 + (rates / cosines).sum(-1, keepdim=True)
        short = (rest - last > rounding) & (slope > 0)
        if can_look(short) and not short.any():
            break
        last = torch.where(short, last + (rest - last) / slope, last).minimum(total)
    return torch.cat([angles, rest], -1)


class _TracelessLyapunov(torch.autograd.Function):
    """The Z of trace zero with PZ + ZP = C + μI, which a singular Hermitian P may have too.

    A divisor that is only rounding marks a direction along which the nearest point is not unique.
    Z is zero there.
    """

    @staticmethod
    def forward(p: Tensor, c: Tensor) -> Tensor:
        values, vectors = eigh(p)
        c = gram(vectors, matmul(c, vectors))
        rounding = 8 * p.shape[-1] * torch.finfo(values.dtype).eps
        sums = values.unsqueeze(-1) + values.unsqueeze(-2)
        weights = torch.where(sums > rounding * largest(sums, 2, keepdim=True), 1 / sums, 0)
        # On the diagonal, only the first sum can vanish or be negative. So eliminate μ and z₀,
        # which leaves a diagonal matrix plus one of rank 1, for Sherman and Morrison's formula.
        given, first = c.diagonal(dim1=-2, dim2=-1), 2 * values[..., :1]
        own = weights.diagonal(dim1=-2, dim2=-1)[..., 1:]
        z = own * (given[..., 1:] - given[..., :1])
        pivot = 1 + first * own.sum(-1, keepdim=True)
        z = z - own * first / pivot * z.sum(-1, keepdim=True)
        z = torch.where(pivot > rounding, z, 0)
        diagonal = torch.cat([-z.sum(-1, keepdim=True), z], -1).diag_embed()
        solution = weights * (1 - identity(weights)) * c + diagonal
        return matmul(matmul(vectors, solution), vectors.mH)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        p, z = ctx.saved_tensors
        w = apply(_TracelessLyapunov, p, grad)
        return -matmul(w, z.mH) - gram(z, w), w

    @staticmethod
    @nested
    def tangent(ctx: Any, dp: Tensor, dc: Tensor) -> Tensor:
        p, z = ctx.saved_tensors
        return apply(_TracelessLyapunov, p, dc - matmul(dp, z) - matmul(z, dp))
