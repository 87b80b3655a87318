"""A step of a whole point, taken entirely or not at all."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._errors import NonFiniteError
from .._start import label
from ..manifolds._host import can_look, has_values
from ..manifolds._inputs import no_autocast, working_dtype
from ..manifolds._linalg.newton_schulz import LONGEST_BLIND_STEP
from ..manifolds._motion import Scalar
from ._state import State

if TYPE_CHECKING:
    from .base import Stepper

_CURE = "That step changed nothing; nonfinite='skip' drops such steps and goes on."


class Iterate(NamedTuple):
    """The tensors of a point, and their state."""

    xs: list[Tensor]
    state: State


def take_step(stepper: "Stepper", lr: Scalar, old: Iterate, grads: list[Any]) -> Iterate:
    """The next iterate. A bad step raises or is counted; where no value can be read, it is masked."""
    if not can_look(old.xs[0]):
        return masked_step(stepper, lr, old, grads)
    try:
        new, witnesses = _propose(stepper, lr, old, grads, None)
    except (ValueError, RuntimeError):
        # A user's geometry may refuse NaN where ours passes it on.
        if all(g is None or all_finite(g) for g in grads):
            raise
    else:
        if all(map(all_finite, witnesses)):
            return new
    if stepper.nonfinite == "skip":
        return Iterate(old.xs, {**old.state, "skipped": old.state["skipped"] + 1})
    raise _error(stepper, old, _diagnosis(stepper, old, grads))


def masked_step(
    stepper: "Stepper", lr: Scalar, old: Iterate, grads: list[Any], allowed: Tensor | None = None
) -> Iterate:
    """A step that reads no value. If it is bad, it changes nothing but a counter."""
    new, good = try_step(stepper, lr, old, grads, allowed, None)
    counter = "skipped" if stepper.nonfinite == "skip" else "pending"
    new.state[counter] = old.state[counter] + ~good
    return new


def try_step(
    stepper: "Stepper",
    lr: Scalar,
    old: Iterate,
    grads: list[Any],
    allowed: Tensor | None,
    reach: float | None,
) -> tuple[Iterate, Tensor]:
    """The next iterate if the step is `allowed` and good, else the old one; and which it was."""
    new, witnesses = _propose(stepper, lr, old, grads, reach)
    good = old.xs[0].new_ones((), dtype=torch.bool) if allowed is None else allowed
    if isinstance(lr, Tensor):
        good = good & (lr >= 0)
    for witness in witnesses:
        good = good & finite_flag(witness)
    xs = [select(good, y, x) for y, x in zip(new.xs, old.xs, strict=True)]
    state = {name: select(good, value, old.state[name]) for name, value in new.state.items()}
    return Iterate(xs, state), good


def raise_pending(stepper: "Stepper", now: Iterate) -> None:
    """Raise the error of a masked step, if there was one. This waits for the device."""
    pending = now.state["pending"]
    if has_values(pending) and pending.item():
        cleared = Iterate(now.xs, {**now.state, "pending": torch.zeros_like(pending)})
        raise _error(stepper, cleared, f"An earlier step was dropped: {MASKED_CAUSES}")


MASKED_CAUSES = (
    "its gradient was not finite or overflowed, its rate was negative or not finite, or it moved "
    f"an orthonormal frame further than {LONGEST_BLIND_STEP:g} on an accelerator."
)


def select(good: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return old if new is old else torch.where(good, new, old)


def finite_flag(a: Tensor) -> Tensor:
    """Whether every entry is finite, as a tensor on the device."""
    # Only NaN and inf survive this, and a float sum vectorises where a reduction of bools does not.
    return (a - a).sum() == 0


def all_finite(a: Tensor) -> bool:
    # One pass settles it, unless the sum itself overflows.
    return math.isfinite((a if a.numel() == 1 else a.sum()).item()) or bool(a.isfinite().all())


def _propose(
    stepper: "Stepper", lr: Scalar, old: Iterate, grads: list[Any], reach: float | None
) -> tuple[Iterate, list[Tensor]]:
    """The next iterate, and the tensors of it that must be finite for it to be good."""
    xs, state, witnesses = list(old.xs), dict(old.state), []
    look = can_look(xs[0])
    state["step"] = state["step"] + 1
    with torch.set_grad_enabled(False), no_autocast(xs[0]):
        for i, factor in enumerate(stepper._factors):
            if grads[i] is None:
                continue
            x, prefix, dtype = xs[i], factor.prefix, working_dtype(xs[i].dtype)
            if prefix:
                state[prefix + "step"] = state[prefix + "step"] + 1
            count = state[prefix + "step"]
            names = factor.slot_names if dtype == x.dtype else (*factor.slot_names, "master")
            xs[i], slots = factor.advance(
                lr.to(dtype) if isinstance(lr, Tensor) else lr,
                x,
                grads[i],
                {name: state[prefix + name] for name in names},
                count.item() if look else count.to(dtype),
                factor.reach(lr, x) if reach is None else reach,
            )
            witnesses += [xs[i], *(slots[name] for name in factor.witnesses)]
            for name, value in slots.items():
                state[prefix + name] = value
    return Iterate(xs, state), witnesses


def _diagnosis(stepper: "Stepper", old: Iterate, grads: list[Any]) -> str:
    when = f"After {int(old.state['step'])} good steps"
    for factor, x, g in zip(stepper._factors, old.xs, grads, strict=True):
        if g is not None and not all_finite(g):
            return f"{when}, the gradient of {label('x', factor.path)} holds NaN or inf."
        if not all_finite(x):
            return f"{when}, {label('x', factor.path)} holds NaN or inf."
    size = max(g.abs().max().item() for g in grads if g is not None and g.numel())
    return (
        f"{when}, a finite gradient with entries up to {size:.3g} gave a step that is not finite. "
        "If it overflowed, scale the cost down, lower the rate or use float64."
    )


def _error(stepper: "Stepper", last: Iterate, cause: str) -> NonFiniteError:
    error = NonFiniteError(f"{cause} {_CURE}")
    error.x, error.state = stepper.manifold._unflatten(iter(last.xs)), last.state
    return error
