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
from ._space import Numbers, fixed_generator
from .result import Status

# The iterations without progress after which rounding is suspected, and after which hope ends.
_SUSPICION, _PATIENCE = 5, 100
# The iterations with a small gradient that must find no lower cost. One would miss a valley that is
# much flatter than its walls, along which the gradient says little.
_CALM = 3


class GradientMethod(Method):
    """A subclass gives `advance` and `restart`."""

    def begin(self, first: Sample) -> None:
        space, zeros = self.space, np.zeros(self.space.count)
        self._patterns = space.noise(fixed_generator(), 3)
        self.grad_norm = space.norm(first.x, first.grad)
        #: The length of a step about as long as the point, and the gradient's rate of change.
        self.span, self.curvature = zeros, zeros
        #: Twice the rise of the cost over such a step, by that rate of change.
        self._bend = zeros
        self._probe(np.ones(space.count, bool))
        self._measured_noise, self._calm, self._idle, self._failures = zeros, zeros, zeros, zeros
        self._best_cost, self._best_norm = first.cost, self.grad_norm
        self._failed, self._steps = zeros > 0, 0
        self.noise = self._cost_noise()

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
        before = self.now.cost
        self._failed = self.advance(active)
        now = self.now
        self.grad_norm, self.noise = self.space.norm(now.x, now.grad), self._cost_noise()
        self._steps += 1
        self._calm = (self._calm + 1) * (self._small() & (before - now.cost <= self._allowance()))
        lower, flatter = (
            now.cost < self._best_cost - self.noise,
            self.grad_norm < 0.9 * self._best_norm,
        )
        self._best_cost = np.where(lower, now.cost, self._best_cost)
        self._best_norm = np.where(lower | flatter, self.grad_norm, self._best_norm)
        stuck = ~(lower | flatter)
        self._idle, self._failures = stuck * (self._idle + 1), stuck * self._failures + self._failed

    def verdict(self, active: Numbers) -> Numbers:
        verdicts = np.full(self.space.count, RUNNING)
        if self._steps:
            doubtful = active & (self._failed | (self._idle % _SUSPICION == _SUSPICION - 1))
            # The curvature may have changed since it was last probed.
            candidates = doubtful | (active & self._settled())
            if not candidates.any():
                return verdicts
            self._probe(candidates)
            converged = candidates & self._settled()
        else:
            # With a margin, so that a result passes although it is now its own measure of size.
            small = self._small(margin=10)
            near = active & (small | (self.grad_norm <= self._change()))
            doubtful = near & ~self._can_descend(near)
            converged = doubtful & small
        doubtful = doubtful & ~converged
        if doubtful.any():
            hopeless = (self._failures >= 2) | (self._idle >= max(_PATIENCE, self._steps / 2))
            verdicts[doubtful & hopeless] = Status.STALLED
            verdicts[self._at_floor(doubtful, np.where(hopeless, 64, 4))] = Status.ROUNDING_FLOOR
            self.restart(doubtful & self._failed)
        verdicts[converged] = Status.CONVERGED
        return verdicts

    def _small(self, margin: float = 1) -> Numbers:
        """Whether the gradient is within tolerance."""
        small: Numbers = self.grad_norm <= margin * self.tol * self.span * self.curvature
        return small

    def _settled(self) -> Numbers:
        settled: Numbers = self._small() & ((self._calm >= _CALM) | (self.grad_norm == 0))
        return settled

    def _allowance(self) -> Numbers:
        """The fall in cost that a point within tolerance may still have before it."""
        allowance: Numbers = self.noise + 100 * self.tol**2 * self._bend
        return allowance

    def _can_descend(self, mask: Numbers) -> Numbers:
        """Whether a start that looks optimal is not: a search along its gradient gets lower."""
        now, mask = self.now, mask & (self.grad_norm > 0)
        if not mask.any():
            return mask
        slope, t = -(self.grad_norm**2), self.first_length()
        end, _ = line_search(self.objective, now, -now.grad, slope, t, mask, self.noise, 0.9)
        # A start of zeros has no size of its own, and so no tolerance.
        allowance = np.where(self.space.dot(now.x, now.x) > 0, self._allowance(), self.noise)
        rounding = np.fmin(self._cancellation(), 1e-3 * np.abs(now.cost))
        lower: Numbers = now.cost - end.cost > allowance + rounding
        return lower

    def _cancellation(self) -> Numbers:
        """The rounding of a cost that is a small difference of terms as large as its curvature."""
        return 4 * self.space.eps * self._bend

    def _change(self) -> Numbers:
        """How much the probe changed the gradient."""
        change: Numbers = self.space.eps**0.5 * self.span * self.curvature
        return change

    def _perturbed(self, which: int, size: float) -> tuple[Numbers, Tensor, Tensor]:
        """The changes of cost and gradient under a move of `size` strides, and the stride."""
        space, now = self.space, self.now
        v = space.stride(now.x, self._patterns[which])
        near = self.objective.sample(space.retract(now.x, size * v))
        change = space.transport(near.x, now.x, near.grad) - now.grad
        return _or_zero(np.abs(near.cost - now.cost)), change.nan_to_num(0, 0, 0), v

    def _probe(self, mask: Numbers) -> None:
        space, x, size = self.space, self.now.x, self.space.eps**0.5
        _, change, v = self._perturbed(0, size)
        self.span = np.where(mask, space.norm(x, v), self.span)
        rate = _or_zero(space.norm(x, change) / (size * self.span))
        self.curvature = np.where(mask, rate, self.curvature)
        self._bend = np.where(mask, _or_zero(np.abs(space.inner(x, change, v)) / size), self._bend)

    def _at_floor(self, mask: Numbers, margin: Numbers) -> Numbers:
        """Whether the gradient is within `margin` times what rounding the point does to it."""
        probes = [self._perturbed(i, 4 * self.space.eps) for i in (1, 2)]
        costs = np.max([cost for cost, _, _ in probes], 0)
        changes = np.max([self.space.norm(self.now.x, change) for _, change, _ in probes], 0)
        measured = 4 * costs + (self._failed | (self._idle > 0)) * self._cancellation()
        self._measured_noise = np.where(mask, measured, self._measured_noise)
        self.noise = self._cost_noise()
        # At a kink the gradient jumps as far for the smallest move as for the probe's.
        floor: Numbers = (
            mask & (self.grad_norm <= margin * changes) & (changes <= 0.1 * self._change())
        )
        return floor

    def _cost_noise(self) -> Numbers:
        """The change of cost that rounding can explain."""
        space, now = self.space, self.now
        noise: Numbers = 8 * now.rounding(space) + self._measured_noise
        return noise


def _or_zero(values: Numbers) -> Numbers:
    return np.where(np.isfinite(values), values, 0)
