"""Warning of what no optimizer of ours can see: a constrained weight that another one steps, a copy
that averaging takes off its manifold, and a learned curvature that none steps.

All are found by one hook, which torch calls after the step of any optimizer. It returns at once
in a program that has no constraint and no curvature.
"""

import contextlib
import gc
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._constraint import Constraint
from .._records import _RECORDS, OPTIMIZERS, UNATTENDED, Record, find
from .._shards import is_sharded
from ..manifolds import Euclidean
from ..manifolds._host import has_values, is_capturing
from ..manifolds._torch import members, never_compiled, versions_of
from ..manifolds.geoopt import is_geoopt_parameter
from ..manifolds.hyperbolic.curvature import UNCLAIMED, WHOLE, Curvature


class _Seen:
    """What is known of one optimizer."""

    def __init__(self) -> None:
        self.edition: Any = None
        self.warned = False
        #: The ids of its parameters, when it had groups of these sizes.
        self.own: set[int] = set()
        self.sizes: list[int] = []
        #: For constrained weights that it lacks: their versions, and how often those have changed.
        self.others: weakref.WeakKeyDictionary[Record, tuple[Any, int]]
        self.others = weakref.WeakKeyDictionary()
        #: Its constrained weights, each with the index of its group and its title.
        self.constrained: list[tuple[int, Tensor, str]] = []
        self.stamps: weakref.WeakKeyDictionary[Curvature, Any] = weakref.WeakKeyDictionary()


_SEEN = WeakIdKeyDictionary()


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _RECORDS or WHOLE:
        oversee(optimizer)


register_optimizer_step_post_hook(_after_step)


@never_compiled
def oversee(optimizer: Optimizer) -> None:
    """Compare with what this optimizer was last seen with."""
    seen = _SEEN.get(optimizer) or _SEEN.setdefault(optimizer, _Seen())
    for curvature in list(WHOLE):
        _warn_if_replaced(curvature)
    for curvature in list(UNCLAIMED):
        _follow(curvature, optimizer, seen)
    if not (seen.warned or optimizer in OPTIMIZERS):
        _warn_of_constraints(optimizer, seen)
    if UNATTENDED:
        _warn_of_averages(optimizer, seen)


def _warn_of_constraints(optimizer: Optimizer, seen: _Seen) -> None:
    groups = optimizer.param_groups
    edition = (Record.edition, [len(group["params"]) for group in groups])
    if edition != seen.edition:
        seen.edition = edition
        seen.constrained = [] if _is_wrapper(optimizer) else _constrained(groups)
    moved = [
        title
        for index, weight, title in seen.constrained
        if weight.grad is not None and not _is_zero(groups[index].get("lr"))
    ]
    if moved:
        seen.warned = True
        others = f" and {len(moved) - 1} more" if len(moved) > 1 else ""
        warnings.warn(
            f"{_title(optimizer)} knows nothing of constraints, and moves {moved[0]}"
            f"{others} off the manifold. Use an optimizer of manopt.optim, such as RiemannianAdamW "
            "(give it to a Hugging Face Trainer as optimizers=(optimizer, None)), or lift the "
            "constraint with manopt.nn.unconstrain.",
            stacklevel=2,
        )


def _constrained(groups: list[dict[str, Any]]) -> list[tuple[int, Tensor, str]]:
    placed = [(i, a) for i, group in enumerate(groups) for a in group["params"]]
    found = {}
    with contextlib.suppress(ValueError):  # A fault in the records is for our optimizers to raise.
        found = find(a for _, a in placed if not is_geoopt_parameter(a))
    known = ((i, a, own) for i, a in placed if (own := found.get(id(a))))
    return [(i, a, own.name) for i, a, own in known if _binds(own.constraint)]


def _binds(constraint: Constraint | None) -> bool:
    return constraint is not None and type(constraint.manifold) is not Euclidean


def _title(optimizer: Optimizer) -> str:
    """With its package, unless that is torch: geoopt's optimizers have the names of ours."""
    name, package = type(optimizer).__name__, type(optimizer).__module__.partition(".")[0]
    return name if package in ("torch", "__main__") else f"{name} of {package}"


def _warn_of_averages(optimizer: Optimizer, seen: _Seen) -> None:
    """Look at constrained weights that keep changing between steps, and are in no optimizer.

    Looking waits for the device, so it is done at the 2nd, 4th, 8th, … change.
    """
    groups = optimizer.param_groups
    if seen.sizes != (sizes := [len(group["params"]) for group in groups]):
        seen.own, seen.sizes = {id(a) for group in groups for a in group["params"]}, sizes
    for entry in list(UNATTENDED):
        if not (others := [own for own in _weights(entry) if id(own[1]) not in seen.own]):
            UNATTENDED.discard(entry)
            continue
        now = _versions(entry)
        before, changes = seen.others.get(entry, (now, 0))
        seen.others[entry] = now, (changes := changes + (now != before))
        if now == before or changes < 2 or changes.bit_count() > 1:
            continue
        for name, weight, constraint in others:
            if is_off(weight, constraint):
                for other, (versions, count) in seen.others.items():  # One warning for them all.
                    if count or versions != _versions(other):
                        UNATTENDED.discard(other)
                subject = f"{entry.title(name)} is in no optimizer, but keeps changing and"
                warn_of_average(subject, constraint, 2)
                return


def warn_of_average(subject: str, constraint: Constraint, stacklevel: int) -> None:
    warnings.warn(
        f"{subject} has left {constraint.manifold!r}, as in torch's EMA and SWA. Give "
        "AveragedModel or Lightning's WeightAveraging multi_avg_fn=manopt.nn.multi_avg_fn(model, "
        "decay), or call manopt.nn.project_ on the average before you use it.",
        stacklevel=stacklevel + 1,
    )


def _weights(entry: Record) -> list[tuple[str, Tensor, Constraint]]:
    return [
        (name, weight, constraint)
        for name, constraint in entry.constraints.items()
        if constraint and (weight := entry.parameters.get(name)) is not None
    ]


def _versions(entry: Record) -> list[Any]:
    return versions_of([weight for _, weight, _ in _weights(entry)])


def is_off(weight: Tensor, constraint: Constraint) -> bool:
    """Shards are passed over: the other processes may not come to gather them."""
    if has_values(weight) and not (is_sharded(weight) or is_capturing(weight)):
        with contextlib.suppress(TypeError, ValueError):  # For `check` and our optimizers to raise.
            constraint.check(weight, "")
            return not constraint.manifold.contains(constraint.to_points(weight.detach())).all()
    return False


def _is_zero(lr: Any) -> bool:
    return isinstance(lr, (int, float)) and lr == 0


def _is_wrapper(optimizer: Optimizer) -> bool:
    """Whether it leaves the work to others, as ZeRO does. Those are judged as they step."""
    for value in vars(optimizer).values():
        held = value.values() if isinstance(value, dict) else value
        parts = held if isinstance(value, (dict, list, tuple)) else [value]
        if any(isinstance(part, Optimizer) and part is not optimizer for part in parts):
            return True
    return False


def _warn_if_replaced(curvature: Curvature) -> None:
    if not isinstance(members(curvature)[0].get("log_c"), torch.nn.Parameter | None):
        WHOLE.discard(curvature)
        UNCLAIMED.discard(curvature)
        warnings.warn(
            "A Curvature holds a plain tensor in place of its parameter, so it is never trained. "
            "torch.func.functional_call leaves one behind if it gets several names for a shared "
            "module, as from a state_dict; give it those of named_parameters().",
            stacklevel=2,
        )


def _follow(curvature: Curvature, optimizer: Optimizer, seen: _Seen) -> None:
    """A gradient that arrives between two calls shows that the curvature is part of this run."""
    log_c, grad = curvature.log_c, curvature.log_c.grad
    now = versions_of([log_c]), None if grad is None else (id(grad), versions_of([grad]))
    before, seen.stamps[curvature] = seen.stamps.get(curvature, now), now
    if grad is None or not log_c.requires_grad:
        return
    if _has(optimizer, log_c):
        UNCLAIMED.discard(curvature)
    elif now[1] != before[1] and now[0] == before[0]:  # One that changes may be stepped by hand.
        UNCLAIMED.discard(curvature)
        if _any_has(log_c):
            return
        warnings.warn(
            "A Curvature gets gradients, but no optimizer has it, so it is never trained. Make it "
            "an attribute of the module that uses it (self.curvature = manifold.c) before you "
            "build the optimizer, or freeze it with requires_grad_(False).",
            stacklevel=2,
        )


def _has(optimizer: Any, weight: Tensor) -> bool:
    groups = getattr(optimizer, "param_groups", ())
    return any(a is weight for group in groups for a in group["params"])


def _any_has(weight: Tensor) -> bool:
    """Torch keeps no list of its optimizers. This search runs at most once for a curvature."""
    return any(_has(a, weight) for a in gc.get_objects() if issubclass(type(a), Optimizer))
