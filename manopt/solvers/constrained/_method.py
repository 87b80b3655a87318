"""The method of multipliers on a manifold (Liu and Boumal, 2020)."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._objective import Sample
from ..newton_test import tolerance
from ..result import Status, succeeded
from ..solver import Solver
from ..stopping import State, Stopping, Verdict
from ._constraints import largest
from ._lagrangian import Terms
from ._problem import Constrained
from ._rounds import least_violation, one_round
from ._scales import Scales

# The penalty's curvature, as a multiple of the cost's.
_FIRST_GAIN, _MOST_GAIN = 10, 1e12
# The gain grows after a round that leaves more than this share of the shortfall.
_RATE, _GROWTH = 0.25, 10
# The rounds that fail to halve the violation, after which a feasible point is searched for.
_STUCK_ROUNDS = 4


class _Progress(NamedTuple):
    """Of the rounds so far. Constraints are measured by their scales."""

    shortfall: Tensor
    #: The rounds in a row that have been slow to shrink that.
    slow: Tensor
    least_violation: Tensor
    #: The slow rounds since that was halved, and the failures in a row of the inner method.
    stuck: Tensor
    failures: Tensor
    #: Whether the next round may be the last, and so must be exact.
    close: Tensor

    @classmethod
    def none(cls, problem: Constrained) -> "_Progress":
        endless, zeros = problem.column(math.inf), problem.column(0)
        return cls(endless, zeros, endless, zeros, zeros, problem.column(False))

    def where(self, mask: Tensor, other: "_Progress") -> "_Progress":
        return _Progress(*(torch.where(mask, a, b) for a, b in zip(self, other, strict=True)))


@dataclass
class _State(State):
    scales: Scales
    gain: Tensor
    progress: _Progress
    verdict: Verdict


@dataclass(frozen=True)
class AugmentedLagrangian(Solver):
    """A round minimises the augmented Lagrangian by the `inner` method, and moves the multipliers.

    At a minimum of that, the gradient of the plain Lagrangian with the new multipliers is zero, and
    those of the inequalities are not negative. So the KKT conditions hold once the inner method has
    succeeded at the full tolerance and the shortfall is negligible.
    """

    max_iterations: ClassVar[int] = 200

    inner: Solver
    stopping: Stopping = field(default=Stopping(), kw_only=True)

    def start(self, problem: Any, here: Sample) -> _State:
        scales, gain = problem.scales(here.x, problem.column(1)), problem.column(_FIRST_GAIN)
        return _State(here, scales, gain, _Progress.none(problem), Verdict())

    def judge(self, problem: Any, state: Any, running: Tensor) -> Verdict:
        verdict: Verdict = state.verdict
        return verdict

    def step(self, problem: Any, state: Any, active: Tensor) -> _State:
        outer: Constrained = problem
        scales, past, units = state.scales, state.progress, state.scales.constraints
        weights = state.gain * scales.cost / units.square()
        # Multipliers are bounded, so that one bad round cannot mislead the rest.
        most = 10 * outer.start.shape[-1] ** 0.5 * weights * units
        terms = Terms(outer.multipliers.clamp(-most, most), weights, outer.constraints.equal)
        exact = past.close | (past.stuck >= 2)
        # A round that is not the last need only err by a tenth of the shortfall that it began with.
        share = (0.1 / state.gain).where(~exact, 0)
        x, status = one_round(self.inner, outer, terms, state.here.x, units, active, share)
        strayed = status == Status.DIVERGING
        taken = active & ~strayed
        values = outer.constraints(x := x.where(taken, state.here.x))
        here = outer.move_to(x, terms.next_multipliers(values), taken).where(taken, state.here)

        short, excess = terms.shortfall(values).abs(), outer.constraints.excess(values).abs()
        allowed, distance = _distance_to_go(outer, scales, short)
        met, solved = distance <= 1, taken & succeeded(status)
        failed = taken & ~solved & (status != Status.MAX_TIME)
        failed = failed & (exact | (status != Status.MAX_ITERATIONS))
        shortfall, violation = largest(short / units), largest(excess / units)
        slow = (solved | failed) & ~met & ~(shortfall <= _RATE * past.shortfall)
        # The multipliers of a point that is still on its way must change, whatever the gain.
        drift = largest(((x - state.here.x) / scales.ranges).nan_to_num(0, 0, 0)) > 3 * shortfall
        streak = (past.slow + 1) * slow
        slow = slow & (~drift | (streak >= 3))
        halved = violation < past.least_violation / 2
        progress = _Progress(
            shortfall,
            streak,
            violation.where(halved, past.least_violation),
            (past.stuck + slow) * ~halved,
            (past.failures + failed) * ~solved,
            distance * (shortfall / past.shortfall).nan_to_num(1).clamp(0.01, 1) <= 0.5,
        )
        progress = progress._replace(close=progress.close | met).where(taken, past)
        gain = state.gain * torch.where(strayed | slow, _GROWTH, 1)

        done = solved & exact & (met | ((distance <= 100) & (progress.stuck >= 3)))
        given_up = failed & (distance <= 100) & (progress.failures >= 2)
        hopeless = active & ~done & (given_up | (gain > _MOST_GAIN))
        status = status.where(met | ~done, Status.ROUNDING_FLOOR)
        status = status.where(done | given_up, Status.STALLED)
        broken = active & (excess > 100 * allowed).any(-1, keepdim=True)
        if (doubtful := broken & ((progress.stuck >= _STUCK_ROUNDS) | hopeless)).any():
            x, impossible = least_violation(self.inner, outer, x, units, 100 * allowed, doubtful)
            here = outer.move_to(x, torch.zeros_like(values), doubtful).where(doubtful, here)
            progress = _Progress.none(outer).where(doubtful, progress)
            status, done = status.where(~impossible, Status.INFEASIBLE), done | impossible

        far = ((x - scales.x).abs() > scales.ranges / 4).any(-1, keepdim=True)
        if (far := far & active & ~done & ~hopeless).any():
            scales = outer.scales(x, scales.cost).where(far, scales)
            anew = largest(short / scales.constraints).where(far & ~doubtful, progress.shortfall)
            progress = progress._replace(shortfall=anew)
        return _State(here, scales, gain, progress, Verdict(active & (done | hopeless), status))


def _distance_to_go(outer: Constrained, scales: Scales, short: Tensor) -> tuple[Tensor, Tensor]:
    """What each constraint may fall short by, and the most that one does, as a multiple of that."""
    default = 1e-10 if outer.eps < 1e-10 else 2e-6
    tol = max(tolerance(outer) or default, 16 * outer.eps)
    allowed = (tol * scales.constraints).clamp_max(100 * tol).maximum(scales.rounding)
    # Where a constraint's gradient vanishes, a tiny violation can buy much of the cost.
    bought = (outer.multipliers.abs() * (short - scales.rounding).clamp_min(0)).sum(-1, True)
    price = 100 * tol * scales.cost * outer.start.shape[-1]
    return allowed, largest(short / allowed).maximum(bought / price)
