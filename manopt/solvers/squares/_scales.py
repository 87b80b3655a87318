"""What the steps of a linear model are measured by. None of it depends on a variable's unit."""

import functools

import numpy as np

from .._algebra import host_dot
from .._arrays import Array, every, largest
from ._fit import Fit
from ._model import Model

# A dense column's damping falls by no more than this an iteration, which keeps its variable off
# plateaus. A sparse one's follows at once, or far landmarks would hold back all the rest.
_MEMORY = 0.9
# A change of so many roundings may be noise.
_ROUNDINGS = 4
_TINY = np.finfo(float).tiny


class Scales:
    lengths: Array

    def __init__(self, fit: Fit, model: Model, earlier: "Scales | None") -> None:
        chart, eps = model.chart, fit.eps
        self.fit, self.model = fit, model
        #: The length of each column, the most that it has been, and what it is damped by.
        self.norms = lengths = norms = chart.pooled(model.norms)
        self.longest = fit.longest = np.fmax(norms, fit.longest)
        if earlier is not None and not fit.algebra:
            # Any longer, and even the least damping would hold its variable back.
            most = np.minimum(self.longest, norms * eps**-0.5)
            lengths = np.fmax(norms, _MEMORY * np.minimum(earlier.lengths, most))
        least = model.least_damping * norms * norms
        if not every(least > _TINY):
            lengths = np.where(lengths > 0, lengths, np.where(self.longest > 0, self.longest, 1))
            least = np.where(norms > 0, np.maximum(least, _TINY), lengths * lengths)
        self.lengths, self._squares, self._least = lengths, lengths * lengths, least
        self._barrier = _barrier(model, eps)

        blur = eps * model.norms * chart.spans(abs(chart.entries))
        #: What the rounding of the point does to the residuals.
        self.floor = floor = np.sqrt(host_dot(blur, blur))
        #: How much of a change of the cost may be rounding.
        self.noise = _ROUNDINGS * eps * abs(model.cost) + floor * (np.sqrt(model.square) + floor)

    def damping(self, share: Array | float) -> Array:
        """The diagonal that is added to JᵀJ."""
        diagonal: Array = np.maximum(share * self._squares, self._least)
        return diagonal if self._barrier is None else diagonal + self._barrier

    def square(self, step: Array) -> Array:
        """The squared length of a step, in which no variable's unit counts."""
        scaled = self.lengths * step
        return host_dot(scaled, scaled)

    def ranges(self) -> Array:
        """A long way for each coordinate: its distance to zero or to its start."""
        entries, first = self.model.chart.entries, self.fit.first_entries
        return self.model.chart.spans(np.maximum(abs(entries), abs(entries - first)))

    @functools.cached_property
    def way(self) -> Array:
        """The `square` of a step by those."""
        return self.square(self.ranges())

    def negligible(self, step: Array, tol: float) -> Array:
        """Whether each coordinate is within rounding or `tol`. A start at zero has a range of 1."""
        ranges = self.ranges() + self.model.chart.spans(1.0 * (self.fit.first_entries == 0))
        return ~largest(abs(step) > tol * ranges + _ROUNDINGS * self.floor / self.lengths)


def _barrier(model: Model, eps: float) -> Array | None:
    """Slope over gap, where the slope leads to the bound (Coleman and Li, 1996).

    Without it, one variable that presses on its bound would need a damping that halts them all.
    One that has nothing left to gain is held, before it underflows.
    """
    if (gaps := model.chart.gaps) is None:
        return None
    slopes = np.maximum(model.gradient, 0)
    spent = slopes * gaps < eps**2 * model.square
    barrier: Array = slopes / np.where(spent, eps * gaps, gaps)
    return barrier
