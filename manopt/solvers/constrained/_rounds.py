"""The solves within the method of multipliers."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._driver import Limits, Run
from .._objective import Sample
from .._space import fixed_generator
from ..newton_test import tolerance
from ..result import Status, succeeded
from ..solver import Solver
from ..stopping import State, Verdict
from ._constraints import Constraints, largest
from ._lagrangian import Terms
from ._problem import Constrained
from ._scales import Scales

# A round that is not exact ends after so many iterations at the latest.
_ROUGH_ITERATIONS = 200
# The random starts that the search for a feasible point gets after its first.
_RESTARTS = 3
# A round stops once an entry has moved by this multiple of the range that its weights are for.
_OUTGROWN = 100


def one_round(
    inner: Solver,
    outer: Constrained,
    terms: Terms,
    x: Tensor,
    scales: Scales,
    mask: Tensor,
    share: Tensor,
) -> tuple[Tensor, Tensor]:
    """Where the inner method ends, and how: as `DIVERGING` if it has strayed.

    It need only bring the gradient down to a `share` of the first, unless that is zero.
    """
    problem, outer.lagrangian.terms = outer.subproblem, terms
    outer.lagrangian.variables.terms = largest(terms.multipliers * scales.constraints)
    first = problem.sample(x)
    rough, exact = share * problem.norm(x, first.grad), share == 0
    problem.gtol = rough.where(~exact, -1 if outer.gtol is None else outer.gtol)  # type: ignore[assignment]
    problem.tol = max(tolerance(outer) / 10, 4 * outer.eps)
    # Only a solve that has not yet moved has learned nothing of its cost.
    problem.iterations = (x != outer.start).any(-1, keepdim=True).double()
    most = inner.max_iterations if (exact & mask).any() else _ROUGH_ITERATIONS
    leash = _Leash(
        outer.constraints,
        scales,
        first,
        largest(terms.weights * scales.constraints**2),
        outer.flat_entries & terms.with_cost,
    )
    run = Run(
        _Leashed(inner, leash, stopping=inner.stopping),
        problem,
        first,
        Limits(most, 0, outer.deadline),
    )
    run.running = run.running & mask
    run.solve(None, False)
    if (strayed := run.status == Status.DIVERGING).any():
        problem.forget(strayed)
    problem.fell((first.cost - run.here.cost).where(~strayed, 0))
    return run.here.x, run.status


def least_violation(
    inner: Solver, outer: Constrained, x: Tensor, scales: Scales, allowed: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """The points that break the constraints least, and where that is a minimum beyond `allowed`."""
    constraints, problem, generator = outer.constraints, outer.subproblem, fixed_generator()
    units = scales.constraints
    terms = Terms(torch.zeros_like(units), units**-2, constraints.equal, with_cost=False)
    least, best, sure = outer.column(math.inf), x, outer.column(False)
    asked = mask
    for attempt in range(1 + _RESTARTS):
        if attempt:
            x = outer.retract(best, attempt * outer.random_tangent(best, generator) * mask)
        problem.forget(mask)
        x, status = one_round(inner, outer, terms, x, scales, mask, outer.column(0))
        excess = constraints.excess(constraints(x))
        size = (excess / units).square().sum(-1, keepdim=True)
        lower = mask & (size < 0.999 * least)
        best, least = x.where(lower, best), size.where(lower, least)
        sure = sure | succeeded(status) | (status == Status.NO_DIGITS_LEFT)
        if not (mask := mask & ~(excess.abs() <= allowed).all(-1, keepdim=True)).any():
            break
    problem.forget(asked)
    outer.lagrangian.variables.unbound(asked)
    return best, mask & sure


class _Leash:
    """A cost may fall faster than any penalty rises, and drag the point away for good.

    It goes far beyond the constraints, or to a pole just beyond them, such as that of log x.
    """

    def __init__(
        self, constraints: Constraints, scales: Scales, first: Sample, fall: Tensor, flat: Tensor
    ) -> None:
        """The constraints are looked at whenever the cost has fallen by `fall`."""
        self.constraints, self.scales, self.cost, self.fall = constraints, scales, first.cost, fall
        self.flat = flat
        self.first = self._violation(first.x)
        self.length = 3 * (self.first + first.x.shape[-1] ** 0.5)
        self.steepest = (self._slope(first) + fall) / constraints.space.eps**0.5

    def _violation(self, x: Tensor) -> Tensor:
        return largest(self.constraints.excess(self.constraints(x)) / self.scales.constraints)

    def _slope(self, here: Sample) -> Tensor:
        return largest(here.egrad * self.scales.ranges)

    def judge(self, here: Sample, running: Tensor) -> Verdict | None:
        steep = self._slope(here) > self.steepest
        moves = (here.x - self.scales.x).abs()
        outgrown = running & (moves > _OUTGROWN * self.scales.ranges).where(self.flat, False).any(
            -1, True
        )
        if not (outgrown | (running & (steep | (here.cost < self.cost - self.fall)))).any():
            return None
        self.cost = here.cost
        far = running & (self._violation(here.x) > self.first.where(steep, self.length))
        status = torch.where(far, Status.DIVERGING, Status.STOPPED)
        return Verdict(far | outgrown, status) if (far | outgrown).any() else None


@dataclass(frozen=True)
class _Leashed(Solver):
    inner: Solver
    leash: _Leash

    def start(self, problem: Any, here: Sample) -> State:
        return self.inner.start(problem, here)

    def step(self, problem: Any, state: Any, active: Tensor) -> State:
        return self.inner.step(problem, state, active)

    def judge(self, problem: Any, state: Any, running: Tensor) -> Verdict:
        return self.leash.judge(state.here, running) or self.inner.judge(problem, state, running)
