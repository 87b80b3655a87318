"""How a solve ended, and the way there."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..manifolds.base import Point


class Status(enum.IntEnum):
    """Why a problem ended. The first two are successes."""

    CONVERGED = 0
    ROUNDING_FLOOR = 1
    MAX_ITERATIONS = 2
    MAX_TIME = 3
    STOPPED = 4
    NON_FINITE = 5
    STALLED = 6


_MESSAGES = {
    Status.CONVERGED: "Converged within the tolerance.",
    Status.ROUNDING_FLOOR: "Converged as far as the rounding of this dtype allows.",
    Status.MAX_ITERATIONS: "Reached max_iterations; raise it, or go on with x0=result.x.",
    Status.MAX_TIME: "Reached max_time; raise it, or go on with x0=result.x.",
    Status.STOPPED: "Stopped by the caller; go on with x0=result.x.",
    Status.NON_FINITE: "The cost or its gradient is not finite at the start; check data and x0.",
    Status.STALLED: (
        "No step lowers the cost, though the gradient is not small. Test the gradient with "
        "manopt.check_gradient. If it is right, the cost may be unbounded, random, not smooth "
        '(try method="nelder-mead") or in need of float64.'
    ),
}


class Entry(NamedTuple):
    """The batch after an iteration, and the seconds since the start."""

    cost: Tensor
    grad_norm: Tensor
    time: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """CPU tensors with one row for the start and one for each iteration.

    A problem that has ended repeats its last row. `history[i]` gives the row `i` of all three.
    """

    cost: Tensor
    grad_norm: Tensor
    time: Tensor

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, i: int) -> Entry:
        return Entry(self.cost[i], self.grad_norm[i], self.time[i])

    def __iter__(self) -> Iterator[Entry]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"History({len(self)} rows of cost, grad_norm and time)"


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """`cost`, `grad_norm`, `iterations`, `status` and `success` have the shape of the batch.

    `status` is a `Status` for one problem, and for a batch a tensor of their values. `grad_norm` is
    the Riemannian norm, and NaN for a method that uses no gradient.
    """

    x: Point
    cost: Tensor
    grad_norm: Tensor
    iterations: Tensor
    status: Status | Tensor
    history: History

    @property
    def success(self) -> Tensor:
        """Whether each problem converged."""
        return torch.as_tensor(self.status, device=self.cost.device) <= Status.ROUNDING_FLOOR

    @property
    def message(self) -> str:
        """How it ended, and what to do next; for a batch, a line for each way that occurred."""
        if isinstance(self.status, Status):
            return _MESSAGES[self.status]
        kinds, counts = (a.tolist() for a in self.status.unique(return_counts=True))
        total = self.status.numel()
        lines = [
            f"{n} of {total}: {_MESSAGES[Status(k)]}" for k, n in zip(kinds, counts, strict=True)
        ]
        return "\n".join(lines) or "The batch is empty."

    def __repr__(self) -> str:
        rows = {
            "status": self.status.name
            if isinstance(self.status, Status)
            else f"{int(self.success.sum())} of {self.cost.numel()} converged",
            "cost": _span(self.cost, ".12g" if self.cost.dtype == torch.float64 else ".7g"),
            "grad_norm": _span(self.grad_norm, ".2e"),
            "iterations": _span(self.iterations, "d"),
            "message": self.message.replace("\n", "\n" + " " * 14),
        }
        return "\n".join(["Result(", *(f"  {name:<12}{text}" for name, text in rows.items()), ")"])


def _span(values: Tensor, form: str) -> str:
    known = values[values == values]
    ends = [format(end.item(), form) for end in known.aminmax()] if known.numel() else ["nan"]
    return " to ".join(dict.fromkeys(ends))
