"""One step of a whole optimizer: check every gradient, then update every group."""

import contextlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .._shards import everywhere, local
from ..manifolds._host import can_look, has_values
from ..manifolds._inputs import no_autocast
from ._curvature import curved, following
from ._group import Group, Work
from ._guard import culprit, usable, usable_flag
from ._member import Member

if TYPE_CHECKING:
    from .base import RiemannianOptimizer


# Traced, the bookkeeping would be compiled again and again; `compile=True` compiles the rest.
@_disable_dynamo
@torch.no_grad()
def take_step(optimizer: "RiemannianOptimizer") -> None:
    groups = optimizer._roster.current(optimizer.param_groups, optimizer.state)
    active = [m for group in groups for m in group.members if m.weight.grad is not None]
    if not active:
        return
    curvatures = curved(optimizer._roster.hyperbolic)
    with following(curvatures, active) if curvatures else contextlib.nullcontext():
        _step_groups(optimizer, groups, active)


def _step_groups(
    optimizer: "RiemannianOptimizer", groups: list[Group], active: list[Member]
) -> None:
    like, fresh = local(active[0].weight), not optimizer.state
    look = can_look(like) or any(member.weight.device != like.device for member in active)
    works = [
        group.plan(optimizer, options, look)
        for group, options in zip(groups, optimizer.param_groups, strict=True)
    ]
    meshes = dict.fromkeys(member.mesh for member in active if member.mesh is not None)
    if fresh and has_values(like) and _only_creates_state(works, meshes):
        return
    for member in active:
        if not member.admitted:
            member.admit()
    # A GradScaler sets these two attributes for the length of its step.
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    for work in works:
        work.widen(scale)
    with no_autocast(like):
        if not look:
            _step_blind(optimizer, works, found_inf, meshes)
        elif not found_inf:
            _step_looking(optimizer, works, active, meshes)


def _step_looking(
    optimizer: "RiemannianOptimizer", works: list[Work], active: list[Member], meshes: Any
) -> None:
    good = all(usable(grad) for work in works for grad in work.grads)
    if not (everywhere(torch.tensor(good, device="cpu"), meshes) if meshes else good):
        return optimizer._dropped.seen(f"{culprit(active)} That step changed nothing.")
    for work in works:
        for i, (kind, batch) in enumerate(work.batches):
            if not work.step_batch(i, None):
                return optimizer._dropped.seen(
                    f"A finite gradient would take {batch.first.name} to a point that is not "
                    "finite; lower the rate. The step was abandoned there."
                    + work.group.factors[kind].limit(batch.first.weight.dtype)
                )
    _run_kernels(optimizer, works, None)


def _step_blind(
    optimizer: "RiemannianOptimizer", works: list[Work], found_inf: Tensor | None, meshes: Any
) -> None:
    good = everywhere(usable_flag([grad for work in works for grad in work.grads]), meshes)
    # An overflow that the scaler found is its routine, and no error.
    expected = torch.zeros_like(good) if found_inf is None else found_inf.any()
    good = good & ~expected
    for work in works:
        for i in range(len(work.batches)):
            good = torch.as_tensor(work.step_batch(i, good))
    _run_kernels(optimizer, works, (~good).float())
    optimizer._dropped.masked(~good & ~expected)


def _run_kernels(
    optimizer: "RiemannianOptimizer", works: list[Work], masked: Tensor | None
) -> None:
    for work in works:
        if work.plain:
            if masked is not None or work.options.get("fused"):
                work.plain.align_gradients()
            optimizer._kernel(work.options, work.plain, work.lr, masked)
            work.plain.round_masters()


def _only_creates_state(works: list[Work], meshes: Any) -> bool:
    """Whether this is the step by which distributed checkpointing has the state created.

    It has zero rates and gradients, and may come before the weights are loaded.
    """
    if any(work.lr != 0 for work in works):
        return False
    idle = not any(grad.any() for work in works for grad in work.grads)
    return bool(everywhere(torch.tensor(idle, device="cpu"), meshes))
