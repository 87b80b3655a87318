"""Of many tests, one would pass by chance. So what earlier ones have found still counts."""

import numpy as np

from .._arrays import Array, largest, on_host, some
from ..local import Local
from ._estimate import DEPTH, Assessment, Estimate
from ._noise import CLEAR

# Terms of a cost cancel if its measured noise is so many of its own roundings.
_CANCELLING = 300
# Down an exponential tail, so many Newton steps in a row have lengths within this share.
_IN_A_ROW, _STEADY = 3, 0.1
# Two measurements of one curvature agree to this share.
_REPEATED = 0.5


class Doubts:
    def __init__(self, count: int) -> None:
        #: Whether the last test found a slope along a direction of unknown curvature.
        self._blind: Array = np.zeros((count, 1), np.bool_)
        #: In float32, whether the cost has ever fallen along a direction that looked flat.
        self._misled = self._blind
        #: A success must lie below the cost at which noise has hidden far too much, and not above
        #: the lowest cost that was tested.
        self._refuted = self._lowest = np.full((count, 1), np.inf)
        #: The same where the gradient has jumped. Differences take such jumps for a curvature.
        self._jumped = self._refuted
        #: The least curvature that was ever shown to be real, far below the Hessian's rounding.
        self._softest = self._refuted
        #: The last step's length and gain, and how many were as long while their gains fell.
        self._length = self._gain = self._refuted
        self._steady: Array = np.zeros((count, 1), np.int64)

    def weigh(self, assessment: Assessment, local: Local, estimate: Estimate, mask: Array) -> Array:
        """The problems whose error is only a lower bound, by this test or by earlier ones."""
        problem, model = assessment.problem, assessment.model
        cost, noise = problem.read(local.here).cost, CLEAR * problem.host_noise(local.here)
        # A cost that halves has fallen, whatever the probes take for its noise.
        margin = np.fmin(noise, np.where(cost < 0, np.inf, cost / 2))
        blind: Array = estimate.blind | (self._blind & ~problem.progress.stuck)
        blind |= (self._misled & largest(model.doubtful)) | (cost >= self._refuted - margin)
        if some(model.small):  # One that comes out the same again is no rounding.
            theta = np.abs(model.subspace.curvatures)
            blind |= largest(model.doubtful & (np.abs(theta / self._softest - 1) < _REPEATED))
            softest = np.where(model.resolved & mask, theta, np.inf).min(-1, keepdims=True)
            self._softest = np.fmin(softest, self._softest)
        if some(rough := mask & assessment.noise.rough):
            self._jumped = np.where(rough, np.fmin(self._jumped, cost - margin), self._jumped)
        if some(level := cost >= self._jumped - margin) and problem.objective.functions.automatic:
            blind |= level & ~on_host(local.second_order.exact)
        if local.whole and local.offset is None:  # Only noise that went unseen lets a descent rise.
            blind |= cost > self._lowest + CLEAR * noise
            self._lowest = np.fmin(self._lowest, cost + CLEAR * noise)
        noisy = mask & _is_drowned(assessment, local, estimate, noise)
        self._refuted = np.where(noisy, np.fmin(self._refuted, cost - margin), self._refuted)
        self._blind = estimate.blind & mask
        return blind

    def recedes(self, estimate: Estimate, mask: Array) -> Array:
        """Whether steps have gone down a tail, and none above the noise has halved since.

        The slope is then merely lost in rounding, and the direction may be lost with it.
        """
        real, ratio = mask & ~estimate.noise_only, estimate.length / self._length
        steady = real & (np.abs(ratio - 1) < _STEADY) & (2 * estimate.gain < self._gain)
        ended = real & ~steady & ((self._steady < _IN_A_ROW) | (ratio < 1 / 2))
        self._steady = (self._steady + steady) * ~ended
        self._length = np.where(real & (self._steady < _IN_A_ROW), estimate.length, self._length)
        self._gain = np.where(real, estimate.gain, self._gain)
        flags: Array = self._steady >= _IN_A_ROW
        return flags

    def fell(self, mask: Array, eps: float) -> None:
        """The cost of these problems has fallen along a direction that looked flat."""
        self._misled = self._misled | (mask & (eps > DEPTH))


def _is_drowned(assessment: Assessment, local: Local, estimate: Estimate, noise: Array) -> Array:
    problem, model = assessment.problem, assessment.model
    now, eps = problem.read(local.here), problem.eps
    hidden = estimate.noise_only & (estimate.of_scale > CLEAR * eps ** (1 / 3))
    # Where terms cancel, a Hessian that is all noise has either sign.
    cancels = assessment.noise.cost > _CANCELLING * eps * (np.abs(now.cost) + now.sensitivity)
    saddle = largest(model.concave) & (estimate.gain > CLEAR * noise) & cancels
    saddle &= local.offset is None  # A constraint may bar the way out.
    # A small curvature may yet turn out to be that of a flat direction.
    known = ~largest(model.small) & ~assessment.noise.rough
    flags: Array = known & ((hidden & assessment.conclusive) | saddle)
    return flags
