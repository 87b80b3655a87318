"""The steppers' step, applied in place to tensors that are laid out like a weight."""

import torch
from torch import Tensor

from .._constraint import Constraint
from ..manifolds._inputs import real_dtype
from ..manifolds._motion import Scalar
from ..steppers._factor import Factor, reconciled
from ..steppers._memory import blocks
from ..steppers._rule import Slots
from ._batches import Tensors


def update(
    factor: Factor, constraint: Constraint, lr: float, grad: Tensor, tensors: Tensors
) -> bool:
    """Take a step, looking at values; returns whether it was finite."""
    whole = not (factor.built_in and grad.ndim and (tensors.steps.ndim or 0 not in constraint.axes))
    counts = set(tensors.steps.view(-1).tolist())
    for block in [...] if whole else blocks(grad):
        weight, slots = tensors.weight[block], {k: v[block] for k, v in tensors.slots.items()}
        x, egrad, old_slots = _as_points(constraint, weight, grad[block], slots)
        # Members of a stack differ in their counts if some have sat out steps.
        count = min(counts) + 1 if len(counts) == 1 else _next_count(tensors.steps[block], x)
        result = factor.advance(lr / constraint.scale, x, egrad, old_slots, count)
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
    count = _next_count(steps, x)
    y, new_slots = factor.advance_blind(
        lr / constraint.scale, x, egrad, old_slots, count, None, stored_as=weight.dtype
    )
    good = allowed & factor.finite_flag(y, new_slots) & (lr >= 0)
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


def _next_count(steps: Tensor, x: Tensor) -> Tensor:
    count = steps.to(real_dtype(x)) + 1
    return count.view(-1, *[1] * (x.ndim - 1)) if steps.ndim else count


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
