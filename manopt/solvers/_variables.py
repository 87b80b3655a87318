"""A point as a set of variables, each of which may have a unit and an origin of its own.

A variable is an entry in flat space, and otherwise a whole point of a factor. A number for each
variable is kept as rows, repeated over the variable's entries, so that it can scale a vector.
"""

import functools
import math

import torch
from torch import Tensor

from ..manifolds import Manifold
from ..manifolds._linalg.factorisations import eigh
from ._space import Space, fixed_generator, magnitude


class Variables:
    def __init__(self, space: Space, bounded: bool = True) -> None:
        """Differences of a cost are noisy on a small scale, so they ask not to be `bounded`."""
        self.space: Space = space
        self._bounded = bounded
        flags = space.each(lambda leaf, x: _spread(x, leaf._flat_entries(x)), space.start)
        #: The entries that range over a line.
        self.flat = space.join(flags) > 0
        #: False if the manifold itself says that none does.
        self.any_flat = any(
            leaf._flat_entries(x) is not False
            for leaf, x in zip(space.leaves, space.split(space.start), strict=True)
        )
        self._sized: tuple[Tensor, Tensor] | None = None
        self._most = space.column(math.inf)
        #: The least size of an entry in flat space.
        self.least = space.column(0)

    def lengths(self, x: Tensor, v: Tensor) -> Tensor:
        """The length of the tangent vector `v` in each variable."""

        def squares(leaf: Manifold, x: Tensor, v: Tensor) -> Tensor:
            return _spread(x, leaf._squares(x, v))

        space, size = self.space, magnitude(v)
        values = space.join(space.each(squares, x, v / size, wide=True)).to(space.wide).abs()
        return size * (values if space.weights is None else values * space.weights).sqrt()

    def directions(self, x: Tensor, seed: int) -> Tensor:
        """A random tangent vector that has length 1 in each variable that can move."""
        v = self._draw(x, seed)
        lengths = self.lengths(x, v)
        return (v / lengths).where(lengths > 0, 0)

    def uneven_directions(self, x: Tensor, seed: int) -> Tensor:
        """The same, with a random length between 1/2 and 1 in each variable."""
        v = self._draw(x, seed)
        lengths = self.lengths(x, v)
        return (v / lengths * lengths.frexp().mantissa).where(lengths > 0, 0)

    def _draw(self, x: Tensor, seed: int) -> Tensor:
        return self.space.long_tangent(x, self.space.noise(fixed_generator(seed)))

    @functools.cached_property
    def count(self) -> Tensor:
        """How many variables can move."""
        x = self.space.start
        u = self.directions(x, 0)
        return self.space.inner(x, u, u).round()

    def travel(self, x: Tensor) -> Tensor:
        """How far each entry is from its start."""
        return (x - self.space.start).abs().to(self.space.wide)

    def spanned(self, x: Tensor, entries: Tensor) -> Tensor:
        """About how far each variable moves if its entries change by these amounts."""
        signs = self.space.noise(fixed_generator()).sign()
        curved = self.space.tangent(x, (signs * entries).where(~self.flat, 0))
        return self.lengths(x, torch.where(self.flat, entries.to(curved), curved))

    def sizes(self, x: Tensor) -> Tensor:
        """A long way for each variable, and zero for one that cannot move.

        On a line that is the larger of the distances to zero and to the start, or failing both 1.
        """
        if self._sized is None or self._sized[0] is not x:
            draws = torch.stack([self.lengths(x, self._draw(x, seed)) for seed in range(3)])
            travel = self.travel(x)
            way = self.lengths(x, travel.where((travel > 0) | (x != 0), 1) * self.flat)
            extent = (
                self.lengths(x, x * self.flat)
                .maximum(way.minimum(self._most))
                .clamp_min(self.least)
            )
            sizes = torch.where(self.flat, extent, draws.square().mean(0).sqrt())
            self._sized = x, sizes.where(draws.sum(0) > 0, 0)
        return self._sized[1]

    def bound_sizes(self, x: Tensor, cost: Tensor, curvature: Tensor, mask: Tensor) -> None:
        """Let the way from the start count only as far as the cost's `curvature` makes sensible.

        An entry that has shrunk to zero keeps a size. One that has shrunk because its unit is small
        must not, or every probe of it would be far too long.
        """
        own = torch.where(self.flat, self.lengths(x, x * self.flat), self.sizes(x))
        root = curvature.sqrt()
        most = (root * own).amax(-1, keepdim=True).maximum(cost.abs().sqrt()) / root
        # An entry that is near zero by chance takes a share of the size that is usual.
        usual = -(-root * own).where(own > 0, torch.nan).nanmedian(-1, keepdim=True).values
        self.least = (0.1 * usual / root).nan_to_num(0).clamp_max(1).where(mask, self.least)
        self._most, self._sized = (
            most.where((most > 0) & self._bounded, math.inf).where(mask, self._most),
            None,
        )

    def resolution(self, x: Tensor) -> Tensor:
        """How far rounding moves each variable."""
        space, own = self.space, self.spanned(x, x.abs())
        if space.plain and not space.ambient:  # Such a metric's projection can magnify.
            own = own.fmin(self.lengths(x, x * space.noise(fixed_generator()).sign()))
        return space.eps * (own + self.sizes(x).where(~self.flat, 0))

    def extent(self, x: Tensor, v: Tensor) -> Tensor:
        """The most that `v` moves any variable, as a share of its size."""
        sizes = self.sizes(x)
        return (self.lengths(x, v) / sizes).where(sizes > 0, 0).amax(-1, keepdim=True)

    def basis(self, x: Tensor) -> Tensor:
        """A stack of vectors that span the tangent space, each within one variable.

        They are orthonormal as rows.
        """
        space = self.space
        axes = torch.eye(space.width, dtype=space.wide, device=space.device).unsqueeze(1)
        spanning = space.tangent(x, axes.expand(-1, space.count, -1)).transpose(0, 1)
        # Unequal weights keep the eigenvalues apart, so that no eigenvector mixes variables.
        weighted = spanning * torch.linspace(1, 2, space.width).to(spanning).unsqueeze(-1)
        _, vectors = eigh((spanning.mT @ weighted).nan_to_num(0, 0, 0))
        return vectors[..., space.width - space.dim :].permute(2, 0, 1)


def _spread(x: Tensor, values: Tensor | bool) -> Tensor:
    """Real `values` at every entry of `x`, and in both parts of a complex one."""
    full = torch.zeros_like(x.real) + values
    return torch.complex(full, full) if x.is_complex() else full
