"""An orthonormal basis of the tangent space, in which no vector mixes variables."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..manifolds import Manifold
from ._arrays import Array, on_device
from ._space import Space
from ._variables import Variables


class _Factor(NamedTuple):
    """How the points of one factor are spanned."""

    points: int
    #: Tangent vectors along the entries that are variables of their own: (axes, entries).
    axes: Array
    #: The dimension of the rest of a point, which is one variable.
    curved: int


class Basis:
    """Entries that are variables keep their axes; the rest is orthonormalised point by point."""

    def __init__(self, variables: Variables) -> None:
        self.variables, self.space = variables, variables.space
        space = self.space
        pairs = zip(space.leaves, space.split(space.start), space.sizes, strict=True)
        self._factors = [_factor(leaf, x, size, space.count) for leaf, x, size in pairs]
        labels, owners, first = [], [], 0
        for factor in self._factors:
            own = np.abs(factor.axes).argmax(0) if len(factor.axes) else 0
            own = np.where(factor.axes.any(0), own, len(factor.axes))
            each = np.minimum(np.arange(len(factor.axes) + factor.curved), len(factor.axes))
            offsets = first + (len(factor.axes) + 1) * np.arange(factor.points)[:, None]
            labels.append((offsets + own).ravel())
            owners.append((offsets + each).ravel())
            first += (len(factor.axes) + 1) * factor.points
        #: The number of the variable of each entry, and of each vector; and how many there may be.
        self.labels, self.owners, self.most = np.concatenate(labels), np.concatenate(owners), first
        self._kept: Tensor | None = None
        if space.free is not None:
            kept = np.isin(self.owners, self.labels[space.free[0].cpu().numpy()])
            self.owners, self._kept = self.owners[kept], on_device(kept.nonzero()[0], space.device)
        #: An entry of the variable of each vector.
        entries = np.zeros(first, np.int64)
        entries[self.labels] = np.arange(len(self.labels))
        self.members = entries[self.owners]

    def at(self, x: Tensor, exact: bool = True) -> Tensor:
        """A stack of `dim` vectors; unless `exact`, orthonormal to about half of the digits."""
        space, factors = self.space, self._factors
        curved = space.parts(self._curved(x, exact)) if any(a.curved for a in factors) else None
        blocks = []
        for i, (factor, own) in enumerate(zip(factors, space.parts(x), strict=True)):
            shape = (space.count, factor.points, factor.axes.shape[1])
            parts = [self._axes(i, own.reshape(shape))] if len(factor.axes) else []
            if curved is not None and factor.curved:
                parts.append(curved[i][: factor.curved].unflatten(-1, shape[1:]))
            if parts:
                blocks.append((i, _apart(parts[0] if len(parts) == 1 else torch.cat(parts))))
        if len(factors) == len(blocks) == 1:
            stack = blocks[0][1]
        else:
            stack = x.new_zeros(sum(len(a) for _, a in blocks), *x.shape, dtype=space.wide)
            rows = stack.split([len(a) for _, a in blocks])
            for target, (i, block) in zip(rows, blocks, strict=True):
                space.parts(target)[i].copy_(block)
        return stack if self._kept is None else stack[self._kept]

    def _axes(self, i: int, points: Tensor) -> Tensor:
        space = self.space
        unit = self._factors[i].axes / math.sqrt(space.leaf_weights[i])
        axes = on_device(unit, space.device)[:, None, None]
        # An entry that is a variable under a metric of its own is positive, and measured by itself.
        return axes.expand(-1, *points.shape) if space.leaves[i]._ambient_metric else axes * points

    def _curved(self, x: Tensor, exact: bool) -> Tensor:
        """Rows that hold a basis vector for every point at once, by Cholesky QR taken twice."""
        space, variables = self.space, self.variables
        noise = space.fixed_noise(0, max(a.curved for a in self._factors))
        stack = variables.tangents(x, noise * ~variables.flat if variables.any_flat else noise)
        # Combining vectors magnifies the rounding that leaves them off the tangent space.
        stack = space.tangent(x, self._orthonormal(x, stack))
        return self._orthonormal(x, stack) if exact else stack

    def _orthonormal(self, x: Tensor, stack: Tensor) -> Tensor:
        space, pieces = self.space, []
        stacks = map(space.parts, (stack, *space.paired(x, stack, stack)))
        for factor, own, *pair in zip(self._factors, *stacks, strict=True):
            if n := factor.curved:
                shape = (n, space.count * factor.points, -1)
                a = own[:n].reshape(shape).transpose(0, 1)
                b, c = (a if d is own else d[:n].reshape(shape).transpose(0, 1) for d in pair)
                root = torch.linalg.cholesky_ex(b @ c.mT).L
                new = torch.linalg.solve_triangular(root, a, upper=False).transpose(0, 1)
                new = new.reshape(n, *own.shape[1:]).nan_to_num_(0, 0, 0)
                own = new if n == len(own) else torch.cat([new, own[n:]])
            pieces.append(own)
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)


def _apart(vectors: Tensor) -> Tensor:
    """From (dim, problems, points, entries), a stack of rows in which one point moves at a time."""
    dim, count, points, entries = vectors.shape
    if points == 1:
        return vectors.reshape(dim, count, entries)
    stack = vectors.new_zeros(points, dim, count, points, entries)
    stack.diagonal(0, 0, 3).copy_(vectors.transpose(-2, -1))
    return stack.view(points * dim, count, points * entries)


def _factor(leaf: Manifold, x: Tensor, size: int, count: int) -> _Factor:
    shape = x.shape[x.ndim - len(leaf.shape) :]
    entries = math.prod(shape) * (1 + x.is_complex())
    points, flags = size // max(entries, 1), leaf._flat_entries(x)
    none = np.zeros((0, entries))
    if not (size and count):
        return _Factor(points, none, 0)
    one = x.reshape(-1, *shape)[:1]
    if leaf._replaced:
        return _Factor(points, none, Space(leaf, [one], ()).dim)
    if flags is False and type(leaf)._squares is Manifold._squares:
        return _Factor(points, none, leaf.dim)
    axes = np.eye(entries)
    if isinstance(flags, Tensor):
        axes = axes[flags.expand(shape).flatten().cpu().numpy()]
    elif leaf.dim < entries:
        # In a space of symmetric matrices, say, two entries make one variable.
        space = Space(leaf, [one], ())
        axes = space.tangent(space.start, on_device(axes[:, None], x.device))[:, 0].cpu().numpy()
        axes = axes[axes.any(1) & ((axes != 0).argmax(1) == np.arange(entries))]
        axes = axes / np.linalg.norm(axes, axis=1, keepdims=True)
    return _Factor(points, axes, leaf.dim - len(axes))
