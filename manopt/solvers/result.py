"""How a solve ended, and the way there."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._html import table
from ..manifolds.base import Point


class Status(enum.IntEnum):
    """Why a problem ended."""

    CONVERGED = 0
    ROUNDING_FLOOR = 1
    MAX_ITERATIONS = 2
    MAX_TIME = 3
    STOPPED = 4
    NON_FINITE = 5
    STALLED = 6
    NO_DIGITS_LEFT = 7
    DIVERGING = 8
    INFEASIBLE = 9

    @property
    def success(self) -> bool:
        """Whether the problem ended at a minimum."""
        return self in (Status.CONVERGED, Status.ROUNDING_FLOOR)


def succeeded(codes: Tensor) -> Tensor:
    """`Status.success`, for a tensor of statuses."""
    return torch.stack([codes == status for status in Status if status.success]).any(0)


_MESSAGES = {
    Status.CONVERGED: "Converged within the tolerance.",
    Status.ROUNDING_FLOOR: "Converged as far as the rounding of this dtype allows.",
    Status.MAX_ITERATIONS: (
        "Reached max_iterations; raise it, or go on with x0=result.x. If a smooth method crawls "
        'along a kink, as of abs or max, use penalty= or method="nonsmooth".'
    ),
    Status.MAX_TIME: "Reached max_time; raise it, or go on with x0=result.x.",
    Status.STOPPED: "Stopped by the caller; go on with x0=result.x.",
    Status.NON_FINITE: "The cost or its gradient is not finite at the start; check data and x0.",
    Status.STALLED: (
        "No step lowers the cost, though the point is not shown to be a minimum. If the cost has "
        "kinks, give an L1 term as penalty=, a bound as inequality=, or for others, as of abs, "
        'max or dist, method="nonsmooth". Otherwise test the gradient with manopt.check_gradient; '
        "if it is right, the cost may be unbounded, random or in need of float64."
    ),
    Status.NO_DIGITS_LEFT: (
        "The cost has no digits left: its rounding hides what moving the point does to it. Take "
        "any large constant out of the cost, or use float64. If it has none, the point is on a "
        "plateau or running away to infinity; try another x0, or add a penalty."
    ),
    Status.DIVERGING: (
        "The cost has settled, but some variables run away to where the residuals no longer depend "
        "on them, as a landmark does whose rays do not meet. If that is expected, the others are "
        "good; else add a weak prior on them, or try another x0."
    ),
    Status.INFEASIBLE: (
        "No point was found that meets the constraints; x is where they are broken least. Look for "
        "ones that contradict each other or the manifold, and check the sign: an inequality is "
        "g(x) <= 0. If they are not convex, another x0 may find one."
    ),
}


class Evaluations(NamedTuple):
    """How often the cost, its gradient and a Hessian product were computed, each for a whole batch.

    Finite differences count as the calls that they make, too.
    """

    cost: int
    grad: int
    hessp: int


class Multipliers(NamedTuple):
    """λ and μ ≥ 0 in ∇f + Σ λ∇h + Σ μ∇g = 0, laid out as h(x) and g(x) are; or None."""

    equality: Any
    inequality: Any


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

    @classmethod
    def _of(
        cls, costs: Tensor, norms: Tensor, times: Any, dtype: torch.dtype, batch: tuple[int, ...]
    ) -> "History":
        """From tables with a row for each iterate and a column for each problem."""
        cost, norm = (a.to("cpu", dtype).reshape(len(a), *batch) for a in (costs, norms))
        return cls(cost, norm, torch.tensor(times, dtype=torch.float64, device="cpu"))

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, i: int) -> Entry:
        return Entry(self.cost[i], self.grad_norm[i], self.time[i])

    def __iter__(self) -> Iterator[Entry]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"History({len(self)} rows of cost, grad_norm and time)"

    def _repr_html_(self) -> str:
        ends = self[0], self[-1]
        rows = [
            ("", "start", f"after {len(self) - 1} iterations"),
            ("cost", *(_costs(entry.cost) for entry in ends)),
            ("grad_norm", *(_span(entry.grad_norm, ".2e") for entry in ends)),
            ("time", *(f"{entry.time.item():.3g} s" for entry in ends)),
        ]
        return table("History", rows)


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
    #: None in a result that was stored without them.
    evaluations: Evaluations | None = None
    #: With constraints: their multipliers, the most by which one is broken, and the largest of
    #: that, of `grad_norm`, which is then the Lagrangian's, and of |μg|.
    multipliers: Multipliers | None = None
    violation: Tensor | None = None
    kkt_residual: Tensor | None = None

    @property
    def success(self) -> Tensor:
        """Whether each problem converged."""
        return succeeded(torch.as_tensor(self.status, device=self.cost.device))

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

    def _summary(self) -> dict[str, str]:
        return {
            "status": self.status.name
            if isinstance(self.status, Status)
            else f"{int(self.success.sum())} of {self.cost.numel()} converged",
            "cost": _costs(self.cost),
            "grad_norm": _span(self.grad_norm, ".2e"),
            **({} if self.violation is None else {"violation": _span(self.violation, ".2e")}),
            "iterations": _span(self.iterations, "d"),
            "message": self.message,
        }

    def __repr__(self) -> str:
        rows = (f"  {name:<12}{text}" for name, text in self._summary().items())
        return "\n".join(["Result(", *(row.replace("\n", "\n" + " " * 14) for row in rows), ")"])

    def _repr_html_(self) -> str:
        return table("Result", self._summary().items())


def _costs(values: Tensor) -> str:
    return _span(values, ".12g" if values.dtype == torch.float64 else ".7g")


def _span(values: Tensor, form: str) -> str:
    known = values[values == values]
    ends = [format(end.item(), form) for end in known.aminmax()] if known.numel() else ["nan"]
    return " to ".join(dict.fromkeys(ends))
