"""The stopping rule of the methods that use derivatives: when it measures, and what it asks for."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..manifolds._inputs import integer
from ._arrays import Array, every, largest, read, some
from .local import Local
from .newton import (
    CLEAR,
    CONTRACTION,
    DEPTH,
    Assessment,
    Doubts,
    Effort,
    Estimate,
    Judgement,
    is_dense,
    near_boundary,
    successes,
    to_the_floor,
)
from .problem import Problem
from .sample import Sample
from .stopping import Polish, State, Stopping, Verdict

# The first test is due when the gradient suggests an error of a power of the default `tol`, from
# which one Newton step will do; or of so many roundings. A product of Lanczos is cheaper than an
# iteration, so it comes sooner than a dense Hessian.
_DENSE_POWER, _LANCZOS_POWER, _ROUNDINGS = 0.75, 0.65, 300
# Lanczos also waits until the error should be this share of the root of `tol`.
_MARGIN = 0.1
# If that was too early, the next is due after a fall by this factor.
_FURTHER = 0.01
# After so many iterations the variables' curvatures are measured; then at each doubling.
_CHECKPOINT = 40
# After so many Newton steps of some problems, the others of a batch get their turn.
_TURNS = 8
# A step of this share of each variable's scale is within reach of Newton's method.
_NEAR = 0.1
# A step of under this share of each variable's scale does not feel a valley's bend, unless
# that is very narrow.
_SHORT = 1e-3
# Over a longer step than this, a slope that vanishes may have underflowed with its curvature.
_SAME = 5e-3
# Beyond this condition number, Newton steps are quicker than a method of first order.
_ILL_CONDITIONED = 1e4


class _Record:
    def __init__(self, slope: Array, share: float, dense: bool, spare: int) -> None:
        #: The gradient's norm at a long way from the minimiser; whether the first test may wait.
        self.slope, self.deferrable, norm = slope, np.full(slope.shape, not dense), share * slope
        #: The spare products of Lanczos, and the Newton steps since all problems had their turn.
        self.spare, self.turns = spare, 0
        #: The gradient's norm and the iteration at which a test is due.
        self.norm, self.checkpoint = norm, np.full(norm.shape, _CHECKPOINT)
        #: Whether the last test asked for a Newton step, and its length.
        self.polished = np.zeros(norm.shape, np.bool_)
        self.length = np.full(norm.shape, np.inf)
        #: Whether its step would gain less than the cost can show.
        self.spent, self.doubts = self.polished, Doubts(len(norm))
        #: The last model while it may serve again, and its condition number.
        self.assessment: Assessment | None = None
        self.condition = np.ones(norm.shape)
        self.softest: Tensor | None = None


@dataclass(frozen=True)
class NewtonTest(Stopping):
    """The error is the Newton step's length, plus what the gradient's measured noise can hide.

    A problem succeeds when that is within `tol` of each variable's scale, or when noise is all that
    is left and the error is within eps^(1/3) of it. Directions in which the cost is constant do not
    count. The test moves nothing: it hands the driver the steps that are worth taking.

    In a large problem, Lanczos may spend `spare_products` Hessian products on looking deeper than
    it must.
    """

    spare_products: int = 3

    def __post_init__(self) -> None:
        integer("spare_products", self.spare_products, 0)

    def start(self, problem: Problem, here: Sample) -> _Record:
        step = problem.precondition(here.x, here.grad)
        extent, gain = read(problem.extent(here.x, step), problem.inner(here.x, here.grad, step))
        stationary = ~(extent > CLEAR * problem.eps**0.5) | (gain <= problem.host_noise(here))
        tol, floor = problem.default_tol, max(_ROUNDINGS * problem.eps, CLEAR * problem.tolerance)
        slope = np.where(stationary, np.inf, problem.read(here).norm / np.fmin(extent, 1))
        dense = is_dense(problem, problem.space.most_dim, problem.progress.running)
        share = max(tol ** (_DENSE_POWER if dense else _LANCZOS_POWER), floor)
        return _Record(slope, share, dense, self.spare_products)

    def judge(self, problem: Problem, state: State, running: Tensor) -> Verdict:
        record, here, progress = state.record, state.here, problem.progress
        alive, norm, iterations = progress.running, problem.read(here).norm, progress.iterations
        if some(record.polished):
            # A step that could not be taken gives the method a turn.
            record.polished = record.polished & alive & ((progress.taken > 0) | progress.stuck)
            if some(record.polished) and record.turns < _TURNS:
                record.turns += 1
                return _test(problem, record, here, record.polished)
        if state.ready is not None:
            ready = state.ready | (record.norm == np.inf)
        elif some(ready := norm <= record.norm) and some(record.deferrable & ready):
            ready = _defer(problem, record, here, ready)
        due = ready | progress.stalled | progress.stuck | record.polished
        pausing = iterations >= record.checkpoint
        if not some(waiting := due | pausing):
            return _GO_ON
        # A batch is tested in one go, since every evaluation is one of all its problems.
        if some(alive & ~waiting):
            return Verdict(waiting=waiting)
        record.turns, record.checkpoint = 0, np.where(pausing, 2 * iterations, record.checkpoint)
        # At its floor a gradient falls no further, and yet it may creep and never stall.
        due = (due | (pausing & record.spent)) & alive
        if some(pausing):
            due |= pausing & alive & near_boundary(problem, here.x, True)[1]
        pausing = pausing & alive & ~due
        if some(pausing):
            if progress.hybrid and is_dense(problem, problem.space.most_dim, pausing):
                due = due | pausing
            elif not problem.variables.alone:
                problem.equilibrate(here, problem.column(pausing))
        return _test(problem, record, here, due) if some(due) else _GO_ON


_GO_ON = Verdict()


def _defer(problem: Problem, record: _Record, here: Sample, ready: Array) -> Array:
    """Lanczos takes about as long as the solve, so it waits until one Newton step should end that.

    Beside the gradient, the error is greater by the condition number that the descent has shown.
    """
    condition = problem.progress.condition(problem.host_noise(here))
    share = np.fmax(
        _MARGIN * (problem.tolerance or problem.default_tol) ** 0.5 / condition,
        _ROUNDINGS * problem.eps,
    )
    deferred = np.fmin(record.norm, record.slope * share)
    record.norm = np.where(record.deferrable & ready, deferred, record.norm)
    record.deferrable = record.deferrable & ~ready
    due: Array = problem.read(here).norm <= record.norm
    return due


def _test(problem: Problem, record: _Record, here: Sample, mask: Array) -> Verdict:
    progress, local = problem.progress, problem.local(here, mask)
    if local.whole and problem.objective.floor:
        if (better := to_the_floor(problem, local, mask)) is not None:
            record.norm, record.assessment = np.where(mask, np.inf, record.norm), None
            return Verdict(waiting=progress.running, better=better)
        local.hold_resting_entries()
    assessment, estimate = _assess(problem, record, local, mask)
    estimate = estimate._replace(blind=record.doubts.weigh(assessment, local, estimate, mask))
    judgement = Judgement(assessment, local, estimate, mask, record.length)
    if problem.variables.all_flat and local.offset is None:
        judgement.refuse(record.doubts.recedes(estimate, mask))
    slow = progress.iterations >= _CHECKPOINT
    # In float64, a quick solve has met nothing that could hide a curvature, unless it has leapt
    # far along a line. Only a dense model follows a valley cheaply enough to check that.
    leapt = problem.variables.any_flat and assessment.dense
    going = judgement.conclude(slow | (problem.eps > DEPTH) | leapt)
    verdict = Verdict(
        mask & ~going, judgement.status, None, judgement.better, judgement.error, judgement.cause
    )
    going = going & ~judgement.moved
    record.doubts.fell(judgement.curved, problem.eps)
    model, ill = assessment.model, record.condition > _ILL_CONDITIONED
    # By Lanczos alone, a Newton step is worth its products only if it nearly ends the solve.
    cheap = assessment.dense or local.preconditioned or local.offset is not None
    newton = (
        progress.stalled | judgement.concave | (estimate.extent <= (_NEAR if cheap else _SHORT))
    )
    newton |= estimate.of_range <= problem.tolerance  # Its contraction decides.
    newton |= estimate.noise_only  # The method has nothing to go by.
    newton |= (record.polished & (progress.taken >= 1)) | (local.offset is not None)
    crawls = ill | judgement.cornered
    newton = going & (newton | (slow & crawls & progress.hybrid & assessment.dense))
    real = judgement.concave | ~(estimate.noise_only | assessment.noise.rough)
    # While steps make much of the whole decrease, a line search that can lengthen them is better.
    bends = estimate.extent > np.fmin(_SHORT, record.condition**-0.5)
    valley = ill & real & bends & (judgement.gain < _NEAR * progress.decrease)
    curved = newton & (judgement.proven | valley)
    record.norm = np.where(mask, _FURTHER * problem.read(here).norm, record.norm)
    record.norm[judgement.moved] = np.inf
    record.spent = np.where(mask, judgement.gain <= judgement.noise, record.spent)
    record.polished = newton & (cheap | ~judgement.concave | progress.stuck)
    record.length = np.where(record.polished, estimate.length, np.inf)
    # A model that took a falling direction for flat is of no further use.
    record.assessment = assessment if some(newton) and not some(judgement.curved) else None
    if not some(newton):
        return verdict
    polish = Polish(newton, judgement.step, judgement.gain, judgement.concave, real)
    if some(curved) and assessment.dense and local.whole:
        polish = polish._replace(correction=lambda there: model.correction(there)[0])
    return verdict._replace(waiting=~mask, polish=polish)


def _assess(
    problem: Problem, record: _Record, local: Local, mask: Array
) -> tuple[Assessment, Estimate]:
    """By the last Hessian while that converges quickly, and else by a new one."""
    earlier, progress = record.assessment, problem.progress
    whole_steps = record.polished & (progress.taken == 1) & ~progress.stuck
    if earlier is not None and every(whole_steps | ~mask) and local.continues(earlier.local):
        estimate = earlier.estimate(local)
        if every(_serves(earlier, local, estimate, record.length) | ~mask):
            return earlier, estimate
    record.assessment = earlier = None  # Its memory is free for the new one.
    assessment = Assessment(
        problem, local, mask, Effort(record.spare, None, record.condition, record.softest)
    )
    record.condition = np.where(mask, assessment.model.condition(), record.condition)
    if not assessment.dense:
        ill = mask & (record.condition > _ILL_CONDITIONED)
        record.softest = assessment.model.softest() * problem.column(ill) if some(ill) else None
    return assessment, assessment.estimate(local)


def _serves(earlier: Assessment, local: Local, estimate: Estimate, last: Array) -> Array:
    """Whether a model from another point may give the next step, or end the solve."""
    problem, model, old = earlier.problem, earlier.model, earlier.local.here.x
    quick = (estimate.length <= CONTRACTION * last) & ~largest(model.concave)
    if not some(ends := np.logical_or(*successes(problem, local, estimate, last))):
        return quick & earlier.dense
    (moved,) = read(problem.extent(old, problem.toward(old, local.here.x)))
    # Within this distance, the least curvature is taken to have stayed as it was.
    close = np.fmin(
        _NEAR / model.condition() ** 0.5, np.where(largest(model.small), _SHORT / CLEAR, _SAME)
    )
    valid = earlier.conclusive & (moved <= close) & ~estimate.blind
    if earlier.dense:
        return np.where(ends, valid & (quick | estimate.noise_only), quick)
    # Lanczos gives only a bound, which must leave no slope along a direction that it has missed.
    reliable = local.preconditioned | (estimate.of_range <= earlier.reliable)
    return ends & valid & earlier.complete & reliable


def estimate_error(problem: Problem, here: Sample, mask: Array) -> Array:
    """The error of points that something else has ended, for no more work than they took."""
    local, most = problem.local(here, mask), _CHECKPOINT + int(problem.progress.iterations.max())
    assessment = Assessment(problem, local, mask, Effort(most=most))
    convex = ~largest(assessment.model.concave) & ~assessment.noise.rough
    return np.where(convex, assessment.estimate(local).error, np.inf)
