"""The sparse matrices of SciPy and torch, as lists of entries."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_sparse(value: Any) -> bool:
    """Whether `value` is a sparse matrix. Whoever has one of SciPy's has imported its module."""
    if isinstance(value, Tensor):
        return value.layout != torch.strided
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def stored_entries(name: str, value: Any) -> tuple[Tensor, Any]:
    """The indices of a sparse matrix, one row an axis, and its values there, which add up.

    The values are a tensor if the matrix is one, and otherwise an array.
    """
    if not isinstance(value, Tensor):
        listed = value.tocoo()
        return torch.from_numpy(np.array(listed.coords, dtype=np.int64)), listed.data
    if value.dense_dim():
        raise TypeError(f"{name} must be sparse along every axis or none, but is a hybrid tensor")
    listed = value.to_sparse_coo().coalesce()
    return listed.indices(), listed.values()


def sparse_product(
    values: Tensor, rows: tuple[Tensor, ...], columns: tuple[Tensor, ...], a: Tensor, height: int
) -> Tensor:
    """Ga, for the G with `height` rows and these entries. Indices begin with those of the batch."""
    # torch's own product takes one batch axis at most, and its derivative in G is formed dense.
    product = a.new_zeros(*a.shape[:-2], height, a.shape[-1])
    return product.index_put(rows, values.unsqueeze(-1) * a[columns], accumulate=True)
