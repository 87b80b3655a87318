"""Functions of a matrix's singular values, by a fixed number of matrix products.

The sign of a = UΣVᴴ is UVᴴ over its range. Unlike a polar factor, it is zero on the null space, and
so shares the symmetries of `a`.
"""

import math

import torch
from torch import Tensor

from ..manifolds._linalg.products import add_product, gram, largest, length, matmul

# `sign` is exact to float32's rounding for singular values above this share of (Σσ⁴)^¼. Smaller
# ones come out between 0 and 1, so that the rounding in a null space is not made into a direction.
_RESOLUTION = 1e-3


def _plan(low: float) -> list[float]:
    """The factors α for which y ← αy(3 − α²yᴴy)/2 takes singular values in [low, 1] to 1."""
    plan = []
    while low < 1 - 1e-7:
        # Both ends have one image; but at √3 the largest value would be lost in rounding.
        alpha = min(math.sqrt(3 / (1 + low + low * low)), 1.69)
        low = alpha * low * (3 - (alpha * low) ** 2) / 2
        plan.append(alpha)
    return plan


_PLAN = _plan(_RESOLUTION)


def rescaled(a: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Each point times the power of two that brings its largest entry near 1; and that factor."""
    size = largest(a.detach(), rank, keepdim=True)
    limit = -math.log2(torch.finfo(size.dtype).tiny) - 1  # The factor is a normal number.
    factor = (-torch.where(size == 0, 1, size).log2().floor().clamp(-limit, limit)).exp2()
    return a * factor, factor


def over(a: Tensor, size: Tensor) -> Tensor:
    """`a / size`, where only zero has the size zero."""
    return a / torch.where(size == 0, 1, size)


def spectral_bound(a: Tensor, squarings: int) -> Tensor:
    """The Schatten norm of order 4·2^squarings, which bounds the largest singular value."""
    power = gram(a, a) if a.shape[-2] >= a.shape[-1] else matmul(a, a.mH)
    size = length(power, 2, keepdim=True)
    zero = size == 0
    bound = torch.where(zero, 1, size).sqrt()
    for i in range(squarings):
        power = over(power, size)
        power = matmul(power, power)
        size = length(power, 2, keepdim=True)
        bound = bound * torch.where(zero, 1, size) ** (0.25 / 2**i)
    return torch.where(zero, 0, bound)


def sign(a: Tensor) -> Tensor:
    """The matrix of spectral norm 1 whose inner product with `a` is greatest."""
    if a.shape[-2] < a.shape[-1]:
        return sign(a.mH).mH
    y, _ = rescaled(a, 2)
    y = over(y, spectral_bound(y, 0))
    for alpha in _PLAN:
        y = add_product(y, y, gram(y, y), -alpha * alpha / 3) * (1.5 * alpha)
    return y


def softly_clipped(a: Tensor, most: float) -> Tensor:
    """Singular values up to `most` are brought under 1 in order; small ones hardly change."""
    if a.shape[-2] < a.shape[-1]:
        return softly_clipped(a.mH, most).mH
    a = a / (spectral_bound(a, 2) / (1.5 * most)).clamp_min(1)  # Larger ones would change sign.
    for i in reversed(range(math.ceil(math.log(most, 1.5)))):
        a = add_product(a, a, gram(a, a), -4 / 27 / 2.25**i)  # [0, 1.5^(i+1)] onto [0, 1.5^i].
    return a


def quintic(
    a: Tensor, coefficients: tuple[float, float, float], steps: int, floor: Tensor
) -> Tensor:
    """Muon's rough sign: σ ← c₀σ + c₁σ³ + c₂σ⁵, from `a` over its Frobenius norm or the `floor`."""
    if a.shape[-2] > a.shape[-1]:
        return quintic(a.mH, coefficients, steps, floor).mH
    y = over(a, length(a, 2, keepdim=True).maximum(floor))
    y = y.reshape(math.prod(a.shape[:-2]), *a.shape[-2:])
    for _ in range(steps):  # It needs few digits, so TF32 may serve.
        square = y @ y.mH
        even = torch.baddbmm(square, square, square, beta=coefficients[1], alpha=coefficients[2])
        y = torch.baddbmm(y, even, y, beta=coefficients[0])
    return y.reshape(a.shape)
