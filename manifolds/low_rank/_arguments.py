"""The checks of the sizes, factors and indices that callers give the low-rank manifolds."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._host import can_look
from .._inputs import as_tensor, integer, refuse_masked


def as_integers(name: str, given: Any, least: int, count: int | None = None) -> tuple[int, ...]:
    """An integer for each mode, of which there may have to be `count`."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, (str, Set, Mapping)) or not hasattr(given, "__iter__"):
        raise TypeError(f"{name} must be a sequence with an integer for each mode, got {given!r}")
    values = tuple(integer(f"each entry of {name}", value, least) for value in given)
    if count not in (None, len(values)):
        raise ValueError(f"{name} must have an entry for each of the {count} modes, got {values}")
    return values


def as_finite(name: str, given: Any, shape: tuple[int, ...], like: Tensor | None = None) -> Tensor:
    """A finite tensor whose last axes have this shape."""
    a = as_tensor(name, given, like)
    if a.shape[-len(shape) :] != shape:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape (..., {expected}), got {tuple(a.shape)}")
    if can_look(a) and not a.isfinite().all():
        raise ValueError(f"{name} must be finite, but holds NaN or inf")
    return a


def as_indices(
    names: Sequence[str], given: Sequence[Any], sizes: Sequence[int], like: Tensor
) -> Sequence[Tensor]:
    """The indices along axes of these sizes, broadcast against each other."""
    indices = [_along_axis(*each, like) for each in zip(names, given, sizes, strict=True)]
    try:
        broadcast: Sequence[Tensor] = torch.broadcast_tensors(*indices)
    except RuntimeError:
        got = " and ".join(str(tuple(index.shape)) for index in indices)
        raise ValueError(f"{' and '.join(names)} must broadcast, got shapes {got}") from None
    return broadcast


def _along_axis(name: str, given: Any, count: int, like: Tensor) -> Tensor:
    refuse_masked(name, given)
    indices = given if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
    whole = not (indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool)
    if indices.numel() and not whole:
        raise TypeError(f"{name} must hold integers, got {indices.dtype}")
    indices = indices.to(like.device, torch.int64)
    if can_look(indices) and indices.numel():
        least, most = torch.aminmax(indices)
        if least < 0 or most >= count:
            raise IndexError(f"{name} must be in [0, {count}), got {least} to {most}")
    return indices
