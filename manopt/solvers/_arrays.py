"""The numbers that steer a solve are NumPy arrays on the host, with a row for each problem."""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = np.ndarray[Any, Any]


def read(*columns: Tensor) -> list[Array]:
    """These tensors of shape (count, any) as float64 arrays, in one transfer from their device."""
    table = torch.cat(columns, -1).cpu().numpy().astype(np.float64, copy=False)
    if table.shape[-1] == len(columns):
        return list(table.T[..., None])
    ends = np.cumsum([column.shape[-1] for column in columns]).tolist()
    return [table[:, a:b] for a, b in zip([0, *ends], ends, strict=False)]


def on_host(a: Any) -> Any:
    """A tensor as an array of the same dtype, and anything else as it is."""
    return a.cpu().numpy() if isinstance(a, Tensor) else a


def on_device(a: Array, device: torch.device) -> Tensor:
    """A tensor that shares no memory with `a`."""
    tensor = torch.from_numpy(a.copy())
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


def some(flags: Array) -> bool:
    """`flags.any()`, at a third of the cost."""
    return np.count_nonzero(flags) > 0  # type: ignore[return-value]


def every(flags: Array) -> bool:
    return np.count_nonzero(flags) == flags.size  # type: ignore[return-value]


def largest(a: Array) -> Array:
    """The greatest number of each row, as a column. NaN is greater than any."""
    if a.shape[-1] == 1:
        return a
    # NumPy is slow along a short last axis.
    short = len(a) > a.shape[-1]
    top: Array = np.ascontiguousarray(a.T).max(0)[:, None] if short else a.max(-1, keepdims=True)
    return top


def length(a: Array) -> Array:
    """The length of each row, whose squares may be out of range."""
    size = np.maximum(largest(np.abs(a)), np.finfo(np.float64).tiny)
    unit = a / size
    lengths: Array = size * np.sqrt(np.einsum("ij,ij->i", unit, unit))[:, None]
    return lengths
