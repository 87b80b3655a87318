"""A point as a set of variables, each of which may have a unit and an origin of its own.

A variable is an entry in flat space, and otherwise a whole point of a factor. A number for each
variable is kept as rows, repeated over the variable's entries, so that it can scale a vector. If a
problem has only one variable, that is a column.
"""

import functools
import math

import torch
from torch import Tensor

from ..manifolds import Manifold
from ..manifolds._framed import Framed
from ._frame import framed
from ._space import Space, magnitude, widened

# The random tangent vectors by whose mean length a curved variable is sized.
_DRAWS = 4
# An entry that is near zero by chance takes this share of the size that is usual.
_BORROWED = 0.1
# Up to so many entries in all, one product with a matrix is quicker than asking each factor.
_SMALL = 128
# Measuring a stack takes several copies of it, so a larger one is measured a vector at a time.
_MOST_AT_ONCE = 2**20


class Variables:
    def __init__(self, space: Space, bounded: bool = True) -> None:
        """Differences of a cost are noisy on a small scale, so they ask not to be `bounded`."""
        self.space: Space = space
        self._bounded = bounded
        points = space.split(space.start)
        flags = [leaf._flat_entries(x) for leaf, x in zip(space.leaves, points, strict=True)]
        #: Whether the manifold says that some entry, and that each, ranges over a line.
        self.any_flat = any(flag is not False for flag in flags)
        self.all_flat = all(flag is True for flag in flags)
        self._flags = flags
        leaf = space.leaves[0]
        #: Whether each problem has one variable, which is then a point of a curved manifold.
        self.alone = (
            len(points) == 1
            and not self.any_flat
            and points[0].ndim == len(space.batch) + len(leaf.shape)
            and type(leaf)._squares is Manifold._squares
        )
        self._plain = space.euclidean and not any(leaf._complex for leaf in space.leaves)
        #: Whether some factor, and each, has points of one length.
        self.any_compact = any(leaf.constant_norm for leaf in space.leaves)
        self.compact = all(leaf.constant_norm for leaf in space.leaves)
        self._sized: tuple[Tensor, Tensor] | None = None
        self._most: Tensor | None = None
        #: The least size of an entry in flat space.
        self.least: Tensor | None = None
        #: How far the entries that began at zero have been seen to go, if there are any.
        self.farthest: Tensor | None = None

    @functools.cached_property
    def flat(self) -> Tensor:
        """The entries that range over a line."""
        space = self.space
        if self.all_flat or not self.any_flat:
            return torch.full_like(space.start, self.all_flat, dtype=torch.bool)
        pairs = zip(space.split(space.start), self._flags, strict=True)
        return space.join([_spread(x, flag) for x, flag in pairs]) > 0

    @functools.cached_property
    def _whole(self) -> Tensor | None:
        """For small rows, the matrix that adds up the squared coordinates of each variable."""
        space = self.space
        if not (space.ambient or space.framed) or not space.plain:
            return None
        if not 0 < space.count * space.width <= _SMALL:
            return None

        def shares(leaf: Manifold, x: Tensor, axes: Tensor) -> Tensor:
            squares = leaf._squares(x, axes)
            return _spread(x, squares != 0 if framed(leaf) else squares)

        x, axes = space.start[:1].expand_as(space.start), space.axes.expand(-1, space.count, -1)
        return space.join(space.each(shares, x, axes, wide=True))[:, 0]

    def lengths(self, x: Tensor, v: Tensor) -> Tensor:
        """The length of the tangent vector `v` in each variable."""
        space = self.space
        if self._plain:
            return widened(v).abs()
        if self.alone:
            return space.norm(x, widened(v))
        if space.moderate and x.ndim == 2 and self._whole is not None:
            return (space.coordinates(x, widened(v)).square() @ self._whole).sqrt_()
        if v.ndim > x.ndim and v.numel() > _MOST_AT_ONCE:
            return torch.stack([self.lengths(x, one) for one in v])
        size = magnitude(v)
        values = widened(space.join(space.each(_squares, x, v / size, wide=True))).abs()
        return size * (values if space.weights is None else values * space.weights).sqrt()

    def directions(self, x: Tensor, seed: int, *stack: int) -> Tensor:
        """A random tangent vector that has length 1 in each variable that can move."""
        v = self._draw(x, seed, *stack)
        return (v / self.lengths(x, v)).nan_to_num_(0, 0, 0)

    def uneven_directions(self, x: Tensor, seed: int, *stack: int) -> Tensor:
        """The same, with a random length between 1/2 and 1 in each variable."""
        v = self._draw(x, seed, *stack)
        lengths = self.lengths(x, v)
        return (v * (lengths.frexp().mantissa / lengths)).nan_to_num_(0, 0, 0)

    def _draw(self, x: Tensor, seed: int, *stack: int) -> Tensor:
        v = self.tangents(x, self.space.fixed_noise(seed, *stack))
        return v if self._movable is None else v * self._movable

    def tangents(self, x: Tensor, noise: Tensor) -> Tensor:
        """Gaussian `noise` as tangent vectors, in no direction that the metric would favour."""
        space = self.space
        if not self._has_strides:
            return space.tangent(x, noise)
        if all(space.sources) and (frame := space.frame(x)):
            return frame.stride(widened(noise))

        def draw(leaf: Manifold, x: Tensor, a: Tensor) -> Tensor:
            stride = leaf._stride(x, a)
            return leaf._unchecked.to_tangent(x, a) if stride is None else stride

        return widened(space.join(space.each(draw, x, noise, wide=True)))

    @functools.cached_property
    def _has_strides(self) -> bool:
        return any(type(leaf)._stride is not Manifold._stride for leaf in self.space.leaves)

    @functools.cached_property
    def _movable(self) -> Tensor | None:
        """The entries that are neither held nor in a factor of dimension zero; None for all."""
        space = self.space
        moves = [None in leaf.shape or leaf.dim > 0 for leaf in space.leaves]
        if all(moves):
            return space.free
        pairs = zip(moves, space.sizes, strict=True)
        flags = torch.cat([space.column(a)[:1].expand(-1, size) for a, size in pairs], -1)
        return flags if space.free is None else flags & space.free

    @functools.cached_property
    def count(self) -> Tensor:
        """How many variables can move."""
        x = self.space.start
        u = self.directions(x, 0)
        return self.space.inner(x, u, u).round()

    def travel(self, x: Tensor) -> Tensor:
        """How far each entry is from its start."""
        return widened((x - self.space.start).abs())

    def spanned(self, x: Tensor, entries: Tensor) -> Tensor:
        """About how far each variable moves if its entries change by these amounts."""
        if self.all_flat:
            return self.lengths(x, entries)
        if not self.any_flat:
            return self.lengths(x, self.space.tangent(x, self.signs * entries))
        curved = self.space.tangent(x, (self.signs * entries).where(~self.flat, 0))
        return self.lengths(x, torch.where(self.flat, entries.to(curved), curved))

    @functools.cached_property
    def signs(self) -> Tensor:
        """Fixed random signs for the entries."""
        return self.space.fixed_noise(0).sign()

    def sizes(self, x: Tensor) -> Tensor:
        """A long way for each variable, and zero for one that cannot move.

        On a line that is the larger of the distances to zero and to the start, or failing both 1.
        """
        fixed = self._constant and not self.any_flat
        if self._sized is None or not (fixed or self._sized[0] is x):
            sizes = self._flat_sizes(x) if self.any_flat else self._curved_sizes(x)
            if self.any_flat and not self.all_flat:
                sizes = sizes.where(self.flat, self._curved_sizes(x))
            self._sized = x, sizes if self._movable is None else sizes * self._movable
        return self._sized[1]

    def along_lines(self, x: Tensor, entries: Tensor) -> Tensor:
        """The lengths of these changes of the entries in flat space."""
        return self.lengths(x, entries if self.all_flat else entries * self.flat)

    def way(self, x: Tensor) -> Tensor:
        """How far each variable in flat space has come."""
        return self.along_lines(x, x - self.space.start)

    def visit(self, x: Tensor) -> None:
        """An entry that goes from zero back to zero has no other scale than where it has been."""
        if self._from_zero is not None:
            way = self.along_lines(x, x * self._from_zero)
            self.farthest = way if self.farthest is None else way.fmax(self.farthest)

    @functools.cached_property
    def _from_zero(self) -> Tensor | None:
        return zeros if self.any_flat and (zeros := self.space.start == 0).any() else None

    def _flat_sizes(self, x: Tensor) -> Tensor:
        own, way = self.along_lines(x, x), self.way(x)
        unit = 1 if self._plain else self.along_lines(x, torch.ones_like(x))
        way = way.where(own + way > 0, unit)
        sizes = own.maximum(way if self._most is None else way.minimum(self._most))
        return sizes if self.least is None else sizes.maximum(self.least)

    def _curved_sizes(self, x: Tensor) -> Tensor:
        space = self.space
        if self.compact and space.ambient:
            return self.lengths(x, x)
        if self._spanned and x.ndim == 2:
            return self._spans(x)
        noise = space.fixed_noise(0, _DRAWS)
        noise = noise / noise.square().mean(0).sqrt()
        draws = self.tangents(x, noise) if self._all_stride(x) else space.long_tangent(x, noise)
        return self.lengths(x, draws).square().mean(0).sqrt()

    @functools.cached_property
    def _spanned(self) -> bool:
        """Whether each curved factor has a span of its own, or points of one length."""
        space = self.space
        factors = zip(space.sources, space.leaves, self._flags, strict=True)
        known = (a or leaf.constant_norm or flat is True for a, leaf, flat in factors)
        return (space.ambient or space.framed) and all(known)

    @functools.cached_property
    def _constant(self) -> bool:
        """Whether the sizes of the curved variables are the same at every point."""
        spans = (type(source)._span for source in self.space.sources if source)
        return self._spanned and all(span is Framed._span for span in spans)

    def _spans(self, x: Tensor) -> Tensor:
        space, frame = self.space, self.space.frame(x)
        places = frame.places if frame else space.sources
        factors = zip(space.sources, space.leaves, places, space.split(widened(x)), strict=True)
        spans = [
            _spread(point, source._span(at) if source else leaf._squares(point, point).sqrt())
            for source, leaf, at, point in factors
        ]
        sizes = space.join(spans)
        sizes = sizes if space.weights is None else sizes * space.weights.sqrt()
        return sizes[:, :1] if self.alone else sizes

    def _all_stride(self, x: Tensor) -> bool:
        leaves = self.space.leaves
        return self.space.plain and all(type(a)._stride is not Manifold._stride for a in leaves)

    def bound_sizes(self, x: Tensor, cost: Tensor, curvature: Tensor, mask: Tensor) -> None:
        """Let the way from the start count only as far as the cost's `curvature` makes sensible.

        An entry that has shrunk to zero keeps a size. One that has shrunk because its unit is small
        must not, or every probe of it would be far too long.
        """
        if not self.any_flat:
            return
        own, root = self.along_lines(x, x), curvature.sqrt()
        weighed = root * (own if self.all_flat else own.where(self.flat, self.sizes(x)))
        most = weighed.amax(-1, keepdim=True).maximum(cost.abs().sqrt()) / root
        usual = -(-weighed).where(weighed > 0, torch.nan).nanmedian(-1, keepdim=True).values
        # Most entries may be at zero, and then the rounding of the greatest is their size.
        lent = (_BORROWED * usual).maximum(self.space.eps * weighed.amax(-1, keepdim=True))
        least = (lent / root).nan_to_num_(0).clamp_max_(1)
        self.least = least.where(mask, 0 if self.least is None else self.least)
        if self._bounded:
            earlier = math.inf if self._most is None else self._most
            self._most = most.where(most > 0, math.inf).where(mask, earlier)
        self._sized = None

    def unbound(self, mask: Tensor) -> None:
        """Forget what `bound_sizes` has found, as for another cost."""
        self._most = None if self._most is None else self._most.where(~mask, math.inf)
        self.least = None if self.least is None else self.least.where(~mask, 0)
        self._sized = None

    def resolution(self, x: Tensor) -> Tensor:
        """How far rounding moves each variable."""
        space = self.space
        if space.ambient:
            if self.compact and not self.any_flat:
                return space.eps * self.sizes(x)
            own = self.lengths(x, x)
            own = own if self._movable is None else own * self._movable
            return space.eps * own
        own = self.spanned(x, x.abs())
        if space.plain:  # Such a metric's projection can magnify.
            own = own.fmin(self.lengths(x, x * self.signs))
        sizes = self.sizes(x)
        return space.eps * (own + (sizes * ~self.flat if self.any_flat else sizes))

    def entry_scale(self, x: Tensor) -> Tensor:
        """For each entry, the largest of its factor, here or at the start."""
        parts = self.space.parts(x.abs().maximum(self.space.start.abs()))
        return torch.cat([a.amax(-1, True).expand_as(a) if a.numel() else a for a in parts], -1)

    def extent(self, x: Tensor, v: Tensor) -> Tensor:
        """The most that `v` moves any variable, as a share of its size."""
        sizes = self.sizes(x)
        return greatest_ratio(self.lengths(x, v), sizes)


def greatest_ratio(lengths: Tensor, scale: Tensor) -> Tensor:
    """Over the variables that can move."""
    ratios = (lengths / scale).where(scale > 0, 0)
    return ratios if ratios.shape[-1] == 1 else ratios.amax(-1, keepdim=True)


def _squares(leaf: Manifold, x: Tensor, v: Tensor) -> Tensor:
    return _spread(x, leaf._squares(x, v))


def _spread(x: Tensor, values: Tensor | float) -> Tensor:
    """Real `values` at every entry of `x`, and in both parts of a complex one."""
    full = torch.zeros_like(x.real) + values
    return torch.complex(full, full) if x.is_complex() else full
