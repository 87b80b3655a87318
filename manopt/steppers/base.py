"""The public face of every stepper."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from .._start import admit, as_manifold, first_iterate, is_near, label, read_point, require_near
from ..manifolds import Manifold
from ..manifolds._host import can_look, has_values
from ..manifolds._inputs import choice, flag, integer, number
from ..manifolds.base import Point
from ..manifolds.product import flatten
from . import _differentiable
from ._commit import Verdict, both
from ._geometry import GEOMETRY, agrees
from ._loop import run
from ._point import Iterate, PointStep
from ._problem import Problem
from ._rule import Rule, State
from ._state import new_state, read_gradient, read_rate, read_state
from ._watch import Watch

# A point whose constraint is off by more than this was not merely rounded or perturbed.
_ASTRAY = 0.25


@dataclass(frozen=True)
class Stepper(Rule):
    """A Euclidean rule wrapped in the geometry of `manifold`. Steppers are immutable values.

    `weight_decay` adds that multiple of the point to the Euclidean gradient. A step whose gradient
    or result is not finite changes nothing: with `nonfinite="raise"` it raises `NonFiniteError`,
    and with "skip" it is counted in `state["skipped"]`.

    For a rule of your own, subclass this as a frozen dataclass, and give `slots` and `direction`.
    """

    _derived: ClassVar[tuple[str, ...]] = ("_built", "_watch", "_factors")

    def __post_init__(self) -> None:
        manifolds = [factor.step.manifold for factor in self._whole.factors]
        idle = [repr(manifold) for manifold in manifolds if manifold.constant_norm]
        if idle and self.weight_decay:
            warnings.warn(
                f"weight_decay is left out on {', '.join(idle)}, where all points have one norm",
                stacklevel=3 + ("__post_init__" in vars(type(self))),
            )

    @property
    def _whole(self) -> PointStep:
        if not hasattr(self, "_built"):  # As after unpickling, or a subclass's own `__post_init__`.
            object.__setattr__(self, "manifold", as_manifold(self.manifold))
            object.__setattr__(self, "weight_decay", number("weight_decay", self.weight_decay))
            choice("nonfinite", self.nonfinite, ("raise", "skip"))
            object.__setattr__(self, "_built", (PointStep(self), Watch()))
        whole: PointStep = self._built[0]  # type: ignore[attr-defined]
        return whole

    def step(
        self,
        lr: float | Tensor,
        x: Point,
        grad: Point,
        state: State | None = None,
        *,
        differentiable: bool = False,
    ) -> tuple[Point, State]:
        """One step from `x`, whose Euclidean gradient is `grad`; returns the new point and state.

        No argument is changed. Pass `state=None` for the first step. On a `Product`, a factor
        whose gradient is None stays as it is. On a GPU or in compiled code a bad step is masked,
        and its error comes from a later step, or at once from `check`.

        With `differentiable`, gradients flow from the results to `lr`, `x`, `grad` and `state`.
        """
        keep = differentiable is not False and flag("differentiable", differentiable)
        whole, now = self._whole, self._enter(x, state, state is None, keep)
        grad = _differentiable.with_graph(whole, now.xs, grad) if keep else grad
        grads = read_gradient(whole, now.xs, grad, "grad", keep)
        rate, good = read_rate(lr, now.xs[0], "lr", keep), self._placed(now) if state else True
        if state:
            good = both(good, agrees(now.state[GEOMETRY], whole.geometry))
        if can_look(now.xs[0]) or self._built[1].saw(now.state["pending"]):  # type: ignore[attr-defined]
            whole.raise_pending(now)
        if keep:
            now = _differentiable.take(whole, rate, now, grads, good)
        else:
            now = whole.take(rate, now, grads, good)
        return whole.result(whole.remember(x, now))

    def many_steps(
        self,
        lr_function: Callable[[int], float | Tensor] | float | Tensor,
        num_steps: int,
        grad_function: Callable[[Point], Point],
        x: Point,
        state: State | None = None,
        *,
        first_step: int = 0,
        callback: Callable[[int, Point, State], Any] | None = None,
        progress: bool = False,
        compile: bool = False,
        differentiable: bool = False,
    ) -> tuple[Point, State]:
        """Take `num_steps` steps from `x`; returns the last point and state.

        Step `i`, counted from `first_step`, calls `grad_function(x)` for the Euclidean gradient,
        then `lr_function(i)` (which may also be a number), steps, and calls `callback(i, x, state)`
        with the result. The callback ends the run by returning True. Both functions get copies,
        which they may keep or overwrite without effect on the run. If `x` requires grad, so does
        each point that `grad_function` gets.

        `progress` shows a bar. `compile` fuses gradient and step with `torch.compile`, for the same
        result up to rounding. An exception that ends the run, Ctrl-C too, carries the last good
        point and state as its attributes `x` and `state`.

        With `differentiable`, gradients flow from the results, and from what the callback gets, to
        the start, the state, the rates and the tensors that `grad_function` uses.
        """
        first = integer("first_step", first_step, 0)
        steps = range(first, first + integer("num_steps", num_steps, 0))
        if not callable(grad_function):
            raise TypeError(f"grad_function must be callable, got {type(grad_function).__name__}")
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be callable or None, got {type(callback).__name__}")
        keep = flag("differentiable", differentiable)
        if keep and compile:
            raise ValueError(
                "compile=True cannot go with differentiable=True, since compiled code has no "
                "second derivative; leave out compile"
            )
        start = self._enter(x, state, True, keep)
        tracked = [getattr(a, "requires_grad", False) for a in flatten(self.manifold, x, "x")]
        kind = _differentiable.DifferentiableProblem if keep else Problem
        problem = kind(self._whole, lr_function, grad_function, tracked, start.xs[0])
        end = run(problem, steps, start, callback, progress, compile)
        return self._whole.result(self._whole.remember(x, end))

    def check(self, x: Point, state: State) -> None:
        """Raise `NonFiniteError` if a step was masked and not yet reported. Waits for the device.

        Call it after a loop of your own over `step` that ran on a GPU or in compiled code.
        """
        self._whole.raise_pending(self._enter(x, state, start=False))

    def _enter(
        self, x: Point, state: State | None, start: bool, keep_graph: bool = False
    ) -> Iterate:
        whole = self._whole
        xs = read_point(self.manifold, x, "x", keep_graph)
        if start:
            admitted = admit(self.manifold, xs, "x")
            # To project only those starts that are off by a little would put a kink in the result.
            xs = xs if keep_graph else admitted
            if state is None:
                xs = [*map(first_iterate, (f.step.manifold for f in whole.factors), xs)]
            if keep_graph and not has_values(xs[0]):  # Which `admit` passes over.
                _differentiable.require_placed(self._placed(Iterate(xs, {})))
        if state is None:
            whole.require_new_start(x)
            return Iterate(xs, new_state(whole, xs))
        return Iterate(xs, read_state(whole, xs, state, keep_graph))

    def _placed(self, now: Iterate) -> Verdict:
        """Whether a retraction can bring the point back. On the CPU, raise if not."""
        good: Verdict = True
        for (step, path, _), x in zip(self._whole.factors, now.xs, strict=True):
            if step.manifold._reference_class is Manifold:
                continue  # Its retraction may drift any distance, and its check be costly.
            if can_look(x):
                require_near(step.manifold, x, label("x", path), _ASTRAY)
            else:
                good = both(good, is_near(step.manifold, x, _ASTRAY))
        return good
