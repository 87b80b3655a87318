"""The tensors that one step works on: a parameter, its shards or rows, or a stack of several."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._shards import local, part_of, placed_like, whole
from .._sparse import touched_rows
from ..manifolds._host import can_look
from ..manifolds._torch import copy_each, norm_of_each
from ..steppers._rule import State
from ..steppers._step import POINT
from ._member import Member

# A parameter with more entries than this gains nothing from a stack.
_LARGEST_STACKED = 2**20
# The entries that are laid end to end at one time, which bounds the memory of that copy.
_LONGEST_RUN = 2**25


class Batch:
    """One parameter, or the part of it that this process holds."""

    def __init__(self, members: list[Member]) -> None:
        self.members, self.first = members, members[0]

    @functools.cached_property
    def own_gradient(self) -> Tensor:
        """As much of the gradient as this process holds."""
        weight: Any = self.first.weight
        grad = placed_like(weight.grad, weight)
        grad = grad if grad.layout == torch.strided else local(grad).to_dense()
        return self.first.view(local(self.first.own(grad)))

    def gradient(self) -> Tensor:
        """The gradient of what `load` gives."""
        return self.own_gradient

    def touched(self) -> Tensor | None:
        """Which rows of that may move, if not all."""
        return None

    def load(self) -> State:
        return {name: self.first.view(local(a)) for name, a in self.first.tensors().items()}

    def stage(self, new: State) -> Callable[[], None]:
        """What writes the successors of the tensors that `load` gave into their places."""
        old = Batch.load(self)
        return functools.partial(copy_each, [old[name] for name in new], [*new.values()])


class Gathered(Batch):
    """A tensor that its shards cannot step alone. Every process steps all, and keeps its part."""

    def gradient(self) -> Tensor:
        return (
            self.own_gradient if self.first.run else self.first.view(whole(self.first.weight.grad))
        )

    def load(self) -> State:
        return {name: self.first.view(whole(a)) for name, a in self.first.tensors().items()}

    def stage(self, new: State) -> Callable[[], None]:
        member = self.first
        # A rule that draws random numbers has another result in each process; the first's holds.
        source = None if member.step.promises.pure else 0
        if not member.run:
            old = member.tensors()
            return super().stage({name: part_of(a, old[name], source) for name, a in new.items()})

        def write() -> None:
            slots = [member.view(member.state[key]) for key in member.keys.values()]
            copy_each(slots, [new[name] for name in member.keys])
            value = new[POINT]
            member.assign(
                torch.view_as_complex(value.contiguous()) if member.pairs else value, source
            )

        return write


class Rows(Batch):
    """The rows that a sparse gradient touches."""

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        assert self.first.weight.grad is not None
        self.rows, values = touched_rows(self.first.weight.grad)
        self.own_gradient = self.first.view(values)

    def gradient(self) -> Tensor:
        rows, values = self.rows, self.own_gradient
        # Each place of a repeated row takes the same step.
        return values if can_look(rows) else values[torch.searchsorted(rows, rows)]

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
        values = self.own_gradient
        whole = values.new_zeros(len(self.first.weight), *values.shape[1:])
        return whole.index_add_(0, self.rows, values)

    def touched(self) -> Tensor:
        shape = (len(self.first.weight), *[1] * (self.own_gradient.ndim - 1))
        return self.rows.new_zeros(shape, dtype=torch.bool).index_fill_(0, self.rows, True)

    load, stage = Batch.load, Batch.stage


class Stack(Batch):
    """Parameters of one shape and constraint, along a new first axis."""

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        grads: list[Any] = [member.weight.grad for member in members]
        self.own_gradient = self._stacked([*map(Member.own, members, grads)])
        tensors = [member.tensors() for member in members]
        self.columns = {name: [own[name] for own in tensors] for name in tensors[0]}

    def _stacked(self, tensors: list[Any]) -> Tensor:
        return local(torch.stack(tensors))

    def load(self) -> State:
        return {name: self._stacked(column) for name, column in self.columns.items()}

    def stage(self, new: State) -> Callable[[], None]:
        def write() -> None:
            for name, column in self.columns.items():
                copy_each(column, new[name].unbind())

        return write


class Flat(Batch):
    """Unconstrained parameters of any shapes, end to end. Each entry has its parameter's count."""

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        self.sizes = [member.weight.numel() for member in members]
        self.own_gradient = joined([member.aligned(member.weight.grad) for member in members])
        self.counts = [member.state["step"] for member in members]
        tensors = [member.tensors() for member in members]
        self.columns = {
            name: [in_memory_order(own[name]) for own in tensors]
            for name in tensors[0].keys() - {"step"}
        }

    def load(self) -> State:
        counts = torch.cat([*map(Tensor.expand, self.counts, self.sizes)])
        return {"step": counts} | {name: torch.cat(parts) for name, parts in self.columns.items()}

    def stage(self, new: State) -> Callable[[], None]:
        def write() -> None:
            for name, column in self.columns.items():
                copy_each(column, new[name].split(self.sizes))
            copy_each(self.counts, norm_of_each(new["step"].split(self.sizes), math.inf).unbind())

        return write


def in_memory_order(a: Tensor) -> Tensor:
    """A tensor that has no gaps in memory, as a vector."""
    return a.as_strided((a.numel(),), (1,))


def joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([*map(in_memory_order, tensors)])


def runs(sizes: list[int]) -> Iterator[slice]:
    """Cuts tensors of these sizes into runs that are each worth joining."""
    start = total = 0
    for i, size in enumerate(sizes):
        if total and total + size > _LONGEST_RUN:
            yield slice(start, i)
            start, total = i, 0
        total += size
    yield slice(start, None)


def sorted_into_batches(members: list[Member], look: bool) -> list[Batch]:
    """`look` says that the host may read values."""
    batches: list[Batch] = []
    alike: dict[Any, list[Member]] = {}
    for member in members:
        weight: Any = member.weight
        # A point that spans the rows moves in all of them, and so does noise.
        lazy = weight.grad.layout != torch.strided and not member.step.rule.draws_noise
        if lazy and 0 not in member.layout.axes and not member.run:
            apart = member.divisible and (can_look(weight) or member.step.promises.pure)
            batches.append((Rows if apart else MaskedRows)([member]))
        elif member.cut:
            batches.append(Gathered([member]))
        elif _stacks(member):
            shape = None if not look and _joins(member) else member.own(weight).shape
            alike.setdefault((shape, member.step, weight.dtype, weight.device), []).append(member)
        else:
            batches.append(Batch([member]))
    for (shape, *_), kin in alike.items():
        if shape is None:
            parts = [kin[run] for run in runs([member.weight.numel() for member in kin])]
            batches += [(Flat if len(part) > 1 else Batch)(part) for part in parts]
        else:
            batches.append((Stack if len(kin) > 1 else Batch)(kin))
    return batches


def _stacks(member: Member) -> bool:
    weight: Any = member.weight
    small = weight.numel() <= _LARGEST_STACKED and weight.grad.layout == torch.strided
    return bool(small and member.divisible and member.mesh is None and not member.pairs)


def _joins(member: Member) -> bool:
    return member.free and member.dense and member.weight.numel() > 0
