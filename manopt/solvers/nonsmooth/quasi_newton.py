"""The method for kinks inside the cost: BFGS descents, each from beside the end of the last."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ...manifolds._inputs import integer
from .._arrays import read
from .._space import dot
from ..line_search import LineSearch
from ..problem import Problem
from ..result import Cause, Status
from ..sample import Sample
from ..smooth.lbfgs import LBFGS
from ..solver import Solver
from ..stopping import State, Stopping, Verdict
from . import _bfgs
from ._certificate import Certificate, at_pole, certify
from ._neighbourhood import NEAR, Neighbourhood, entry_errors, first_lengths, precision
from ._plateau import plateau_edge, way_back
from ._weak_wolfe import WeakWolfe

# A full matrix is kept up to this dimension, if those of the batch hold at most so many numbers
# (128 MB) or no more than the pairs that are kept otherwise.
_MOST_DIMENSIONS, _MOST_NUMBERS, _PAIRS = 1000, 2**24, 50
# The power of the precision at which a descent starts from the best point.
_RESTART = 1 / 8
# The descents in a row that may find nothing lower.
_MOST_FAILURES = 9
# After each so many of them, descents start nearer by this factor.
_ROUND, _NEARER = 3, 0.1
# The first step as a share of each variable's size, and the first descent's steps per dimension.
_FIRST_LENGTH, _FIRST_STEPS = 0.1, 40
# The gradients that are kept beyond the dimension: as many again and the first, up to the second.
_SPARE = (10, 100)
# The error as a multiple of the distance between two ends, which may be short by chance.
_MARGIN = 3


@dataclass
class _State(State):
    """`here` is the lowest point so far, which a descent from beside it may take long to pass."""

    descent: Any
    #: Whether the descent is at `here`, and whether it has ended; its steps that gained nothing.
    leading: Tensor
    resting: Tensor
    idle: Tensor
    #: A ring of the last points and gradients, as stacks.
    points: Tensor
    grads: Tensor
    #: The most that each entry has been from its start, and that its gradient has been.
    travel: Tensor
    steepest: Tensor
    #: The same for the last few gradients: one from on a kink does not show how steep that is.
    recent: Tensor
    #: Where this descent began, and the lowest point and cost before it.
    first: Sample
    anchor: Tensor
    before: Tensor
    #: The descents that have ended higher than that, and those that returned and failed the test.
    misses: Tensor
    refusals: Tensor
    #: Whether a descent has returned to the same cost at another point, as on a flat floor.
    on_floor: Tensor
    #: Whether a descent has begun at the edge of a plateau since the cost last fell.
    recalled: Tensor
    #: What the last conclusion has found, until the next step.
    verdict: Verdict | None = None
    descents: int = 0


@dataclass(frozen=True)
class _Reported(Stopping):
    """The verdict that `Nonsmooth` reaches between two descents."""

    def judge(self, problem: Problem, state: Any, running: Tensor) -> Verdict:
        verdict: Verdict = state.verdict or Verdict()
        return verdict._replace(waiting=state.resting)


@dataclass(frozen=True)
class Nonsmooth(Solver):
    """For a locally Lipschitz cost with kinks: BFGS with a weak Wolfe search (Lewis and Overton).

    A point is Clarke stationary if, in every neighbourhood, convex combinations of the gradients
    come arbitrarily near zero. A problem has converged when that holds to within `tol`: gradients
    from within `tol` of each variable's range combine to less than `tol` of its slope. Since the
    floor of a sharp valley or a maximum can pass for that, a second descent from beside the point
    must also have returned to the same cost.

    `memory` is a number of pairs to keep in place of a full matrix, which is the default up to
    1,000 dimensions, or fewer in a large batch. Limited memory resolves only a few kinks at once.
    """

    smooth: ClassVar[bool] = False
    max_iterations: ClassVar[int] = 50_000

    memory: int | None = None
    line_search: LineSearch = field(default=WeakWolfe(), kw_only=True)
    stopping: Stopping = field(default=_Reported(), kw_only=True)

    def __post_init__(self) -> None:
        if self.memory is not None:
            integer("memory", self.memory, 1)

    def start(self, problem: Problem, here: Sample) -> _State:
        _refuse_options(problem)
        zeros, rows = problem.column(0), torch.zeros_like(here.grad)
        kept = (
            _PAIRS
            if self._limited(problem)
            else problem.dim + min(problem.dim + _SPARE[0], _SPARE[1])
        )
        finite = here._replace(grad=here.grad.nan_to_num(0, 0, 0))
        return _State(
            here,
            descent=self._begin(problem, finite, problem.variables.sizes(here.x) * _FIRST_LENGTH),
            leading=problem.column(True),
            resting=~here.grad.isfinite().all(-1, keepdim=True),
            idle=zeros,
            points=here.x.repeat(kept, 1, 1),
            grads=here.grad.repeat(kept, 1, 1),
            travel=rows,
            steepest=finite.grad.abs(),
            recent=rows,
            first=here,
            anchor=here.x,
            before=problem.column(math.inf),
            misses=zeros,
            refusals=zeros,
            on_floor=problem.nowhere,
            recalled=problem.nowhere,
        )

    def step(self, problem: Problem, state: _State, active: Tensor) -> _State:
        # A batch is tested in one go, since every evaluation is one of all its problems.
        state.verdict, state.exhausted = None, np.zeros((problem.count, 1), np.bool_)
        if (moving := active & ~state.resting).any():
            self._descend(problem, state, moving)
        else:
            self._conclude(problem, state, active)
        return state

    def _limited(self, problem: Problem) -> LBFGS | None:
        most = min(max(_MOST_NUMBERS // problem.start.numel(), 2 * _PAIRS), _MOST_DIMENSIONS)
        if self.memory is None and problem.dim <= most:
            return None
        return LBFGS(self.memory or _PAIRS, line_search=self.line_search)

    def _begin(
        self, problem: Problem, here: Sample, guess: Tensor, reach: Tensor | int = 1
    ) -> State:
        if limited := self._limited(problem):
            return limited.start(problem, here)
        return _bfgs.start(problem, here, reach * first_lengths(problem, here, guess))

    def _descend(self, problem: Problem, state: _State, active: Tensor) -> None:
        """One step. A descent ends when its steps gain no more than rounding the point could."""
        old = state.descent.here
        if limited := self._limited(problem):
            state.descent = limited.step(problem, state.descent, active)
        else:
            state.descent = _bfgs.step(problem, state.descent, active, self.line_search)
        new = state.descent.here
        state.leading = state.leading | (active & (new.cost < state.here.cost))
        state.here = new.where(active & state.leading, state.here)
        slot = problem.iterations.long().remainder(len(state.points)).expand_as(new.x)[None]
        net = (new.x - state.points.gather(0, slot)[0]).abs() / len(state.points)
        for ring, rows in ((state.points, new.x), (state.grads, new.grad)):
            ring.scatter_(0, slot, rows.where(active, ring.gather(0, slot)))
        # A leap across a floor says nothing of a variable's range.
        reached = new.x.where(state.leading, state.first.x)
        state.travel = state.travel.maximum((reached - problem.start).abs())
        state.steepest = state.steepest.fmax(new.grad.abs())
        faded = state.recent.where(~active | (state.idle > 0), state.recent / 2)
        state.recent = faded.fmax(new.egrad.abs())
        # Steps may undo each other for ever, so their mean over the ring counts too.
        gain = dot(old.egrad, new.x - old.x).abs().fmin(dot(state.recent, net))
        errors = entry_errors(problem, new.x, state.travel, problem.eps**0.5, 1)
        state.idle = (state.idle + 1) * (gain <= dot(state.recent, errors))
        spent = (new.x == old.x).all(-1, keepdim=True) | (state.idle > len(state.points) / 2)
        if not (state.descents or limited):
            # A gentle valley is slow to lengthen the first steps; in flat space a restart does it.
            late = problem.iterations > _FIRST_STEPS * (problem.dim + 2)
            spent = spent | (late & problem.flat_entries.all(-1, keepdim=True))
        state.resting = state.resting | (active & spent)

    def _conclude(self, problem: Problem, state: _State, active: Tensor) -> None:
        """Judge the descents that have ended, and begin the next."""
        variables, here, end = problem.variables, state.here, state.descent.here
        x, widening = here.x, problem.eps ** (-state.refusals / 4)
        near = Neighbourhood.of(problem, x, state.travel, widening)
        # A descent ends some tens of roundings above the minimum.
        # A miss suggests that the cost rounds an entry near zero at the size that it once had.
        share = state.misses.clamp(problem.eps**0.5, 1)
        blur = dot(state.recent, entry_errors(problem, x, state.travel, share, 7 / 8))
        noise = 2 * problem.noise(here).fmax(problem.noise(end))
        # What seems a floor may fall gently, so there the blur is granted only as descents miss.
        blur = noise + blur.where(~state.on_floor, blur.minimum(noise * 2**state.misses))
        lower = here.cost < state.before - blur
        returned = ~lower & (end.cost <= state.before + blur)
        began, finished = (
            problem.extent(state.anchor, problem.toward(state.anchor, a.x))
            for a in (state.first, end)
        )
        # A floor may be a valley that falls too gently to tell, so it must be level a long way.
        unsure = returned & ~(finished <= began * precision(problem) ** _RESTART) & ~state.on_floor
        state.on_floor = state.on_floor | unsure
        bottomless = converged = problem.nowhere
        back = torch.zeros_like(here.grad)
        if (tested := active & ~lower & ~unsure).any():
            # A gradient that is only the rounding of larger terms is no slope.
            terms = variables.spanned(x, state.steepest.fmax(here.egrad.abs()))
            beside = variables.lengths(state.first.x, state.first.grad)
            slopes = beside.fmax(terms * problem.eps**0.5)
            found = certify(problem, here, (state.points, state.grads), near, slopes, tested)
            bottomless = found.holds & at_pole(problem, x, near)
            found = found._replace(holds=found.holds & ~bottomless)
            here = here._replace(grad=found.combination.where(found.holds, here.grad))
            faded = (beside < slopes) & found.holds & returned & ~state.recalled
            back = way_back(problem, here, faded)
            doubtful = (back != 0).any(-1, keepdim=True)
            converged = found.holds & returned & ~doubtful
            state.recalled, unsure = state.recalled | doubtful, unsure | doubtful
            here = self._bundle_step(problem, here, found, tested & ~found.holds)
            lower = lower | (here.cost < state.here.cost - blur)
        state.misses = (state.misses + ~returned) * ~lower
        state.refusals = (state.refusals + (returned & ~unsure)) * ~lower
        state.recalled = state.recalled & ~lower
        ended = converged | bottomless | (state.misses + state.refusals >= _MOST_FAILURES)
        error = _error(problem, x, (state.anchor, end.x), near, state.on_floor)
        state.verdict = _verdict(problem, ended & active, converged, bottomless, error)
        state.exhausted = state.verdict.ended
        higher = end.x.where(end.cost > state.before, state.anchor)
        state.here, state.anchor, state.before = here, here.x, here.cost
        if (active & ~ended).any():
            self._restart(problem, state, higher, back, blur)

    def _bundle_step(
        self, problem: Problem, here: Sample, found: Certificate, mask: Tensor
    ) -> Sample:
        """A search against the shortest combination, which descends along kinks that meet here."""
        if not mask.any():
            return here
        slope = problem.inner(here.x, found.combination, found.step)
        new, _ = self.line_search(problem, here, found.step, slope, problem.ones, mask)
        return new.where(new.cost < here.cost, here)

    def _restart(
        self, problem: Problem, state: _State, higher: Tensor, back: Tensor, blur: Tensor
    ) -> None:
        """Start beside the best point: on opposite sides in turn, and nearer after misses."""
        here, widening = state.here, problem.eps ** (-state.refusals / 4)
        near = Neighbourhood.of(problem, here.x, state.travel, widening)
        lengths = near.radius(_RESTART) * _NEARER ** (state.misses / _ROUND).floor()
        pair, side = divmod(state.descents, 2)
        v = (-1) ** side * lengths * problem.variables.uneven_directions(here.x, pair)
        # On a floor, the way from the higher of the last two ends is the one that might lead down.
        away, far = -problem.toward(here.x, higher), 0.5 ** (1 + state.misses + state.refusals)
        away = (away * (far / problem.extent(here.x, away))).nan_to_num_(0, 0, 0) * state.on_floor
        first = problem.sample(problem.retract(here.x, problem.to_tangent(here.x, v + away)))
        lengths = lengths.maximum(problem.variables.lengths(here.x, away))
        if (doubtful := (back != 0).any(-1, keepdim=True)).any():
            first = plateau_edge(problem, here, back, first.cost, blur).where(doubtful, first)
        finite = (first.cost + first.grad).isfinite().all(-1, keepdim=True)
        first = first.where(finite, here._replace(cost=problem.column(math.inf)))
        # The kinks are soon resolved, and by then the steps along a gentle valley must be long.
        bold = problem.flat_entries & (state.misses < _ROUND)
        reach = torch.ones_like(lengths).masked_fill(bold, problem.eps ** -(1 / 2 + _RESTART))
        state.descent, state.first = self._begin(problem, first, lengths, reach), first
        state.leading, state.resting = problem.nowhere, ~finite
        state.idle, state.descents = problem.column(0), state.descents + 1


def _verdict(
    problem: Problem, ended: Tensor, converged: Tensor, bottomless: Tensor, error: Tensor
) -> Verdict:
    end, won, pole, distance = read(ended, converged, bottomless, error.where(converged, math.inf))
    beyond = problem.tol is not None and problem.tol < problem.eps**NEAR
    status = np.where(won, Status.ROUNDING_FLOOR if beyond else Status.CONVERGED, Status.STALLED)
    return Verdict(
        end > 0, status, error=distance, cause=np.where(pole, Cause.UNBOUNDED, Cause.NONE)
    )


def _error(
    problem: Problem, x: Tensor, ends: tuple[Tensor, Tensor], near: Neighbourhood, floor: Tensor
) -> Tensor:
    """Two descents end about as far from each other as from the minimum, unless it is a `floor`."""
    apart = _MARGIN * problem.norm(ends[0], problem.toward(*ends))
    unit = problem.variables.directions(x, 0)
    radius = problem.norm(x, near.radius(NEAR) * unit)
    rounding = problem.norm(x, problem.variables.resolution(x) * unit)
    return apart.fmin(radius.where(floor, math.inf)) + rounding


def _refuse_options(problem: Problem) -> None:
    functions = problem.objective.functions
    reasons = {
        "hessp=": (functions.hessp, "a kink has no Hessian"),
        "preconditioner=": (problem.scaling.given, "it learns a metric of its own"),
        'grad="finite-differences"': (
            functions.differenced or None,
            'a difference across a kink is no gradient; try method="nelder-mead"',
        ),
    }
    for name, (given, why) in reasons.items():
        if given is not None:
            raise ValueError(f'method="nonsmooth" takes no {name}: {why}')
