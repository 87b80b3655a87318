"""The seeds of a rule that draws noise: one for each parameter, and the same only in replicas."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._shards import whole
from ..manifolds._host import has_values
from ..manifolds._inputs import working_dtype
from ..steppers._noise import SEED, derived_seed, drawn_seed
from ..steppers._step import Step
from ._member import Member

_DRAWN = "drawn_seed"
# Replicas whose kernels sum in another order may differ by this share.
_ROUNDING = 1e-5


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
    leaders = [0] * len(lacking)
    if any(own is None for _, own in lacking):
        if _DRAWN not in group:
            draw_seed(group, steps)
        group[_DRAWN], leaders = _replicas(group[_DRAWN], [member for member, _ in lacking])
    places = {id(weight): i for i, weight in enumerate(group["params"])}
    seeds = {}
    for (member, own), leader in zip(lacking, leaders, strict=True):
        if own is None:
            own = derived_seed(group[_DRAWN], leader) if leader else group[_DRAWN]
        seeds[member] = derived_seed(own, index, places[id(member.weight)], member.suffix)
    return seeds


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


def _replicas(seed: int, members: list[Member]) -> tuple[int, list[int]]:
    """The seed of rank 0, and for each member the first rank with the same weight and gradient.

    Replicas must draw the same noise to stay equal. Separate chains would merge if they did, and
    the stages of a pipeline would sample a wrong law. One model may have weights of both kinds.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return seed, [0] * len(members)
    own = [_fingerprint(member.weight) + _fingerprint(member.weight.grad) for member in members]
    everyone: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyone, (seed, own))
    return everyone[0][0], [
        next(
            rank
            for rank, (_, held) in enumerate(everyone)
            if i < len(held) and _agree(sums, held[i])
        )
        for i, sums in enumerate(own)
    ]


def _fingerprint(a: Tensor | None) -> list[float]:
    """Two sums that do not cancel, of which one depends on the signs and order of the entries."""
    if a is None or not has_values(a):
        return []
    entries = whole(a).to_dense().flatten()
    entries = torch.view_as_real(entries.resolve_conj()).flatten() if a.is_complex() else entries
    entries = entries.to(working_dtype(entries.dtype))
    size = entries.abs().sum()
    tilt = (entries * torch.linspace(0.5, -0.25, len(entries), device=entries.device)).sum()
    return torch.stack([size, size + tilt]).nan_to_num(0).tolist()


def _agree(these: list[float], others: list[float]) -> bool:
    close = functools.partial(math.isclose, rel_tol=_ROUNDING)
    return len(these) == len(others) and all(map(close, these, others))
