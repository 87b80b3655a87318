"""One parameter group's share of a step."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._constraint import Constraint
from ..manifolds import Euclidean
from ..manifolds._inputs import working_dtype
from ..steppers._factor import Factor
from ..steppers._state import read_rate
from ._batches import Batch, Gathered, Rows, Stack
from ._fused import Fused
from ._kernels import Plain
from ._layout import Layout
from ._member import Member
from ._update import masked_update, stabilize, update

if TYPE_CHECKING:
    from .base import RiemannianOptimizer

_FLAT = Euclidean()


class Group:
    """Sorts the parameters that have gradients into batches, and steps them."""

    def __init__(self, members: list[Member], compile: bool) -> None:
        self.members, self.fused = members, Fused() if compile else None
        self.stacks: dict[Hashable, Stack] = {}
        self.factors: list[Factor] = []
        self.recipe: Any = None
        self.layout = Layout([member.weight for member in members])
        # The distinct constraints, and each member's place among them.
        self.constraints: list[Constraint] = []
        self.kinds = []
        for member in members:
            constraint = member.constraint or Constraint(_FLAT, 0)
            if constraint not in self.constraints:
                self.constraints.append(constraint)
            self.kinds.append(self.constraints.index(constraint))

    def read_options(self, optimizer: "RiemannianOptimizer", options: dict[str, Any]) -> None:
        """Follow the group's options, which a scheduler may have changed."""
        recipe = optimizer._recipe(options)
        if recipe != self.recipe:
            self.factors = [optimizer._factor(recipe, c.manifold) for c in self.constraints]
            self.recipe = recipe

    def plan(self, optimizer: "RiemannianOptimizer", options: dict[str, Any], look: bool) -> "Work":
        """Gather the gradients, and create any state that is missing. No weight changes."""
        self.read_options(optimizer, options)
        by_torch = look or optimizer._kernel_can_mask(options)
        # Sorting takes longer than the step of many small parameters, and rarely changes.
        if not self.layout.unchanged(optimizer.state, (self.recipe, by_torch)):
            self.plain, self.batches = self._sort(optimizer, by_torch)
            self.layout.remember(optimizer.state, (self.recipe, by_torch))
        return Work(self, options, Plain(self.plain) if self.plain else None, self.batches)

    def _sort(
        self, optimizer: "RiemannianOptimizer", by_torch: bool
    ) -> tuple[list[Member], list[tuple[int, Batch]]]:
        plain: list[Member] = []
        batches: list[tuple[int, Batch]] = []
        alike: dict[Hashable, list[Member]] = {}
        for member, kind in zip(self.members, self.kinds, strict=True):
            weight = member.weight
            grad = weight.grad
            if grad is None:
                continue
            member.prepare(optimizer.state[weight], self.factors[kind])
            if grad.layout != torch.strided:
                # A point that spans the rows moves in all of them.
                batches.append((kind, (Batch if 0 in member.axes else Rows)([member])))
            elif member.constraint is None and by_torch and member.dense and not weight.is_meta:
                plain.append(member)
            elif member.sharded:
                batches.append((kind, (Gathered if member.cut else Batch)([member])))
            else:
                alike.setdefault((kind, member.traits), []).append(member)
        return plain, batches + self._stack(alike)

    def _stack(self, alike: dict[Any, list[Member]]) -> list[tuple[int, Batch]]:
        old, self.stacks = self.stacks, {}
        batches: list[tuple[int, Batch]] = []
        for (kind, *_), members in alike.items():
            if len(members) == 1:
                batches.append((kind, Batch(members)))
                continue
            key = (members[0].traits, *members[0].keys, *members)
            self.stacks[key] = old.pop(key) if key in old else Stack(members)
            self.stacks[key].bind()
            batches.append((kind, self.stacks[key]))
        for stack in old.values():
            stack.dissolve()
        return batches


class Work:
    """A group's step, ready to be taken once all gradients are known to be finite."""

    def __init__(
        self,
        group: Group,
        options: dict[str, Any],
        plain: Plain | None,
        batches: list[tuple[int, Batch]],
    ) -> None:
        self.group, self.options, self.plain, self.batches = group, options, plain, batches
        self.grads = [batch.gradient() for _, batch in batches] + (plain.grads if plain else [])
        self.lr = read_rate(options["lr"], self.grads[0], "lr") if self.grads else 0.0

    def widen(self, scale: Tensor | None) -> None:
        """Bring the gradients to the precision of the state, and undo a GradScaler's `scale`."""
        self.grads = [g if g.itemsize > 2 else g.float() for g in self.grads]
        if scale is not None:
            self.grads = [g / scale.to(g.device).view(()) for g in self.grads]
        if self.plain:
            self.plain.grads = self.grads[len(self.batches) :]

    def step_batch(self, index: int, allowed: Tensor | None) -> bool | Tensor:
        """Step one batch: masked by `allowed`, or if that is None by looking. Was it finite?"""
        kind, batch = self.batches[index]
        factor, constraint = self.group.factors[kind], self.group.constraints[kind]
        tensors = batch.load()
        grad = self.grads[index].to(working_dtype(tensors.weight.dtype))
        if self.options["maximize"]:
            grad = -grad
        good: bool | Tensor | None = None
        if self.group.fused and not isinstance(batch, Rows):
            good = self.group.fused.update(factor, constraint, self.lr, grad, tensors, allowed)
        if good is None:
            good = (
                update(factor, constraint, float(self.lr), grad, tensors)
                if allowed is None
                else masked_update(factor, constraint, self.lr, grad, tensors, allowed)
            )
        every = self.options["stabilize"]
        # The built-in retractions repair rounding at every step.
        if every and not factor.built_in:
            due = tensors.steps % every == 0
            if allowed is not None or (good and due.any()):
                stabilize(constraint, factor, tensors, due & good)
        batch.store(tensors)
        return good
