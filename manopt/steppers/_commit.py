"""Verdicts on a step, and the one way to accept or hold back its result."""

import math
from collections.abc import Collection
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from ..manifolds._host import can_look
from ..manifolds._linalg.products import all_finite, largest
from ._rule import State

#: Which points are good; plain True where the host has seen that all are.
Verdict: TypeAlias = Literal[True] | Tensor


def commit(good: Verdict, new: State, old: State, shared: Collection[str] = ()) -> State:
    """`new` for the good points and `old` for the others.

    The `shared` tensors belong to no one point, and are new if any of those that they serve is.
    """
    if good is True or not good.numel():
        return new
    moved = good.sum_to_size(old["step"].shape) > 0 if shared and good.ndim else good
    return {
        name: a if a is old[name] else torch.where(moved if name in shared else good, a, old[name])
        for name, a in new.items()
    }


def finite(a: Tensor, rank: int | None = None) -> Verdict:
    """Whether all of `a` is finite; given the `rank` of a point, whether each point is."""
    if can_look(a) and all_finite(a):
        return True
    return largest(a, a.ndim if rank is None else rank, keepdim=rank is not None) < math.inf


def both(first: Verdict, second: Verdict) -> Verdict:
    return second if first is True else first if second is True else first & second


def throughout(good: Verdict) -> Verdict:
    return good if good is True or not good.ndim else good.all()
