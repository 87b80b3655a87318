"""How a run ended, before it is shaped into a result."""

import time
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..manifolds.product import unflatten
from ._arrays import Array, on_device
from .problem import Problem
from .result import Cause, Evaluations, History, Result, Status, is_success


class Ending(NamedTuple):
    """Rows and columns, and tables with a row for each iterate and a column for each problem."""

    x: Tensor
    status: Array
    iterations: Array
    error: Array
    cause: Array
    costs: Array
    norms: Array
    times: list[float]
    notes: Tensor

    def failed(self, mask: Array, status: Status, cause: Cause) -> "Ending":
        """The problems in `mask` have failed after all."""
        return self._replace(
            status=np.where(mask, status, self.status),
            error=np.where(mask, np.inf, self.error),
            cause=np.where(mask, cause, self.cause),
        )

    def or_better(self, other: "Ending") -> "Ending":
        """Each problem from the run that ended lower, with a note if the other was cut short."""
        mine, theirs = (a.status == Status.INFEASIBLE for a in (self, other))
        better = np.where(mine == theirs, (other.costs[-1] < self.costs[-1])[:, None], mine)
        better = (better & (other.status != Status.NON_FINITE)) | (self.status == Status.NON_FINITE)
        status, iterations, error, cause = (
            np.where(better, b, a) for a, b in zip(self[1:5], other[1:5], strict=True)
        )
        lost = np.where(better, self.status, other.status)
        limited = (lost == Status.MAX_ITERATIONS) | (lost == Status.MAX_TIME)
        rows = np.arange(np.where(better, len(other.times), len(self.times)).max(initial=1))
        costs, norms = (
            np.where(better.T, b[rows.clip(max=len(b) - 1)], a[rows.clip(max=len(a) - 1)])
            for a, b in ((self.costs, other.costs), (self.norms, other.norms))
        )
        chosen = on_device(better, self.x.device)
        return Ending(
            other.x.where(chosen, self.x),
            np.where((lost == Status.STOPPED) & is_success(status), lost, status),
            iterations,
            error,
            np.where(limited & is_success(status), Cause.UNSEARCHED, cause),
            costs,
            norms,
            max(self.times, other.times, key=len)[: len(rows)],
            other.notes.where(chosen, self.notes),
        )

    def result(self, problem: Problem, method: str, began: float) -> Result:
        space, calls = problem.space, problem.objective.functions.calls
        costs, norms = (torch.from_numpy(a.copy()) for a in (self.costs, self.norms))
        history = History._of(costs, norms, self.times, space.dtype, space.batch)

        def shaped(column: Array) -> Tensor:
            return on_device(column.reshape(space.batch), space.device)

        result = Result(
            unflatten(space.manifold, [part.clone() for part in space.split(self.x)]),
            shaped(self.costs[-1]).to(space.dtype),
            shaped(self.norms[-1]).to(space.dtype),
            shaped(self.iterations),
            shaped(self.status) if space.batch else Status(self.status.item()),
            history,
            Evaluations(*(calls[name] for name in Evaluations._fields)),
            error=shaped(self.error).to(space.dtype),
            method=method,
            time=time.perf_counter() - began,
            _causes=tuple(self.cause.ravel().tolist()) if self.cause.any() else (),
        )
        return problem.completed(result, self.notes)
