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

    @classmethod
    def of(cls, fit: Fit, model: Model, earlier: "Scales | None") -> "Scales":
        chart, eps, share = model.chart, fit.eps, math.sqrt(tolerance(fit)) / 10
        lengths = norms = chart.pooled(model.norms)
        longest = fit.longest = norms.fmax(fit.longest)
        if earlier is not None and not fit.algebra:
            lengths = norms.fmax(_MEMORY * earlier.lengths.minimum(longest))
        lengths = lengths.where(lengths > 0, longest).where(longest > 0, 1)
        size, travel = chart.x.abs().double(), fit._variables.travel(chart.x)
        ranges = chart.spans(travel.maximum(size.clamp_max(1).where(fit.flat_entries, size)))
        resolution = eps * chart.spans(size)
        floor = length(model.norms * resolution, 1, keepdim=True)
        # The last step is taken too, which squares the error and spares a large problem one more.
        way = max(share, min(30 * share, 3e-4)) if fit.algebra else share
        distance = way * ranges + 4 * (resolution + floor / lengths)
        decrease = share**2 * model.square / 2 + 8 * floor**2
        # A cost that tends to zero never reaches its rounding.
        vanished = share**6 * dot(lengths * ranges, longest * ranges)
        return cls(model, norms, longest, lengths, ranges, floor, distance, decrease + vanished)

    def damping(self, share: Tensor | float) -> Tensor:
        """The diagonal that is added to JᵀJ."""
        squares, least = self.lengths.square(), self.model.least_damping * self.norms.square()
        return (share * squares).maximum(least).clamp_min(1e-300).where(self.norms > 0, squares)

    def square(self, step: Tensor) -> Tensor:
        """The squared length of a step, in which no variable's unit counts."""
        return dot(self.lengths * step, self.lengths * step)

    def negligible(self, step: Tensor, promised: Tensor, leeway: float = 1) -> Tensor:
        short = (step.abs() <= leeway * self.distance).all(-1, keepdim=True)
        return short & (promised.abs() <= leeway**2 * self.decrease)


@dataclass
class Linearised(State):
    model: Model
    scales: Scales
    #: The next step, the decrease that it promises, and whether it is Gauss–Newton's.
    plan: Plan
    promised: Tensor
    undamped: Tensor
