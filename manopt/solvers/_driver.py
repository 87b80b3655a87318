"""The loop that every solver runs under."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._looping import is_true, progress_bar
from ..manifolds._inputs import integer, number
from ..manifolds.base import Point
from ..manifolds.product import unflatten
from ._objective import Sample
from .problem import Problem
from .result import Entry, Evaluations, History, Result, Status, succeeded
from .solver import Solver
from .stopping import State, Verdict

Callback = Callable[[int, Point, Entry], Any]


class Limits(NamedTuple):
    iterations: int
    #: Readings of `time.perf_counter`.
    began: float
    deadline: float

    @classmethod
    def read(cls, default: int, most: int | None, seconds: float | None, began: float) -> "Limits":
        deadline = math.inf if seconds is None else began + number("max_time", seconds)
        return cls(integer("max_iterations", default if most is None else most, 0), began, deadline)


class Ending(NamedTuple):
    """Rows and columns, and tables with a row for each iterate and a column for each problem."""

    x: Tensor
    status: Tensor
    iterations: Tensor
    costs: Tensor
    norms: Tensor
    times: list[float]
    notes: Tensor

    def or_better(self, other: "Ending") -> "Ending":
        """Each problem from the run that ended lower.

        It has succeeded only if neither run was cut short, since that one might have won.
        """
        better = (other.costs[-1] < self.costs[-1]).to(self.x.device).unsqueeze(-1)
        mine, theirs = (a.status == Status.INFEASIBLE for a in (self, other))
        better = better.where(mine == theirs, mine) & (other.status != Status.NON_FINITE)
        better |= self.status == Status.NON_FINITE
        won, lost = other.status.where(better, self.status), self.status.where(better, other.status)
        cut_short = (lost >= Status.MAX_ITERATIONS) & (lost <= Status.STOPPED)
        iterations = other.iterations.where(better, self.iterations)
        lengths = torch.where(better, len(other.times), len(self.times))
        rows = torch.arange(max(lengths.flatten().tolist(), default=1), device="cpu")
        costs, norms = (
            b[rows.clamp_max(len(b) - 1)].where(better.cpu().T, a[rows.clamp_max(len(a) - 1)])
            for a, b in ((self.costs, other.costs), (self.norms, other.norms))
        )
        return Ending(
            other.x.where(better, self.x),
            lost.where(cut_short & succeeded(won), won),
            iterations,
            costs,
            norms,
            max(self.times, other.times, key=len)[: len(rows)],
            other.notes.where(better, self.notes),
        )

    def result(self, problem: Problem) -> Result:
        space, calls = problem._space, problem._objective.functions.calls
        history = History._of(self.costs, self.norms, self.times, space.dtype, space.batch)
        last = history[-1]
        result = Result(
            unflatten(space.manifold, [part.clone() for part in space.split(self.x)]),
            last.cost.to(space.device, copy=True),
            last.grad_norm.to(space.device, copy=True),
            self.iterations.view(space.batch),
            self.status.view(space.batch) if space.batch else Status(int(self.status)),
            history,
            Evaluations(*(calls[name] for name in Evaluations._fields)),
        )
        return problem._completed(result, self.notes)


class Run:
    """One descent of a batch from one start. Its record stays on the device until it ends."""

    def __init__(self, solver: Solver, problem: Problem, first: Sample, limits: Limits) -> None:
        self.solver, self.problem, self.here, self.limits = solver, problem, first, limits
        self.rows: list[Tensor] = []
        self.times: list[float] = []
        self._note(problem.column(True))
        needs_gradient = solver.uses_gradient and solver.smooth
        finite = first.cost.isfinite() & (self.norm.isfinite() | (not needs_gradient))
        self.running = finite & (problem._space.most_dim > 0)
        # A problem that is still running when the result is asked for has been stopped.
        self.status = torch.where(self.running, Status.STOPPED, Status.CONVERGED)
        self.status = self.status.where(finite, Status.NON_FINITE)
        self.stopped = self.watched = False

    def solve(self, callback: Callback | None, progress: bool) -> None:
        solver, problem, self.watched = self.solver, self.problem, callback is not None
        if not self.running.any():
            return
        if solver.uses_gradient:
            problem._calibrate(self.here)
        state = solver.start(problem, self.here)
        state.record = solver.stopping.start(problem, self.here)
        with progress_bar(None, progress) as report:

            def take(sample: Sample, mask: Tensor) -> None:
                self.here = sample.where(mask, self.here)
                problem.iterations = problem.iterations + mask
                self._note(mask)
                report(1)
                if callback:
                    x, i = problem.to_point(self.here.x), len(self.times) - 2
                    self.stopped |= is_true(callback(i, x, self._entry()))

            while True:
                verdict = solver.judge(problem, state, self.running)
                late = time.perf_counter() >= self.limits.deadline
                if verdict.better is not None:
                    moved = self.running & (verdict.better.x != self.here.x).any(-1, keepdim=True)
                    if (moved := moved & ~self._at_limit(late)).any():
                        take(verdict.better, moved)
                active = self._apply(verdict, late)
                # The host reads nothing here, unless some problem may have ended.
                stepping = True
                if verdict.ended is not None or self._near_limit(late):
                    running, stepping = torch.stack([self.running.any(), active.any()]).tolist()
                    if not running:
                        return
                if verdict.better is not None:
                    record, state = state.record, solver.start(problem, self.here)
                    state.record = record
                if stepping:
                    state = self._step(state, active)
                    take(state.here, active)
                    state.here = self.here

    def _step(self, state: State, active: Tensor) -> State:
        new = self.solver.step(self.problem, state, active)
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
        # A step to where the cost is not finite is no step.
        new.here = new.here.where(new.here.cost.isfinite(), self.here)
        new.record = state.record
        return new

    def _at_limit(self, late: bool) -> Tensor:
        return (self.problem.iterations >= self.limits.iterations) | (late or self.stopped)

    def _near_limit(self, late: bool) -> bool:
        return late or self.stopped or len(self.times) > self.limits.iterations

    def _apply(self, verdict: Verdict, late: bool) -> Tensor:
        """End problems by the verdict and by the limits; returns those that are to step."""
        if verdict.ended is not None:
            self._end(verdict.ended, verdict.status)
        active = self.running if verdict.waiting is None else self.running & ~verdict.waiting
        active = active.where(active.any(), self.running)  # Not all can wait for the others.
        if self._near_limit(late):
            counted = self.problem.iterations >= self.limits.iterations
            reason = torch.where(counted, Status.MAX_ITERATIONS, Status.MAX_TIME)
            self._end(active & self._at_limit(late), Status.STOPPED if self.stopped else reason)
        return active & self.running

    def _end(self, mask: Tensor, status: Status | Tensor) -> None:
        if mask.shape != self.running.shape:
            raise ValueError(
                f"a verdict's flags must be columns of shape {tuple(self.running.shape)}, "
                f"got {tuple(mask.shape)}"
            )
        status, here = torch.where(mask, status, self.status), self.here
        # A point whose square overflows has only run out of numbers, down an unbounded cost.
        overflows = (
            here.x.square().sum(-1, keepdim=True).isinf() | (16 * here.cost.to(here.x)).isinf()
        )
        status = status.where(~(succeeded(status) & overflows), Status.STALLED)
        self.status = status.where(self.running, self.status)
        self.running = self.running & ~mask

    def _note(self, mask: Tensor) -> None:
        here, problem = self.here, self.problem
        known = self.solver.uses_gradient
        self.norm = problem.norm(here.x, here.grad) if known else problem.column(torch.nan)
        self.rows.append(torch.cat([here.cost, self.norm, mask], -1))
        self.times.append(time.perf_counter() - self.limits.began)

    def _entry(self) -> Entry:
        space = self.problem._space
        cost, norm = (
            a.to(space.dtype, copy=True).view(space.batch) for a in (self.here.cost, self.norm)
        )
        return Entry(cost, norm, torch.tensor(self.times[-1], dtype=torch.float64, device="cpu"))

    def ending(self) -> Ending:
        """The rows that a problem sat out are dropped, unless a callback has seen them."""
        costs, norms, stepped = torch.stack(self.rows).cpu().unbind(-1)
        iterations, notes = self.problem.iterations.long(), self.problem._notes()
        if self.watched:
            return Ending(self.here.x, self.status, iterations, costs, norms, self.times, notes)
        counts = stepped.long().cumsum(0).T.contiguous() - 1
        last = counts[:, -1:]
        wanted = torch.arange(max(last.flatten().tolist(), default=0) + 1, device="cpu")
        rows = torch.searchsorted(counts, wanted.minimum(last)).T
        times = [self.times[i] for i in rows.amax(1).tolist()] if len(last) else self.times[:1]
        costs, norms = costs.gather(0, rows), norms.gather(0, rows)
        return Ending(self.here.x, self.status, iterations, costs, norms, times, notes)


def descend(run: Run, best: Ending | None, callback: Callback | None, progress: bool) -> Ending:
    """Solve `run`, and merge it into the best so far."""

    def merged() -> Ending:
        return run.ending() if best is None else best.or_better(run.ending())

    try:
        run.solve(callback, progress)
    except BaseException as error:
        result = merged().result(run.problem)
        with contextlib.suppress(AttributeError):
            error.x, error.result = result.x, result  # type: ignore[attr-defined]
        raise
    return merged()
