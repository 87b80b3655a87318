"""One step of a whole optimizer: check every gradient, propose every update, and write them."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._shards import everywhere, local, placed_like
from ..manifolds._host import can_look, has_values
from ..manifolds._inputs import no_autocast, working_dtype
from ..manifolds._motion import Scalar
from ..manifolds._torch import norm_of_each, stamp_of
from ..steppers._commit import Verdict, both, finite, throughout
from ..steppers._state import read_rate
from ._batches import sorted_into_batches
from ._guard import Failures
from ._member import Member
from ._update import Update

#: Steps unconstrained members in place, given their gradients, the rate, and perhaps a flag on the
#: device that calls the step off.
Kernel = Callable[[list[Member], list[Tensor], Any, Tensor | None], None]


class Group(NamedTuple):
    """The prepared members of a parameter group that have gradients."""

    members: list[Member]
    options: dict[str, Any]
    #: Gives, for the rate and whether the step must be masked, a kernel that may serve.
    kernel_for: Callable[[Scalar, bool], Kernel | None]


class Scaler(NamedTuple):
    """What a `GradScaler` has told the optimizer."""

    scale: Tensor | None
    found_inf: Tensor | None

    def unscaled(self, grad: Tensor) -> Tensor:
        grad = grad.to(working_dtype(grad.dtype))
        return grad if self.scale is None else grad / self.scale.to(grad.device).view(())


class _Work:
    """A group's members, sorted into those for a kernel and batches of the rest."""

    def __init__(self, group: Group, scaler: Scaler, look: bool) -> None:
        self.options = group.options
        self.lr = read_rate(group.options["lr"], local(group.members[0].weight), "lr")
        self.kernel = group.kernel_for(self.lr, not look)
        self.plain: list[Member] = []
        self.grads: list[Tensor] = []
        rest = []
        for member in group.members:
            weight: Any = member.weight
            if self.kernel and _suits_kernel(member):
                grad = (
                    weight.grad if member.mesh is None else local(placed_like(weight.grad, weight))
                )
                grad = scaler.unscaled(member.view(grad))
                # A kernel holds nothing back, so it gets only what cannot overflow.
                if not look or _has_finite_square(grad):
                    self.plain.append(member)
                    self.grads.append(grad)
                    continue
            rest.append(member)
        self.batches = sorted_into_batches(rest)


def take_step(
    groups: list[Group],
    scaler: Scaler,
    failures: Failures,
    updated: Callable[..., Any],
    fresh: bool,
) -> None:
    """`fresh` says that the optimizer had no state before."""
    members = [member for group in groups for member in group.members]
    like = local(members[0].weight)
    look = can_look(like) or any(member.weight.device != like.device for member in members)
    meshes = dict.fromkeys(member.mesh for member in members if member.mesh is not None)
    works = [_Work(group, scaler, look) for group in groups]
    if fresh and has_values(like) and _only_creates_state(works, meshes):
        return
    for member in members:
        if not member.admitted:
            member.admit()

    def agreed(*flags: Any) -> list[Any]:
        """Each flag as all processes have it: a bool if the host may look."""
        if look and not meshes:
            return [*map(bool, flags)]
        tensors = [like.new_ones((), dtype=torch.bool) if a is True else a for a in flags]
        joint = everywhere(torch.stack([a.to(like.device) for a in tensors]), meshes)
        return joint.tolist() if look else [*joint.unbind()]

    # An overflow that a scaler has found is its routine, and no failure.
    unwarned = True if scaler.found_inf is None else ~scaler.found_inf.any()
    sound, small = _judge_gradients(works, look, like.device)
    unwarned, sound, small = agreed(unwarned, sound, small)
    if look and not (unwarned and sound):
        return failures.dropped(_culprit(members)) if unwarned else None
    allowed = both(unwarned, sound)
    with no_autocast(like):
        writes, moved, culprit = _propose(works, scaler, allowed, updated, look, like.device)
        (moved,) = agreed(both(moved, small))
        for write in writes:
            write()
        for work in works:
            if work.kernel and work.plain:
                work.kernel(work.plain, work.grads, work.lr, None if look else ~(allowed & small))
    if not look or moved:
        for member in members:
            member.stamp = member.constraint and stamp_of(member.weight)
    if not look:
        failures.masked(unwarned & ~(sound & moved), allowed & ~moved)
    elif not moved:
        failures.held_back(culprit)


def _judge_gradients(works: list[_Work], look: bool, device: Any) -> tuple[Verdict, Verdict]:
    """Whether all are finite, and whether those for kernels also have finite squares."""
    sound: Verdict = True
    for work in works:
        for batch in work.batches:
            sound = both(sound, _on(device, finite(batch.own_gradient)))
    unseen = [] if look else [grad for work in works for grad in work.grads if grad.numel()]
    if not unseen:
        return sound, True
    sizes = norm_of_each(unseen, math.inf)
    limit = min(torch.finfo(grad.dtype).max for grad in unseen) ** 0.5 / 2
    return both(sound, finite(sizes)), (sizes < limit).all()


def _propose(
    works: list[_Work],
    scaler: Scaler,
    allowed: Verdict,
    updated: Callable[..., Any],
    look: bool,
    device: torch.device,
) -> tuple[list[Callable[[], None]], Verdict, Member | None]:
    """What writes each batch's step; whether every point moves; and if not, who is to blame."""
    writes, culprit = [], None
    moved: Verdict = True
    for work in works:
        for batch in work.batches:
            member, old, grad = batch.first, batch.load(), scaler.unscaled(batch.gradient())
            update = Update(member.step, member.layout, member.forms, batch.edited())
            grad = -grad if work.options["maximize"] else grad
            every = work.options["stabilize"]
            new, good = updated(update, work.lr, old, grad, allowed, batch.touched, every)
            if member.mesh is not None and not member.cut:  # No process knows if any point moved.
                new["step"] = old["step"] + allowed
            if look and culprit is None and good is not True and not good.all():
                stacked = len(batch.members) > 1 and good.ndim
                culprit = batch.members[int((~good).nonzero()[0, 0]) if stacked else 0]
            writes.append(batch.stage(new))
            moved = both(moved, _on(device, throughout(good)))
    return writes, moved, culprit


def _on(device: torch.device, flag: Verdict) -> Verdict:
    return flag if flag is True else flag.to(device)


def _suits_kernel(member: Member) -> bool:
    weight: Any = member.weight
    ordinary = member.dense and weight.grad.layout == torch.strided and not weight.is_meta
    return bool(ordinary and member.constraint is None and weight.dtype != torch.float16)


def _has_finite_square(grad: Tensor) -> bool:
    in_order = grad if grad.is_contiguous() else grad.permute(grad.dim_order())
    flat = in_order.reshape(-1)
    return math.isfinite(torch.dot(flat, flat).item())


def _culprit(members: list[Member]) -> Member | None:
    for member in members:
        grad = local(member.weight.grad)
        values = grad if grad.layout == torch.strided else grad.to_sparse_coo().coalesce().values()
        if not values.isfinite().all():
            return member
    return None


def _only_creates_state(works: list[_Work], meshes: Collection[Any]) -> bool:
    """Whether this is the step by which distributed checkpointing has the state created.

    It has zero rates and gradients, and may come before the weights are loaded.
    """
    if any(work.lr != 0 for work in works):
        return False
    grads = [g for work in works for g in (*work.grads, *(b.own_gradient for b in work.batches))]
    idle = not any(grad.any() for grad in grads)
    return bool(everywhere(torch.tensor(idle, device="cpu"), meshes))
