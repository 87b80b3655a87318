"""The one way to those of torch's matrix routines that some device limits or lacks."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._host import can_look, on_host
from .._inputs import has_double, like_point
from .._torch import transforms_active
from .autograd import differentiated_twice
from .products import all_finite, doubled, largest, matmul

# cuSOLVER refuses a batch of about 32,000 matrices, and counts the bytes of one in 32 bits.
_MOST_MATRICES, _MOST_ENTRIES = 2**13, 2**26


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues, and eigenvectors. A matrix that is not finite gets NaN values."""
    if can_look(a) and all_finite(a):
        values, vectors = _run(torch.linalg.eigh, a)
        return values, vectors
    finite = largest(a, 2, keepdim=True).isfinite()  # Else torch would raise for the whole batch.
    values, vectors = _run(torch.linalg.eigh, torch.where(finite, a, 0))
    return torch.where(finite[..., 0], values, math.nan), vectors


def svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The U, singular values and Vᴴ of the thin SVD."""
    u, values, vh = _run(functools.partial(torch.linalg.svd, full_matrices=False), a)
    return u, values, vh


def svdvals(a: Tensor) -> Tensor:
    """Falling singular values."""
    return _run(lambda piece: [torch.linalg.svdvals(piece)], a)[0]


def qr(a: Tensor) -> tuple[Tensor, Tensor]:
    """The thin QR factorisation. CUDA takes the matrices of a batch one by one."""
    q, r = _run(torch.linalg.qr, a)
    return q, r


def r_factor(a: Tensor) -> Tensor:
    """The same without Q."""
    return _run(lambda piece: [torch.linalg.qr(piece, mode="r").R], a)[0]


def solve(a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    """a⁻¹b, or ba⁻¹ if not `left`. A singular `a` raises nothing."""
    if transforms_active() and differentiated_twice(a):
        # torch's forward rule for a solve takes the LU factors for constants, and says nothing.
        inverse = torch.linalg.inv_ex(a).inverse
        return matmul(inverse, b) if left else matmul(b, inverse)
    result: Tensor = torch.linalg.solve_ex(a, b, left=left).result
    return result


def matrix_exp(a: Tensor) -> Tensor:
    return _run(lambda piece: [torch.linalg.matrix_exp(piece)], a)[0]


def matrix_rank(a: Tensor, **tolerances: float) -> int:
    """The rank of one matrix, by torch's `atol` and `rtol`."""
    return int(torch.linalg.matrix_rank(a if has_double(a) else doubled(a.cpu()), **tolerances))


def _run(routine: Callable[[Tensor], Sequence[Tensor]], a: Tensor) -> Sequence[Tensor]:
    """The results of `routine`: on the CPU if the device lacks it, and in pieces if need be."""
    if not has_double(a):  # MPS, which has none of these routines either.
        return [like_point(result, a).to(a.device) for result in routine(doubled(a.cpu()))]
    if on_host(a):
        return routine(a)
    batch, entries = a.shape[:-2], max(a.shape[-2] * a.shape[-1], 1)
    most = max(min(_MOST_MATRICES, _MOST_ENTRIES // entries), 1)
    if math.prod(batch) <= most:
        return routine(a)
    pieces = [routine(piece) for piece in a.flatten(0, -3).split(most)]
    return [torch.cat(results).unflatten(0, batch) for results in zip(*pieces, strict=True)]
