"""The tensors that one step works on: a parameter, its shards or rows, or a stack of several."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._shards import local, part_of, placed_like, whole
from .._sparse import touched_rows
from ..manifolds._torch import copy_each
from ..steppers._rule import State
from ..steppers._step import POINT
from ._member import Member

# A parameter with more entries than this gains nothing from a stack.
_LARGEST_STACKED = 2**20


class Batch:
    """One parameter, or the part of it that this process holds."""

    #: Which rows may move, if not all.
    touched: Tensor | None = None

    def __init__(self, members: list[Member]) -> None:
        self.members, self.first = members, members[0]

    @functools.cached_property
    def own_gradient(self) -> Tensor:
        """As much of the gradient as this process holds."""
        weight: Any = self.first.weight
        return self.first.view(local(placed_like(weight.grad, weight)).to_dense())

    def gradient(self) -> Tensor:
        """The gradient of what `load` gives."""
        return self.own_gradient

    def load(self) -> State:
        return {name: self.first.view(local(a)) for name, a in self.first.tensors().items()}

    def stage(self, new: State) -> Callable[[], None]:
        """What writes the successors of the tensors that `load` gave into their places."""
        old = Batch.load(self)
        return functools.partial(copy_each, [old[name] for name in new], [*new.values()])


class Gathered(Batch):
    """A tensor that its shards cannot step alone. Every process steps all, and keeps its part."""

    def gradient(self) -> Tensor:
        return self.first.view(whole(self.first.weight.grad))

    def load(self) -> State:
        return {name: self.first.view(whole(a)) for name, a in self.first.tensors().items()}

    def stage(self, new: State) -> Callable[[], None]:
        old = self.first.tensors()
        # A rule that draws random numbers has another result in each process; the first's holds.
        source = None if self.first.step.promises.pure else 0
        return super().stage({name: part_of(a, old[name], source) for name, a in new.items()})


class Rows(Batch):
    """The rows that a sparse gradient touches."""

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        assert self.first.weight.grad is not None
        self.rows, values = touched_rows(self.first.weight.grad)
        self.own_gradient = self.first.view(values)

    def load(self) -> State:
        return {name: a if name == "step" else a[self.rows] for name, a in super().load().items()}

    def stage(self, new: State) -> Callable[[], None]:
        def write() -> None:
            for name, a in Batch.load(self).items():
                a.copy_(new[name]) if name == "step" else a.index_copy_(0, self.rows, new[name])

        return write


class MaskedRows(Rows):
    """The same for a rule that must see the whole tensor."""

    def gradient(self) -> Tensor:
        weight, values = Batch.load(self)[POINT], self.own_gradient
        mask = weight.new_zeros(len(weight), *[1] * (weight.ndim - 1), dtype=torch.bool)
        self.touched = mask.index_fill_(0, self.rows, True)
        return values.new_zeros(weight.shape).index_copy_(0, self.rows, values)

    load, stage = Batch.load, Batch.stage


class Stack(Batch):
    """Parameters of one shape and constraint, along a new first axis."""

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        self.own_gradient = self._stacked([member.weight.grad for member in members])
        self.columns = {POINT: [member.weight for member in members]} | {
            name: [member.state[key] for member in members] for name, key in self.first.keys.items()
        }

    def _stacked(self, tensors: list[Any]) -> Tensor:
        return local(torch.stack(tensors))

    def load(self) -> State:
        return {name: self._stacked(column) for name, column in self.columns.items()}

    def stage(self, new: State) -> Callable[[], None]:
        def write() -> None:
            for name, column in self.columns.items():
                copy_each(column, new[name].unbind())

        return write


def sorted_into_batches(members: list[Member]) -> list[Batch]:
    batches: list[Batch] = []
    alike: dict[Any, list[Member]] = {}
    for member in members:
        weight: Any = member.weight
        # A point that spans the rows moves in all of them.
        if weight.grad.layout != torch.strided and 0 not in member.layout.axes:
            batches.append((Rows if member.divisible else MaskedRows)([member]))
        elif member.cut:
            batches.append(Gathered([member]))
        elif _stacks(member):
            key = (member.step, weight.shape, weight.dtype, weight.device)
            alike.setdefault(key, []).append(member)
        else:
            batches.append(Batch([member]))
    return batches + [(Stack if len(kin) > 1 else Batch)(kin) for kin in alike.values()]


def _stacks(member: Member) -> bool:
    weight: Any = member.weight
    small = weight.numel() <= _LARGEST_STACKED and weight.grad.layout == torch.strided
    return bool(small and member.divisible and member.mesh is None and not member.pairs)
