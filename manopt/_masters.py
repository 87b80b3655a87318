"""Float32 copies of half-precision tensors, in which changes too small for those add up."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._shards import local
from .manifolds._host import is_traced
from .manifolds._inputs import HALF
from .manifolds._torch import copy_each

# By memory, since an averaging function gets a new view of each tensor at every call.
_MASTERS: "weakref.WeakKeyDictionary[Any, dict[Any, Tensor]]" = weakref.WeakKeyDictionary()


def reconciled(master: Tensor, x: Tensor) -> Tensor:
    """The float32 copy of the half-precision `x`, in which steps too small for `x` add up.

    Where the caller has changed `x` since the last step, the copy gives way.
    """
    return torch.where(rounded(master, x.dtype) == rounded(x, x.dtype), master, x)


def rounded(a: Tensor, dtype: torch.dtype) -> Tensor:
    """`a.to(dtype)`, for a test of its values that must hold in compiled code too.

    Inductor computes half precision in float32, and rounds only to store or to work on bits.
    """
    if dtype not in HALF or not is_traced(a):
        return a.to(dtype)
    return (a.detach().to(dtype).view(torch.int16) ^ 1 ^ 1).view(dtype)


def master_of(average: Tensor) -> Tensor:
    """What to update in place and then copy into `average`: in full precision, its own memory."""
    if average.dtype not in HALF:
        return average.detach()
    part = local(average)
    masters = _MASTERS.setdefault(part.untyped_storage(), {})
    place = part.storage_offset(), part.shape, part.stride()
    if place not in masters:
        with torch.inference_mode(False):
            masters[place] = average.detach().float()
    local(masters[place]).copy_(reconciled(local(masters[place]), part))
    return masters[place]


def round_into(averages: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
    copy_each([*map(local, averages)], [*map(local, masters)])
