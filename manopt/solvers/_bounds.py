"""How long a step may be. Rows and columns are those of the space's `algebra`."""

import functools
import itertools
import math

from ..manifolds._host import can_look
from ._algebra import Plain, widened
from ._variables import Variables


class Bounds:
    def __init__(self, variables: Variables) -> None:
        self.variables, self.space = variables, variables.space
        self.algebra = self.space.algebra

    def longest(self, v: Plain) -> Plain:
        """As `Problem.longest_step`."""
        algebra, longest = self.algebra, None
        for entries, own in self._lengths:
            ratio = own / algebra.length(v if entries is None else v[..., entries])
            longest = ratio if longest is None else algebra.fmin(longest, ratio)
        return self._endless if longest is None else longest

    def first_trial(self, x: Plain, v: Plain, t: Plain) -> Plain:
        """As `Problem.first_trial`."""
        if self._sized_start is None:
            return t
        algebra, (start, sized) = self.algebra, self._sized_start
        sizes = algebra.fmax(abs(x), abs(x - start)) * sized
        return algebra.fmin(t, algebra.median(abs(sizes / v)))

    @functools.cached_property
    def _endless(self) -> Plain:
        return self.algebra.view(self.space.column(math.inf))

    @functools.cached_property
    def _lengths(self) -> list[tuple[slice | None, Plain]]:
        """For each factor of constant norm, its entries (None for all) and that norm."""
        space, algebra = self.space, self.algebra
        x, ends = algebra.view(widened(space.start)), itertools.accumulate(space.sizes, initial=0)
        return [
            (slice(a, b) if b - a < space.width else None, algebra.length(x[:, a:b]))
            for leaf, (a, b) in zip(space.leaves, itertools.pairwise(ends), strict=True)
            if leaf.constant_norm
        ]

    @functools.cached_property
    def _sized_start(self) -> tuple[Plain, Plain] | None:
        """The start, and 1 at the entries where it suggests a size, with NaN at the others."""
        if not self.variables.any_flat:
            return None
        space, view = self.space, self.algebra.view
        sized = self.variables.flat & (space.start != 0)
        if can_look(sized) and not sized.any():
            return None
        return view(widened(space.start)), view(space.ones.where(sized, math.nan))
