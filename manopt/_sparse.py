"""Sparse gradients, as the rows that they touch."""

import torch
from torch import Tensor

from .manifolds._inputs import working_dtype


def touched_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct indices along the first axis of a sparse tensor, and its dense rows there.

    Repeated rows of half precision are summed in float32.
    """
    grad = (
        (grad if grad.is_sparse else grad.to_sparse_coo()).to(working_dtype(grad.dtype)).coalesce()
    )
    indices, values = grad.indices(), grad.values()
    if len(indices) == 1:
        return indices[0], values
    rows, position = torch.unique_consecutive(indices[0], return_inverse=True)
    dense = values.new_zeros(len(rows), *grad.shape[1:])
    return rows, dense.index_put_((position, *indices[1:]), values)
