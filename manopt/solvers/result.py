"""How a solve ended, and the way there."""

import enum
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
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

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.value if spec.endswith("d") else self.name, spec)


class Cause(enum.IntEnum):
    """What was found out beyond the status. It chooses the message."""

    NONE = 0
    GRADIENT = 1
    RANDOM = 2
    KINK = 3
    UNBOUNDED = 4
    PLATEAU = 5
    ROTATED = 6
    UNSEARCHED = 7
    CONDITIONING = 8
    BOUNDARY = 9
    LEVEL = 10


def is_success(codes: Any) -> Any:
    """`Status.success`, for a tensor or an array of statuses."""
    return (codes == Status.CONVERGED.value) | (codes == Status.ROUNDING_FLOOR.value)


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
        "The cost has settled, but some variables run away to a plateau where it no longer depends "
        "on them. So do the coefficients of separable classes or of nearly collinear columns, and "
        "a landmark whose rays do not meet. If that is expected, the others are good; else add a "
        "weak prior on them, or try another x0."
    ),
    Status.INFEASIBLE: (
        "No point was found that meets the constraints; x is where they are broken least. Look for "
        "ones that contradict each other or the manifold, and check the sign: an inequality is "
        "g(x) <= 0. If they are not convex, another x0 may find one."
    ),
}
_CAUSES = {
    Cause.GRADIENT: (
        "The gradient is not the derivative of the cost. Look for a term that grad= leaves out, or "
        "for .detach(), .item() or rounding in the cost; manopt.check_gradient shows the gap."
    ),
    Cause.RANDOM: (
        "The cost is random: two calls at one point differ. Draw its random numbers once, outside "
        "it, put modules in eval() mode, or use a stepper such as manopt.Adam."
    ),
    Cause.KINK: (
        "The gradient jumps at this point, so the cost has a kink. Give an L1 term as penalty=, a "
        'bound as inequality=, or for other kinks, as of abs, max or dist, method="nonsmooth".'
    ),
    Cause.UNBOUNDED: (
        "The cost or the point has grown to the end of the dtype's range, so the cost is probably "
        "unbounded below; check its sign, or add a penalty."
    ),
    Cause.PLATEAU: (
        "The point is on a plateau, where the cost has no digits left for some variables; start "
        "nearer to the answer, at the scale of the data."
    ),
    Cause.ROTATED: (
        "The cost must have one value for all the tensors that stand for a point, but it changes "
        "when their columns are rotated, so the result is no minimum. Remove that from the cost, "
        "or use a manifold in which every column counts, such as Stiefel."
    ),
    Cause.UNSEARCHED: (
        "Converged in one connected component. A limit ended the search of another at a higher "
        "cost, and a lower minimum may lie there; raise the limit to find out."
    ),
    Cause.CONDITIONING: (
        "Rounding in the gradient leaves the point too few digits: it may be result.error from the "
        "minimum, or more. Centre and rescale the data, or start nearer; in float32, use float64."
    ),
    Cause.LEVEL: (
        "Converged to one of many points, since the cost is constant to rounding along some "
        "directions. If it has no such symmetry, this is a plateau; try another x0, or float64."
    ),
    Cause.BOUNDARY: (
        "The point is so close to the manifold's boundary, as a nearly singular matrix is, that it "
        "can hardly move. If the minimum lies there, use a manifold of lower rank, such as "
        "PSDFixedRank, or bounds by inequality=; else start further from it, or rescale."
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
    """`cost`, `error`, `grad_norm`, `iterations`, `status` and `success` have the batch's shape.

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
    #: The estimated distance in the metric from `x` to the nearest local minimiser, or inf.
    error: Tensor | None = field(default=None, kw_only=True)
    #: The name of the method, and the seconds that the solve took. All three are None in a result
    #: that was stored without them.
    method: str | None = field(default=None, kw_only=True)
    time: float | None = field(default=None, kw_only=True)
    #: A `Cause` for each problem, unless none has one.
    _causes: tuple[int, ...] = field(default=(), kw_only=True)

    @property
    def success(self) -> Tensor:
        """Whether each problem converged."""
        flags: Tensor = is_success(torch.as_tensor(self.status, device=self.cost.device))
        return flags

    @property
    def message(self) -> str:
        """How it ended, and what to do next; for a batch, a line for each way that occurred."""
        codes = np.ravel(self.status if isinstance(self.status, Status) else self.status.cpu())
        ways = Counter(zip(codes.tolist(), self._causes or [0] * len(codes), strict=True))
        lines = [
            ("" if isinstance(self.status, Status) else f"{n} of {len(codes)}: ")
            + (_CAUSES[Cause(cause)] if cause else _MESSAGES[Status(code)])
            for (code, cause), n in sorted(ways.items())
        ]
        return "\n".join(lines) or "The batch is empty."

    def _summary(self) -> dict[str, str]:
        calls = self.evaluations and self.evaluations._asdict().items()
        dtype = str(self.cost.dtype).removeprefix("torch.")
        rows = {
            "status": self.status.name
            if isinstance(self.status, Status)
            else f"{int(self.success.sum())} of {self.cost.numel()} converged",
            "cost": _costs(self.cost),
            "error": None if self.error is None else _span(self.error, ".1e"),
            "grad_norm": _span(self.grad_norm, ".2e"),
            "violation": None if self.violation is None else _span(self.violation, ".2e"),
            "method": self.method and f"{self.method} in {dtype}",
            "iterations": _span(self.iterations, "d"),
            "evaluations": calls and ", ".join(f"{n} {name}" for name, n in calls if n),
            "time": None if self.time is None else f"{self.time:.3g} s",
            "message": self.message,
        }
        return {name: text for name, text in rows.items() if isinstance(text, str)}

    def __repr__(self) -> str:
        rows = (f"  {name:<13}{text}" for name, text in self._summary().items())
        return "\n".join(["Result(", *(row.replace("\n", "\n" + " " * 15) for row in rows), ")"])

    def _repr_html_(self) -> str:
        return table("Result", self._summary().items())


def _costs(values: Tensor) -> str:
    return _span(values, ".12g" if values.dtype == torch.float64 else ".7g")


def _span(values: Tensor, form: str) -> str:
    known = values[values == values]
    ends = [format(end.item(), form) for end in known.aminmax()] if known.numel() else ["nan"]
    return " to ".join(dict.fromkeys(ends))
