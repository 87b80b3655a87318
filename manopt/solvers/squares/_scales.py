"""What the steps of a linear model are measured by. None of it depends on a variable's unit."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...manifolds._linalg.products import length
from .._space import dot
from ..newton_test import tolerance
from ..stopping import State
from ._fit import Fit
from ._model import Model, Plan

# A dense column's damping falls by no more than this an iteration, which keeps its variable off
# plateaus. A sparse one's follows at once, or far landmarks would hold back all the rest.
_MEMORY = 0.9


class Scales(NamedTuple):
    model: Model
    #: The length of each column, the most that it has been, and what it is damped by.
    norms: Tensor
    longest: Tensor
    lengths: Tensor
    #: A long way for each coordinate, and what the rounding of the point does to the residuals.
    ranges: Tensor
    floor: Tensor
    #: A step and a decrease that are negligible.
    distance: Tensor
    decrease: Tensor
    #: The curvature that keeps each coordinate's step short of its bound, if any has one.
    barrier: Tensor | None

    @classmethod
    def of(cls, fit: Fit, model: Model, earlier: "Scales | None") -> "Scales":
        chart, eps, share = model.chart, fit.eps, math.sqrt(tolerance(fit)) / 10
        lengths = norms = chart.pooled(model.norms)
        longest = fit.longest = norms.fmax(fit.longest)
        if earlier is not None and not fit.algebra:
            # Any longer, and even the least damping would hold its variable back.
            most = longest.minimum(norms / eps**0.5)
            lengths = norms.fmax(_MEMORY * earlier.lengths.minimum(most))
        lengths = lengths.where(lengths > 0, longest).where(longest > 0, 1)
        size, travel = chart.x.abs().double(), fit.variables.travel(chart.x)
        ranges = chart.spans(travel.maximum(size.clamp_max(1).where(fit.flat_entries, size)))
        resolution = eps * chart.spans(size)
        floor = length(model.norms * resolution, 1, keepdim=True)
        # The last step is taken too, which squares the error and spares a large problem one more.
        way = max(share, min(30 * share, 3e-4)) if fit.algebra else share
        distance = way * ranges + 4 * (resolution + floor / lengths)
        # Residuals that tend to zero with the point are followed until they underflow. No share of
        # an earlier cost is safe, since a poor start may cost 1e100 times the minimum.
        decrease = share**2 * model.square / 2 + 8 * floor**2 + fit.underflow
        # By then an entry that began at zero has no range, so it borrows that of the others.
        borrowed = eps * length(norms * ranges, 1, keepdim=True) / lengths
        distance = distance + borrowed.where(model.square <= fit.underflow, 0)
        barrier = _barrier(model, eps)
        return cls(model, norms, longest, lengths, ranges, floor, distance, decrease, barrier)

    def damping(self, share: Tensor | float) -> Tensor:
        """The diagonal that is added to JᵀJ."""
        squares, least = self.lengths.square(), self.model.least_damping * self.norms.square()
        diagonal = (share * squares).maximum(least).clamp_min(1e-300).where(self.norms > 0, squares)
        return diagonal if self.barrier is None else diagonal + self.barrier

    def noise(self, cost: Tensor) -> Tensor:
        """How much of a change of this cost may be rounding."""
        own = 4 * self.model.chart.space.eps * cost.abs()
        return own + self.floor * (self.model.square.sqrt() + self.floor)

    def square(self, step: Tensor) -> Tensor:
        """The squared length of a step, in which no variable's unit counts."""
        return dot(self.lengths * step, self.lengths * step)

    def negligible(self, step: Tensor, promised: Tensor, leeway: float = 1) -> Tensor:
        short = (step.abs() <= leeway * self.distance).all(-1, keepdim=True)
        return short & (promised.abs() <= leeway**2 * self.decrease)


def _barrier(model: Model, eps: float) -> Tensor | None:
    """Slope over gap, where the slope leads to the bound (Coleman and Li, 1996).

    Without it, one variable that presses on its bound would need a damping that halts them all.
    One that has nothing left to gain is held, before it underflows.
    """
    if (gaps := model.chart.gaps()) is None:
        return None
    slopes = model.gradient.clamp_min(0)
    spent = slopes * gaps < eps**2 * model.square
    return slopes / gaps.where(~spent, eps * gaps)


@dataclass
class Linearised(State):
    model: Model
    scales: Scales
    #: The next step, the decrease that it promises, and whether it is Gauss–Newton's.
    plan: Plan
    promised: Tensor
    undamped: Tensor
