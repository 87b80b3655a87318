"""A step of a whole point, taken entirely or not at all."""

import weakref
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._errors import MASKED_CAUSES, SKIP_HINT, NonFiniteError, range_of
from .._start import label
from ..manifolds._host import can_look, has_values
from ..manifolds._inputs import HALF
from ..manifolds._linalg.products import all_finite
from ..manifolds._motion import Scalar
from ..manifolds.base import Point
from ..manifolds.product import flatten, leaf_weights, leaves_of, unflatten
from ._commit import Verdict, both, commit, finite, throughout
from ._geometry import fitted
from ._noise import SEED, derived_seed, successor
from ._rule import Rule, State
from ._step import POINT, Step

#: For each factor, the longest step that its retraction is planned for; None to look at the step.
Reaches: TypeAlias = tuple[float | None, ...]


class Iterate(NamedTuple):
    """The tensors of a point, and their state."""

    xs: list[Tensor]
    state: State

    def copy(self) -> "Iterate":
        """The same values, in memory of their own."""
        return Iterate([x.clone() for x in self.xs], {k: v.clone() for k, v in self.state.items()})


class Factor(NamedTuple):
    """One tensor of a point."""

    step: Step
    path: tuple[int | str, ...]
    #: What the names of its entries in a state begin with.
    prefix: str


class PointStep:
    """The steps of all the tensors of a point."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.manifold = rule, rule.manifold
        leaves = zip(leaves_of(self.manifold), leaf_weights(self.manifold), strict=True)
        self.factors = [
            Factor(
                Step(rule, leaf, rule.weight_decay, weight),
                path,
                "".join(f"{key}." for key in path),
            )
            for (path, leaf), weight in leaves
        ]
        #: The keys of the seeds in a state, and their first values unless those are to be drawn.
        self.seeds = {
            prefix + SEED: None if step.seed is None else derived_seed(step.seed, prefix)
            for step, _, prefix in self.factors
            if rule.draws_noise
        }
        #: Where the seed was given, the tensors that the last call moved its point to.
        self._reached: list[weakref.ref[Tensor]] = []
        self.geometry = fitted("; ".join(factor.step.geometry for factor in self.factors))

    def advance(
        self,
        lr: Scalar,
        old: Iterate,
        grads: list[Any],
        good: Verdict = True,
        reaches: Reaches | None = None,
    ) -> tuple[Iterate, Verdict]:
        """The next iterate if all is `good` so far and the step is too, else `old`; and which."""
        new, good = self.propose(lr, old, grads, good, reaches)
        if good is True or (can_look(good) and new is old):
            return new, good
        pairs = zip(new.xs, old.xs, strict=True)
        xs = [commit(good, {POINT: y}, {POINT: x})[POINT] for y, x in pairs]
        return Iterate(xs, commit(good, new.state, old.state)), good

    def propose(
        self,
        lr: Scalar,
        old: Iterate,
        grads: list[Any],
        good: Verdict = True,
        reaches: Reaches | None = None,
        differentiable: bool = False,
    ) -> tuple[Iterate, Verdict]:
        """The iterate after the step, which is of use only if the verdict is good."""
        for g in grads:
            good = good if g is None else both(good, finite(g))
        if good is not True and can_look(good) and not good:
            return old, good  # A user's geometry may refuse NaN.
        xs, state = [*old.xs], dict(old.state)
        if self.manifold._composite:  # Else the one factor's count is the whole's.
            state["step"] = state["step"] + 1
        for i, (step, _, prefix) in enumerate(self.factors):
            if grads[i] is None:
                continue
            forms = step.forms(xs[i])
            names = ["step", *forms, *["master"] * (xs[i].dtype in HALF)]
            tensors = {POINT: xs[i]} | {name: old.state[prefix + name] for name in names}
            reach = reaches[i] if reaches else None
            new, fine = step.propose(lr, tensors, grads[i], forms, reach, None, differentiable)
            xs[i], good = new[POINT], both(good, throughout(fine))
            state.update({prefix + name: new[name] for name in names})
        return Iterate(xs, state), good

    def reaches(self, lr: Scalar, xs: list[Tensor]) -> Reaches:
        return tuple(factor.step.reach(lr, x) for factor, x in zip(self.factors, xs, strict=True))

    def take(
        self,
        lr: Scalar,
        old: Iterate,
        grads: list[Any],
        good: Verdict = True,
        reaches: Reaches | None = None,
    ) -> Iterate:
        """`advance`, and raise or count a bad step. Where nothing can be read, it is pending."""
        new, good = self.advance(lr, old, grads, good, reaches)
        if good is True:
            return new
        skip = self.rule.nonfinite == "skip"
        if not skip and can_look(good) and not good:
            return self.refuse(old, grads)
        counter = "skipped" if skip else "pending"
        state = {**new.state, counter: old.state[counter] + ~good}
        return Iterate(new.xs, state | self._next_seeds(old) if skip else state)

    def refuse(self, old: Iterate, grads: list[Any]) -> Iterate:
        """Raise or count a step that is known to be bad."""
        if self.rule.nonfinite == "raise":
            raise self._error(old, self._diagnosis(old, grads))
        skipped = {"skipped": old.state["skipped"] + 1}
        return Iterate(old.xs, old.state | skipped | self._next_seeds(old))

    def _next_seeds(self, old: Iterate) -> State:
        """Seeds move on after a skipped step too, whose noise would otherwise fail for ever."""
        return {key: successor(old.state[key]) for key in self.seeds}

    def raise_pending(self, now: Iterate) -> None:
        """Raise the error of a masked step, if there was one. This waits for the device."""
        pending = now.state["pending"]
        if has_values(pending) and pending.item():
            cleared = Iterate(now.xs, {**now.state, "pending": torch.zeros_like(pending)})
            raise self._error(cleared, f"An earlier step was dropped: {MASKED_CAUSES}")

    def result(self, now: Iterate) -> tuple[Point, State]:
        """The point and state as the caller has them."""
        return unflatten(self.manifold, now.xs), dict(now.state)

    def remember(self, given: Point, now: Iterate) -> Iterate:
        """Note, for `require_new_start`, that a call has gone from the point `given` to `now`."""
        if (
            any(first is not None for first in self.seeds.values())
            and not torch.compiler.is_compiling()
        ):
            pairs = zip(flatten(self.manifold, given, "x"), now.xs, strict=True)
            self._reached = [weakref.ref(y) for x, y in pairs if y is not x]
        return now

    def require_new_start(self, given: Point) -> None:
        """A new state has the first seed again, and must not follow the steps that it has made."""
        if torch.compiler.is_compiling() or not self._reached:
            return
        if any(x is y() for x in flatten(self.manifold, given, "x") for y in self._reached):
            raise ValueError(
                "state must be the one that came with x, got None: with a seed, a new state "
                "repeats the noise that led to x. Pass the state on, or leave out seed"
            )

    def _diagnosis(self, old: Iterate, grads: list[Any]) -> str:
        when, limits = f"After {int(old.state['step'])} good steps", ""
        for (step, path, _), x, g in zip(self.factors, old.xs, grads, strict=True):
            if g is not None and not all_finite(g):
                return f"{when}, the gradient of {label('x', path)} holds NaN or inf."
            limits += range_of(step.manifold, x.dtype, step.rule.draws_noise)
        for name, slot in old.state.items():
            if not all_finite(slot):
                return f"{when}, state[{name!r}] holds NaN or inf."
        size = max((g.abs().max().item() for g in grads if g is not None and g.numel()), default=0)
        return (
            f"{when}, a finite gradient with entries up to {size:.3g} gave a step or a slot that "
            f"is not finite. If it overflowed, scale the cost down, lower the rate or use float64."
        ) + limits

    def _error(self, last: Iterate, cause: str) -> NonFiniteError:
        error = NonFiniteError(f"{cause} That step changed nothing. {SKIP_HINT}")
        error.x, error.state = self.result(last)
        return error
