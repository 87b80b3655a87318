"""Inner products and matrix products, at full precision and valid for complex entries too.

`rank` is the number of trailing axes that make up one point.
"""

import cmath
import math

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.backends.cpu import get_cpu_capability
from torch.compiler import is_dynamo_compiling as is_compiling

from .._host import can_look, is_differentiated, is_traced, on_host
from .._inputs import has_double
from .._torch import onednn_product, products_lose_digits

# Below this many multiplications a matrix, a fused loop beats a call into BLAS.
_FUSED_PRODUCT = 8192
# On an accelerator, only matrices that fill a sliver of one of cuBLAS's tiles.
_FUSED_ON_DEVICE = 64
# torch's norm sums in one running total, whose error grows with the count; its `sum` does not.
_LONGEST_PLAIN_NORM = 4096
# The most rows whose Gram matrix is taken in one product.
_LONGEST_SUM = 512
# From this many multiplications on, a product repays a call into oneDNN.
_ONEDNN_PRODUCT = 2**22
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and get_cpu_capability() == "AVX512"


def _axes(rank: int) -> tuple[int, ...]:
    return (-1,) if rank == 1 else (-2, -1) if rank == 2 else tuple(range(-rank, 0))


def dot(a: Tensor, b: Tensor, rank: int, keepdim: bool = False) -> Tensor:
    """The real inner product Re Σ āb of each pair of points."""
    terms = (a.conj() * b).real if a.is_complex() else a * b
    return terms.sum(_axes(rank), keepdim=keepdim) if rank else terms


def row_dot(a: Tensor, b: Tensor) -> Tensor:
    """`dot` along the last axis, ready to broadcast against the vectors."""
    return dot(a, b, 1, keepdim=True)


def root(square: Tensor) -> Tensor:
    """The root of a sum of squares, with a zero gradient at zero, where `sqrt` would give NaN."""
    return _guarded_root(square) if is_differentiated(square) else square.sqrt()


def _guarded_root(square: Tensor) -> Tensor:
    return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt())


def length(a: Tensor, rank: int, keepdim: bool = False) -> Tensor:
    """The Euclidean norm of each point, with a zero gradient at zero."""
    if not rank:
        return a.abs()
    if rank == 1 and a.shape[-1] > _LONGEST_PLAIN_NORM:
        return _guarded_root(dot(a, a, rank, keepdim))
    size: Tensor = torch.linalg.vector_norm(a, 2, None if a.ndim == rank else _axes(rank), keepdim)
    return size


def largest(a: Tensor, rank: int, keepdim: bool = False) -> Tensor:
    """The largest magnitude among the entries of each point."""
    if not rank or 0 in a.shape[-rank:]:
        return length(a, rank, keepdim)
    if on_host(a):  # Where the norm below, though one call, is not vectorised.
        return a.abs().amax(_axes(rank), keepdim=keepdim)
    size: Tensor = torch.linalg.vector_norm(a, math.inf, _axes(rank), keepdim)
    return size


def safe_length(a: Tensor, rank: int) -> Tensor:
    """`length`, also where the squares overflow or underflow."""
    scale = largest(a.detach(), rank, keepdim=True)
    scale = torch.where((scale > 0) & (scale < math.inf), scale, 1)
    size = length(a / scale, rank)
    return size * scale.reshape(size.shape)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, whatever the TF32 settings say."""
    if is_compiling() and _worth_fusing(a, b):
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
    if a.dtype == torch.float64:
        return torch.matmul(a, b)
    if _would_lose_digits(a):
        # Switching the setting off instead would race with other threads and miss the backward.
        return torch.matmul(widen(a), widen(b)).to(a.dtype)
    if _suits_onednn(a, b):
        return onednn_product(a, b)
    return torch.matmul(a, b)


def add_product(c: Tensor, a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """`c + alpha * a @ b`, in one kernel where there is one."""
    if not (is_compiling() or _would_lose_digits(a)):
        if _suits_onednn(a, b) and c.ndim == 2:
            return matmul(a, alpha * b).add_(c)
        if c.ndim == a.ndim == b.ndim == 2:
            return torch.addmm(c, a, b, alpha=alpha)
        if c.ndim == a.ndim == b.ndim == 3 and c.shape[0] == a.shape[0] == b.shape[0]:
            return torch.baddbmm(c, a, b, alpha=alpha)
    return torch.add(c, matmul(a, b), alpha=alpha)


def gram(a: Tensor, b: Tensor) -> Tensor:
    """`aᴴ b`: the inner products of the columns."""
    return matmul(a.mH, b)


def across(frame: Tensor, a: Tensor) -> Tensor:
    """The part of `a` that is orthogonal to the orthonormal columns of `frame`."""
    return add_product(a, frame, gram(frame, a), -1)


def gram_defect(a: Tensor) -> Tensor:
    """`aᴴ a − I`, which is zero when the columns are orthonormal."""
    rows, columns = a.shape[-2:]
    product = _tall_gram(a) if rows > max(_LONGEST_SUM, 4 * columns) else gram(a, a)
    if is_traced(product):
        return product - identity(product)
    product.diagonal(dim1=-2, dim2=-1).sub_(1)
    return product


def _tall_gram(a: Tensor) -> Tensor:
    """`aᴴ a` in two stages: over many rows of like entries, BLAS rounds always the same way."""
    rows = max(_LONGEST_SUM // 2, 2 * a.shape[-1])
    count = a.shape[-2] // rows
    head, tail = a[..., : count * rows, :].unflatten(-2, (count, rows)), a[..., count * rows :, :]
    product = gram(head, head).sum(-3)
    return product + gram(tail, tail) if tail.shape[-2] else product


def plus_adjoint(a: Tensor) -> Tensor:
    """`a + aᴴ`."""
    return a + a.mH


def zero_or_nan(a: Tensor) -> Tensor:
    """Zero where `a` is finite, else NaN. A compiler would fold `0 * a`, and may fuse `a - a`."""
    size = a.detach().abs()
    return torch.zeros_like(size).where(size < math.inf, math.nan)


def all_finite(a: Tensor) -> bool:
    """Whether every entry is finite. This waits for the device."""
    # One pass settles it, unless the sum itself overflows.
    return cmath.isfinite(a.sum().item()) or bool(a.isfinite().all())


def longest(a: Tensor) -> float:
    """The largest Frobenius norm in a batch of matrices. This waits for the device."""
    sizes = length(a, 2)
    return (sizes.max() if sizes.ndim else sizes).item() if a.numel() else 0.0


def identity(like: Tensor) -> Tensor:
    """The identity with as many columns as `like`."""
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def sym(a: Tensor) -> Tensor:
    """The Hermitian part."""
    return plus_adjoint(a) / 2


def skew(a: Tensor) -> Tensor:
    """The skew-Hermitian part."""
    return (a - a.mH) / 2


def widen(a: Tensor) -> Tensor:
    """`a` in double precision, on the devices that have it."""
    return a if a.dtype == torch.float64 or not has_double(a) else doubled(a)


def doubled(a: Tensor) -> Tensor:
    return a.to(torch.complex128 if a.is_complex() else torch.float64)


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    """Whether to call oneDNN, which uses AVX-512 on every maker's processor; MKL does not."""
    return (
        a.ndim == b.ndim == 2
        and a.numel() * b.shape[1] >= _ONEDNN_PRODUCT
        and b.numel() <= a.numel()
        and (a.is_contiguous() or a.shape[0] == a.shape[1])  # Else its copy costs what is gained.
        and a.dtype == b.dtype == torch.float32
        and can_look(a)
        and not (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad))
        and unpack_dual(a).tangent is unpack_dual(b).tangent is None
        and _HAS_ONEDNN
        and bool(torch.backends.mkldnn.enabled)
    )


def _worth_fusing(a: Tensor, b: Tensor) -> bool:
    most = _FUSED_PRODUCT if on_host(a) else _FUSED_ON_DEVICE
    return a.shape[-2] * a.shape[-1] * b.shape[-1] <= most


def _would_lose_digits(a: Tensor) -> bool:
    return a.dtype in (torch.float32, torch.complex64) and products_lose_digits(a.is_cuda)
