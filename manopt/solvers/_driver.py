"""The loop that every solver runs under.

A method proposes steps, and a stopping rule measures. The driver owns all else: the limits,
`gtol`, overflow, stagnation, who waits, and the Newton steps that a rule asks for.
"""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._looping import is_true, progress_bar
from ..manifolds._inputs import integer, number
from ..manifolds.base import Point
from ._arrays import Array, between, every, on_host, some
from ._ending import Ending
from .problem import Problem
from .result import Cause, Entry, Result, Status, is_success
from .sample import Sample
from .solver import Solver
from .stopping import Polish, State, Verdict, flags

Callback = Callable[[int, Point, Entry], Any]
# A cost within this factor of the largest number has only run out of numbers.
_HEADROOM = 16


class Limits(NamedTuple):
    iterations: int
    #: Readings of `time.perf_counter`.
    began: float
    deadline: float

    @classmethod
    def read(cls, default: int, most: int | None, seconds: float | None, began: float) -> "Limits":
        deadline = math.inf if seconds is None else began + number("max_time", seconds)
        return cls(integer("max_iterations", default if most is None else most, 0), began, deadline)


class Run:
    """One descent of a batch from one start; of the problems in `mask`, if that is given."""

    def __init__(
        self,
        solver: Solver,
        problem: Problem,
        first: Sample,
        limits: Limits,
        mask: Array | bool = True,
    ) -> None:
        self.solver, self.problem, self.here, self.limits = solver, problem, first, limits
        self.progress, reading = problem.begin(first), problem.read(first)
        self.steady = solver.uses_gradient and solver.smooth
        finite = np.isfinite(reading.cost) & (np.isfinite(reading.norm) | (not self.steady))
        self.running: Array = finite & (problem.space.most_dim > 0) & mask
        self.progress.running, self.progress.hybrid = self.running, solver.hybrid
        # A problem that is still running when the result is asked for has been stopped.
        self.status: Array = np.where(self.running, Status.STOPPED, Status.CONVERGED)
        self.status[~finite] = Status.NON_FINITE
        self.error: Array = np.where(finite & ~self.running, 0, np.inf)
        self.cause: Array = np.zeros_like(self.status)
        self.masks, self.times = [np.ones_like(finite)], [time.perf_counter() - limits.began]
        self.stopped = self._filled = False
        self.callback: Callback | None = None
        self._report: Callable[[int], Any] = int
        self._columns: dict[bytes, Tensor] = {}

    def solve(self, callback: Callback | None = None, progress: bool = False) -> None:
        solver, problem, self.callback = self.solver, self.problem, callback
        if not some(self.running):
            return
        if solver.uses_gradient:
            problem.calibrate(self.here)
        state, outdated = solver.start(problem, self.here), False
        state.record = solver.stopping.start(problem, self.here)
        with progress_bar(None, progress) as self._report:
            while self._goes_on():
                verdict = solver.judge(problem, state, self._column(self.running))
                improved = verdict.better is not None and self._accept(verdict.better)
                active = self._apply(verdict, improved or verdict.polish is not None)
                if verdict.polish is not None:
                    self._polish(verdict.polish)
                if improved or verdict.polish is not None:
                    state.here, state.ready, outdated = self.here, None, True
                outdated |= verdict.better is not None
                if verdict.polish is not None or not some(active):
                    continue
                if outdated:
                    record, state = state.record, solver.start(problem, self.here)
                    state.record, outdated = record, False
                state = self._step(state, active)

    def _goes_on(self) -> bool:
        if self.problem.gtol is not None:
            self._end(self.problem.within_gtol(self.here), Status.CONVERGED, np.nan)
        return some(self.running)

    def _column(self, mask: Array) -> Tensor:
        """The flags on the device. They seldom change, so the latest are kept."""
        if every(mask):
            return self.problem.everywhere
        if (key := mask.tobytes()) not in self._columns:
            self._columns = {key: self.problem.column(mask)}
        return self._columns[key]

    def _at_limit(self) -> Array | None:
        """The problems that may take no further iteration; None if there is none."""
        if self.stopped or self.problem.out_of_time():
            return self.running
        if len(self.times) > self.limits.iterations:
            counted: Array = self.progress.iterations >= self.limits.iterations
            return counted
        return None

    def _accept(self, better: Sample) -> bool:
        differs = (better.x != self.here.x).any(-1, keepdim=True)
        moved, spent = (
            self.running & (self.problem.measure(better, differs)[0] > 0),
            self._at_limit(),
        )
        if some(moved := moved if spent is None else moved & ~spent):
            self._take(better, moved)
        self.progress.restarted(moved)
        return some(moved)

    def _apply(self, verdict: Verdict, moves: bool) -> Array:
        """End problems by the verdict, by stagnation and by the limits; returns those to step."""
        problem = self.problem
        if verdict.ended is not None:
            ended = flags(problem, verdict.ended)
            self._end(ended, *map(on_host, (verdict.status, verdict.error, verdict.cause)))
        active = self.running
        if verdict.waiting is not None:
            active = active & ~flags(problem, verdict.waiting)
            if not (moves or some(active)):  # All can wait only if the verdict `moves` some.
                active = self.running
        if not self.steady:  # Such a method may go on searching, and never stall.
            self._end(active & self._overflows(), Status.STALLED)
        if some(self.progress.stuck):
            self._end(active & self.progress.stuck, Status.STALLED)
        if (spent := self._at_limit()) is not None:
            counted = self.progress.iterations >= self.limits.iterations
            reason = np.where(counted, Status.MAX_ITERATIONS, Status.MAX_TIME)
            self._end(active & spent, Status.STOPPED if self.stopped else reason, verdict.error)
        return active if active is self.running else active & self.running

    def _end(self, mask: Array, status: Any, error: Any = np.inf, cause: Any = Cause.NONE) -> None:
        if not some(mask := mask & self.running):
            return
        overflows = self._overflows() & (is_success(status) | (status >= Status.STALLED))
        unknown = np.isnan(error) & ~is_success(status)
        self.status = np.where(mask, np.where(overflows, Status.STALLED, status), self.status)
        self.cause = np.where(mask, np.where(overflows, Cause.UNBOUNDED, cause), self.cause)
        self.error = np.where(mask, np.where(overflows | unknown, np.inf, error), self.error)
        self.running = self.progress.running = self.running & ~mask

    def _overflows(self) -> Array:
        now, most = self.progress.readings[-1], torch.finfo(self.problem.space.dtype).max
        flags: Array = (now.size**2 > most) | (_HEADROOM * np.abs(now.cost) > most)
        return flags

    def _polish(self, polish: Polish) -> None:
        if not some(mask := polish.mask & self.running):
            return
        problem, noise = self.problem, self.problem.host_noise(self.here)
        sample, taken = self.solver.polish(problem, self.here, polish._replace(mask=mask))
        if some(moved := mask & (taken > 0)):
            self._take(sample, moved)
        self.progress.polished(mask, taken, polish.gain, noise, polish.real)

    def _step(self, state: State, active: Array) -> State:
        problem, before = self.problem, self.progress.readings[-1]
        if self._filled:
            state.exhausted = None
        new = self.solver.step(problem, state, self._column(active))
        self._require_state(new)
        given = new.exhausted
        if isinstance(given, Tensor):
            given = problem.measure(new.here, given.expand(problem.count, 1))[0] > 0
        # A step to where the cost is not finite is no step.
        if not between(-math.inf, cost := problem.read(new.here).cost, math.inf):
            new.here = new.here.where(np.isfinite(cost), self.here)
        self._take(new.here, active)
        exhausted = self.progress.readings[-1].same(before) & active if given is None else given
        self.progress.stepped(active, exhausted, self.steady)
        self._filled = new.exhausted is None
        if not isinstance(new.exhausted, Tensor):
            new.exhausted = problem.column(exhausted) if some(exhausted) else problem.nowhere
        new.here, new.record = self.here, state.record
        return new

    def _require_state(self, new: Any) -> None:
        if not (isinstance(new, State) and isinstance(new.here, Sample)):
            raise TypeError(
                f"{type(self.solver).__name__}.step must return a State that holds a Sample, "
                f"got {type(getattr(new, 'here', new)).__name__}"
            )
        if new.here.x.shape != self.here.x.shape or new.here.x.dtype != self.here.x.dtype:
            raise ValueError(
                f"{type(self.solver).__name__}.step must keep points as {self.here.x.dtype} rows "
                f"of shape {tuple(self.here.x.shape)}, as problem.retract does; "
                f"got {new.here.x.dtype} and {tuple(new.here.x.shape)}"
            )

    def _take(self, sample: Sample, mask: Array) -> None:
        """One iteration of the problems in `mask`."""
        problem, here = self.problem, sample.where(mask, self.here)
        reading, seconds = problem.read(here), time.perf_counter() - self.limits.began
        self.progress.moved(reading, mask)
        if len(self.times).bit_count() == 1:
            problem.variables.visit(here.x)
        self.masks.append(mask)
        self.times.append(seconds)
        self.here = here
        self._report(1)
        if self.callback:
            space, i = problem.space, len(self.times) - 2
            cost, norm = (problem.column(a).to(space.dtype).view(space.batch) for a in reading[:2])
            entry = Entry(cost, norm, torch.tensor(seconds, dtype=torch.float64, device="cpu"))
            call = problem.objective.functions.call
            self.stopped |= is_true(call(self.callback, i, problem.to_point(here.x), entry))

    def estimate_errors(self) -> None:
        """For the successes that came with no estimate, as by `gtol`."""
        if some(wanted := np.isnan(self.error)):
            found = self.solver.error(self.problem, self.here, wanted)
            self.error = np.where(wanted, found, self.error)

    def ending(self) -> Ending:
        """The rows that a problem sat out are dropped, unless a callback has seen them."""
        times, readings = self.times, self.progress.readings[: len(self.times)]
        costs, norms = (np.hstack([reading[i] for reading in readings]).T for i in (0, 1))
        stepped = np.hstack(self.masks[: len(times)]).T
        counts = stepped.cumsum(0) - 1
        if not (self.callback or every(stepped)):
            rows = np.zeros((counts.max() + 1, len(self.status)), np.int64)
            rows[counts[stepped], stepped.nonzero()[1]] = stepped.nonzero()[0]
            rows = np.maximum.accumulate(rows)
            times = [times[i] for i in rows.max(1)]
            costs, norms = (np.take_along_axis(a, rows, 0) for a in (costs, norms))
        error = np.where(np.isnan(self.error), np.inf, self.error)
        columns = self.status, counts[-1:].T, error, self.cause
        return Ending(self.here.x, *columns, costs, norms, times, self.problem.notes())

    def result(self, ending: Ending) -> Result:
        return ending.result(self.problem, self.solver.name, self.limits.began)


def descend(run: Run, best: Ending | None, callback: Callback | None, progress: bool) -> Ending:
    """Solve `run`, and merge it into the best so far."""

    def merged() -> Ending:
        return run.ending() if best is None else best.or_better(run.ending())

    try:
        run.solve(callback, progress)
        run.estimate_errors()
    except BaseException as error:
        result = run.result(merged())
        with contextlib.suppress(AttributeError):
            error.x, error.result = result.x, result  # type: ignore[attr-defined]
        raise
    return merged()
