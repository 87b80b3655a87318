"""The quadratic model of the cost, direction by direction."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, finite, largest, length, read, some
from .._variables import greatest_ratio
from ..local import Local
from ..sample import Sample
from ._noise import CLEAR, Noise
from ._refinement import Refinement
from ._subspace import Subspace

#: A number is told from its noise at this multiple of it; two samples of noise allow no less.
SIGNIFICANT = 10
#: One within this multiple passes for noise. Where it fails to by chance, the next test will do.
NOISE = 3
#: Beside the greatest, a curvature of so many times the accuracy of a product is measured again.
UNSURE = 100
# A curvature of under the square of so many roundings of the greatest is none.
_ROUNDINGS = 8
# A curvature is known once it is this multiple of its change.
_KNOWN = 4
# Flat directions lie below the least known curvature by this factor.
_GAP = 2
# Further from the floor than this, and than noise explains, true curvatures would pass for such.
_NEAR_FLOOR = 1e-6
# A direction is soft if the cost rises along it by this power of eps of the most. Its noise is
# then also sought over the long probe, and over this share of that.
_SOFT, _NEARER = 0.25, 1 / 16
# Noise of this power of eps beside the deepest direction could hide a slope, so none is flat.
_LOUD = 0.6
# The numbers in the directions that are measured one by one, which takes several copies.
_MOST_FORMED = 2**21
# The way out of a saddle is first tried over this share of a long way.
_ESCAPE = 0.25
# An error of so many long ways is as good as infinite, and stays in range.
_FAR = 1e6


class Steps(NamedTuple):
    #: The step to take, the Newton step, and two that are as long as what noise can hide.
    vectors: Tensor
    #: The decrease that the first predicts, and the one that noise would.
    gain: Array
    noise_gain: Array
    #: Whether some direction has a slope but no known curvature, so that the step says too little.
    blind: Array


class Model:
    """Curvatures, slopes and noise along the directions of a subspace.

    Near a set of equivalent minima, the Hessian has eigenvalues of either sign that are as small
    as the gradient. They are measured again on the floor of the valley. A direction is *flat*, and
    does not count, if its curvature there is no greater than rounding explains, and its slope is
    noise.
    """

    def __init__(self, subspace: Subspace, noise: Noise, mask: Array, force: Array) -> None:
        """Small curvatures are measured again once the gradient is small, or by `force`."""
        self.subspace, self.noise, self.local = subspace, noise, subspace.local
        #: In each direction, the noise that only longer moves have shown.
        self._lasting = np.zeros_like(subspace.slopes)
        self._measure()
        self._listen_longer(mask)
        theta, slopes = np.abs(subspace.curvatures), np.abs(subspace.slopes)
        (accuracy,) = read(self.local.accuracy)
        top = largest(theta)
        #: Below this curvature, a direction is one of a straight line of minima.
        self.least = (_ROUNDINGS * accuracy) ** 2 * top
        # Were this added to each curvature, no step would be longer than a long way. The second
        # bound keeps a variable that is far from its end, and of no weight, from slowing the rest.
        steepest = largest(slopes / self.reach)
        self.shift = np.fmin(steepest, length(slopes * self.span) / self.reach**2)
        # Off the floor of a curved valley, its directions are turned by about this angle.
        self._tilt = np.fmin(steepest / top, _NEAR_FLOOR**0.5)
        sure = np.maximum(UNSURE * accuracy * top, self.local.least_sure)
        unsure = self.present & ((theta <= sure) | self._drowned())
        # The curvature of the manifold adds a term whose rounding may be all that there is.
        rounding = UNSURE * accuracy * self.local.problem.read(self.local.here).sensitivity
        constant = largest(theta * self.span**2) <= rounding
        constant &= length(slopes) <= UNSURE * length(self.delta)
        # Noise in a soft variable can shorten every span, but not the long probe.
        constant &= np.abs(noise.quadratic) <= CLEAR * rounding * self.local.space.eps ** (1 / 3)
        self.least = np.where(constant, np.inf, self.least)
        unsure |= self.present & constant
        self.small = unsure | (self.present & (theta <= SIGNIFICANT * self.shift))
        self._unsure, self._singular = unsure, np.zeros_like(mask)
        self.doubtful: Array = np.zeros_like(unsure)
        #: The small curvatures that new products have shown to be real, far below the rounding.
        self.resolved: Array = self.doubtful
        # A set of minima has no slope along it, so a curvature beside a like slope is real.
        own = ~unsure & (NOISE * np.minimum(theta, slopes / self.reach) >= self.shift)
        self.concave = self.present & (~self.small | own) & (subspace.curvatures < 0)
        #: Whether the model can show the point to be a minimum.
        self.conclusive = ~largest(unsure | (self.present & (subspace.curvatures < 0)))
        self.curvature = np.maximum(theta, self.shift)
        near = steepest <= max(_NEAR_FLOOR, self.local.space.eps**0.5 / CLEAR) * top
        near |= length(slopes) <= SIGNIFICANT * length(self.delta)
        near |= largest(unsure) & ~largest(unsure & (slopes > 0))  # Going on would show no more.
        if some(again := self.small & mask & (near | force) & ~largest(self.concave)):
            self._measure_again(again, accuracy)
        self.conclusive &= ~noise.rough

    def _measure(self) -> None:
        """The multiple of each direction that is a long way, and the noise of its slope."""
        subspace, local = self.subspace, self.local
        x, k = local.here.x, subspace.curvatures.shape[-1]
        # In a large problem only the lowest directions are formed; the others are stiff.
        formed = k if k >= local.dim else max(1, min(k, CLEAR, _MOST_FORMED // x.numel()))
        directions = subspace.from_frame(subspace.weights[..., :formed].swapaxes(1, 2))
        lengths = local.objective.variables.lengths(x, directions)
        scales = self.noise.scales
        extents, ranges = read(
            *(greatest_ratio(lengths, a)[..., 0].T for a in (scales.own, scales.range))
        )
        if formed < k:
            rest = largest(extents) * subspace.weights[..., formed:].any(1)
            extents, ranges = np.hstack([extents, rest]), np.hstack([ranges, rest])
        self._ranges = ranges
        #: False for the zero vectors that pad a batch.
        self.present = (extents > 0) & (extents < np.inf)
        self.reach = np.where(self.present, 1 / extents, np.inf)
        self.span = np.where(self.present, self.reach, 0)
        self.samples = subspace.coordinates(self.noise.samples)
        self.samples[:, 1] += self._lasting
        self.delta = np.hypot(self.samples[:, 0], self.samples[:, 1]) / 2**0.5

    def _listen_longer(self, mask: Array) -> None:
        """Where large terms cancel, their roundings can stay in step over a short move.

        That matters along a soft direction. Over longer moves, such noise is what the Hessian
        misses and what does not shrink with the move.
        """
        subspace, noise, eps = self.subspace, self.noise, self.local.space.eps
        pull = np.abs(subspace.curvatures) * self.span
        depth = pull * self.span
        if not some(soft := mask & self.present & (depth < eps**_SOFT * largest(depth))):
            return
        far = subspace.coordinates(noise.unpredicted(1)[None])[:, 0]
        # The change that the move itself makes is no noise, and nor is the rounding of that.
        change = eps ** (1 / 3) * (pull + UNSURE * eps * largest(pull))
        if not some(soft := soft & (np.abs(far) > change + NOISE * self.delta)):
            return
        near = subspace.coordinates(noise.unpredicted(_NEARER)[None])[:, 0]
        lasts = np.abs(near) > _NEARER**0.5 * np.abs(far)
        if some(noisy := lasts & largest(soft & lasts)):
            self._lasting = np.where(noisy, near, 0)
            self._measure()

    def kinked(self) -> Array:
        """Whether the gradient jumps nearby, at the short probes or at the long one."""
        flags: Array = self.noise.kinked | (self.noise.abrupt & largest(self._lasting != 0))
        return flags

    def _drowned(self) -> Array:
        """Whether noise can hide much of the variables' ranges."""
        flags: Array = np.abs(self.subspace.curvatures) <= SIGNIFICANT * self.delta * self._ranges
        return flags

    def _measure_again(self, small: Array, accuracy: Array) -> None:
        """Tell which of the `small` curvatures are real."""
        subspace, local, noise = self.subspace, self.local, self.noise
        theta, dense = np.abs(subspace.curvatures), subspace.curvatures.shape[-1] >= local.dim
        top, chosen = largest(theta), small
        if exact := dense and local.whole and local.objective.variables.any_flat:
            # Rounding has mixed them with these, and a product may be far better than the matrix.
            chosen = small | (largest(small) & self.present & (theta <= accuracy**0.5 * top))
        step = np.where(self.present & ~self.small, -subspace.slopes / self.curvature, 0)
        refinement = Refinement(subspace, chosen, step)
        refinement.turn(self._lasting)
        least, precise = self.least, accuracy**1.5 * top
        if exact:
            least = least / _KNOWN + _KNOWN * refinement.mixing()
            # A direction that owes much more than this to others is one of a curved valley.
            self.least = np.minimum(least, np.maximum(precise, self.least))
        # The step to the floor is right to first order only.
        missed = SIGNIFICANT * top * length(step / self.reach) ** 2
        self._measure()
        theta = np.abs(subspace.curvatures)
        # Noise may drown a curvature that is as great as any, and that direction is not flat.
        drowned, doubt = self._drowned() & (theta <= local.space.eps**_SOFT * top), theta.copy()
        undecided = small & self.present & (theta > least)
        if some(undecided & (exact | (~drowned & (theta > missed)))):
            rounding = noise.sized(noise.scales.resolution, noise.directions[1])
            refinement.vary(rounding, _ROUNDINGS, doubt)
            # One that is known far better than the whole Hessian needs only to exceed its change.
            vague = ~(exact & (doubt < precise))
            drowned, missed = drowned & vague, missed * vague
            doubt, self.resolved = np.where(vague, doubt, doubt / _KNOWN), small & ~vague
        # Above the roundings of the whole Hessian, that move overstates what rounding can do.
        enough = _ROUNDINGS * accuracy * top if local.whole else np.inf
        doubt = np.clip(enough, doubt / 2, _KNOWN * doubt) + least + missed
        self.doubtful = small & self.present & ((theta <= doubt) | drowned)
        self._unsure = np.where(small, self.doubtful, self._unsure)
        self.resolved = self.resolved & ~self.doubtful & (theta > _KNOWN * least)
        if local.objective.variables.any_flat and some(self.doubtful):
            # Beside a singularity, one huge curvature makes all the others look like none.
            self._singular = noise.overstated()
        self.concave |= small & self.present & ~self.doubtful & (subspace.curvatures < 0)
        self.conclusive = np.where(largest(small), ~largest(self.concave), self.conclusive)
        known = np.maximum(theta, np.abs(subspace.slopes) / self.reach)
        unknown = np.maximum(np.maximum(known, finite(doubt)), self.shift)
        self.curvature = np.where(small, np.where(self.doubtful, unknown, known), self.curvature)

    def _pooled_noise(self, chosen: Array) -> Array:
        """At least the median of these directions, since some samples are small by chance."""
        usual = np.sort(np.where(chosen, self.delta * self.span, np.inf), -1)
        usual = np.take_along_axis(usual, chosen.sum(-1, keepdims=True) // 2 % usual.shape[-1], 1)
        pooled: Array = np.maximum(self.delta, usual / self.reach)
        return pooled

    def flat(self, slopes: Array) -> Array:
        """The directions that do not count, at a gradient with these slopes."""
        if not some(self.doubtful):
            return self.doubtful
        # Along a straight line of minima, the data's own rounding leaves a slope that never varies.
        straight = np.abs(self.subspace.curvatures) <= self.least
        noise = self._pooled_noise(self.doubtful)
        noise = np.where(straight, np.maximum(noise, largest(self.delta)), noise)
        # No further test follows where nothing moves, so this one must not fail by chance.
        noise = noise * np.where(self.local.problem.progress.stuck, SIGNIFICANT, NOISE)
        leaning = SIGNIFICANT * self._tilt * largest(np.abs(slopes) / self.reach) * self.span
        flags: Array = self.doubtful & ~self._loud() & (np.abs(slopes) <= noise + leaning)
        return flags

    def _loud(self) -> Array:
        """Whether noise could hide a slope that matters, beside how deep the cost is."""
        problem, eps = self.local.problem, self.local.space.eps
        theta, cost = np.abs(self.subspace.curvatures), np.abs(problem.read(self.local.here).cost)
        fall = problem.progress.decrease if problem.progress.readings else 0 * cost
        whole = np.where(self.present, 1 / self._ranges, 0)
        depth = largest(theta * whole**2 * ~self.doubtful)
        depth = np.where(depth > 0, depth, fall)
        loud = self.delta * whole - UNSURE * eps * np.fmin(cost, fall) > eps**_LOUD * depth
        loud |= self.noise.cost - UNSURE * eps * cost > eps**_LOUD * depth
        # Without a gap above them, such curvatures may be the lower end of the true ones.
        crowded = _GAP * largest(theta * self.doubtful) > self.least_curvature()
        flags: Array = (loud & (depth > 0)) | crowded | self._singular
        return flags

    def steps(self, slopes: Array) -> Steps:
        theta = np.where(self.doubtful, self.curvature, np.abs(self.subspace.curvatures))
        counted = self.present & ~self.flat(slopes)
        blind = largest(counted & self.doubtful)
        table = np.concatenate([slopes[:, None], slopes[:, None], self.samples], 1)
        divisors = np.stack([self.curvature, theta, theta, theta], 1)
        multiples = np.where(counted[:, None] & (table != 0), -table / divisors, 0)
        multiples = np.clip(multiples, -self.span[:, None] * _FAR, self.span[:, None] * _FAR)
        # A step for a slope that is noise would only wander along a symmetry, and lose digits.
        if some(unsure := self._unsure):
            multiples[:, 0] *= ~unsure | (np.abs(slopes) > SIGNIFICANT * self._pooled_noise(unsure))
        gains = -np.einsum("cvk,cvk->cv", multiples, table) / 2
        gain = gains[:, :1]
        if some(self.concave):
            fall = np.where(self.concave, -self.subspace.curvatures, 0)
            steepest = self.concave & (np.arange(fall.shape[-1]) == fall.argmax(-1, keepdims=True))
            escape = np.maximum(np.abs(multiples[:, 0]), _ESCAPE * self.span) * steepest
            # A gain that the cost cannot show is sought by the slope, which the rest would blur.
            alone = largest(steepest) & (gain <= self.local.problem.host_noise(self.local.here))
            multiples[:, 0] *= ~alone
            gain = np.where(alone, (np.abs(slopes) * escape).sum(-1, keepdims=True) / 2, gain)
            multiples[:, 0] = np.where(
                steepest, np.where(slopes > 0, -escape, escape), multiples[:, 0]
            )
            gain = gain + (fall * escape**2).sum(-1, keepdims=True) / 2
        return Steps(
            self.subspace.combine(multiples), gain, (gains[:, 2:3] + gains[:, 3:]) / 2, blind
        )

    def correction(self, there: Sample) -> tuple[Tensor, Array, Array]:
        """From a point nearby, the Newton step along the directions that its gradient leaves stiff.

        Also the slopes there, and the height above the floor of the valley.
        """
        space, x = self.local.space, self.local.here.x
        grad = space.transport(there.x, x, there.grad)
        slopes = self.subspace.coordinates(grad[None])[:, 0]
        shift = SIGNIFICANT * largest(np.abs(slopes) / self.reach)
        theta = np.abs(self.subspace.curvatures) * ~self.doubtful
        multiples = finite(-slopes / (theta + shift * (shift / theta)))
        heights = np.where(self.present & ~self.small, slopes * (slopes / self.curvature), 0)
        step = space.transport(x, there.x, self.subspace.combine(multiples[:, None])[0])
        return step, slopes, heights.sum(-1, keepdims=True) / 2

    def flat_direction(self) -> Tensor:
        """A mixture of the directions whose curvature is unknown."""
        mixture = np.cos(np.arange(1, self.reach.shape[-1] + 1)) * self.span * self.doubtful
        return self.subspace.combine(mixture[:, None])[0]

    def flat_part(self, v: Tensor) -> Tensor:
        """The orthogonal projection of `v` on those directions."""
        subspace, chosen = self.subspace, self.doubtful[:, None] * self.span[:, None]
        directions = subspace.combine(np.eye(chosen.shape[-1]) * chosen)
        products = subspace.coordinates(torch.cat([directions, v[None]])) * chosen
        multiples = products[:, -1:] @ np.linalg.pinv(finite(products[:, :-1]))
        return subspace.combine(multiples * chosen)[0]

    def softest(self) -> Tensor:
        """The direction of the least curvature that is known."""
        least = np.abs(self.subspace.curvatures) == self.least_curvature()
        return self.subspace.combine((least * self.span)[:, None])[0]

    def least_curvature(self) -> Array:
        counted = self.present & ~self.doubtful
        return -largest(np.where(counted, -np.abs(self.subspace.curvatures), -np.inf))

    def condition(self) -> Array:
        ratio: Array = largest(np.abs(self.subspace.curvatures)) / self.least_curvature()
        return ratio

    def slopes_at(self, local: Local) -> Array:
        """Those of the gradient at a point nearby."""
        grad = local.space.transport(local.here.x, self.local.here.x, local.here.grad)
        return self.subspace.coordinates(grad[None])[:, 0]
