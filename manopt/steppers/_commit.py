"""Verdicts on a step, and the one way to accept or hold back its result."""

import functools
import math
from collections.abc import Collection
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from ..manifolds._host import can_look, is_traced, on_host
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
    moved = good
    if shared and good.ndim and good.shape != (count := old["step"]).shape:
        if count.ndim:
            moved = good.sum_to_size(count.shape) > 0
        else:
            moved = good.view(()) if good.numel() == 1 else good.any()
    return {
        name: a if a is old[name] else torch.where(moved if name in shared else good, a, old[name])
        for name, a in new.items()
    }


def finite(a: Tensor, rank: int | None = None) -> Verdict:
    """Whether all of `a` is finite; given the `rank` of a point, whether each point is."""
    if can_look(a) and all_finite(a):
        return True
    return largest(a, a.ndim if rank is None else rank, keepdim=rank is not None) < math.inf


def finite_together(tensors: list[Tensor], rank: int) -> Verdict:
    """Whether each point is finite in all these tensors, which have one batch."""
    if on_host(tensors[0]) or len(tensors) == 1 or is_traced(tensors[0]):
        return functools.reduce(both, [finite(a, rank) for a in tensors])
    # One copy costs an accelerator less than a test of each.
    if rank != 1:
        tensors = [a.flatten(-rank) if rank else a.unsqueeze(-1) for a in tensors]
    good = largest(torch.cat(tensors, -1), 1, keepdim=True) < math.inf
    return good if rank == 1 else good.view(good.shape[:-1] + (1,) * rank)


def both(first: Verdict, second: Verdict) -> Verdict:
    return second if first is True else first if second is True else first & second


def throughout(good: Verdict) -> Verdict:
    if good is True or not good.ndim:
        return good
    return good.view(()) if good.numel() == 1 else good.all()
