"""Float32 copies of half-precision averages, in which updates too small for those add up."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._shards import local
from .manifolds._inputs import HALF
from .manifolds._torch import copy_each
from .steppers._step import reconciled

# By memory, since an averaging function gets a new view of each tensor at every call.
_MASTERS: "weakref.WeakKeyDictionary[Any, dict[Any, Tensor]]" = weakref.WeakKeyDictionary()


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
