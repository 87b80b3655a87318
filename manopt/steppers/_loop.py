"""The loop of `many_steps`."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch

from .._gradient import unnoted
from .._looping import is_true, progress_bar
from ..manifolds._host import can_look
from ..manifolds._motion import Scalar
from ..manifolds.base import Point
from ._compiled import Compiled, is_call_bound
from ._native import NativeRun
from ._point import Iterate
from ._problem import Problem
from ._rule import State

# The most steps between two looks at an accelerator.
_LOOK_EVERY = 256
# Fused runs grow until they take this many seconds, so that Ctrl-C and the bar stay responsive.
_RUN_SECONDS = 0.1
# The steps that a kernel takes between two updates of the bar.
_BAR_EVERY = 8


def run(
    problem: Problem,
    steps: range,
    start: Iterate,
    callback: Callable[[int, Point, State], Any] | None,
    progress: bool,
    compile: bool,
) -> Iterate:
    """Take the steps; an exception leaves with the last good point and state attached.

    No tensor of the iterate is shared with the caller or the caller's functions until the run ends.
    """
    whole, start = problem.whole, start.copy()
    whole.raise_pending(start)
    loop = _Loop(problem, start, steps)
    try:
        with progress_bar(len(steps), progress) as report:
            native = None if problem.differentiable else NativeRun.of(whole, start)
            # Compiling beats a kernel only where autograd's own overhead is most of the step.
            pays = native is None or (callback is None and is_call_bound(problem, start))
            if compile and steps and pays:
                loop.compiled = Compiled(problem, start)
                # A callback may change what the next gradient or rate is, so nothing runs ahead.
                if callback is None:
                    loop.run_fused(loop.compiled, report)
            else:
                problem.grad_function = unnoted(problem.grad_function)
                if native and callback is None:
                    loop.run_native(native, report, _BAR_EVERY if progress else len(steps))
            loop.run_singly(callback, report)
        whole.raise_pending(loop.now)
    except BaseException as error:
        xs, state = loop.now
        state = {**state, "pending": torch.zeros_like(state["pending"])}
        with contextlib.suppress(AttributeError):
            error.x, error.state = whole.result(Iterate(xs, state))  # type: ignore[attr-defined]
        raise
    return loop.now


class _Loop:
    def __init__(self, problem: Problem, start: Iterate, steps: range) -> None:
        self.problem, self.whole = problem, problem.whole
        # Point and state change in one assignment, so that Ctrl-C cannot come between them.
        self.now = start
        self.i, self.stop = steps.start, steps.stop
        self.look = can_look(start.xs[0])
        self.compiled: Compiled | None = None
        self.rates_ahead: list[Scalar] = []

    def run_singly(
        self, callback: Callable[[int, Point, State], Any] | None, report: Callable[[int], Any]
    ) -> None:
        while self.i < self.stop:
            self._step(self.compiled)
            report(1)
            if callback and is_true(callback(self.i - 1, *self.whole.result(self.now.copy()))):
                return
            if self.i % _LOOK_EVERY == 0:
                self.whole.raise_pending(self.now)

    def run_native(self, run: NativeRun | None, report: Callable[[int], Any], most: int) -> None:
        """Take steps by a kernel. One that it leaves goes the ordinary way."""
        problem = self.problem
        gradient = problem.grad_function if problem.tracked is None else lambda x: problem.call([x])
        while run and self.i < self.stop:
            before = run.taken
            try:
                left = run.advance(gradient, problem.rate, range(self.i, self.stop)[:most])
            finally:
                self.now = run.now()
            self.i += run.taken - before
            report(run.taken - before)
            if left:
                self.now = self.whole.take(left[1], self.now, problem.read(self.now.xs, left[0]))
                self.i += 1
                report(1)
                run = NativeRun(run.kernels, self.now)

    def run_fused(self, compiled: Compiled, report: Callable[[int], Any]) -> None:
        """Take steps in fused runs for as long as `compiled` can.

        A run stops short at a step that is long or not finite, which the ordinary step then takes
        or reports. The gradient function is pure, so it does not notice being asked twice.
        """
        while self.i < self.stop and compiled.can_fuse():
            rates = self.rates_ahead
            wanted = min(compiled.window, self.stop - self.i)
            rates.extend(map(self.problem.rate, range(self.i + len(rates), self.i + wanted)))
            began = time.perf_counter()
            self.now, taken = compiled.fused_steps(self.now, rates[:wanted])
            self.i += taken
            del rates[:taken]
            report(taken)
            seconds = max(time.perf_counter() - began, 1e-6)
            compiled.window = max(8, min(4 * compiled.window, int(taken * _RUN_SECONDS / seconds)))
            if taken < wanted:
                self._step(None)
                self.whole.raise_pending(self.now)
                report(1)
                compiled.window = 4

    def _step(self, compiled: Compiled | None) -> None:
        now = self.now
        grads = self.problem.gradients(now.xs)
        lr = self.rates_ahead.pop(0) if self.rates_ahead else self.problem.rate(self.i)
        new = compiled.single_step(lr, now, grads) if compiled else None
        if new is None:
            # After a masked step all others are too, so the error finds the last good point.
            new = self.problem.take(lr, now, grads, self.look or now.state["pending"] == 0)
        self.now = new
        self.i += 1
