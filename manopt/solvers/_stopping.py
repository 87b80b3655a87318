"""When a method that uses gradients is finished.

The gradient is compared with how much it changes when the point moves. That is free of the cost's
scale, and of the gradient at the start, so a result that is used as a start passes at once.
"""

import numpy as np
import torch
from torch import Tensor

from ._line_search import line_search
from ._method import RUNNING, Method
from ._objective import Sample
from ._progress import Progress
from ._space import Numbers, fixed_generator
from .result import Status

# The iterations without progress after which hope ends.
_PATIENCE = 100


class GradientMethod(Method):
    """A subclass gives `advance` and `restart`."""

    def begin(self, first: Sample) -> None:
        space, zeros = self.space, np.zeros(self.space.count)
        self._patterns = space.noise(fixed_generator(), 3)
        cost, norm = first.cost, space.norm(first.x, first.grad)
        rounding = first.rounding(space)
        self.progress = Progress(cost, norm, cost, norm, rounding, *(zeros,) * 6, zeros > 0)
        #: The length of a step about as long as the point, and the gradient's rate of change.
        self.span, self.curvature = zeros, zeros
        #: Twice the rise of the cost over such a step, by that rate of change.
        self._bend = zeros
        #: The rounding of the point, as a share of such a step.
        self._grain = zeros + space.eps
        self._probe(np.ones(space.count, bool))

    @property
    def grad_norm(self) -> Numbers:
        norm: Numbers = self.progress.norm
        return norm

    @property
    def noise(self) -> Numbers:
        noise: Numbers = self.progress.noise
        return noise

    def default_tol(self) -> float:
        return 1e-10 if self.space.dtype == torch.float64 else 2e-6

    def advance(self, active: Numbers) -> Numbers:
        """Update `now`; returns the problems for which no step was found."""
        raise NotImplementedError

    def restart(self, mask: Numbers) -> None:
        """Forget what earlier iterations have taught about these problems."""
        raise NotImplementedError

    def first_length(self) -> Numbers:
        """A multiple of the gradient to try when nothing else is known."""
        return np.fmin(1 / self.curvature, self.span / self.grad_norm)

    def step(self, active: Numbers) -> None:
        failed, now = self.advance(active), self.now
        self.progress.note(
            now.cost, self.space.norm(now.x, now.grad), now.rounding(self.space), failed
        )

    def verdict(self, active: Numbers) -> Numbers:
        verdicts, progress = np.full(self.space.count, RUNNING), self.progress
        if progress.steps:
            doubtful = active & progress.doubtful()
            # The curvature may have changed since it was last probed.
            candidates = doubtful | (active & progress.settled())
            if not candidates.any():
                return verdicts
            self._probe(candidates)
            converged = candidates & progress.settled()
        else:
            # With a margin, so that a result passes although it is now its own measure of size.
            small = self._small(margin=10)
            near = active & (small | (self.grad_norm <= self._change()))
            doubtful = near & ~self._can_descend(near)
            converged = doubtful & small
        doubtful = doubtful & ~converged
        if doubtful.any():
            hopeless = (progress.failures >= 2) | (
                progress.idle >= max(_PATIENCE, progress.steps / 2)
            )
            verdicts[doubtful & hopeless] = Status.STALLED
            verdicts[self._at_floor(doubtful, np.where(hopeless, 64, 4))] = Status.ROUNDING_FLOOR
            self.restart(doubtful & progress.failed)
        verdicts[converged] = Status.CONVERGED
        return verdicts

    def _small(self, margin: float = 1) -> Numbers:
        """Whether the gradient is within tolerance."""
        small: Numbers = self.grad_norm <= margin * self.progress.tolerated
        return small

    def _can_descend(self, mask: Numbers) -> Numbers:
        """Whether a start that looks optimal is not: a search along its gradient gets lower."""
        now, mask = self.now, mask & (self.grad_norm > 0)
        if not mask.any():
            return mask
        slope, t = -(self.grad_norm**2), self.first_length()
        end, _ = line_search(self.objective, now, -now.grad, slope, t, mask, self.progress, 0.9)
        # A start of zeros has no size of its own, and so no tolerance.
        allowance = self.noise + (self.space.dot(now.x, now.x) > 0) * self.progress.leeway
        rounding = np.fmin(self._cancellation(), 1e-3 * np.abs(now.cost))
        lower: Numbers = now.cost - end.cost > allowance + rounding
        return lower

    def _cancellation(self) -> Numbers:
        """The rounding of a cost that is a small difference of terms as large as its curvature."""
        return 4 * self.space.eps * self._bend

    def _change(self) -> Numbers:
        """How much the probe changed the gradient."""
        change: Numbers = self._grain**0.5 * self.span * self.curvature
        return change

    def _perturbed(self, which: int, size: Numbers) -> tuple[Numbers, Tensor, Tensor]:
        """The changes of cost and gradient under a move of `size` strides, and the stride."""
        space, now = self.space, self.now
        v = space.stride(now.x, self._patterns[which])
        near = self.objective.sample(space.retract(now.x, space.scale(size, v)))
        change = space.transport(near.x, now.x, near.grad) - now.grad
        return _or_zero(np.abs(near.cost - now.cost)), change.nan_to_num(0, 0, 0), v

    def _probe(self, mask: Numbers) -> None:
        space, x = self.space, self.now.x
        if space.plain and not space.ambient:
            # Far out in hyperbolic space, say, the last digit of an entry is a long way.
            pattern = self._patterns[0]
            ratio = space.norm(x, x * pattern) / space.norm(x, space.stride(x, pattern))
            grain = (space.eps * _or_zero(ratio)).clip(space.eps, 1e-3)
            self._grain = np.where(mask, grain, self._grain)
        size = self._grain**0.5
        _, change, v = self._perturbed(0, size)
        self.span = np.where(mask, space.norm(x, v), self.span)
        rate = _or_zero(space.norm(x, change) / (size * self.span))
        self.curvature = np.where(mask, rate, self.curvature)
        self._bend = np.where(mask, _or_zero(np.abs(space.inner(x, change, v)) / size), self._bend)
        self.progress.tolerated = self.tol * self.span * self.curvature
        self.progress.leeway = 100 * self.tol**2 * self._bend

    def _at_floor(self, mask: Numbers, margin: Numbers) -> Numbers:
        """Whether the gradient is within `margin` times what rounding the point does to it."""
        probes = [self._perturbed(i, 4 * self._grain) for i in (1, 2)]
        costs = np.max([cost for cost, _, _ in probes], 0)
        changes = np.max([self.space.norm(self.now.x, change) for _, change, _ in probes], 0)
        progress = self.progress
        measured = 4 * costs + (progress.failed | (progress.idle > 0)) * self._cancellation()
        progress.measured_noise = np.where(mask, measured, progress.measured_noise)
        # At a kink the gradient jumps as far for the smallest move as for the probe's.
        floor: Numbers = (
            mask & (self.grad_norm <= margin * changes) & (changes <= 0.1 * self._change())
        )
        return floor


def _or_zero(values: Numbers) -> Numbers:
    return np.where(np.isfinite(values), values, 0)
