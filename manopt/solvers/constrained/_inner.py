"""One solve within the method of multipliers, with its safeguard against divergence."""

import numpy as np
from torch import Tensor

from .._arrays import Array, read, some
from .._driver import Limits, Run
from ..result import Status
from ..sample import Sample
from ..solver import Solver
from ._constraints import ROUNDINGS, Constraints, largest
from ._lagrangian import Terms
from ._problem import Constrained
from ._quadratic import top
from ._scales import Scales

# A round that is not exact ends after so many iterations at the latest.
_ROUGH_ITERATIONS = 200
# An exact round has this share of `tol`.
_SHARE = 0.1
# A round stops once an entry has moved by this multiple of the range that its weights are for.
_OUTGROWN = 100
# A point has strayed if its violation is this multiple of what it was, plus a long step's.
_STRAYED = 3


def descend(
    inner: Solver,
    outer: Constrained,
    terms: Terms,
    x: Tensor,
    scales: Scales,
    mask: Array,
    share: Array,
) -> tuple[Tensor, Array]:
    """Where the inner method ends, and how: as `DIVERGING` if it has strayed.

    It need only bring the gradient down to a `share` of the first, unless that is zero.
    """
    problem, outer.lagrangian.terms = outer.lagrangian.problem, terms
    outer.variables.terms = largest(terms.multipliers * scales.constraints)
    first, exact = problem.sample(x), share == 0
    goal = np.where(exact, outer.gtol or -1, share * problem.read(first).norm)
    guard = _Safeguard(outer.constraints, scales, terms, first, outer.flat_entries)
    problem.ends = lambda here: (problem.read(here).norm <= goal) | guard.stops(here, run.running)
    problem.tol = max(_SHARE * outer.tolerance, ROUNDINGS * outer.eps)
    problem.has_moved = read((x != outer.start).any(-1, keepdim=True))[0] > 0
    most = inner.max_iterations if some(exact & mask) else _ROUGH_ITERATIONS
    run = Run(inner, problem, first, Limits(most, 0, outer.deadline), mask)
    run.solve()
    status = np.where(guard.outgrown, Status.STOPPED, run.status)
    if some(failed := mask & (status >= Status.NON_FINITE)):
        guard.check(run.here, failed, failed)
    if some(strayed := guard.strayed | (status == Status.DIVERGING)):
        problem.forget()
    return run.here.x, np.where(strayed, Status.DIVERGING, status)


class _Safeguard:
    """A cost may fall faster than any penalty rises, and drag the point away for good.

    It goes far beyond the constraints. Or it goes to the edge of the cost's domain just beyond one,
    as with log x or √x, where the slope is endless and no multiplier can bring it back.
    """

    def __init__(
        self, constraints: Constraints, scales: Scales, terms: Terms, first: Sample, flat: Tensor
    ) -> None:
        self.constraints, self.scales, self.flat = constraints, scales, flat & terms.with_cost
        self.with_cost, self.first = terms.with_cost, self._violations(first.x)
        #: The constraints are looked at whenever the cost has fallen by `fall`.
        fall = largest(terms.weights * scales.constraints**2)
        self.cost, self.fall, slope = read(first.cost, fall, self._slope(first))
        self.steepest = (slope + self.fall) / constraints.space.eps**0.25
        self.farthest = _STRAYED * (top(self.first) + constraints.space.width**0.5)
        self.strayed = self.outgrown = np.zeros(self.cost.shape, np.bool_)

    def _violations(self, x: Tensor) -> Array:
        constraints = self.constraints
        return abs(read(constraints.excess(constraints(x)) / self.scales.constraints)[0])

    def _slope(self, here: Sample) -> Tensor:
        return largest(here.egrad * self.scales.ranges)

    def stops(self, here: Sample, running: Array) -> Array:
        moves = ((here.x - self.scales.x).abs() > _OUTGROWN * self.scales.ranges) & self.flat
        cost, slope, outgrown = read(here.cost, self._slope(here), moves.any(-1, keepdim=True))
        steep, self.outgrown = slope > self.steepest, self.outgrown | (running & (outgrown > 0))
        if some(running & (self.outgrown | steep | (cost < self.cost - self.fall))):
            self.cost = cost
            self.check(here, running, steep)
        return self.strayed | self.outgrown

    def check(self, here: Sample, mask: Array, singular: Array) -> None:
        """A `singular` point, where the cost is not smooth, must break no constraint anew."""
        violations = self._violations(here.x)
        worse = top((violations - 2 * self.first).clip(0)) > self.constraints.space.eps ** (1 / 3)
        far = top(violations) > self.farthest
        self.strayed = self.strayed | (mask & (far | (singular & worse & self.with_cost)))
