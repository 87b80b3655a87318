"""A search along a line on which the cost has no slope at first."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .._arrays import Array, read, some
from ..local import Local
from ..problem import Problem

#: The multiples of a move that are tried are the powers of this, from the second to the third.
RUNG = 4.0
_LOWEST, _HIGHEST = RUNG**-2, RUNG**6
# Multiples in this ratio meet a well up to about twenty of its widths away.
_COMB = 2 ** (1 / 8)
# After so many bisections, a slope that rises from the edge as a square is still above rounding.
# Up to the second number, they look for a narrow well.
_BISECTIONS, _MOST_BISECTIONS = 7, 24


class Lower(NamedTuple):
    """The best of the moves that were tried, and by how much it lowers the cost; or zero."""

    move: Tensor
    fall: Array

    def or_take(self, local: Local, move: Tensor, fall: Array, least: Array) -> "Lower":
        if not some(lower := (fall > np.maximum(least, self.fall)) & (fall < np.inf)):
            return self
        return Lower(
            move.where(local.space.column(lower), self.move), np.where(lower, fall, self.fall)
        )


class Side(NamedTuple):
    """The last multiple without a slope, the first with one or else zero, and the steepest."""

    low: Array
    high: Array
    steepest: Array


class Ray:
    """The multiples of a move. It keeps the `lower` ground that they meet."""

    def __init__(
        self,
        local: Local,
        measure: Callable[[Array], tuple[Array, Tensor, Array]],
        lower: Lower,
        least: Array,
    ) -> None:
        """`measure` gives the slope, or zero if it is nil, the move and the cost's fall there."""
        self.local, self._measure, self.lower, self.least = local, measure, lower, least
        #: The greatest slope that it has met.
        self.steepest = np.zeros_like(least)

    def at(self, t: Array) -> Array:
        """The slope."""
        slope, move, fall = self._measure(t)
        self.lower = self.lower.or_take(self.local, move, fall, self.least)
        self.steepest = np.maximum(self.steepest, slope)
        return slope

    def climb(self, first: Array) -> Side:
        """From the multiple `first`, unless that is zero, to one rung beyond the first slope."""
        low, steepest, high = 0 * first, 0 * first, np.full_like(first, np.inf)
        t, signs = np.abs(first), np.sign(first)
        while some(climbing := (t > 0) & (t <= np.minimum(_HIGHEST, RUNG * high))):
            slope = self.at(signs * t * climbing)
            steepest = np.maximum(steepest, slope)
            high = np.where(climbing & (slope > 0), np.minimum(high, t), high)
            low, t = np.where(climbing & (high == np.inf), t, low), RUNG * t
        return Side(signs * low, signs * np.where(high < np.inf, high, 0), steepest)

    def edge(self, side: Side, mask: Array) -> Array:
        """The slope just past where it begins, or inf if it begins at once."""
        low, high = side.low * mask, side.high * mask
        for k in range(1, _MOST_BISECTIONS + 1):
            middle = (low + high) / 2
            sloped = self.at(middle) > 0
            low, high = np.where(sloped, low, middle), np.where(sloped, middle, high)
            if k == _BISECTIONS:
                slope = np.where(low == 0, np.inf, self.at(2 * high - low))
        return slope

    def comb(self, first: Array, last: Array, mask: Array) -> None:
        """Look between the rungs for a narrow well, from the multiple `last` down to `first`."""
        t = np.where(mask, last, 0)
        while some(mask := mask & (self.lower.fall == 0) & (t >= first)):
            self.at(t * mask)
            self.at(-t * mask)
            t = t / _COMB


def first_rung(problem: Problem, x: Tensor, move: Tensor) -> Array:
    """The least multiple to try. The cost may have features as small as the way from the start."""
    way, length = read(problem.norm(x, problem.toward(x, problem.start)), problem.norm(x, move))
    share = np.where(way > 0, np.fmin(way / length, 1), 1).clip(problem.eps**0.5)
    rung: Array = _LOWEST * RUNG ** np.floor(np.log(share) / np.log(RUNG))
    return rung
