"""From an estimate of the error to an ending, or to a step that is worth taking."""

import numpy as np
from torch import Tensor

from .._arrays import Array, largest, read, some
from .._variables import greatest_ratio
from ..local import Local
from ..problem import Problem
from ..result import Cause, Status
from ..sample import Sample
from ._boundary import near_boundary, projected_step
from ._estimate import DEPTH, Assessment, Estimate
from ._far import GROWN, GROWN_IN_VAIN, escaped, look_further, require_definite, runs_away
from ._noise import CLEAR
from ._plateau import Plateau, search_null_space, search_plateau
from ._ray import Lower
from ._valley import walk

#: Steps converge quickly while each is within this share of the last.
CONTRACTION = 0.1
# Within this share of `tol`, a Newton step has little to add.
_AMPLE = 1e-3
# Noise has been overrated while steps still take this share off the cost.
_FALLING = 0.1
# Differences of a cost are blind unless a long move changes it by so many roundings.
_VISIBLE = 1000
# A step of this share of a variable's scale that gains nothing may be on its way to infinity.
_ONWARD = 0.1


def successes(
    problem: Problem, local: Local, estimate: Estimate, last: Array
) -> tuple[Array, Array]:
    """Whether the error is within `tol`, and whether it is at a rounding floor that will do.

    `last` is the length of the Newton step that led here, or inf.
    """
    tol, progress, slow = problem.tolerance, problem.progress, estimate.length > CONTRACTION * last
    # While each step gains a digit, a variable that has shrunk is measured by its new size.
    converged = (estimate.of_range <= tol) & ((estimate.of_own <= tol) | slow | estimate.noise_only)
    before, now = progress.readings[-2:][0].cost, progress.readings[-1].cost
    share = _FALLING * np.abs(now)
    untried = (last == np.inf) & (progress.iterations > 0)
    if type(local) is Local:  # The first Newton step costs one evaluation, and doubles the digits.
        ample = estimate.of_own <= _AMPLE * tol
        converged &= ~untried | ample | estimate.noise_only | progress.stuck
    spent = estimate.noise_only & ~((estimate.gain > share) & ((before - now > share) | untried))
    if some(progress.stuck):
        invisible = estimate.gain <= CLEAR * problem.host_noise(local.here)
        # Steps that shrink at a steady rate have the sum of a geometric series still to go.
        rate = np.where((progress.taken > 0) & ~estimate.blind, estimate.length / last, 0)
        invisible &= estimate.of_scale <= np.abs(1 - rate) * problem.eps ** (1 / 3)
        spent = np.where(progress.stuck, estimate.noise_only | invisible, spent)
    return converged, spent & (estimate.of_scale <= problem.eps ** (1 / 3))


class Judgement:
    """One test of the problems in `mask`. The first failure that is found for a problem stands."""

    def __init__(
        self, assessment: Assessment, local: Local, estimate: Estimate, mask: Array, last: Array
    ) -> None:
        self.assessment, self.local, self.estimate = assessment, local, estimate
        self.problem = problem = assessment.problem
        self.noise, conclusive = problem.host_noise(local.here), mask & assessment.conclusive
        converged, floor = successes(problem, local, estimate, last)
        self._within = conclusive & (converged | floor)
        #: The problems that have not failed, and those of them that have succeeded so far.
        self.open, self.success = mask.copy(), self._within & ~estimate.blind
        self.status: Array = np.where(converged, Status.CONVERGED, Status.ROUNDING_FLOOR)
        self.cause = np.zeros_like(self.status)
        self.error = np.where(conclusive & ~estimate.blind, estimate.error, np.inf)
        #: The step to take, its predicted decrease, and whether that is not by the slope alone.
        self.step, self.gain = estimate.step, estimate.gain
        self.concave = largest(assessment.model.concave)
        #: Whether the whole step is known to lead lower, and whether by a valley that looked flat.
        self.proven = self.curved = np.zeros_like(mask)
        #: Whether some direction has looked flat, and no walk along it has risen.
        self._level = largest(assessment.model.doubtful)
        #: Lower points that no tangent vector of ordinary length leads to, and who has one.
        self.better: Sample | None = None
        self.moved = self.proven
        #: Whether the point is near the boundary of an open manifold.
        self.cornered = self.proven

    def refuse(self, receding: Array) -> None:
        """Problems that are on their way to infinity do not succeed."""
        self._fail(receding & self.success, Status.DIVERGING)

    def conclude(self, hard: Array) -> Array:
        """Returns the problems that go on. Those that were `hard` may hide a curvature."""
        progress, noise, model = self.problem.progress, self.assessment.noise, self.assessment.model
        self._leave_the_boundary(some(hard & self.open))
        if some(rough := self.open & noise.rough):
            self._fail(rough & noise.random, Status.STALLED, Cause.RANDOM)
        if some(
            suspect := self.open & (self.success | progress.stalled | progress.stuck | self.concave)
        ):
            self._check_gradient(suspect & ~rough)
        if some(mask := self.open & (self.success | rough | progress.stuck)):
            self._look_further(mask)
        candidates = self.success | (self._within & progress.stuck)
        if some(mask := self.open & candidates & hard & largest(model.doubtful)):
            self._walk(mask)
        if some(mask := self.open & (self.estimate.extent > _ONWARD) & (self.gain <= self.noise)):
            away = runs_away(self.problem, self.local.here.x, self.step, GROWN)
            self._fail(mask & away, Status.DIVERGING)
        if some(mask := self.open & ~self.success & progress.stuck):
            self._diagnose(mask)
        self.cause[self.open & self.success & self._level] = Cause.LEVEL
        going: Array = (self.open & ~self.success) | self.moved
        return going

    def _check_gradient(self, mask: Array) -> None:
        if some(wrong := self.assessment.noise.wrong_gradient(mask, self.noise)):
            # Far out, a stock loss rounds terms away that its gradient keeps.
            away = runs_away(self.problem, self.local.here.x, self.step, GROWN_IN_VAIN)
            self._fail(wrong & away, Status.DIVERGING)
            self._fail(wrong, Status.STALLED, Cause.GRADIENT)

    def _leave_the_boundary(self, hard: bool) -> None:
        problem, here = self.problem, self.local.here
        near, self.cornered = near_boundary(problem, here.x, hard)
        if some(mask := self.cornered & self.open) and self.local.whole:
            now, progress = problem.read(here), problem.progress
            rounding = CLEAR * problem.eps * (np.abs(now.cost) + now.sensitivity)
            # It must do better than a Newton step that can be believed.
            rival = self.gain * ~(self.concave | progress.stalled | progress.stuck)
            noise = np.where(self.assessment.noise.rough, rounding, CLEAR * self.noise)
            least = np.where(mask, np.fmax(noise, rival), np.inf)
            self.better = projected_step(problem, here, near, least)
        if self.better is not None:
            self.moved = problem.read(self.better).cost < problem.read(here).cost
            self.open, self.success = self.open & ~self.moved, self.success & ~self.moved

    def _fail(self, mask: Array, status: Status, cause: Cause = Cause.NONE) -> None:
        if some(mask := mask & self.open):
            self.status[mask], self.cause[mask], self.open[mask] = status, cause, False
            if cause is not Cause.CONDITIONING:
                self.error[mask] = np.inf

    def _descend(self, move: Tensor, fall: Array) -> Array:
        """Where `move` has lowered the cost, the point is no minimum after all."""
        if some(lower := self.open & (fall > 0)):
            self.step = move.where(self.problem.column(lower), self.step)
            self.gain, self.concave = np.where(lower, fall, self.gain), self.concave | lower
            self.proven = self.proven | lower
            self.success, self._within = self.success & ~lower, self._within & ~lower
        return lower

    def _look_further(self, mask: Array) -> None:
        assessment, local, problem = self.assessment, self.local, self.problem
        model, least = (
            assessment.model,
            np.where(mask, CLEAR * (self.noise + self.gain * self.success), np.inf),
        )
        # Along a step that the same Hessian has shrunk tenfold, the cost is a parabola.
        lower = look_further(
            assessment, local, self.step if local is assessment.local else None, least
        )
        if problem.scaling.given is not None and not assessment.dense:
            require_definite(assessment, local, np.where(self.success, least, np.inf))
        if some(model.doubtful) or some(assessment.noise.idle):
            lower = self._fail_on(search_plateau(assessment, lower, least))
        # A fit that is singular gets a dense model, or has a gauge.
        lines = problem.variables.any_flat and local.whole and not local.preconditioned
        unseen = self.open & self.success & ~self._level & (lower.fall == 0)
        if lines and not assessment.dense and some(unseen):
            plateau, found = search_null_space(assessment, lower, least, unseen)
            lower, self._level = self._fail_on(plateau), self._level | found
        self._descend(*lower)
        if not problem.variables.compact and some(flat := self.success & largest(model.doubtful)):
            self._fail(escaped(assessment, local, flat, least), Status.DIVERGING)
        if problem.objective.functions.differenced:
            rounding = problem.eps * np.abs(problem.read(local.here).cost)
            blind = assessment.noise.stiffness < _VISIBLE * rounding
            self._fail(self.success & blind, Status.NO_DIGITS_LEFT)

    def _fail_on(self, plateau: Plateau) -> Lower:
        fades = plateau.fades & (plateau.lower.fall == 0)
        self._fail(
            fades & self.assessment.model.kinked() & ~self.success, Status.STALLED, Cause.KINK
        )
        self._fail(fades & plateau.travelled, Status.DIVERGING)
        self._fail(fades, Status.NO_DIGITS_LEFT, Cause.PLATEAU)
        return plateau.lower

    def _walk(self, mask: Array) -> None:
        problem, x = self.problem, self.local.here.x
        noise = CLEAR * self.noise  # A long retraction rounds more than a short one.
        if problem.variables.all_flat:  # Costs are compared at the rounded points themselves.
            noise = np.fmin(
                self.noise,
                self.assessment.noise.cost
                + CLEAR * problem.eps * np.abs(problem.read(self.local.here).cost),
            )
        move, fall, share, lost = walk(self.assessment, mask, noise)
        if problem.eps > DEPTH:  # Rounding then hides curvatures that ordinary problems have.
            self._fail(lost, Status.NO_DIGITS_LEFT)
        self.curved = self._descend(move, fall)
        if some(risen := share > 0):
            lengths, scale = problem.variables.lengths(x, move), self.assessment.scales.scale
            length, extent = read(problem.norm(x, move), greatest_ratio(lengths, scale))
            self.error = np.where(risen, self.estimate.error + share * length, self.error)
            self.status[beyond := risen & (share * extent > problem.tolerance)] = (
                Status.ROUNDING_FLOOR
            )
            self._fail(
                share * extent > problem.eps ** (1 / 3), Status.NO_DIGITS_LEFT, Cause.CONDITIONING
            )
            unfinished = beyond & ~(self.estimate.noise_only | problem.progress.stuck)
            self.success, self._level = (self.success | risen) & ~unfinished, self._level & ~risen

    def _diagnose(self, mask: Array) -> None:
        """Name the likeliest cause for problems that nothing improves."""
        problem, estimate = self.problem, self.estimate
        invisible = estimate.gain <= CLEAR * self.noise
        if problem.objective.functions.differenced:
            self._fail(mask & (invisible | estimate.noise_only), Status.NO_DIGITS_LEFT)
        away = runs_away(problem, self.local.here.x, estimate.step, GROWN_IN_VAIN)
        self._fail(mask & away, Status.DIVERGING)
        cornered = near_boundary(problem, self.local.here.x, False)[1]
        self._fail(mask & cornered, Status.STALLED, Cause.BOUNDARY)
        kinked = self.assessment.noise.rough | self.assessment.model.kinked()
        self._fail(mask & kinked, Status.STALLED, Cause.KINK)
        self._fail(mask & estimate.noise_only, Status.NO_DIGITS_LEFT, Cause.CONDITIONING)
        self._fail(mask & invisible, Status.NO_DIGITS_LEFT)
        self._fail(mask, Status.STALLED)
