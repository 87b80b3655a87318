"""The tensors that one update works on: a parameter, its shards or rows, or a stack of several."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._shards import assign, local, placed_like, whole
from .._sparse import touched_rows
from ..steppers._rule import Slots
from ._member import Member

# For a stack with up to this many entries, fresh memory and views cost more than the step.
_LARGEST_KEPT = 2**21


class Tensors(NamedTuple):
    """What an update changes in place. `steps` has no axes, or one entry a member of a stack."""

    weight: Tensor
    slots: Slots
    steps: Tensor


class Batch:
    """One parameter, or the part of it that this process holds, updated where it lies."""

    def __init__(self, members: list[Member]) -> None:
        self.members, self.first = members, members[0]

    def gradient(self) -> Tensor:
        weight = self.first.weight
        assert weight.grad is not None
        return local(placed_like(weight.grad, weight)).to_dense()

    def load(self) -> Tensors:
        member = self.first
        slots = {slot: local(member.state[key]) for slot, key in member.keys.items()}
        return Tensors(local(member.weight), slots, member.state["step"])

    def store(self, tensors: Tensors) -> None:
        """Write back whatever `load` had to copy."""


class Gathered(Batch):
    """A point that the shards cut. Every process steps all of it, and keeps its own part."""

    def gradient(self) -> Tensor:
        return whole(self.first.weight.grad)

    def load(self) -> Tensors:
        member = self.first
        slots = {slot: whole(member.state[key]) for slot, key in member.keys.items()}
        return Tensors(whole(member.weight), slots, member.state["step"])

    def store(self, tensors: Tensors) -> None:
        member = self.first
        assign(member.weight, tensors.weight)
        for slot, key in member.keys.items():
            assign(member.state[key], tensors.slots[slot])


class Rows(Batch):
    """The rows that a sparse gradient touches."""

    def gradient(self) -> Tensor:
        assert self.first.weight.grad is not None
        self.rows, grad = touched_rows(self.first.weight.grad)
        return grad

    def load(self) -> Tensors:
        weight, slots, steps = super().load()
        return Tensors(weight[self.rows], {slot: a[self.rows] for slot, a in slots.items()}, steps)

    def store(self, tensors: Tensors) -> None:
        weight, slots, _ = super().load()
        weight.index_copy_(0, self.rows, tensors.weight)
        for slot, value in slots.items():
            value.index_copy_(0, self.rows, tensors.slots[slot])


class Stack(Batch):
    """Parameters of one shape and constraint. Their state stays stacked, and each holds a view."""

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        self.weights = [member.weight for member in members]
        self.keys = {**self.first.keys, "step": "step"}
        self.stacked: dict[str, Tensor] = {}
        self.views: dict[str, tuple[Tensor, ...]] = {}
        self.kept: dict[str, tuple[Tensor, tuple[Tensor, ...]]] = {}

    def gradient(self) -> Tensor:
        return self._gather("grad", [weight.grad for weight in self.weights])[0]

    def bind(self) -> None:
        """Make sure that the members' state is views of the stacked one."""
        for key in self.keys.values():
            held = [member.state[key] for member in self.members]
            # Loading a checkpoint, or moving the model, replaces the views.
            if key not in self.views or not all(map(operator.is_, held, self.views[key])):
                self.stacked[key] = torch.stack(held)
                self.views[key] = self.stacked[key].unbind()
                for member, view in zip(self.members, self.views[key], strict=True):
                    member.state[key] = view

    def load(self) -> Tensors:
        slots = {slot: self.stacked[key] for slot, key in self.keys.items() if slot != "step"}
        weight, self.parts = self._gather("weight", self.weights)
        return Tensors(weight, slots, self.stacked["step"])

    def store(self, tensors: Tensors) -> None:
        torch._foreach_copy_(self.weights, self.parts or tensors.weight.unbind())

    def _gather(self, name: str, tensors: list[Any]) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`tensors` stacked; if that is small, in kept memory and with a kept view of each."""
        first = local(tensors[0])
        if len(tensors) * first.numel() > _LARGEST_KEPT:
            return local(torch.stack(tensors)), ()
        if name not in self.kept or self.kept[name][0].dtype != first.dtype:
            memory = first.new_empty(len(tensors), *first.shape)
            self.kept[name] = memory, memory.unbind()
        torch.stack(tensors, out=self.kept[name][0])
        return self.kept[name]

    def dissolve(self) -> None:
        """Give members their own memory, so that a few views do not keep the whole stack alive."""
        for key, views in self.views.items():
            for member, view in zip(self.members, views, strict=True):
                if member.state.get(key) is view:
                    member.state[key] = view.clone()
