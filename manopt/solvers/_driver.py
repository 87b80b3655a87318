"""The loop that every method runs under."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._looping import is_true, progress_bar
from ..manifolds.base import Point
from ._method import RUNNING, Method
from ._space import Numbers, Space
from .result import Entry, History, Result, Status


class Limits(NamedTuple):
    iterations: int
    #: Readings of `time.perf_counter`.
    began: float
    deadline: float


class Run:
    """One descent of a batch from one start."""

    def __init__(self, method: Method, began: float) -> None:
        self.method, self.space, self.began = method, method.space, began
        finite = np.isfinite(method.now.cost) & (
            np.isfinite(method.grad_norm) | (not method.uses_gradient)
        )
        self.status = np.where(finite, RUNNING, Status.NON_FINITE)
        self.iterations = np.zeros(self.space.count, np.int64)
        self.x: Tensor = method.now.x
        self.costs: list[Numbers] = []
        self.norms: list[Numbers] = []
        self.times: list[float] = []
        self._note()

    def solve(
        self, limits: Limits, callback: Callable[[int, Point, Entry], Any] | None, progress: bool
    ) -> None:
        method, stopped = self.method, False
        with progress_bar(None, progress) as report:
            while (active := self.status == RUNNING).any():
                self.status = np.where(active, self._verdict(active), self.status)
                active, done = self.status == RUNNING, len(self.times) - 1
                if stopped:
                    self.status[active] = Status.STOPPED
                elif done >= limits.iterations:
                    self.status[active] = Status.MAX_ITERATIONS
                elif time.perf_counter() >= limits.deadline:
                    self.status[active] = Status.MAX_TIME
                elif active.any() and (callback or not self._cruise(limits, report)):
                    method.step(active)
                    self.iterations += active
                    self._note()
                    report(1)
                    if callback:
                        stopped = is_true(callback(done, self.space.point(self.x), self._entry()))

    def _cruise(self, limits: Limits, report: Callable[[int], Any]) -> bool:
        """Whether the method took any iterations on its own."""
        scale, before = self.method.objective.scale, len(self.times)
        try:
            with contextlib.closing(self.method.cruise()) as iterations:
                for cost, norm in iterations:
                    now = self._record(cost / scale, norm / scale)
                    report(1)
                    if len(self.times) > limits.iterations or now >= limits.deadline:
                        break
        finally:
            self.x = self.method.now.x
            self.iterations += len(self.times) - before
        return len(self.times) > before

    def adopt_better(self, other: "Run") -> None:
        """Take each problem from `other` if it ended lower there.

        It has succeeded only if neither run was cut short, since that one might have won.
        """
        better = (other.costs[-1] < self.costs[-1]) | (self.status == Status.NON_FINITE)
        won, lost = np.where(better, (other.status, self.status), (self.status, other.status))
        cut_short = np.isin(lost, (Status.MAX_ITERATIONS, Status.MAX_TIME, Status.STOPPED, RUNNING))
        self.status = np.where(cut_short & (won <= Status.ROUNDING_FLOOR), lost, won)
        self.iterations = np.where(better, other.iterations, self.iterations)
        self.x = self.space.where(better, other.x, self.x)
        rows = range(self.iterations.max(initial=0) + 1)
        for name in ("costs", "norms"):
            ours, theirs = getattr(self, name), getattr(other, name)
            setattr(self, name, [np.where(better, _row(theirs, i), _row(ours, i)) for i in rows])
        self.times = max(self.times, other.times, key=len)[: len(rows)]

    def result(self) -> Result:
        space = self.space
        codes = np.where(self.status == RUNNING, Status.STOPPED, self.status)
        status = _shaped(space, codes, torch.int64) if space.batch else Status(codes.item())
        costs, norms = np.stack(self.costs), np.stack(self.norms)
        history = History._of(costs, norms, self.times, space.dtype, space.batch)
        x = space.manifold._unflatten(part.clone() for part in space.split(self.x))
        entry = self._entry()
        return Result(
            x,
            entry.cost,
            entry.grad_norm,
            _shaped(space, self.iterations, torch.int64),
            status,
            history,
        )

    def _verdict(self, active: Numbers) -> Numbers:
        verdicts = self.method.verdict(active)
        success = (verdicts != RUNNING) & (verdicts <= Status.ROUNDING_FLOOR)
        if not success.any():
            return verdicts
        # A point whose square overflows has only run out of numbers, down an unbounded cost.
        x = self.method.now.x
        return np.where(success & ~np.isfinite(self.space.dot(x, x)), Status.STALLED, verdicts)

    def _note(self) -> None:
        method, scale = self.method, self.method.objective.scale
        self.x = method.now.x
        self._record(method.now.cost / scale, method.grad_norm / scale)

    def _record(self, cost: Numbers, norm: Numbers) -> float:
        now = time.perf_counter()
        self.costs.append(cost)
        self.norms.append(norm)
        self.times.append(now - self.began)
        return now

    def _entry(self) -> Entry:
        cost, norm = (
            _shaped(self.space, rows[-1], self.space.dtype) for rows in (self.costs, self.norms)
        )
        return Entry(cost, norm, torch.tensor(self.times[-1], dtype=torch.float64, device="cpu"))


def _shaped(space: Space, values: Numbers, dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=space.device).view(space.batch)


def _row(rows: list[Numbers], i: int) -> Numbers:
    return rows[min(i, len(rows) - 1)]
