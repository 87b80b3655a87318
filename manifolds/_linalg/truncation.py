"""The nearest matrix of a lower rank, with derivatives that hold at repeated singular values."""

import math

import torch
from torch import Tensor

from .._host import is_differentiated
from .factorisations import svd, svdvals
from .polar import of_full_rank, q_factor
from .products import gram, matmul
from .spectral import Spectrum, Step


def truncated(a: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The L and R with `rank` columns for which LRᵀ is nearest to the real `a`.

    The derivatives are right for the product. They are NaN where that is not unique, since the
    last singular value that is kept equals the next.
    """
    u, values, vh = svd(a.detach())
    if not is_differentiated(a):
        return (u * values.unsqueeze(-2))[..., :rank], vh.mT[..., :rank]
    if a.shape[-2] >= a.shape[-1]:
        basis, dual = _leading(a, values, vh.mT, rank)
        return matmul(a, basis), dual
    basis, dual = _leading(a.mT, values, u, rank)
    return dual, gram(a, basis)


def leading_frame(a: Tensor, rank: int) -> Tensor:
    """The first `rank` left singular vectors of `a`, with the derivatives of their span."""
    if not is_differentiated(a):
        return svd(a)[0][..., :rank]
    return q_factor(truncated(a, rank)[0])


def core_of_full_rank(a: Tensor) -> Tensor:
    """`of_full_rank`, for the core of a matrix in frames that were computed from that matrix.

    If its rank falls short, rounding has chosen the frames, so the derivatives are NaN.
    """
    if is_differentiated(a):
        values = svdvals(a.detach().nan_to_num(0, 0, 0)).unsqueeze(-2)
        rounding = torch.finfo(a.dtype).eps + 8 * torch.finfo(torch.float64).eps
        short = values[..., -1:] <= rounding * values[..., :1]
        a = a + short * ((a - a.detach()).square() + ~short).sqrt()  # Zero, with a slope of 0 / 0.
    return of_full_rank(a)


def _leading(a: Tensor, values: Tensor, vectors: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Two bases B and D of the leading right singular vectors' span. BDᵀ is its projector."""
    kept = vectors[..., :rank]
    if rank == a.shape[-1]:
        return kept, kept
    low, high = values[..., rank : rank + 1], values[..., rank - 1 : rank]
    apart = high - low > 8 * torch.finfo(a.dtype).eps * values[..., :1]
    cut = torch.where(apart, (low + high) / 2, 1)
    a = a / cut.unsqueeze(-1)
    parts = Spectrum(gram(a, a), torch.where(apart, values / cut, math.nan).square(), vectors)
    images = (torch.arange(a.shape[-1], device=a.device) < rank).to(a).expand_as(values)
    basis = matmul(parts.of(Step(1.0), images), kept)
    return basis, matmul(basis, torch.linalg.inv_ex(gram(basis, basis)).inverse)
