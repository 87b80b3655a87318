"""Products of a tensor with matrices along its modes, as in Kolda and Bader (2009).

A tensor is held flat along the last axis, so that the axes before it are a batch.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from .._linalg.products import matmul


def unfold(a: Tensor, sizes: Sequence[int], k: int) -> Tensor:
    """The matrix that has a row for each index of mode `k`."""
    before, after = math.prod(sizes[:k]), math.prod(sizes[k + 1 :])
    return a.reshape(*a.shape[:-1], before, sizes[k], after).transpose(-3, -2).flatten(-2)


def fold(a: Tensor, sizes: Sequence[int], k: int) -> Tensor:
    """The tensor whose unfolding along mode `k` is `a`."""
    before, after = math.prod(sizes[:k]), math.prod(sizes[k + 1 :])
    return a.reshape(*a.shape[:-1], before, after).transpose(-3, -2).flatten(-3)


def multiply(a: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """a ×₁ A₁ ×₂ A₂ …, with a matrix for every mode."""
    for matrix in matrices:  # Each product moves the first mode to the end.
        rows = unfold(a, (matrix.shape[-1], a.shape[-1] // matrix.shape[-1]), 0)
        a = matmul(rows.mT, matrix.mT).flatten(-2)
    return a
