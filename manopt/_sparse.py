"""Sparse gradients, as the rows that they touch."""

import torch
from torch import Tensor

from .manifolds._host import can_look
from .manifolds._inputs import working_dtype
from .manifolds._torch import entries


def touched_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted indices along the first axis of a sparse tensor, and its dense rows there.

    On an accelerator, where counting the distinct ones would wait, an index may be repeated: its
    first place has the row, and the others zeros. Half precision is summed in float32.
    """
    indices, values = entries(grad if grad.is_sparse else grad.to_sparse_coo())
    values = values.to(working_dtype(grad.dtype))
    rows = indices[0].unique() if can_look(indices) else indices[0].sort().values
    place = torch.searchsorted(rows, indices[0].contiguous())
    dense = values.new_zeros(len(rows), *grad.shape[1:])
    if len(indices) == 1:
        return rows, dense.index_add_(0, place, values)
    return rows, dense.index_put_((place, *indices[1:]), values, accumulate=True)
