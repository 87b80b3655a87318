"""The public face of every stepper."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._start import admit, read_point
from ..manifolds._host import can_look
from ..manifolds._inputs import integer
from ..manifolds.base import Point
from ._factor import Factor
from ._loop import run
from ._rule import Rule
from ._state import State, new_state, read_gradient, read_rate, read_state
from ._step import Iterate, masked_step, raise_pending, take_step
from ._watch import Watch


@dataclass(frozen=True)
class Stepper(Rule):
    """A Euclidean rule wrapped in the geometry of `manifold`. Steppers are immutable values.

    `weight_decay` adds that multiple of the point to the Euclidean gradient. A step whose gradient
    or result is not finite changes nothing: with `nonfinite="raise"` it raises `NonFiniteError`,
    and with "skip" it is counted in `state["skipped"]`.
    """

    if TYPE_CHECKING:

        @property
        def _factors(self) -> tuple[Factor, ...]: ...

        @property
        def _watch(self) -> Watch: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        leaves = zip(self.manifold._leaves(), self.manifold._leaf_weights(), strict=True)
        factors = tuple(
            Factor(self, leaf, self.weight_decay, path=path, weight=weight)
            for (path, leaf), weight in leaves
        )
        self._set("_factors", factors)
        self._set("_watch", Watch())
        idle = [repr(factor.manifold) for factor in factors if factor.decay != self.weight_decay]
        if idle:
            warnings.warn(
                f"weight_decay is left out on {', '.join(idle)}, where all points have one norm",
                stacklevel=3 + ("__post_init__" in vars(type(self))),
            )

    def step(
        self, lr: float | Tensor, x: Point, grad: Point, state: State | None = None
    ) -> tuple[Point, State]:
        """One step from `x`, whose Euclidean gradient is `grad`; returns the new point and state.

        No argument is changed. Pass `state=None` for the first step. On a `Product`, a factor
        whose gradient is None stays as it is. On a GPU or in compiled code a bad step is masked,
        and its error comes from a later step, or at once from `check`.
        """
        now = self._enter(x, state, check_point=state is None)
        grads = read_gradient(self, now.xs, grad, "grad")
        rate = read_rate(lr, now.xs[0], "lr")
        look = can_look(now.xs[0])
        if look or self._watch.saw(now.state["pending"]):
            raise_pending(self, now)
        return self._leave((take_step if look else masked_step)(self, rate, now, grads))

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
        """
        first = integer("first_step", first_step, 0)
        steps = range(first, first + integer("num_steps", num_steps, 0))
        if not callable(grad_function):
            raise TypeError(f"grad_function must be callable, got {type(grad_function).__name__}")
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be callable or None, got {type(callback).__name__}")
        start = self._enter(x, state, check_point=True)
        tracked = [getattr(part, "requires_grad", False) for part in self.manifold._flatten(x, "x")]
        end = run(
            self, lr_function, steps, grad_function, start, tracked, callback, progress, compile
        )
        return self._leave(end)

    def check(self, x: Point, state: State) -> None:
        """Raise `NonFiniteError` if a step was masked and not yet reported. Waits for the device.

        Call it after a loop of your own over `step` that ran on a GPU or in compiled code.
        """
        raise_pending(self, self._enter(x, state, check_point=False))

    def _enter(self, x: Point, state: State | None, check_point: bool) -> Iterate:
        xs = read_point(self.manifold, x, "x")
        if check_point:
            xs = admit(self.manifold, xs, "x")
        return Iterate(xs, new_state(self, xs) if state is None else read_state(self, xs, state))

    def _leave(self, now: Iterate) -> tuple[Point, State]:
        return self.manifold._unflatten(iter(now.xs)), dict(now.state)
