"""One step of a whole optimizer: check every gradient, propose every update, and write them."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._shards import everywhere, local
from ..manifolds._host import can_look, has_values, is_capturing, waiting
from ..manifolds._inputs import no_autocast, working_dtype
from ..manifolds._motion import Scalar
from ..manifolds._torch import dispatched
from ..steppers._commit import Verdict, both, finite, throughout
from ..steppers._rule import State
from ..steppers._state import read_rate
from ..steppers._step import HELD, POINT
from ..steppers._watch import Watch
from ._batches import Batch, Rows, sorted_into_batches
from ._guard import Failures
from ._member import WARM_UP, Member
from ._native import Bound, keep_apart
from ._plain import Plain, Scaler, TorchKernel, suits_kernel
from ._update import Update, updated


class Group(NamedTuple):
    """The prepared members of a parameter group that have gradients."""

    bound: list[Bound]
    rest: list[Member]
    options: dict[str, Any]
    #: Gives one that may serve: for the options, the rate, a weight, and whether to mask the step.
    torch_kernel_for: Callable[[dict[str, Any], Scalar, Tensor, bool], TorchKernel | None]


def members_of(groups: list[Group]) -> list[Member]:
    bound = (member for group in groups for bound in group.bound for member in bound.members)
    return [*bound, *(member for group in groups for member in group.rest)]


class _Work:
    """A group's members, sorted into those for kernels and batches of the rest."""

    def __init__(self, group: Group, scaler: Scaler, like: Tensor, look: bool) -> None:
        options = group.options
        self.options, self.bound = options, group.bound
        like = group.rest[0].weight if group.rest else like
        self.lr = read_rate(options["lr"], like, "lr")
        self.kernel: Any = group.rest and group.torch_kernel_for(options, self.lr, like, not look)
        alike: dict[Any, list[Member]] = {}
        rest = []
        for member in group.rest:
            weight: Any = member.weight
            if weight.grad.shape != weight.shape:
                raise ValueError(
                    f"the gradient of {member.name} must have its shape {tuple(weight.shape)}, "
                    f"got {tuple(weight.grad.shape)}"
                )
            if self.kernel and suits_kernel(member, self.lr):
                alike.setdefault((weight.dtype, weight.device), []).append(member)
            else:
                rest.append(member)
        self.plain = [Plain(kin, self.lr, scaler) for kin in alike.values()]
        if look:
            for plain in self.plain:
                rest += plain.give_up_large(bool(options["weight_decay"]))
            self.plain = [plain for plain in self.plain if plain.members]
        self.batches = sorted_into_batches(rest, look)


def take_step(
    groups: list[Group],
    scaler: Scaler,
    failures: Failures,
    compiler: Callable[..., Any] | None,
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
    if is_capturing(like) and (failures.fine is None or not all(m.admitted for m in members)):
        raise RuntimeError(WARM_UP)
    for member in members if all(kin.admitted for kin in bound) else members_of(groups):
        if not member.admitted:
            member.admit()
    for kin in bound:
        kin.admitted = True
    keep_apart(bound)

    def agreed(*flags: Any) -> list[Any]:
        """Each flag as all processes have it: a bool if the host may look."""
        if not meshes:
            return [*map(bool, flags)] if look else [*flags]
        tensors = [like.new_ones((), dtype=torch.bool) if a is True else a for a in flags]
        joint = everywhere(torch.stack([a.to(like.device) for a in tensors]), meshes)
        return joint.tolist() if look else [*joint.unbind()]

    # An overflow that a scaler has found is its routine, and no failure.
    unwarned: Any = True if scaler.found_inf is None else ~scaler.found_inf.any().to(like.device)
    sound, safe = _judge_gradients(works, look, like.device)
    unwarned, sound, safe = agreed(unwarned, sound, safe)
    if look and not (unwarned and sound):
        return failures.dropped(_culprit(members_of(groups))) if unwarned else None
    allowed = both(unwarned, sound)
    with no_autocast(like):
        writes, moved, free, culprit, error = _propose(
            works, scaler, allowed, compiler, look, like.device
        )
        if meshes and look and not agreed(torch.tensor(error is None, device="cpu"))[0]:
            error = error or RuntimeError("the step raised in another process, and changed nothing")
        if error:
            raise error
        for work in works:
            for kin in work.bound:
                factor = (-1 if work.options["maximize"] else 1) / scaler.divisor()
                failed, held = kin.step(float(work.lr), factor)
                if failed:
                    culprit, moved = culprit or failed, like.new_zeros((), dtype=torch.bool)
                if held:
                    free = like.new_zeros((), dtype=torch.bool)
        # The verdict of a batch counts in that the step was allowed.
        safe = both(allowed, safe) if any(work.plain for work in works) or meshes else True
        moved, free = agreed(both(moved, safe), free)
        for write in writes:
            write()
        off = None if look or safe is True else (~safe).float()
        for work in works:
            for plain in work.plain:
                plain.step(work.kernel, off)
    if not look or moved:
        for member in members:
            member.stamp = member.constraint and member.current_stamp()
    if not look:
        failures.masked(unwarned, allowed, moved, free)
    elif not moved:
        failures.held_back(culprit)
    elif not free:
        failures.counted += 1


def _judge_gradients(works: list[_Work], look: bool, device: Any) -> tuple[Verdict, Verdict]:
    """Whether all are finite, and whether torch's kernels can take theirs without overflow."""
    sound: Verdict = True
    safe: Verdict = True
    for work in works:
        if not all(kin.kernel.gradients_are_finite() for kin in work.bound):
            sound = torch.tensor(False, device=device)
        for batch in work.batches:
            sound = both(sound, _on(device, finite(batch.own_gradient)))
        for plain in [] if look else work.plain:
            sound, safe = map(both, (sound, safe), plain.judge(work.options["weight_decay"]))
    return sound, safe


def _propose(
    works: list[_Work],
    scaler: Scaler,
    allowed: Verdict,
    compiler: Callable[..., Any] | None,
    look: bool,
    device: torch.device,
) -> tuple[list[Callable[[], None]], Verdict, Verdict, Member | None, Exception | None]:
    """What writes each batch's step, and how that went.

    That is whether no point failed, whether none was held at the end of its range, who is to blame
    for a failure, and any error.
    """
    writes, culprit, error = [], None, None
    moved: Verdict = True
    free: Verdict = True
    for work in works:
        for batch in work.batches:
            member, old, grad = batch.first, batch.load(), batch.gradient()
            (grad,) = scaler.unscaled([grad.to(working_dtype(grad.dtype))])
            try:
                new, good = _updated(work, batch, old, grad, allowed, compiler)
            except Exception as failure:  # Other processes are waiting for the batches to come.
                new, good, error = old, True, error or failure
            if HELD in new:
                free = both(free, _on(device, ~new.pop(HELD)))
            if member.mesh is not None and not member.cut:  # No process knows if any point moved.
                new["step"] = old["step"] + allowed
            if look and culprit is None and good is not True and not good.all():
                stacked = len(batch.members) > 1 and good.ndim
                culprit = batch.members[int((~good).nonzero()[0, 0]) if stacked else 0]
            writes.append(batch.stage(new))
            moved = both(moved, _on(device, throughout(good)))
    return writes, moved, free, culprit, error


def _updated(
    work: _Work,
    batch: Batch,
    old: State,
    grad: Tensor,
    allowed: Verdict,
    compiler: Callable[..., Any] | None,
) -> tuple[State, Verdict]:
    member, options, every = batch.first, work.options, work.options["stabilize"]
    reach, edited = member.step.reach(work.lr, old[POINT]), any(m.edited() for m in batch.members)
    eager = not (can_look(grad) or is_capturing(grad))
    if reach is not None:
        for own in batch.members:
            own.doubt = Watch() if own.edited() else own.doubt
        edited = any(own.doubt for own in batch.members)
    update = Update.of(member, edited, math.inf if reach is not None and edited else reach)
    if eager:
        for own in batch.members:
            own.calls += 1
        # Asking the device whether it is time would wait for it; a graph must project regardless.
        every = 1 if every and any(own.calls % every == 0 for own in batch.members) else None
    grad = -grad if options["maximize"] else grad
    arguments = (update, work.lr, old, grad, allowed, batch.touched())
    if not (eager and options.get("capturable")) or member.capturable:
        new, good = (compiler or updated)(*arguments, every)
    else:
        new, good = _updated_without_waiting(member, *arguments, every or options["stabilize"])
    if edited and good is not True and not isinstance(batch, Rows):
        for own in batch.members:
            own.doubt = None if own.doubt and own.doubt.saw(good.all()) else own.doubt
    return new, good


def _updated_without_waiting(member: Member, *arguments: Any) -> tuple[State, Verdict]:
    with dispatched() as operations:  # A capture that fails may leave the device unusable.
        result = updated(*arguments)
    if waits := waiting(operations):
        raise ValueError(
            f"capturable=True needs a step that never waits for the device, but that of "
            f"{member.name} on {member.layout.manifold!r} does, in {' and '.join(waits)}; step it "
            "by another optimizer, outside the graph"
        )
    member.capturable = True
    return result


def _on(device: torch.device, flag: Verdict) -> Verdict:
    return flag if flag is True else flag.to(device)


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
    grads = [batch.own_gradient for work in works for batch in work.batches]
    grads += [g for work in works for kin in work.bound for g in kin.grads]
    grads += [g for work in works for plain in work.plain for g in plain.grads]
    idle = not any(grad.any() for grad in grads)
    return bool(everywhere(torch.tensor(idle, device="cpu"), meshes))
