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
from ._scales import Scales, noise

# The penalty's curvature, as a multiple of the cost's.
_FIRST_GAIN, _HIGH_GAIN, _MOST_GAIN = 10, 1e3, 1e12
# The gain grows after a round that leaves more than this share of the shortfall.
_RATE, _GROWTH = 0.25, 10
# The rounds that fail to halve the violation, after which a feasible point is searched for.
_STUCK_ROUNDS = 4
# A point is nearly feasible if it is within this multiple of the tolerance.
_NEARLY = 100


class _Round(NamedTuple):
    """How a round ended. The flags are False for a problem that sat it out or strayed."""

    x: Tensor
    status: Tensor
    taken: Tensor
    solved: Tensor
    failed: Tensor
    #: For each constraint: its shortfall, its violation, and what either may be at the end.
    short: Tensor
    excess: Tensor
    allowed: Tensor
    #: The most that one falls short, as a multiple of that.
    distance: Tensor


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

    @property
    def exact(self) -> Tensor:
        return self.close | (self.stuck >= 2)

    def after(self, last: _Round, x: Tensor, scales: Scales) -> tuple["_Progress", Tensor]:
        """With a round that began at `x`; and whether that was too slow for the present gain."""
        shortfall, violation = (largest(a / scales.constraints) for a in (last.short, last.excess))
        met, ended = last.distance <= 1, last.solved | last.failed
        slow = ended & ~met & ~(shortfall <= _RATE * self.shortfall)
        # The multipliers of a point that is still on its way must change, whatever the gain.
        drift = largest(((last.x - x) / scales.ranges).nan_to_num(0, 0, 0)) > 3 * shortfall
        streak = (self.slow + 1) * slow
        slow = slow & (~drift | (streak >= 3))
        halved = violation < self.least_violation / 2
        rate = (shortfall / self.shortfall).nan_to_num(1).clamp(0.01, 1)
        progress = _Progress(
            shortfall,
            streak,
            violation.where(halved, self.least_violation),
            (self.stuck + slow) * ~halved,
            (self.failures + last.failed) * ~last.solved,
            met | (last.distance * rate <= 0.5),
        )
        return progress.where(last.taken, self), slow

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
        here, last = self._round(outer, state, active)
        progress, slow = state.progress.after(last, state.here.x, state.scales)
        gain = state.gain * torch.where(slow | (active & ~last.taken), _GROWTH, 1)

        met, nearly = last.distance <= 1, last.distance <= _NEARLY
        floored = nearly & (last.short <= last.allowed.clamp_min(100 * _tol(outer))).all(-1, True)
        done = last.solved & state.progress.exact & (met | (floored & (progress.stuck >= 3)))
        given_up = last.failed & nearly & (progress.failures >= 2)
        unbounded = last.x.square().sum(-1, keepdim=True).isinf()
        hopeless = active & ~done & (given_up | unbounded | (gain > _MOST_GAIN))
        status = last.status.where(met | ~done, Status.ROUNDING_FLOOR)
        status = status.where(done | given_up, Status.STALLED)

        allowed = _NEARLY * last.allowed
        broken = active & (last.excess > allowed).any(-1, keepdim=True)
        if (doubtful := broken & ((progress.stuck >= _STUCK_ROUNDS) | hopeless)).any():
            x, sure = least_violation(self.inner, outer, last.x, state.scales, allowed, doubtful)
            here = outer.move_to(x, torch.zeros_like(allowed), doubtful).where(doubtful, here)
            progress = _Progress.none(outer).where(doubtful, progress)
            if sure.any():
                why = _why_broken(outer, state.scales, x, allowed)
                status, done = status.where(~sure, why), done | sure

        ended = active & (done | hopeless)
        new = _State(here, state.scales, gain, progress, Verdict(ended, status))
        # A gain that is high and still too low may stand for slopes that have since shrunk.
        far = ((here.x - new.scales.x).abs() > new.scales.ranges / 4).any(-1, keepdim=True)
        if (stale := (far | (slow & (gain > _HIGH_GAIN))) & active & ~ended).any():
            _measure_anew(outer, new, last, stale)
        return new

    def _round(self, outer: Constrained, state: _State, active: Tensor) -> tuple[Sample, _Round]:
        scales, exact, units = state.scales, state.progress.exact, state.scales.constraints
        weights = state.gain * scales.weights
        # Multipliers are bounded, so that one bad round cannot mislead the rest.
        most = 10 * outer.start.shape[-1] ** 0.5 * weights * units
        terms = Terms(outer.multipliers.clamp(-most, most), weights, outer.constraints.equal)
        # A round that is not the last need only err by a tenth of the shortfall that it began with.
        share = (0.1 / state.gain).where(~exact, 0)
        x, status = one_round(self.inner, outer, terms, state.here.x, scales, active, share)
        taken = active & (status != Status.DIVERGING)
        values = outer.constraints(x := x.where(taken, state.here.x))
        here = outer.move_to(x, terms.next_multipliers(values), taken).where(taken, state.here)

        short, excess = terms.shortfall(values).abs(), outer.constraints.excess(values).abs()
        solved = taken & succeeded(status)
        failed = taken & ~solved & (status != Status.MAX_TIME) & (status != Status.STOPPED)
        failed = failed & (exact | (status != Status.MAX_ITERATIONS))
        allowed, distance = _distance_to_go(outer, scales, outer.rounding(x, values), short)
        return here, _Round(x, status, taken, solved, failed, short, excess, allowed, distance)


def _measure_anew(outer: Constrained, state: _State, last: _Round, mask: Tensor) -> None:
    """Give the problems in `mask` new scales, and their gain and progress in terms of those."""
    old, past = state.scales, state.progress
    state.scales = new = outer.scales(state.here.x, old.cost).where(mask, old)
    # The gain made up for the old scales, and is kept only as far as the weights need it.
    pushing = (outer.multipliers != 0) | (last.excess > 0)
    needed = state.gain * largest((old.weights / new.weights).where(pushing, 0))
    state.gain = state.gain.fmin(needed.clamp_min(_FIRST_GAIN)).where(mask, state.gain)

    def factor(sizes: Tensor) -> Tensor:
        return (largest(sizes / new.constraints) / largest(sizes / old.constraints)).nan_to_num(1)

    state.progress = past._replace(
        shortfall=past.shortfall * factor(last.short),
        least_violation=past.least_violation * factor(last.excess),
    )


def _why_broken(outer: Constrained, scales: Scales, x: Tensor, allowed: Tensor) -> Tensor:
    """The status of a point that breaks the constraints least."""
    excess = outer.constraints.excess(outer.constraints(x)).abs()
    clear = (excess > 2 * noise(outer.constraints, scales, x)) & (excess > allowed)
    return torch.where(clear.any(-1, keepdim=True), Status.INFEASIBLE, Status.NO_DIGITS_LEFT)


def _tol(outer: Constrained) -> float:
    return max(tolerance(outer) or (1e-10 if outer.eps < 1e-10 else 2e-6), 16 * outer.eps)


def _distance_to_go(
    outer: Constrained, scales: Scales, rounding: Tensor, short: Tensor
) -> tuple[Tensor, Tensor]:
    """What each constraint may fall short by, and the most that one does, as a multiple of that."""
    tol = _tol(outer)
    allowed = (tol * scales.constraints).clamp_max(100 * tol).maximum(rounding)
    # Where a constraint's gradient vanishes, a tiny violation can buy much of the cost.
    bought = (outer.multipliers.abs() * (short - rounding).clamp_min(0)).sum(-1, True)
    price = 100 * tol * scales.cost * outer.start.shape[-1]
    return allowed, largest(short / allowed).maximum(bought / price)
