"""What warm-up adapts: a scale for each variable, a step for each chain, one number of steps."""

import math

import torch
from torch import Tensor

from ..manifolds._linalg.products import dot
from ..manifolds.product import leaf_weights
from ._hmc import Trajectory
from ._target import Target, per_chain, squared, total

# Leapfrog on a unit Gaussian is unstable beyond this step.
_LARGEST_STEP = 2.0
_SLOPE = 0.25
_GOLDEN = (math.sqrt(5) - 1) / 2


class Tuning:
    def __init__(self, target: Target, warmup: int, acceptance: float, max_steps: int) -> None:
        self.target, self.warmup = target, warmup
        self.acceptance, self.max_steps = acceptance, max_steps
        start = target.start
        parts = zip(target.flows, start.gradients, leaf_weights(target.manifold), strict=True)
        self.scales = [
            (f.pooled(squared(g)) + weight).rsqrt().clamp_min(1e-100) for f, g, weight in parts
        ]
        self.step = torch.full_like(start.log_density, 0.5)
        #: The most leapfrog steps of a trajectory.
        self.length = float(min(8, max_steps))
        self._ends = _window_ends(warmup)
        self._sums: list[Tensor] = []
        self._misses = torch.zeros_like(self.step)
        self._mean_step, self._mean_length = self.step.log(), math.log(self.length)

    def jittered(self, iteration: int) -> tuple[list[Tensor], int]:
        """The step of each variable, and their number. A fixed length could be a whole period."""
        step = self.step * (0.75 + self.target.uniform(self.step) / 2)
        # In the first windows the scales are still wrong, and would ask for very many steps.
        most = min(self.length, 16 + iteration) if iteration < self.warmup else self.length
        count = math.ceil(most * (1 - (iteration + 1) * _GOLDEN % 1))
        return [scale * per_chain(step, scale) for scale in self.scales], count

    def adapt(self, iteration: int, path: Trajectory, count: int) -> None:
        """Robbins–Monro steps on the logarithms, of which the last are averaged."""
        gain = max(2 / (1 + iteration / 10) ** 0.75, 0.2)
        probability = (-path.error).clamp_max(0).exp()
        # Beside an edge of the support, half of all steps leave it, however short they are. So
        # only a run of them counts against the step.
        outside = probability.isnan()
        self._misses = (self._misses + 1) * outside
        penalty = (self._misses * (1 - self.acceptance) / 3).clamp_max(self.acceptance)
        surplus = torch.where(outside, -penalty, probability - self.acceptance)
        self.step = (self.step * (gain * surplus).exp()).clamp(1e-30, _LARGEST_STEP)
        self.length *= math.exp(gain / 2 * self._wants_length(path, count))
        self.length = min(max(self.length, 1.0), self.max_steps)
        self._record(path, probability.masked_fill(path.diverged, 0))
        if iteration + 1 in self._ends:
            self._rescale()
        averaged = iteration + 1 - (self._ends[-1] if self._ends else 0)
        if averaged > 0:
            share = 2 / (averaged + 1)
            self._mean_step = self._mean_step.lerp(self.step.log(), share)
            self._mean_length += share * (math.log(self.length) - self._mean_length)
        if iteration + 1 == self.warmup:
            self.step = self._mean_step.exp()
            self.length = min(math.exp(self._mean_length), self.max_steps)

    def _wants_length(self, path: Trajectory, count: int) -> float:
        """Positive if longer trajectories would go further for their cost.

        The squared distance over the time t is greatest where d log(distance) / d log(t) is 1/2.
        That slope is 1 on a straight line, and negative after a U-turn. The aim is lower, since the
        narrow directions turn first and would hide a wide one.
        """
        parts = list(zip(path.displacements, path.velocities, self.scales, strict=True))
        outward = total([dot(d, w, 0) / scale**2 for d, w, scale in parts])
        slope = count * outward / total([squared(d) / scale**2 for d, _, scale in parts])
        # At the edge of the support, a smaller step would not help; a shorter trajectory does.
        slope = slope.clamp(-1, 1).masked_fill(path.diverged, -1)
        mean = slope.where(path.error.isfinite(), math.nan).nanmean().item()
        return 0.0 if math.isnan(mean) else mean - _SLOPE

    def _record(self, path: Trajectory, weight: Tensor) -> None:
        """Add up the squared changes of position and of gradient, weighted by their acceptance."""
        sums = []
        changes = map(torch.sub, path.end.gradients, path.start.gradients)
        for flow, moved, change in zip(self.target.flows, path.displacements, changes, strict=True):
            squares = [flow.pooled(squared(a)) for a in (moved, change)]
            terms = torch.stack([*squares, torch.ones_like(squares[0])])
            sums.append((per_chain(weight, moved) * terms).nan_to_num(0, 0, 0))
        self._sums = list(map(torch.add, self._sums, sums)) if self._sums else sums

    def _rescale(self) -> None:
        """For a Gaussian, |Δgradient| / |Δposition| is 1/σ², however far out the chain still is.

        Where the density is flat, the distance that was moved bounds the scale.
        """
        scales, rises, counts = [], [], []
        for old, (moved, change, weight) in zip(self.scales, self._sums, strict=True):
            new = ((change / moved).sqrt() + weight / (8 * moved)).rsqrt()
            known = (weight > 0.1) & (new > 1e-100) & (new < 1e100)
            scales.append(new.where(known, old))
            rises.append(((old / new) ** 4).where(known, 0))
            counts.append(known.to(old.dtype))
        # The error of the energy grows as the sum of (step / σ)⁴, which this keeps.
        factor = (total(rises) / total(counts)).nan_to_num(1) ** 0.25
        self.step = (self.step * factor).clamp(1e-30, _LARGEST_STEP)
        self.scales, self._sums = scales, []


def _window_ends(warmup: int) -> list[int]:
    """When the scales change: often at first, and not in the last third."""
    ends, end = [], 2 * warmup // 3
    while end >= 4:
        ends.append(end)
        end = min(int(end * 0.7), end - 4) if len(ends) > 1 else end // 2
    return ends[::-1]
