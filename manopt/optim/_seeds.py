"""The seeds of a rule that draws noise: one for each parameter, and the same in every replica."""

from typing import Any

import torch
from torch import Tensor

from ..steppers._noise import SEED, derived_seed, drawn_seed
from ..steppers._step import Step
from ._member import Member

_DRAWN = "drawn_seed"


def draw_seed(group: dict[str, Any], steps: list[Step]) -> None:
    """Give a new group the seed that serves it unless its rule has one."""
    if any(step.rule.draws_noise and step.seed is None for step in steps):
        group[_DRAWN] = int(drawn_seed("cpu"))


def missing_seeds(
    group: dict[str, Any],
    index: int,
    members: list[Member],
    steps: list[Step],
    state: dict[Tensor, Any],
) -> dict[Member, int]:
    """The first seed of each of these members of the group `index` that needs one."""
    lacking = [
        (member, step.seed)
        for member, step in zip(members, steps, strict=True)
        if step.rule.draws_noise and SEED + member.suffix not in state[member.weight]
    ]
    if not lacking:
        return {}
    if any(own is None for _, own in lacking):
        if _DRAWN not in group:
            draw_seed(group, steps)
        group[_DRAWN] = _of_first_process(group[_DRAWN])
    places = {id(weight): i for i, weight in enumerate(group["params"])}
    return {
        member: derived_seed(
            group[_DRAWN] if own is None else own, index, places[id(member.weight)], member.suffix
        )
        for member, own in lacking
    }


def require_gradients(
    group: dict[str, Any], members: list[Member], state: dict[Tensor, Any]
) -> None:
    """A parameter that sits out some steps misses their noise, and so is sampled too cold."""
    for member in members if group.get("temperature") else ():
        weight = member.weight
        idle = weight.grad is None and weight.requires_grad
        if idle and SEED + member.suffix in state.get(weight, ()):
            raise ValueError(
                f"{member.name} must have a gradient at every step once it is sampled, got None. "
                "Where a minibatch does not use it, call zero_grad(set_to_none=False); to hold it "
                "still, set requires_grad to False"
            )


def _of_first_process(seed: int) -> int:
    box = [seed]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(box, 0)
    return box[0]
