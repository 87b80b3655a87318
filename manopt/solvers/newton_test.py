"""The stopping rule of the methods that use gradients."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..manifolds._inputs import integer
from ._blindness import is_blind
from ._objective import Sample
from ._probe import Probe
from .problem import Problem
from .result import Status, succeeded
from .stopping import State, Stopping, Verdict

# The iteration after which the variables' curvatures are first measured; then four times as many.
_FIRST_EQUILIBRATION = 40
# The iterations without a new low after which a test is due, and the tests after which hope ends.
_IDLE_ITERATIONS, _IDLE_TESTS = 20, 8


@dataclass
class _Record:
    """All are columns, but for `last`."""

    last: Sample
    iterations: Tensor
    due: Tensor
    next_equilibration: Tensor
    #: The decrease since the start, by the slopes, which an offset in the cost does not blur.
    total: Tensor
    #: The rise of the cost over a long step, and the least promise and step of any test.
    scale: Tensor
    promised: Tensor
    extent: Tensor
    lowest: Tensor
    least_gain: Tensor
    idle_iterations: Tensor
    tested_cost: Tensor
    idle_tests: Tensor


@dataclass(frozen=True)
class NewtonTest(Stopping):
    """A problem has converged when the Newton step from its point is negligible.

    Near a minimum the Newton step is the error of the point, and half its product with the gradient
    is the decrease that is left. Neither depends on the cost's offset or on any variable's unit or
    origin, so the step is compared with each variable's own scale, and the decrease with the cost's
    rounding. If the step is not negligible it is taken, and the solver goes on from there.

    The test is run when an iteration gains next to nothing. It may spend `spare_products` Hessian
    products, and one for every 32 iterations, on looking deeper than it must.
    """

    spare_products: int = 3

    def __post_init__(self) -> None:
        integer("spare_products", self.spare_products, 0)

    def start(self, problem: Problem, here: Sample) -> _Record:
        zeros, endless = problem.column(0), problem.column(math.inf)
        step = problem.precondition(here.x, here.grad)
        extent, gain = problem.extent(here.x, step), problem.inner(here.x, here.grad, step)
        return _Record(
            last=here,
            iterations=problem.iterations,
            due=~(extent > 10 * math.sqrt(problem.eps)) | (gain <= problem.noise(here)),
            next_equilibration=problem.column(_FIRST_EQUILIBRATION),
            total=problem._decrease,
            scale=(gain / extent**2).nan_to_num(0),
            promised=endless,
            extent=endless,
            lowest=here.cost,
            least_gain=endless,
            idle_iterations=zeros,
            tested_cost=here.cost,
            idle_tests=zeros,
        )

    def judge(self, problem: Problem, state: State, running: Tensor) -> Verdict:
        record, here = state.record, state.here
        self._follow(problem, state)
        met = problem.column(False)
        if problem.gtol is not None:
            met = problem.norm(here.x, here.grad) <= problem.gtol
        pausing = running & ~record.due & ~met & (problem.iterations >= record.next_equilibration)
        # A batch is tested in one go, since every evaluation is one of all its problems.
        waiting = record.due | met | pausing
        if (running & ~waiting).any():
            return Verdict(waiting=waiting)
        if pausing.any():
            problem._equilibrate(here, pausing)
            record.next_equilibration = record.next_equilibration * (1 + 3 * pausing)
            return Verdict(waiting=waiting & ~pausing)
        if not (due := running & ~met).any():
            return Verdict(met)
        ended, status, better = self._test(problem, record, here, due)
        if problem.gtol is not None and problem.tol is None:
            missed = problem.norm(better.x, better.grad) > problem.gtol
            status = status.where(~(missed & succeeded(status)), Status.ROUNDING_FLOOR)
        return Verdict(ended | met, status.where(due, Status.CONVERGED), better=better)

    def _follow(self, problem: Problem, state: State) -> None:
        """Note the last iteration, and mark as due the problems that it no longer improved."""
        record, here, last = state.record, state.here, state.record.last
        stepped, tol = problem.iterations > record.iterations, tolerance(problem)
        # A tangent vector sees only the tangent part of a step in the surrounding space.
        chord = here.x.to(last.grad) - last.x
        step = chord if problem.ambient_metric else problem.toward(last.x, here.x)
        gain = problem.inner(last.x, last.grad, step).abs() / 2
        moved = (chord.abs() > 2 * problem.eps * last.x.abs()).any(-1, keepdim=True)
        record.total = record.total + gain.where(stepped & moved, 0)
        share = min(100 * tol, math.sqrt(tol)) ** 2  # The last gain overstates what is left.
        small = (max(share, problem.eps / 2) * here.cost.abs()).minimum(
            share * record.scale / problem._variables.count.sqrt()
        )
        vanishing = (tol**2 * record.total / problem._variables.count).minimum(
            1e-8 * record.promised
        )
        # The slower the convergence, the more is left after an iteration with a given gain.
        left = gain * (problem.iterations / 8).clamp_min(1)
        spent = (left <= small.maximum(vanishing)) | ~moved
        if state.exhausted is not None:
            # Standing still is no end for a solver that rejects steps, until it says so.
            spent = state.exhausted | (spent & (here.x != last.x).any(-1, keepdim=True))
        lower = (here.cost < record.lowest) | (moved & (gain < record.least_gain))
        record.idle_iterations = (record.idle_iterations + stepped) * ~(stepped & lower)
        record.lowest = record.lowest.minimum(here.cost)
        record.least_gain = record.least_gain.minimum(gain.where(stepped & moved, math.inf))
        record.due = record.due | (stepped & (spent | (record.idle_iterations >= _IDLE_ITERATIONS)))
        record.last, record.iterations = here, problem.iterations

    def _test(
        self, problem: Problem, record: _Record, here: Sample, due: Tensor
    ) -> tuple[Tensor, Tensor, Sample]:
        tol, fresh = tolerance(problem), problem.iterations == 0
        # A start that is already stationary has told nothing about the cost, and may be a saddle.
        spare = self.spare_products + problem.iterations / 32 + 50 * fresh
        probe = Probe(problem, here, due, tol, _looser(tol), record.total, spare)
        converged, refuted, better = probe.confirm(due & probe.negligible, fresh)
        ended, status = converged, torch.full_like(due, Status.CONVERGED, dtype=torch.int64)
        if (going := due & ~converged & ~refuted).any():
            outcome = probe.descend(going, record.tested_cost)
            moved = going & (outcome.sample.x != here.x).any(-1, keepdim=True)
            # Below the cost's rounding, progress shows in steps that shrink.
            shrinks = (probe.promised < record.promised / 4) & (probe.extent < 0.8 * record.extent)
            progress = outcome.progress | (moved & shrinks)
            idle = (record.idle_tests + torch.where(moved, 1, _IDLE_TESTS / 2)) * ~progress
            record.idle_tests = idle.where(going, record.idle_tests)
            hopeless = going & (idle >= _IDLE_TESTS)
            floor = going & ~outcome.fell & (outcome.at_floor | (hopeless & outcome.near_floor))
            failure = torch.where(outcome.invisible, Status.NO_DIGITS_LEFT, Status.STALLED)
            status = torch.where(floor, Status.ROUNDING_FLOOR, failure).where(going, status)
            ended = ended | floor | hopeless
            stays = floor & (fresh | ~outcome.flatter)
            better = outcome.sample.where(going & ~stays, better)
        blind = is_blind(probe, ended & succeeded(status), record.total)
        status = status.where(~blind, Status.NO_DIGITS_LEFT)
        record.due, record.last = record.due & ~due, better
        record.iterations = problem.iterations + (better.x != here.x).any(-1, keepdim=True)
        record.scale, record.promised = probe.scale, record.promised.fmin(probe.promised)
        record.extent = record.extent.fmin(probe.extent)
        record.tested_cost = record.tested_cost.minimum(better.cost)
        record.idle_iterations, record.least_gain = problem.column(0), problem.column(math.inf)
        return ended, status, better


def tolerance(problem: Problem) -> float:
    """The user's `tol`, or the default; none if `gtol` has replaced that."""
    if problem.tol is not None:
        return problem.tol
    if problem.gtol is not None:
        return 0.0
    return 1e-10 if problem.eps < 1e-10 else 2e-6


def _looser(tol: float) -> float:
    """How near the minimum a point must be for one more Newton step to bring it within `tol`."""
    return min(100 * tol, math.sqrt(tol) / 10)
