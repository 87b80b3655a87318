"""A step of a whole point, taken entirely or not at all."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._errors import NonFiniteError
from .._start import label
from ..manifolds._host import has_values
from ..manifolds._linalg.newton_schulz import LONGEST_BLIND_STEP
from ..manifolds._linalg.products import all_finite
from ..manifolds._motion import Scalar
from ._factor import Factor
from ._rule import Slots
from ._state import State

if TYPE_CHECKING:
    from .base import Stepper

SKIP_HINT = "With nonfinite='skip', such a step is counted and the run goes on."


class Iterate(NamedTuple):
    """The tensors of a point, and their state."""

    xs: list[Tensor]
    state: State

    def copy(self) -> "Iterate":
        """The same values, in memory of their own."""
        return Iterate([x.clone() for x in self.xs], {k: v.clone() for k, v in self.state.items()})


def take_step(stepper: "Stepper", lr: Any, old: Iterate, grads: list[Any]) -> Iterate:
    """The next iterate, for a point whose values can be read. A bad step raises or is counted."""
    xs, state = [*old.xs], {**old.state, "step": old.state["step"] + 1}
    for i, factor in enumerate(stepper._factors):
        if grads[i] is None:
            continue
        slots, count = _take_out(factor, xs[i], state)
        result = factor.advance(lr, xs[i], grads[i], slots, count.item())
        if result is None:
            return _bad_step(stepper, old, grads)
        xs[i] = result[0]
        _put_back(factor, result[1], state)
    return Iterate(xs, state)


def _take_out(factor: Factor, x: Tensor, state: State) -> tuple[Slots, Tensor]:
    """The slots of `factor`, and its count of steps with this one."""
    prefix = factor.prefix
    if not prefix:
        return state, state["step"]
    count = state[prefix + "step"] = state[prefix + "step"] + 1
    return {name: state[prefix + name] for name in factor.slot_shapes(x)}, count


def _put_back(factor: Factor, slots: Slots, state: State) -> None:
    prefix = factor.prefix
    state.update({prefix + name: slot for name, slot in slots.items()} if prefix else slots)


def _bad_step(stepper: "Stepper", old: Iterate, grads: list[Any]) -> Iterate:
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
    xs, state = [*old.xs], {**old.state, "step": old.state["step"] + 1}
    good = xs[0].new_ones((), dtype=torch.bool) if allowed is None else allowed
    if isinstance(lr, Tensor):
        good = good & (lr >= 0)
    for i, factor in enumerate(stepper._factors):
        if grads[i] is not None:
            slots, count = _take_out(factor, xs[i], state)
            xs[i], slots = factor.advance_blind(
                lr, xs[i], grads[i], slots, count, reach, xs[i].dtype
            )
            _put_back(factor, slots, state)
            good = good & factor.finite_flag(xs[i], slots)
    xs = [select(good, y, x) for y, x in zip(xs, old.xs, strict=True)]
    state = {name: select(good, value, old.state[name]) for name, value in state.items()}
    return Iterate(xs, state), good


def raise_pending(stepper: "Stepper", now: Iterate) -> None:
    """Raise the error of a masked step, if there was one. This waits for the device."""
    pending = now.state["pending"]
    if has_values(pending) and pending.item():
        cleared = Iterate(now.xs, {**now.state, "pending": torch.zeros_like(pending)})
        raise _error(stepper, cleared, f"An earlier step was dropped: {MASKED_CAUSES}")


MASKED_CAUSES = (
    "its gradient was not finite or overflowed, its rate was negative or not finite, its point had "
    "been moved off the manifold (project it), it left the range that the dtype can hold, or it "
    "moved an orthonormal frame "
    f"further than {LONGEST_BLIND_STEP:g} on an accelerator."
)


def select(good: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return old if new is old else torch.where(good, new, old)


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
    ) + "".join(factor.limit(x.dtype) for factor, x in zip(stepper._factors, old.xs, strict=True))


def _error(stepper: "Stepper", last: Iterate, cause: str) -> NonFiniteError:
    error = NonFiniteError(f"{cause} That step changed nothing. {SKIP_HINT}")
    error.x, error.state = stepper.manifold._unflatten(iter(last.xs)), last.state
    return error
