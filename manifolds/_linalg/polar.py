"""The polar factor of any matrix, by the SVD, with derivatives that hold at repeated values."""

import math
from typing import Any

import torch
from torch import Tensor

from .._host import can_look, on_host
from .._inputs import tolerance
from .autograd import apply
from .factorisations import qr, svd, svdvals
from .householder import householder_q
from .lyapunov import Lyapunov
from .newton_schulz import newton_schulz_step
from .products import add_product, all_finite, gram, identity, largest, matmul, skew, sym


def polar(a: Tensor, proper: bool = False, floor: Tensor | float = 0.0) -> Tensor:
    """A nearest matrix to `a` with orthonormal columns, and with determinant +1 if `proper`.

    A rank-deficient matrix may have many, and gets one of them; derivatives hold that choice fixed.
    They take singular values for zero up to rounding, or up to the `floor` of a computed `a`.
    A matrix that is not finite gets NaN.
    """
    scale = largest(a.detach(), 2, keepdim=True)
    if can_look(scale) and all_finite(scale.log()):  # No matrix is zero, or not finite.
        return apply(_Polar, a / scale, proper, floor / scale)
    finite = scale.isfinite()
    scale = torch.where(finite & (scale > 0), scale, 1)
    a = torch.where(finite, a / scale, 0)
    return torch.where(finite, apply(_Polar, a, proper, floor / scale), math.nan)


class _Polar(torch.autograd.Function):
    """The SVD's own derivative divides by σᵢ − σⱼ; that of UVᴴ needs only σᵢ + σⱼ."""

    @staticmethod
    def forward(a: Tensor, proper: bool, floor: Tensor) -> Tensor:
        u, _, vh = svd(a)
        if proper:
            u = orient(u, torch.linalg.slogdet(vh).sign)
        return newton_schulz_step(matmul(u, vh))  # The SVD's rounding grows with the size.

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output, inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        a, q, floor = ctx.saved_tensors
        stretch, along = sym(gram(q, a)), gram(q, grad)
        rounding = 8 * torch.finfo(a.dtype).eps * largest(stretch.detach(), 2, keepdim=True)
        equations = Lyapunov(stretch, rounding + floor)
        result = 2 * matmul(q, skew(equations.solve_skew(skew(along))))
        if a.shape[-2] > a.shape[-1]:
            inverse = equations.solve(2 * identity(stretch))
            result = add_product(result, add_product(grad, q, along, -1), inverse, 1)
        return result, None, None

    @staticmethod
    def tangent(ctx: Any, change: Tensor, *_: Any) -> Tensor:
        return _Polar.backward(ctx, change)[0]  # A projection's derivative is self-adjoint.


def q_factor(a: Tensor) -> Tensor:
    """The Q of the QR factorisation whose R has a positive diagonal."""
    # On CUDA torch loops over the matrices, so take the loop that is shorter.
    if not on_host(a) and math.prod(a.shape[:-2]) > min(a.shape[-2:]):
        return householder_q(a)
    q, r = qr(a)
    diagonal = r.detach().diagonal(dim1=-2, dim2=-1).unsqueeze(-2)
    signed: Tensor = q * torch.where(diagonal == 0, 1, diagonal / diagonal.abs())
    return signed


def of_full_rank(a: Tensor) -> Tensor:
    """`a`, its singular values raised by a sliver of the largest if the least is only rounding."""
    values = svdvals(a.detach().nan_to_num(0, 0, 0)).unsqueeze(-2)
    least, most = values[..., -1:], values[..., :1]
    short = least <= torch.finfo(a.dtype).eps * most
    lift = torch.where(most > 0, tolerance(a.dtype) * most, 1)
    return torch.where(short, a + lift * polar(a.detach()), a)


def orient(q: Tensor, sign: Tensor | float = 1.0) -> Tensor:
    """The orthogonal matrix `q`, its last column negated if its determinant is not `sign`."""
    flip = torch.linalg.slogdet(q.detach()).sign * sign
    return torch.cat([q[..., :-1], q[..., -1:] * flip[..., None, None]], -1)
