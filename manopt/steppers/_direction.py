"""Calling a rule, and checking its answer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..manifolds._host import has_values
from ._rule import Context, Rule, State


def direction(
    rule: Rule, pure: bool, g: Tensor, slots: State, context: Context
) -> tuple[Tensor, State]:
    """The rule's direction and slots. Unless it is `pure`, it gets copies."""
    given, recorded = dict(slots), torch.is_grad_enabled()
    if not pure:
        g, given = _copy(g), {name: _copy(slot) for name, slot in slots.items()}
        lr = context.lr.clone() if isinstance(context.lr, Tensor) else context.lr
        context = context._replace(step=context.step.clone(), point=_copy(context.point), lr=lr)
    answer: Any = (
        _allowing_writes(rule, g, given, context)
        if recorded and not pure
        else rule.direction(g, given, context)
    )
    title = f"{type(rule).__name__}.direction"
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
        got = type(answer).__name__
        raise TypeError(f"{title} must return a direction and a dict of slots, got a {got}")
    d, new = answer
    if set(new) != set(slots):
        raise ValueError(f"{title} must return the slots {list(slots)}, got {list(new)}")
    new = {name: _like(slots[name], new[name], title, f"the slot {name!r}") for name in slots}
    d = _like(g, d, title, "a direction")
    if recorded:
        require_graph(title, g, d, *new.values())
    return d, new


def _allowing_writes(rule: Rule, g: Tensor, slots: State, context: Context) -> Any:
    """The rule's answer, with copies saved for autograd, so that the rule may work in place."""
    if not has_values(g):  # torch's transforms refuse the hooks.
        return rule.direction(g, slots, context._replace(square=lambda v: context.square(_copy(v))))
    with torch.autograd.graph.saved_tensors_hooks(lambda a: a.detach().clone(), lambda a: a):
        return rule.direction(g, slots, context)


def require_graph(title: str, argument: Tensor, *results: Tensor) -> None:
    if argument.requires_grad and not any(a.requires_grad for a in results):
        raise NotImplementedError(
            f"{title} must keep the graph for a differentiable step, but its result has none; "
            "look for torch.no_grad, .detach(), .data or NumPy"
        )


def _like(model: Tensor, value: Any, title: str, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{title} must return {what} as a tensor, got a {type(value).__name__}")
    if value.shape != model.shape:
        got = tuple(value.shape)
        raise ValueError(f"{title} must return {what} of shape {tuple(model.shape)}, got {got}")
    if value.is_complex() and not model.is_complex():
        raise TypeError(f"{title} must return {what} with real entries, got {value.dtype}")
    return value.to(model)


def _copy(a: Tensor) -> Tensor:
    return a.clone(memory_format=torch.contiguous_format)
