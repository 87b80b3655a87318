"""The steppers' step, applied in place to tensors that are laid out like a weight."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._constraint import Constraint
from ..manifolds._motion import Scalar
from ..steppers._factor import Factor, blocks, reconciled
from ..steppers._rule import Slots
from ._batches import Tensors


def update(
    factor: Factor, constraint: Constraint, lr: float, grad: Tensor, tensors: Tensors
) -> bool:
    """Take a step, looking at values; returns whether it was finite."""
    count = int(tensors.steps.view(-1)[0]) + 1
    for part, weight, slots in _parts(factor, constraint, grad, tensors):
        result = factor.advance(
            lr / constraint.scale, *_as_points(constraint, weight, part, slots), count
        )
        if result is None:
            return False
        for old, new in _changes(constraint, weight, slots, *result):
            old.copy_(new)
    tensors.steps.add_(1)
    return True


def masked_update(
    factor: Factor,
    constraint: Constraint,
    lr: Scalar,
    grad: Tensor,
    tensors: Tensors,
    allowed: Tensor,
) -> Tensor:
    """Take a step if it is `allowed` and finite, reading no value; returns whether it was."""
    weight, slots, steps = tensors
    x, egrad, old_slots = _as_points(constraint, weight, grad, slots)
    count = (steps + 1).view(-1, *[1] * (x.ndim - 1)) if steps.ndim else steps + 1
    y, new_slots, finite = factor.advance_blind(
        lr / constraint.scale, x, egrad, old_slots, count, None, stored_as=weight.dtype
    )
    good = allowed & finite & (lr >= 0)
    for old, new in _changes(constraint, weight, slots, y, new_slots):
        old.copy_(torch.where(good, new, old))
    steps.add_(good)
    return good


def stabilize(constraint: Constraint, factor: Factor, tensors: Tensors, due: Tensor | None) -> None:
    """Project the weight, and its momentum, where `due` says so (None: everywhere)."""
    weight, slots, _ = tensors
    x, _, old_slots = _as_points(constraint, weight, weight, slots)
    y = constraint.manifold.project(x)
    new_slots = {slot: factor.motion.mend(y, old_slots[slot]) for slot in factor.rule._vectors}
    for old, new in _changes(constraint, weight, slots, y, new_slots):
        old.copy_(new if due is None else new.where(due.view(-1, *[1] * (old.ndim - 1)), old))


def _parts(
    factor: Factor, constraint: Constraint, grad: Tensor, tensors: Tensors
) -> Iterator[tuple[Tensor, Tensor, Slots]]:
    """Gradient, weight and slots: whole, or for a large batch of points in cache-sized blocks."""
    weight, slots, steps = tensors
    if not (
        factor.built_in
        and weight.is_cpu
        and weight.ndim
        and (steps.ndim or 0 not in constraint.axes)
    ):
        yield grad, weight, slots
        return
    for block in blocks(weight):
        yield grad[block], weight[block], {slot: value[block] for slot, value in slots.items()}


def _as_points(
    constraint: Constraint, weight: Tensor, grad: Tensor, slots: Slots
) -> tuple[Tensor, Tensor, Slots]:
    value = reconciled(slots["master"], weight) if "master" in slots else weight
    arranged = {slot: constraint.arrange(a) for slot, a in slots.items() if slot != "master"}
    return constraint.to_points(value), constraint.arrange(grad), arranged


def _changes(
    constraint: Constraint, weight: Tensor, slots: Slots, y: Tensor, new_slots: Slots
) -> list[tuple[Tensor, Tensor]]:
    """Each tensor to overwrite, with its new value."""
    value = constraint.to_weight(y, weight.shape)
    new = {slot: constraint.restore(a, slots[slot].shape) for slot, a in new_slots.items()}
    if "master" in slots:
        new["master"] = value
    return [(weight, value), *((slots[slot], a) for slot, a in new.items())]
