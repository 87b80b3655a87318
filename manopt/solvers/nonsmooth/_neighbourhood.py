"""What is near a point, for variables that each have a unit and an origin of their own."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import Problem
from ..sample import Sample

#: The power of the precision that "near" stands for. A cost fixes its smooth directions only to the
#: power 1/2, so a neighbourhood must be somewhat wider than that to hold the minimum.
NEAR = 3 / 8
# A step whose gain is beyond this factor from the median shows a unit that is far off.
_UNEVEN = 100


def precision(problem: Problem) -> float:
    """The relative error of a point that counts as rounding; `tol` may make it coarser."""
    return float(max(problem.eps, (problem.tol or 0) ** (1 / NEAR)))


def entry_errors(
    problem: Problem, x: Tensor, travel: Tensor, share: Tensor | float, power: float
) -> Tensor:
    """The error of each entry at this power of the precision, and of a `share` of its travel.

    Rounding grows with the distance from the origin. What `tol` allows must not, or a far origin
    would excuse the whole way.
    """
    size, least = x.abs(), share * travel
    own = size.minimum(travel).where(problem.flat_entries, size)
    rounding = problem.eps**power * (size + least)
    return torch.maximum(rounding, precision(problem) ** power * (own + least))


class Neighbourhood(NamedTuple):
    """Lengths for each variable, as rows."""

    #: A long way, which on a line is what the variable has travelled; and its rounding.
    span: Tensor
    rounding: Tensor

    @classmethod
    def of(cls, problem: Problem, x: Tensor, travel: Tensor, widening: Tensor) -> "Neighbourhood":
        """A start near the minimum has travelled too little, which `widening` makes up for."""
        variables, flat = problem.variables, problem.flat_entries
        way = variables.lengths(x, travel * flat)
        size = variables.sizes(x).maximum(way)
        span = size.minimum(widening * (way + problem.eps**0.5 * size)).where(flat, size)
        rounding = variables.resolution(x).maximum(problem.eps * size)
        return cls(span, rounding.maximum(precision(problem) * span))

    def radius(self, power: float) -> Tensor:
        """A length between the span, at the power 0, and the rounding, at 1."""
        return torch.as_tensor(self.span ** (1 - power) * self.rounding**power)


def first_lengths(problem: Problem, here: Sample, guess: Tensor) -> Tensor:
    """The `guess` at a step in each variable, unless its slope says that its unit is far off."""
    slopes = problem.variables.lengths(here.x, here.grad)
    gains = (slopes * guess).where(slopes > 0, torch.nan)
    even = gains.nanquantile(0.5, -1, keepdim=True, interpolation="higher") / slopes
    # Only an entry in flat space has a unit.
    most = (guess / problem.eps**0.5).where(problem.flat_entries, problem.variables.sizes(here.x))
    return guess.clamp(even / _UNEVEN, even * _UNEVEN).minimum(most).where(slopes > 0, guess)
