"""When a method that uses gradients is finished.

The gradient is compared with how much it changes when the point moves. That is free of the cost's
scale, and of where the run began, so a result that is used as a start passes at once.
"""

import numpy as np
import torch

from ._method import RUNNING, Method
from ._objective import Objective, Sample
from ._space import Numbers, fixed_generator
from .result import Status

# The iterations without progress after which rounding is suspected, and after which hope ends.
_SUSPICION, _PATIENCE = 5, 100


class GradientMethod(Method):
    """A subclass gives `advance` and `restart`."""

    def __init__(
        self,
        objective: Objective,
        first: Sample,
        tol: float | None,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__(objective, first, tol, generator)
        space, zeros = self.space, np.zeros(objective.space.count)
        self._patterns = space.noise(fixed_generator(), 3)
        self.grad_norm = space.norm(first.x, first.grad)
        #: The length of a step about as long as the point, and the gradient's rate of change.
        self.span, self.curvature = zeros, zeros
        self._probe(np.ones(space.count, bool))
        self._measured_noise, self._drop, self._idle, self._failures = zeros, zeros, zeros, zeros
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
        self._drop, self._steps = before - now.cost, self._steps + 1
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
            candidates = doubtful | (active & self._small())
            if not candidates.any():
                return verdicts
            self._probe(candidates)
        else:
            doubtful, candidates = active & (self.grad_norm <= self._change()), active
        converged = candidates & self._small()
        doubtful = doubtful & ~converged
        if doubtful.any():
            hopeless = (self._failures >= 2) | (self._idle >= max(_PATIENCE, self._steps / 2))
            verdicts[doubtful & hopeless] = Status.STALLED
            verdicts[self._at_floor(doubtful, np.where(hopeless, 64, 4))] = Status.ROUNDING_FLOOR
            self.restart(doubtful & self._failed)
        verdicts[converged] = Status.CONVERGED
        return verdicts

    def _small(self) -> Numbers:
        """Whether the gradient is within tolerance, and the cost has stopped falling.

        The second test keeps a run going along a valley that is much flatter than its walls.
        """
        limit = self.tol * self.span * self.curvature
        settled = self._drop <= self.noise + 100 * limit * self.tol * self.span
        small: Numbers = (self.grad_norm <= limit) & (settled | (self.grad_norm == 0))
        return small

    def _change(self) -> Numbers:
        """How much the probe changed the gradient."""
        change: Numbers = self.space.eps**0.5 * self.span * self.curvature
        return change

    def _perturbed(self, which: int, size: float) -> tuple[Numbers, Numbers, Numbers]:
        """The changes of cost and gradient under a move of this relative size, and its span."""
        space, now = self.space, self.now
        v = space.stride(now.x, self._patterns[which])
        near = self.objective.sample(space.retract(now.x, size * v))
        change = space.norm(now.x, space.transport(near.x, now.x, near.grad) - now.grad)
        return _or_zero(np.abs(near.cost - now.cost)), _or_zero(change), space.norm(now.x, v)

    def _probe(self, mask: Numbers) -> None:
        size = self.space.eps**0.5
        _, change, span = self._perturbed(0, size)
        self.span = np.where(mask, span, self.span)
        self.curvature = np.where(mask, _or_zero(change / (size * span)), self.curvature)

    def _at_floor(self, mask: Numbers, margin: Numbers) -> Numbers:
        """Whether the gradient is within `margin` times what rounding the point does to it."""
        costs, changes, _ = np.max([self._perturbed(i, 4 * self.space.eps) for i in (1, 2)], 0)
        self._measured_noise = np.where(mask, 4 * costs, self._measured_noise)
        self.noise = self._cost_noise()
        # At a kink the gradient jumps as far for the smallest move as for the probe's.
        floor: Numbers = (
            mask & (self.grad_norm <= margin * changes) & (changes <= 0.1 * self._change())
        )
        return floor

    def _cost_noise(self) -> Numbers:
        """The change of cost that rounding can explain."""
        space, now = self.space, self.now
        sensitivity = np.sqrt(space.dot(now.egrad, now.egrad) * space.dot(now.x, now.x))
        noise: Numbers = 8 * space.eps * (np.abs(now.cost) + sensitivity) + self._measured_noise
        return noise


def _or_zero(values: Numbers) -> Numbers:
    return np.where(np.isfinite(values), values, 0)
