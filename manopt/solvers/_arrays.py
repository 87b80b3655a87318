"""The numbers that steer a solve are NumPy arrays on the host, with a row for each problem."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias, overload

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = np.ndarray[Any, Any]


def read(*columns: Tensor) -> list[Array]:
    """These tensors of shape (count, any) as float64 arrays, in one transfer from their device."""
    widths = [column.shape[-1] for column in columns]
    if widths.count(1) == len(widths):
        table = on_host(torch.stack(columns)).astype(np.float64, copy=False)
        return [table[i] for i in range(len(widths))]
    table = on_host(torch.cat(columns, -1)).astype(np.float64, copy=False)
    ends = itertools.accumulate(widths, initial=0)
    return [table[:, a:b] for a, b in itertools.pairwise(ends)]


@overload
def on_host(a: Tensor) -> Array: ...
@overload
def on_host(a: Any) -> Any: ...
def on_host(a: Any) -> Any:
    """A tensor as an array of the same dtype, and anything else as it is."""
    return (a if a.is_cpu else a.cpu()).numpy() if isinstance(a, Tensor) else a


def on_device(a: Array, device: torch.device) -> Tensor:
    """A tensor that shares no memory with `a`."""
    tensor = torch.from_numpy(a.copy())
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


def some(flags: Array) -> bool:
    """`flags.any()`, at a fraction of the cost."""
    return b"\x01" in flags.tobytes()


def every(flags: Array) -> bool:
    return b"\x00" not in flags.tobytes()


def between(low: float, a: Array, high: float) -> bool:
    """Whether every number is strictly between these two."""
    if a.size == 1:
        return bool(low < a.item() < high)
    return every((low < a) & (a < high))


def numbers(*columns: Array) -> Sequence[Any]:
    """The columns; or for one problem its numbers, on which operators are far quicker."""
    return [a[0, 0] for a in columns] if len(columns[0]) == 1 else columns


def finite(a: Array) -> Array:
    """`a`, with zeros for what is not finite."""
    return np.where(np.isfinite(a), a, 0)


def largest(a: Array) -> Array:
    """The greatest number of each row, as a column. NaN is greater than any."""
    if a.shape[-1] == 1:
        return a
    if len(a) > a.shape[-1]:  # NumPy is slow along a short last axis.
        top: Array = np.maximum.reduce(np.ascontiguousarray(a.T))[:, None]
    else:
        top = np.maximum.reduce(a, -1, keepdims=True)
    return top


def length(a: Array) -> Array:
    """The length of each row, whose squares may be out of range."""
    return np.hypot.reduce(a.T, initial=0)[:, None]  # type: ignore[no-any-return]
