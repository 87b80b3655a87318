"""Inner products and matrix products, at full precision and valid for complex entries too.

`rank` is the number of trailing axes that make up one point.
"""

import math

import torch
from torch import Tensor

from .._host import on_host

# Below this many multiplications a matrix, a fused loop beats a call into BLAS.
_FUSED_PRODUCT = 8192
# torch's norm sums in one running total, whose error grows with the count; its `sum` does not.
_LONGEST_PLAIN_NORM = 4096


def _axes(rank: int) -> tuple[int, ...]:
    return (-1,) if rank == 1 else (-2, -1) if rank == 2 else tuple(range(-rank, 0))


def dot(a: Tensor, b: Tensor, rank: int, keepdim: bool = False) -> Tensor:
    """The real inner product Re Σ āb of each pair of points."""
    terms = (a.conj() * b).real if a.is_complex() else a * b
    return terms.sum(_axes(rank), keepdim=keepdim) if rank else terms


def length(a: Tensor, rank: int, keepdim: bool = False) -> Tensor:
    """The Euclidean norm of each point, with a zero gradient at zero."""
    if not rank:
        return a.abs()
    if rank == 1 and a.shape[-1] > _LONGEST_PLAIN_NORM:
        square = dot(a, a, rank, keepdim)
        return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt())
    size: Tensor = torch.linalg.vector_norm(a, dim=_axes(rank), keepdim=keepdim)
    return size


def largest(a: Tensor, rank: int, keepdim: bool = False) -> Tensor:
    """The largest magnitude among the entries of each point."""
    if not rank or 0 in a.shape[-rank:]:
        return length(a, rank, keepdim)
    return a.abs().amax(_axes(rank), keepdim=keepdim)


def safe_length(a: Tensor, rank: int) -> Tensor:
    """`length`, also where the squares of the entries overflow or underflow."""
    scale = largest(a.detach(), rank, keepdim=True)
    scale = torch.where((scale > 0) & (scale < math.inf), scale, 1)
    size = length(a / scale, rank)
    return size * scale.reshape(size.shape)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, whatever the TF32 settings say."""
    if torch.compiler.is_compiling() and _worth_fusing(a, b):
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
    if _would_lose_digits(a):
        # Switching the setting off instead would race with other threads and miss the backward.
        return (a.double() @ b.double()).float()
    return a @ b


def add_product(c: Tensor, a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """`c + alpha * a @ b`, in one kernel where there is one."""
    if not torch.compiler.is_compiling() and not _would_lose_digits(a):
        if c.ndim == a.ndim == b.ndim == 2:
            return torch.addmm(c, a, b, alpha=alpha)
        if c.ndim == a.ndim == b.ndim == 3 and c.shape[0] == a.shape[0] == b.shape[0]:
            return torch.baddbmm(c, a, b, alpha=alpha)
    return torch.add(c, matmul(a, b), alpha=alpha)


def gram(a: Tensor, b: Tensor) -> Tensor:
    """`aᴴ b`: the inner products of the columns."""
    return matmul(a.mH, b)


def gram_defect(a: Tensor) -> Tensor:
    """`aᴴ a − I`, which is zero when the columns are orthonormal."""
    product = gram(a, a)
    return product - identity(product)


def identity(like: Tensor) -> Tensor:
    """The identity with as many columns as `like`."""
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def sym(a: Tensor) -> Tensor:
    """The Hermitian part."""
    return (a + a.mH) / 2


def skew(a: Tensor) -> Tensor:
    """The skew-Hermitian part."""
    return (a - a.mH) / 2


def widen(a: Tensor) -> Tensor:
    """`a` in double precision, on the devices that have it."""
    return a if a.device.type == "mps" else a.to(torch.promote_types(a.dtype, torch.float64))


def _worth_fusing(a: Tensor, b: Tensor) -> bool:
    return on_host(a) and a.shape[-2] * a.shape[-1] * b.shape[-1] <= _FUSED_PRODUCT


def _would_lose_digits(a: Tensor) -> bool:
    return a.dtype == torch.float32 and _reduced_precision(a.is_cuda)


def _reduced_precision(cuda: bool) -> bool:
    backend = torch.backends.cuda if cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


# What `torch.compiler.assume_constant_result` sets; calling it would import the whole compiler.
_reduced_precision._dynamo_marked_constant = True  # type: ignore[attr-defined]
