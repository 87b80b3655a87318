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
from ..manifolds._torch import norm_of_each
from ..steppers._commit import Verdict, both, finite, throughout
from ..steppers._state import read_rate
from ._batches import sorted_into_batches
from ._guard import Failures
from ._member import Member
from ._native import Bound, keep_apart
from ._update import Update

#: Steps unconstrained members in place, given their gradients, the rate, and perhaps a flag on the
#: device that calls the step off.
TorchKernel = Callable[[list[Member], list[Tensor], Any, Tensor | None], None]


class Group(NamedTuple):
    """The prepared members of a parameter group that have gradients."""

    bound: list[Bound]
    rest: list[Member]
    options: dict[str, Any]
    #: Gives, for the options, the rate and whether the step must be masked, one that may serve.
    torch_kernel_for: Callable[[dict[str, Any], Scalar, bool], TorchKernel | None]


def members_of(groups: list[Group]) -> list[Member]:
    bound = (member for group in groups for bound in group.bound for member in bound.members)
    return [*bound, *(member for group in groups for member in group.rest)]


class Scaler(NamedTuple):
    """What a `GradScaler` has told the optimizer."""

    scale: Tensor | None
    found_inf: Tensor | None

    def divisor(self) -> float:
        return 1.0 if self.scale is None else self.scale.item()

    def unscaled(self, grad: Tensor) -> Tensor:
        grad = grad.to(working_dtype(grad.dtype))
        return grad if self.scale is None else grad / self.scale.to(grad.device).view(())


class _Work:
    """A group's members, sorted into those for kernels and batches of the rest."""

    def __init__(self, group: Group, scaler: Scaler, like: Tensor, look: bool) -> None:
        self.options, self.bound = group.options, group.bound
        self.lr = read_rate(group.options["lr"], group.rest[0].weight if group.rest else like, "lr")
        self.kernel = group.rest and group.torch_kernel_for(self.options, self.lr, not look)
        self.plain: list[Member] = []
        self.grads: list[Tensor] = []
        rest = []
        for member in group.rest:
            weight: Any = member.weight
            if weight.grad.shape != weight.shape:
                raise ValueError(
                    f"the gradient of {member.name} must have its shape {tuple(weight.shape)}, "
                    f"got {tuple(weight.grad.shape)}"
                )
            if self.kernel and _suits_kernel(member):
                grad = (
                    weight.grad if member.mesh is None else local(placed_like(weight.grad, weight))
                )
                grad = scaler.unscaled(member.view(grad))
                # A kernel holds nothing back, so it gets only what cannot overflow.
                decayed = [member.view(local(weight))] if self.options["weight_decay"] else []
                if not look or all(map(_has_finite_square, [grad, *decayed])):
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
    bound = [bound for group in groups for bound in group.bound]
    members = [member for group in groups for member in group.rest]
    like = bound[0].weights[0] if bound else local(members[0].weight)
    look = (
        bool(bound)
        or can_look(like)
        or any(member.weight.device != like.device for member in members)
    )
    meshes = dict.fromkeys(member.mesh for member in members if member.mesh is not None)
    works = [_Work(group, scaler, like, look) for group in groups]
    if fresh and has_values(like) and _only_creates_state(works, meshes):
        return
    for member in members if all(kin.admitted for kin in bound) else members_of(groups):
        if not member.admitted:
            member.admit()
    for kin in bound:
        kin.admitted = True
    keep_apart(bound)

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
        return failures.dropped(_culprit(members_of(groups))) if unwarned else None
    allowed = both(unwarned, sound)
    with no_autocast(like):
        writes, moved, culprit, error = _propose(works, scaler, allowed, updated, look, like.device)
        if meshes and look and not agreed(torch.tensor(error is None, device="cpu"))[0]:
            error = error or RuntimeError("the step raised in another process, and changed nothing")
        if error:
            raise error
        for work in works:
            for kin in work.bound:
                factor = (-1 if work.options["maximize"] else 1) / scaler.divisor()
                if held := kin.step(float(work.lr), factor):
                    culprit, moved = culprit or held, like.new_zeros((), dtype=torch.bool)
        (moved,) = agreed(both(moved, small))
        for write in writes:
            write()
        for work in works:
            if work.kernel and work.plain:
                work.kernel(work.plain, work.grads, work.lr, None if look else ~(allowed & small))
    if not look or moved:
        for member in members:
            member.stamp = member.constraint and member.current_stamp()
    if not look:
        failures.masked(unwarned & ~(sound & moved), allowed & ~moved)
    elif not moved:
        failures.held_back(culprit)


def _judge_gradients(works: list[_Work], look: bool, device: Any) -> tuple[Verdict, Verdict]:
    """Whether all are finite, and whether those for kernels also have finite squares."""
    sound: Verdict = True
    for work in works:
        if not all(kin.kernel.gradients_are_finite() for kin in work.bound):
            sound = torch.tensor(False, device=device)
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
) -> tuple[list[Callable[[], None]], Verdict, Member | None, Exception | None]:
    """What writes each batch's step; whether every point moves, or who is to blame; any error."""
    writes, culprit, error = [], None, None
    moved: Verdict = True
    for work in works:
        for batch in work.batches:
            member, old, grad = batch.first, batch.load(), scaler.unscaled(batch.gradient())
            update = Update(
                member.step, member.layout, member.forms, any(m.edited() for m in batch.members)
            )
            grad = -grad if work.options["maximize"] else grad
            every = work.options["stabilize"]
            try:
                new, good = updated(update, work.lr, old, grad, allowed, batch.touched, every)
            except Exception as failure:  # Other processes are waiting for the batches to come.
                new, good, error = old, True, error or failure
            if member.mesh is not None and not member.cut:  # No process knows if any point moved.
                new["step"] = old["step"] + allowed
            if look and culprit is None and good is not True and not good.all():
                stacked = len(batch.members) > 1 and good.ndim
                culprit = batch.members[int((~good).nonzero()[0, 0]) if stacked else 0]
            writes.append(batch.stage(new))
            moved = both(moved, _on(device, throughout(good)))
    return writes, moved, culprit, error


def _on(device: torch.device, flag: Verdict) -> Verdict:
    return flag if flag is True else flag.to(device)


def _suits_kernel(member: Member) -> bool:
    weight: Any = member.weight
    ordinary = member.dense and weight.grad.layout == torch.strided and not weight.is_meta
    return bool(
        ordinary
        and member.free
        and weight.dtype != torch.float16
        and not (weight.is_neg() or weight.is_conj())
    )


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
    grads += [g for work in works for kin in work.bound for g in kin.grads]
    idle = not any(grad.any() for grad in grads)
    return bool(everywhere(torch.tensor(idle, device="cpu"), meshes))
