"""Coordinates for the tangent vectors of a point, variable by variable."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...manifolds import Manifold, Orthogonal, SpecialEuclidean, SpecialOrthogonal, Unitary
from ...manifolds._linalg.factorisations import eigh, solve
from ...manifolds._linalg.products import length, widen
from ...manifolds.product import leaf_weights
from .._arrays import Array, on_host
from .._space import Space
from ._selection import Layout, is_bounded, is_entrywise

# A variable with more entries than this gets no basis by default.
MOST_ENTRIES = 600


class Part(NamedTuple):
    """One tensor of a point: so many variables, each with `dim` coordinates and real `entries`."""

    variables: int
    dim: int
    entries: int


def parts_of(layout: Layout, tensors: list[Tensor]) -> list[Part]:
    parts = []
    for number, (leaf, x) in enumerate(zip(layout.leaves, tensors, strict=True)):
        axes = 0 if is_entrywise(leaf) else len(leaf.shape)
        entries = math.prod(x.shape[x.ndim - axes :]) * (1 + x.is_complex())
        dim = entries if is_entrywise(leaf) else _dimension(leaf, x, entries)
        parts.append(Part(math.prod(layout.axes(number)), dim, entries))
    return parts


def offsets(parts: list[Part]) -> list[int]:
    """The number of each part's first coordinate."""
    return [0, *itertools.accumulate(part.variables * part.dim for part in parts[:-1])]


def _dimension(leaf: Manifold, x: Tensor, entries: int) -> int:
    """A wrapped manifold may not know it, so it is measured."""
    if not leaf._replaced or not x.numel() or entries > MOST_ENTRIES:
        return leaf.dim
    one = x.reshape(-1, *x.shape[x.ndim - len(leaf.shape) :])[:1]
    return Space(leaf, [one], ()).dim


class Chart:
    """A basis for each variable at the points `x`. Coordinates have the shape (problems, size)."""

    def __init__(self, space: Space, parts: list[Part], x: Tensor, entries: Array) -> None:
        """The `entries` are those of `x`, on the host."""
        self.space, self.parts, self.x, self.entries = space, parts, x, entries
        self.sizes = [part.variables * part.dim for part in parts]
        #: Whether the coordinates are the entries themselves.
        self.plain = all(map(is_entrywise, space.leaves))
        #: Of shape (problems, variables, dim, entries); None where the entries are coordinates.
        self.bases = [
            None
            if is_entrywise(leaf)
            else widen(real_rows(_basis(leaf, self.points[i], part), 2)).view(space.count, *part)
            for i, (leaf, part) in enumerate(zip(space.leaves, parts, strict=True))
        ]

    @functools.cached_property
    def points(self) -> list[Tensor]:
        """For each tensor, a stack of its variables, unless they are its entries."""
        space = self.space
        return [
            a.reshape(space.count * part.variables, *a.shape[a.ndim - len(leaf.shape) :])
            if not is_entrywise(leaf)
            else a
            for leaf, part, a in zip(space.leaves, self.parts, space.split(self.x), strict=True)
        ]

    def put(self, coordinates: Array) -> Tensor:
        tensor = torch.from_numpy(coordinates)
        return tensor if self.x.is_cpu else tensor.to(self.x.device)

    def rows(self, coordinates: Tensor) -> Tensor:
        """The tangent vectors that have these coordinates, which may be a stack."""
        if self.plain:
            return coordinates
        pieces = zip(coordinates.split(self.sizes, -1), self.bases, strict=True)
        return torch.cat([_times(a, basis) for a, basis in pieces], -1)

    def slopes(self, egrad: Tensor) -> Tensor:
        """The derivatives by the coordinates, of a function that has this Euclidean gradient."""
        if self.plain:
            return egrad
        pieces = zip(self.space.parts(egrad), self.bases, strict=True)
        return torch.cat([a if b is None else _times(a, b.mT) for a, b in pieces], -1)

    def egrad(self, slopes: Tensor) -> Tensor:
        """The shortest Euclidean gradient that has these `slopes`."""
        pieces = zip(slopes.split(self.sizes, -1), self.bases, strict=True)
        return torch.cat([a if b is None else _times(a, _dual(b)) for a, b in pieces], -1)

    def transition_from(self, other: "Chart") -> Callable[[Array], Array]:
        """From the coordinates of a nearby chart to those of about the same vectors in this one."""
        if not any(self._arbitrary):
            return lambda coordinates: coordinates
        maps = [
            old @ _dual(new).mT if arbitrary and old is not None and new is not None else None
            for arbitrary, old, new in zip(self._arbitrary, other.bases, self.bases, strict=True)
        ]

        def carry(coordinates: Array) -> Array:
            pieces = zip(self.put(coordinates).split(self.sizes, -1), maps, strict=True)
            return on_host(torch.cat([_times(a, matrix) for a, matrix in pieces], -1))

        return carry

    @functools.cached_property
    def _arbitrary(self) -> list[bool]:
        """For each tensor, whether its basis is any orthonormal one, which may turn at will."""
        pairs = zip(self.space.leaves, self.parts, strict=True)
        return [
            0 < part.dim < part.entries and part.variables > 0 and not is_matrix_group(leaf)
            for leaf, part in pairs
        ]

    def lowered(self, v: Tensor) -> Tensor:
        """The inner products of the tangent vector `v` with the basis."""
        space = self.space
        if space.ambient:
            return self.slopes(v if space.weights is None else v * space.weights)
        pieces = []
        columns = (space.leaves, leaf_weights(space.manifold), self.points, self.bases)
        for leaf, weight, x, basis, own in zip(*columns, space.parts(v), strict=True):
            if leaf._ambient_metric or (basis is not None and not basis.numel()):
                pieces.append(weight * _times(own, None if basis is None else basis.mT))
                continue
            x = x if leaf._replaced else widen(x)
            if basis is None:
                unit = leaf._unchecked.riemannian_gradient(x, torch.ones_like(x))
                pieces.append(weight * own / unit.reshape(own.shape))
            else:
                vectors = from_real_rows(basis.flatten(0, 1), x)
                w = from_real_rows(own.reshape(len(x), 1, -1), x)
                tensors = torch.broadcast_tensors(x.unsqueeze(1), w, vectors)
                pieces.append(weight * leaf._unchecked.inner(*tensors).reshape(space.count, -1))
        return torch.cat(pieces, -1).to(v.dtype)

    def spans(self, entries: Array) -> Array:
        """About how far each coordinate goes if the entries change by these positive amounts.

        The entries of a rotation count as changing by 1.
        """
        if self.plain:
            return entries
        space, pieces = self.space, []
        columns = (space.leaves, self.points, self.bases, self._arbitrary)
        for leaf, x, basis, arbitrary, own in zip(
            *columns, space.parts(self.put(entries)), strict=True
        ):
            if basis is not None:
                own, sizes = own.unflatten(-1, (-1, 1, basis.shape[-1])), length(basis, 1)
                if is_matrix_group(leaf):
                    flat = leaf._flat_entries(x)
                    own = own.where(flat.flatten(), 1) if isinstance(flat, Tensor) else 1 + 0 * own
                own = (length(own, 1) if arbitrary else (basis.abs() * own).sum(-1) / sizes) / sizes
            pieces.append(own.flatten(1))
        return on_host(torch.cat(pieces, -1))

    @functools.cached_property
    def gaps(self) -> Array | None:
        """How far each coordinate can fall before it meets a bound; None if there are no bounds."""
        space = self.space
        if not any(map(is_bounded, space.leaves)):
            return None
        pieces = [
            own if is_bounded(leaf) else np.full((space.count, size), math.inf)
            for leaf, own, size in zip(
                space.leaves, _split(self.entries, space.sizes), self.sizes, strict=True
            )
        ]
        return np.concatenate(pieces, -1)

    def by_entry(self, values: Array) -> Tensor:
        """For each entry, the mean of `values` over the coordinates that change it, or zero."""
        pieces = zip(self.put(values).split(self.sizes, -1), self.bases, strict=True)
        means = [
            a if b is None else _times(a, b.square() / b.square().sum(-2, True)).nan_to_num(0)
            for a, b in pieces
        ]
        return torch.cat(means, -1)

    def pooled(self, norms: Array) -> Array:
        """`norms`, with one value for all the coordinates of a basis that is arbitrary."""
        if self.plain or not any(self._arbitrary):
            return norms
        pieces = _split(norms, self.sizes)
        for i, part in enumerate(self.parts):
            if self._arbitrary[i]:
                own = pieces[i].reshape(len(norms), part.variables, part.dim)
                pieces[i] = np.sqrt(np.square(own).mean(-1)).repeat(part.dim, -1)
        return np.concatenate(pieces, -1)


def _split(a: Array, sizes: list[int]) -> list[Array]:
    return np.split(a, np.cumsum(sizes[:-1], dtype=int), -1)


def real_rows(a: Tensor, axes: int) -> Tensor:
    """The real numbers that make up `a`, in one axis after its first `axes`."""
    a = torch.view_as_real(a.resolve_conj()) if a.is_complex() else a
    return a.reshape(*a.shape[:axes], math.prod(a.shape[axes:]))


def from_real_rows(rows: Tensor, like: Tensor, axes: int = 1) -> Tensor:
    """The inverse of `real_rows`, for a tensor `like` that has so many leading axes."""
    rows = torch.complex(rows[..., ::2], rows[..., 1::2]) if like.is_complex() else rows
    return rows.reshape(*rows.shape[:-1], *like.shape[axes:]).to(like.dtype)


def _times(a: Tensor, matrices: Tensor | None) -> Tensor:
    """Each variable's part of the rows `a`, times its matrix."""
    if matrices is None:
        return a
    own = a.view(*a.shape[:-1], matrices.shape[1], 1, matrices.shape[2])
    return (own @ matrices).flatten(-3)


def _dual(basis: Tensor) -> Tensor:
    """The basis of the same space whose products with this one are the identity."""
    return solve(basis @ basis.mT, basis)


def is_matrix_group(leaf: Manifold) -> bool:
    groups = (SpecialEuclidean, SpecialOrthogonal, Orthogonal, Unitary)
    return isinstance(leaf, groups) and not leaf._replaced


def _basis(leaf: Manifold, x: Tensor, part: Part) -> Tensor:
    """For each of a stack of points, `dim` tangent vectors.

    On a matrix group they are x·hat(eₖ). Elsewhere they are orthonormal: the map from Euclidean to
    Riemannian gradients is BBᵀ for any such basis B, which its eigenvectors therefore give. Where
    the entries are free, B is the symmetric root, so that coordinates of unlike units stay apart.
    """
    x = x if leaf._replaced else widen(x)
    if not (part.dim and len(x)):
        return x.new_zeros(len(x), part.dim, *x.shape[1:])
    axes = torch.eye(part.entries, dtype=x.real.dtype, device=x.device)
    if is_matrix_group(leaf):
        return x.unsqueeze(1) @ leaf.hat(axes[: part.dim, : part.dim])  # type: ignore[attr-defined,no-any-return]
    at, vectors = torch.broadcast_tensors(x.unsqueeze(1), from_real_rows(axes, x))
    motion = leaf._motion(False)
    # Whitened coordinates spare the square of an ill-conditioned point.
    white = bool(motion.coordinates) and not (leaf._ambient_metric or leaf._replaced)
    if white:
        images = motion.encode(at, motion.decode(at, vectors))
    else:
        images = leaf._unchecked.riemannian_gradient(at, vectors)
    values, directions = eigh(real_rows(images, 2))
    kept = slice(part.entries - part.dim, None)
    rows = (directions * values.clamp_min(0).sqrt().unsqueeze(-2))[..., kept].mT
    basis = from_real_rows(directions @ rows if part.dim == part.entries else rows, x)
    return motion.decode(at[:, kept], basis) if white else basis
