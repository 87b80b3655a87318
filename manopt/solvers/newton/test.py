"""The stopping rule of the methods that use derivatives."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .._arrays import Array, every, largest, read, some
from .._variables import greatest_ratio
from ..local import Local
from ..problem import Problem
from ..result import Cause, Status
from ..sample import Sample
from ..stopping import Polish, State, Stopping, Verdict
from ._estimate import Assessment, Estimate, is_dense
from ._far import GROWN, GROWN_IN_VAIN, look_further, runs_away, search_plateau
from ._model import NEAR_FLOOR
from ._noise import CLEAR
from ._valley import walk

# The first test is due when the gradient suggests an error of this power of `tol`, from which one
# Newton step will do; or of so many roundings.
_LATE, _ROUNDINGS = 0.75, 300
# Lanczos converges more slowly than a method that is under way. So there the test waits until the
# gradient, times the condition number that k iterations suggest, is near `tol`: k² / this.
_PATIENT = 3000
# If that was too early, the next is due after a fall by this factor.
_FURTHER = 0.01
# After so many iterations the variables' curvatures are measured; then at each doubling.
_CHECKPOINT = 40
# A step of this share of each variable's scale is within reach of Newton's method.
_NEAR = 0.1
# A Hessian serves again while each step is within this share of the last.
_CONTRACTION = 0.1
# A step of under this share of each variable's scale does not feel a valley's bend.
_SHORT = 1e-3
# Beyond this condition number, Newton steps are quicker than a method of first order.
_ILL_CONDITIONED = 1e4
# Differences of a cost are blind unless a long move changes it by so many roundings.
_VISIBLE = 1000


@dataclass
class _Record:
    #: The gradient's norm and the iteration at which a test is due.
    norm: Array
    checkpoint: Array
    #: Whether the last test asked for a Newton step, and how long that was.
    polished: Array
    length: Array
    assessment: Assessment | None = None
    #: The condition number that the last test found.
    condition: Array | float = 1.0
    #: Whether the steps are following a curved valley.
    bent: Array | bool = False
    #: For Lanczos, a bound on the norm times the square of the iterations, and one on the norm.
    patient: tuple[Array, Array] | None = None


@dataclass(frozen=True)
class NewtonTest(Stopping):
    """The error is the Newton step's length, plus what the gradient's measured noise can hide.

    A problem succeeds when that is within `tol` of each variable's scale, or when noise is all that
    is left and the error is within eps^(1/3) of it. Directions in which the cost is constant do not
    count. The test moves nothing: it hands the driver the steps that are worth taking.
    """

    def start(self, problem: Problem, here: Sample) -> _Record:
        reading, mask = problem.read(here), problem.progress.running
        step = problem.precondition(here.x, here.grad)
        extent, gain = read(problem.extent(here.x, step), problem.inner(here.x, here.grad, step))
        stationary = ~(extent > CLEAR * problem.eps**0.5) | (gain <= problem.host_noise(here))
        tol = max(problem.tolerance, problem.default_tol)
        slope = np.where(stationary, np.inf, reading.norm / np.fmin(extent, 1))
        norm = slope * max(tol**_LATE, _ROUNDINGS * problem.eps)
        record = _Record(norm, np.full(mask.shape, _CHECKPOINT), np.zeros_like(mask), norm + np.inf)
        if not is_dense(problem, problem.space.most_dim, mask):
            record.patient = slope * tol * _PATIENT, slope * _ROUNDINGS * problem.eps
        return record

    def judge(self, problem: Problem, state: State, running: Tensor) -> Verdict:
        record, here, progress = state.record, state.here, problem.progress
        alive, norm = progress.running, problem.read(here).norm
        ready = norm <= record.norm
        if state.ready is not None:
            ready = state.ready | (record.norm == np.inf)
        elif record.patient and some(ready):
            ready &= (norm * progress.iterations**2 <= record.patient[0]) | (
                norm <= record.patient[1]
            )
        due = ready | progress.stalled | progress.stuck
        if some(record.polished):
            # A step that could not be taken gives the method a turn.
            record.polished = record.polished & alive & ((progress.taken > 0) | progress.stuck)
            if some(record.polished):
                return self._test(problem, record, here, record.polished)
        pausing = progress.iterations >= record.checkpoint
        # A batch is tested in one go, since every evaluation is one of all its problems.
        if some(alive & ~(waiting := due | pausing)):
            return Verdict(waiting=waiting) if some(waiting) else Verdict()
        due, pausing = due & alive, pausing & alive & ~due
        record.checkpoint = np.where(
            progress.iterations >= record.checkpoint, 2 * progress.iterations, record.checkpoint
        )
        if some(pausing):
            if progress.hybrid and is_dense(problem, problem.space.most_dim, pausing):
                due = due | pausing
            elif not problem.variables.alone:
                problem.equilibrate(here, problem.column(pausing))
        return self._test(problem, record, here, due) if some(due) else Verdict()

    def _test(self, problem: Problem, record: _Record, here: Sample, mask: Array) -> Verdict:
        progress, local = problem.progress, problem.local(here, mask)
        assessment, estimate = _assess(problem, record, local, mask)
        model, noise = assessment.model, problem.host_noise(local.here)
        converged, floor = _successes(problem, record, estimate, noise)
        conclusive = mask & assessment.conclusive & ~estimate.blind
        success = conclusive & (converged | floor)
        outcome = _Outcome(mask, np.where(converged, Status.CONVERGED, Status.ROUNDING_FLOOR))
        if some(rough := mask & assessment.noise.rough):
            outcome.fail(rough & assessment.noise.random, Status.STALLED, Cause.RANDOM)
        step, gain, concave = estimate.step, estimate.gain, largest(model.concave)
        if some(troubled := success | (mask & (progress.stalled | progress.stuck | concave))):
            wrong = assessment.noise.wrong_gradient(troubled, noise)
            outcome.fail(wrong, Status.STALLED, Cause.GRADIENT)
        if some(examined := (success | rough | progress.stuck) & outcome.open):
            least = np.where(examined, CLEAR * (noise + gain * success), np.inf)
            move, fall = _examine(assessment, local, estimate, least, success, outcome)
            if some(lower := (fall > 0) & outcome.open):
                step, gain = move.where(problem.column(lower), step), np.where(lower, fall, gain)
                success, concave = success & ~lower, concave | lower
        # In float64, a solve that was quick has met nothing that could hide a curvature.
        hard = (progress.iterations >= _CHECKPOINT) | (problem.eps > NEAR_FLOOR**2)
        if some(
            flat := (success | (mask & estimate.blind & progress.stuck))
            & outcome.open
            & hard
            & largest(model.doubtful)
        ):
            move, fall, share = walk(assessment, flat, noise)
            reach, extent = read(
                problem.norm(local.here.x, move),
                greatest_ratio(
                    problem.variables.lengths(local.here.x, move), assessment.scales.scale
                ),
            )
            estimate = estimate._replace(error=estimate.error + share * reach)
            step, gain = (
                move.where(problem.column(lower := fall > 0), step),
                np.where(lower, fall, gain),
            )
            conclusive |= (share > 0) & assessment.conclusive
            success, concave = (success | (conclusive & floor & flat)) & ~lower, concave | lower
            outcome.status = np.where(
                outcome.open & (share * extent > problem.tolerance),
                Status.ROUNDING_FLOOR,
                outcome.status,
            )
            outcome.fail(
                share * extent > problem.eps ** (1 / 3), Status.NO_DIGITS_LEFT, Cause.CONDITIONING
            )
        outcome.open &= ~success
        if some(stuck := outcome.open & progress.stuck):
            _diagnose(assessment, local, estimate, noise, stuck, outcome)
        crawls = progress.hybrid and assessment.dense and progress.iterations >= _CHECKPOINT
        newton = (
            progress.stalled | concave | (estimate.extent <= _NEAR) | (local.offset is not None)
        )
        newton |= (record.polished & (progress.taken >= 1)) | (
            crawls & (model.condition() > _ILL_CONDITIONED)
        )
        newton &= outcome.open
        record.norm = np.where(mask, _FURTHER * problem.read(here).norm, record.norm)
        record.polished, record.length = newton, np.where(newton, estimate.length, np.inf)
        record.assessment = assessment if some(newton) else None
        real = concave | ~(estimate.noise_only | rough)
        # A step that the line search had to shorten suggests a curved valley.
        curved = (
            newton
            & real
            & (record.bent | (progress.taken < 1))
            & (model.condition() > _ILL_CONDITIONED)
        )
        record.bent = curved & (progress.taken > 0) & (estimate.extent > _SHORT)
        valley = type(local) is Local and assessment.dense and some(record.bent)
        polish = Polish(
            newton,
            step,
            gain,
            concave,
            real,
            (lambda there: model.correction(there)[0]) if valley else None,
        )
        known = conclusive & ~outcome.unknown
        return Verdict(
            mask & ~outcome.open,
            outcome.status,
            ~mask if some(newton) else None,
            error=np.where(known, estimate.error, np.inf),
            cause=outcome.cause,
            polish=polish if some(newton) else None,
        )


class _Outcome:
    """The first failure that is found for a problem stands."""

    def __init__(self, mask: Array, status: Array) -> None:
        self.open, self.status, self.cause = mask.copy(), status, np.zeros_like(status)
        self.unknown = np.zeros_like(mask)

    def fail(self, mask: Array, status: Status, cause: Cause = Cause.NONE) -> None:
        if some(mask := mask & self.open):
            self.status, self.cause = (
                np.where(mask, status, self.status),
                np.where(mask, cause, self.cause),
            )
            self.open &= ~mask
            self.unknown |= mask & (cause is not Cause.CONDITIONING)


def _assess(
    problem: Problem, record: _Record, local: Local, mask: Array
) -> tuple[Assessment, Estimate]:
    """By the last Hessian while that converges quickly, and else by a new one."""
    earlier = record.assessment
    if earlier is not None and every(record.polished | ~mask) and local.continues(earlier.local):
        estimate, model = earlier.estimate(local), earlier.model
        x, old = local.here.x, earlier.local.here.x
        (moved,) = read(problem.extent(old, problem.toward(old, x)))
        ready = np.logical_or(
            *_successes(problem, record, estimate, problem.host_noise(local.here))
        )
        # Within this distance, the least curvature is taken to have stayed as it was.
        close = np.where(largest(model.small), NEAR_FLOOR, _NEAR / model.condition() ** 0.5)
        valid = earlier.conclusive & (moved <= close) & ~estimate.blind
        quick = (estimate.length <= _CONTRACTION * record.length) & ~largest(model.concave)
        if not earlier.dense:  # It has no step for the new gradient, and its bound must be small.
            valid, quick = (
                valid & (estimate.of_range <= problem.default_tol) & (not problem.space.single),
                False,
            )
        serves = np.where(ready, valid & (quick | estimate.noise_only | (not earlier.dense)), quick)
        if every((serves & (problem.progress.taken == 1) & ~problem.progress.stuck) | ~mask):
            return earlier, estimate
    record.assessment = earlier = None  # Its memory is free for the new one.
    assessment = Assessment(problem, local, mask, condition=record.condition)
    record.condition = np.where(mask, assessment.model.condition(), record.condition)
    return assessment, assessment.estimate(local)


def _successes(
    problem: Problem, record: _Record, estimate: Estimate, noise: Array
) -> tuple[Array, Array]:
    """Whether the error is within `tol`, and whether it is at a rounding floor that will do."""
    tol, slow = problem.tolerance, estimate.length > _CONTRACTION * record.length
    # While each step gains a digit, a variable that has shrunk is measured by its new size.
    converged = (estimate.of_range <= tol) & ((estimate.of_own <= tol) | slow | estimate.noise_only)
    spent = estimate.noise_only | (problem.progress.stuck & (estimate.gain <= CLEAR * noise))
    return converged, spent & (estimate.of_scale <= problem.eps ** (1 / 3))


def _examine(
    assessment: Assessment,
    local: Local,
    estimate: Estimate,
    least: Array,
    success: Array,
    outcome: _Outcome,
) -> tuple[Tensor, Array]:
    """Look beyond the model, where `least` is finite; returns moves to lower ground, and the falls."""
    problem, model = assessment.problem, assessment.model
    # Along a step that the same Hessian has shrunk tenfold, the cost is a parabola.
    lower = look_further(
        assessment, local, estimate.step if local is assessment.local else None, least
    )
    if some(model.doubtful) or some(assessment.noise.idle):
        lower, fades, travelled = search_plateau(assessment, lower, least)
        fades &= lower.fall == 0
        outcome.fail(fades & travelled, Status.DIVERGING)
        outcome.fail(fades, Status.NO_DIGITS_LEFT, Cause.PLATEAU)
    if some(flat := success & largest(model.doubtful) & (lower.fall == 0)):
        outcome.fail(
            flat & runs_away(problem, local.here.x, model.flat_direction(), GROWN), Status.DIVERGING
        )
    if problem.objective.functions.differenced:
        rounding = problem.eps * np.abs(problem.read(local.here).cost)
        outcome.fail(
            success & (assessment.noise.stiffness < _VISIBLE * rounding), Status.NO_DIGITS_LEFT
        )
    return lower


def _diagnose(
    assessment: Assessment,
    local: Local,
    estimate: Estimate,
    noise: Array,
    mask: Array,
    outcome: _Outcome,
) -> None:
    """Name the likeliest cause for the problems in `mask`, which nothing improves."""
    problem, invisible = assessment.problem, estimate.gain <= CLEAR * noise
    if problem.objective.functions.differenced:
        outcome.fail(mask & (invisible | estimate.noise_only), Status.NO_DIGITS_LEFT)
    outcome.fail(
        mask & runs_away(problem, local.here.x, estimate.step, GROWN_IN_VAIN), Status.DIVERGING
    )
    outcome.fail(mask & assessment.noise.rough, Status.STALLED, Cause.KINK)
    outcome.fail(mask & estimate.noise_only, Status.NO_DIGITS_LEFT, Cause.CONDITIONING)
    outcome.fail(mask & invisible, Status.NO_DIGITS_LEFT)
    outcome.fail(mask, Status.STALLED)


def estimate_error(problem: Problem, here: Sample, mask: Array) -> Array:
    """The error of points that something else has ended, for no more work than they took."""
    local = problem.local(here, mask)
    assessment = Assessment(
        problem, local, mask, _CHECKPOINT + int(problem.progress.iterations.max())
    )
    convex = ~largest(assessment.model.concave) & ~assessment.noise.rough
    return np.where(convex, assessment.estimate(local).error, np.inf)
