"""The method of multipliers on a manifold (Liu and Boumal, 2020)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, read, some
from .._random import fixed_generator
from ..result import Status, is_success
from ..sample import Sample
from ..solver import Solver
from ._inner import descend
from ._lagrangian import Terms
from ._problem import Constrained
from ._quadratic import top, total
from ._scales import Scales, noise, rounding

# The penalty parameter is the penalty's curvature as a multiple of the cost's. Beyond the second
# value it may stand for slopes that have shrunk since they were measured.
_FIRST_PENALTY, _HIGH_PENALTY, _MOST_PENALTY = 10, 1e3, 1e12
# It grows by this factor after a round that leaves more than that share of the shortfall.
_GROWTH, _RATE = 10, 0.25
# A round that is not the last errs by about this share of the shortfall that it began with.
_ROUGH = 0.1
# A point is still on its way if it moves by this multiple of the shortfall, for so many rounds.
_DRIFT = 3
# The rounds that fail to halve the violation, after which a feasible point is searched for.
_STUCK_ROUNDS = 4
# A point is nearly feasible if it is within this multiple of the tolerance.
_NEARLY = 100
# The random starts that the search for a feasible point gets after its first, and the share of the
# least violation that one must come below.
_RESTARTS, _LOWER = 3, 0.999


class _Round(NamedTuple):
    """How a round ended. The flags are False for a problem that sat it out or strayed."""

    taken: Array
    solved: Array
    failed: Array
    #: For each constraint: its shortfall, its violation, and what either may be at the end.
    short: Array
    excess: Array
    allowed: Array
    #: The most that a variable has moved, as a share of its range.
    moved: Array


class Rounds:
    """A round minimises the augmented Lagrangian by the `inner` method, and moves the multipliers.

    At a minimum of that, the gradient of the plain Lagrangian with the new multipliers is zero, and
    those of the inequalities are not negative. So what is left is to make the shortfall negligible.
    """

    def __init__(self, problem: Constrained, inner: Solver, x: Tensor) -> None:
        self.problem, self.inner = problem, inner
        self._use(problem.lagrangian.scales(x, problem.ones))
        zeros = np.zeros((problem.count, 1))
        self.penalty = zeros + _FIRST_PENALTY
        #: The last shortfall and the least violation, by the scales of the constraints.
        self.shortfall = self.least = zeros + np.inf
        #: The rounds in a row that were slow to shrink the first, the slow ones since the second
        #: was halved, and the failures in a row of the inner method.
        self.slow = self.stuck = self.failures = zeros
        #: Whether the next round may be the last, and so must be exact.
        self.close = zeros > 0
        #: The problems that have failed, and how.
        self.failed, self.status = zeros > 0, np.full(zeros.shape, Status.STALLED)

    def _use(self, scales: Scales) -> None:
        self.scales, (self.units, self.weights) = scales, read(scales.constraints, scales.weights)

    def advance(self, here: Sample, mask: Array) -> Sample:
        problem, exact = self.problem, self.close | (self.stuck >= _STUCK_ROUNDS / 2)
        here, last = self._round(here, mask, exact)
        distance = top(last.short / last.allowed)
        met, nearly = last.taken & (distance <= 1), last.taken & (distance <= _NEARLY)
        slow = self._record(last, distance)
        self.penalty = self.penalty * np.where(slow | (mask & ~last.taken), _GROWTH, 1)
        settled = exact & (last.solved | last.failed) & met
        settled |= nearly & ((self.stuck >= _STUCK_ROUNDS - 1) | (self.failures > 1))
        problem.report(mask, met, settled)

        overflows = problem.read(here).size ** 2 == np.inf
        self.failed = mask & ~settled & (overflows | (self.penalty > _MOST_PENALTY))
        broken = mask & (top(last.excess / last.allowed) > _NEARLY)
        if some(doubtful := broken & ((self.stuck >= _STUCK_ROUNDS) | self.failed)):
            here = self._restore(here, _NEARLY * last.allowed, doubtful)
        (far,) = read(((here.x - self.scales.x).abs() > self.scales.ranges / 4).any(-1, True))
        stale = (far > 0) | (slow & (self.penalty > _HIGH_PENALTY))
        if some(stale := stale & mask & ~self.failed & ~settled):
            self._measure_anew(here.x, last, stale)
        return here

    def _round(self, here: Sample, mask: Array, exact: Array) -> tuple[Sample, _Round]:
        problem, scales, constraints = self.problem, self.scales, self.problem.constraints
        weights = problem.column(self.penalty) * scales.weights
        # Multipliers are bounded, so that one bad round cannot mislead the rest.
        most = _GROWTH * problem.space.width**0.5 * weights * scales.constraints
        terms = Terms(problem.multipliers.clamp(-most, most), weights, constraints.equal)
        share = np.where(exact, 0, _ROUGH / self.penalty)
        x, status = descend(self.inner, problem, terms, here.x, scales, mask, share)
        taken = mask & (status != Status.DIVERGING)
        values = constraints(x := x.where(problem.column(taken), here.x))
        moved = ((x - here.x) / scales.ranges).nan_to_num(0, 0, 0)
        here = problem.move_to(x, terms.next_multipliers(values), taken).where(taken, here)
        noise = rounding(constraints, problem.flat_entries, x, values)
        short, excess, floor, drift = problem.measure(
            here, terms.shortfall(values), constraints.excess(values), noise, moved
        )
        solved = taken & is_success(status)
        failed = taken & ~solved & (status != Status.MAX_TIME) & (status != Status.STOPPED)
        failed &= exact | (status != Status.MAX_ITERATIONS)
        allowed = problem.allowed(self.units, floor)
        return here, _Round(taken, solved, failed, abs(short), abs(excess), allowed, top(drift))

    def _record(self, last: _Round, distance: Array) -> Array:
        """Returns whether the round was too slow for the present penalty parameter."""
        shortfall, violation = top(last.short / self.units), top(last.excess / self.units)
        slow = (last.solved | last.failed) & (distance > 1) & ~(shortfall <= _RATE * self.shortfall)
        self.slow = np.where(last.taken, (self.slow + 1) * slow, self.slow)
        # The multipliers of a point that is still on its way must change, whatever the penalty.
        slow &= (last.moved <= _DRIFT * shortfall) | (self.slow >= _DRIFT)
        halved = last.taken & (violation < self.least / 2)
        rate = np.nan_to_num(shortfall / self.shortfall, nan=1).clip(1 / _NEARLY, 1)
        self.close = np.where(last.taken, (distance <= 1) | (2 * distance * rate <= 1), self.close)
        self.shortfall = np.where(last.taken, shortfall, self.shortfall)
        self.least, self.stuck = (
            np.where(halved, violation, self.least),
            (self.stuck + slow) * ~halved,
        )
        self.failures = (self.failures + last.failed) * ~last.solved
        return slow

    def _measure_anew(self, x: Tensor, last: _Round, mask: Array) -> None:
        """Give the problems in `mask` new scales, and their record in terms of those."""
        problem, old, units, weights = self.problem, self.scales, self.units, self.weights
        self._use(problem.lagrangian.scales(x, old.cost).where(problem.column(mask), old))
        # The penalty parameter made up for the old scales, and is kept as far as the weights need.
        pushing = (read(problem.multipliers)[0] != 0) | (last.excess > 0)
        needed = self.penalty * top(np.where(pushing, weights / self.weights, 0))
        self.penalty = np.where(
            mask, np.fmin(self.penalty, needed.clip(_FIRST_PENALTY)), self.penalty
        )
        self.shortfall, self.least = (
            past * np.nan_to_num(top(sizes / self.units) / top(sizes / units), nan=1)
            for past, sizes in ((self.shortfall, last.short), (self.least, last.excess))
        )

    def _restore(self, here: Sample, allowed: Array, mask: Array) -> Sample:
        """Go to where the constraints are broken least, and fail if that is beyond `allowed`."""
        problem, constraints, generator = self.problem, self.problem.constraints, fixed_generator()
        units, subproblem = self.scales.constraints, problem.lagrangian.problem
        terms = Terms(torch.zeros_like(units), units**-2, constraints.equal, with_cost=False)
        least, best, sure, broken = np.full(mask.shape, np.inf), here.x, np.zeros_like(mask), mask
        for attempt in range(1 + _RESTARTS):
            jump = problem.column(attempt * broken) * problem.random_tangent(best, generator)
            x = problem.retract(best, jump) if attempt else best
            subproblem.forget()
            x, status = descend(self.inner, problem, terms, x, self.scales, broken, 0 * mask)
            excess = abs(read(constraints.excess(constraints(x)))[0])
            size = total((excess / self.units) ** 2)
            lower = broken & (size < _LOWER * least)
            best, least = x.where(problem.column(lower), best), np.where(lower, size, least)
            sure |= is_success(status) | (status == Status.NO_DIGITS_LEFT)
            if not some(broken := broken & ~(top(excess / allowed) <= 1)):
                break
        subproblem.forget()
        problem.variables.unbound(problem.column(mask))
        self.shortfall, self.least = (
            np.where(mask, np.inf, a) for a in (self.shortfall, self.least)
        )
        self.slow, self.stuck = self.slow * ~mask, self.stuck * ~mask
        self.failures, self.close = self.failures * ~mask, self.close & ~mask
        here = problem.move_to(best, torch.zeros_like(units), mask).where(mask, here)
        if some(sure := sure & broken):
            excess, jitter = read(
                constraints.excess(problem.values), noise(constraints, self.scales, best)
            )
            clear = top(excess / np.maximum(2 * jitter, allowed)) > 1
            why = np.where(clear, Status.INFEASIBLE, Status.NO_DIGITS_LEFT)
            self.failed, self.status = self.failed | sure, np.where(sure, why, self.status)
        return here
