"""Parameters that a kernel steps where they lie."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._kernels import Kernel, takes
from ..manifolds._torch import versions_of
from ..steppers._commit import commit
from ..steppers._step import HELD, POINT
from ._batches import Batch
from ._member import Member
from ._update import Update

_GRAD = operator.attrgetter("grad")
_FORM = operator.attrgetter("shape", "dtype", "is_cpu", "layout", "__class__")


class Bound:
    """Members of one shape and step, with their addresses in a kernel's tables."""

    def __init__(self, members: list[Member], kernel: Kernel) -> None:
        self.members, self.kernel = members, kernel
        self.weights = [member.weight for member in members]
        self.states = [member.state for member in members]
        self.keys = [members[0].keys[name] for name in (*kernel.slots, "step")]
        self.tensors = self._tensors()
        # These keep the memory alive, so that an address which is unchanged is still safe to use.
        self.anchors = [a.detach() for a in self.tensors]
        self.addresses = [*map(Tensor.data_ptr, self.tensors)]
        self.strides = [*map(Tensor.stride, self.tensors)]
        self.written = set(self.addresses)
        for name in ("source", "target"):
            kernel.bind_addresses(name, self.addresses[: -len(members)])
        kernel.bind_addresses("counts", self.addresses[-len(members) :])
        self.left = np.zeros((len(members), kernel.job.points), bool)
        kernel.job.left = self.left.ctypes.data
        self.form = [*map(_FORM, self.weights)]
        self.grad_form = [(*form[:-1], Tensor) for form in self.form]
        self.versions = versions_of(self.weights)
        self.admitted = all(member.admitted for member in members)

    def _tensors(self) -> list[Any]:
        columns = ([state.get(key) for state in self.states] for key in self.keys)
        return [*self.weights, *itertools.chain(*columns)]

    def unchanged(self, state: dict[Tensor, Any]) -> bool:
        """Whether the tables still hold; and if so, read the gradients."""
        weights = self.weights
        return (
            all(map(operator.is_, map(state.get, weights), self.states))
            and all(map(operator.is_, self._tensors(), self.tensors))
            and [*map(Tensor.data_ptr, self.tensors)] == self.addresses
            and [*map(_FORM, weights)] == self.form
            and [*map(Tensor.stride, self.tensors)] == self.strides
            and versions_of(weights) == self.versions
            and self.read_gradients()
        )

    def read_gradients(self) -> bool:
        grads = [*map(_GRAD, self.weights)]
        if any(grad is None for grad in grads) or [*map(_FORM, grads)] != self.grad_form:
            return False
        if any(map(Tensor.is_neg, grads)) or {*map(Tensor.stride, grads)} != {self.strides[0]}:
            grads = [torch.empty_like(self.anchors[0]).copy_(grad) for grad in grads]
        self.take(grads)
        return 0 not in self.read

    def take(self, grads: list[Tensor]) -> None:
        self.grads, self.read = grads, [*map(Tensor.data_ptr, grads)]
        self.kernel.bind_addresses("gradients", self.read)

    def step(self, lr: float, factor: float) -> tuple[Member | None, bool]:
        """Step in place, on `factor` times the gradients.

        Names a member with a point that failed, and says if any was held at the end of its range.
        """
        job, culprit, any_held = self.kernel.job, None, False
        job.lr, job.gradient_factor = lr / job.scale, factor
        left = self.kernel.run()
        torch.autograd.graph.increment_version(self.tensors)
        if left:
            masks = torch.from_numpy(self.left.copy())
            self.left.fill(False)
            for i in masks.any(1).nonzero().flatten().tolist():
                good, held = _finish(self.members[i], masks[i], lr, self.grads[i], factor)
                culprit, any_held = culprit if good else culprit or self.members[i], any_held | held
        self.versions, self.grads = versions_of(self.weights), []
        return culprit, any_held

    def release(self) -> None:
        """Tell the members what their weights were like after the last step."""
        for member, *stamp in zip(self.members, self.versions, self.addresses, strict=False):
            member.stamp = tuple(stamp)


def keep_apart(bound: list[Bound]) -> None:
    """Copy the gradients that are themselves a weight or a slot, before any of those changes."""
    written = bound[0].written if len(bound) == 1 else set().union(*(kin.written for kin in bound))
    for kin in bound:
        if not written.isdisjoint(kin.read):
            kin.take([grad.clone() for grad in kin.grads])


def _finish(
    member: Member, left: Tensor, lr: float, grad: Tensor, factor: float
) -> tuple[bool, bool]:
    """The plain step for the points that the kernel has left. Was it good, and did it hold any?"""
    step, layout = member.step, member.layout
    points = Update.of(member).to_points(Batch([member]).load())
    count = points.pop("step")
    left = left.view(points[POINT].shape[: points[POINT].ndim - step.rank])
    old = {name: a[left] for name, a in points.items()} | {"step": count}
    new, good = step.propose(lr, old, factor * layout.arrange(grad)[left], member.forms)
    held = HELD in new and bool(new.pop(HELD).any())
    new = commit(good, new, old, ["step"])
    for name, a in points.items():
        a[left] = new[name]
    count.copy_(new["step"] if left.all() else count + 1)
    return good is True or bool(good.all()), held


class Plan:
    """Which members of a group are bound to kernels. It lasts until one of those changes."""

    def __init__(self, members: list[Member]) -> None:
        self.members = self.others = [part for member in members for part in member.parts()]
        self.bound: list[Bound] = []
        self.edition: Any = None

    def split(
        self,
        edition: Any,
        state: dict[Tensor, Any],
        prepare: Callable[[list[Member]], None],
        bind: bool,
    ) -> tuple[list[Bound], list[Member]]:
        """The members that have gradients, prepared: any that it may `bind`, and the rest."""
        if bind and edition is self.edition and all(bound.unchanged(state) for bound in self.bound):
            rest = [member for member in self.others if member.weight.grad is not None]
            if rest:
                prepare(rest)
            if not any(map(_may_bind, rest)):
                return self.bound, rest
        for bound in self.bound:
            bound.release()
        self.bound, self.others, self.edition = [], self.members, edition
        active = [member for member in self.members if member.weight.grad is not None]
        prepare(active)
        alike: dict[Any, list[Member]] = {}
        for member in filter(_may_bind, active if bind else ()):
            weight = member.weight
            form = (member.step, weight.shape, weight.stride(), weight.dtype)
            alike.setdefault(form, []).append(member)
        for kin in alike.values():
            kernel = kin[0].kernel()
            if kernel and (bound := Bound(kin, kernel)).read_gradients():
                self.bound.append(bound)
        taken = {id(member) for bound in self.bound for member in bound.members}
        self.others = [member for member in self.members if id(member) not in taken]
        return self.bound, [member for member in active if id(member) not in taken]


def _may_bind(member: Member) -> bool:
    weight: Any = member.weight
    if not (
        member.native
        and takes(weight.grad.resolve_neg() if weight.grad.is_neg() else weight.grad)
        and weight.grad.dtype is weight.dtype
    ):
        return False
    # A weight that was edited off its manifold gets the plain path's closer look.
    return not member.edited() or bool(
        member.layout.manifold.contains(member.layout.to_points(weight.detach())).all()
    )
