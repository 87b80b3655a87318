"""Tensors of a fixed multilinear rank, with the geometry of Koch and Lubich (2010)."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._framed import Framed
from .._inputs import as_tensors, integer, no_autocast, working_dtype
from .._linalg.factorisations import matrix_rank
from .._linalg.polar import of_full_rank, polar, q_factor
from .._linalg.products import (
    across,
    add_product,
    gram,
    gram_defect,
    identity,
    largest,
    length,
    matmul,
    skew,
    sym,
    widen,
)
from .._linalg.truncation import core_of_full_rank, leading_frame
from .._operations import operation
from ._arguments import as_finite, as_indices, as_integers
from ._inverse import inverse, is_invertible
from ._multilinear import fold, multiply, unfold
from ._raising import checked_point, new_columns, new_value


class Mode(NamedTuple):
    """A factor u, and the core's unfolding along its mode as s vᵀ, with orthonormal columns v."""

    u: Tensor
    s: Tensor
    v: Tensor


class Place(NamedTuple):
    core: Tensor
    modes: list[Mode]


@dataclass(frozen=True, repr=False, init=False)
class Tucker(Framed[Place], reference=True):
    """The tensors of this `shape` whose unfoldings have these `ranks`. None is ever formed.

    A point is one vector that holds a core C and the factors U₁, U₂, …, and stands for
    C ×₁ U₁ ×₂ U₂ …, with the metric of that tensor's entries. The factors have orthonormal columns.
    A cost must depend on the product alone; `to_factors` and `entries` give it what it needs.

    As on every manifold, the attribute `shape` is that of a point. The tensor's is `sizes`.
    """

    sizes: tuple[int, ...]
    ranks: tuple[int, ...]
    _quotient: ClassVar[bool] = True

    def __init__(self, shape: Sequence[int], ranks: Sequence[int]) -> None:
        object.__setattr__(self, "sizes", shape)
        object.__setattr__(self, "ranks", ranks)
        self.__post_init__()

    def __post_init__(self) -> None:
        sizes = as_integers("shape", self.sizes, 1)
        if len(sizes) < 2:
            raise ValueError(f"shape must have at least 2 modes, got {sizes}")
        ranks = as_integers("ranks", self.ranks, 1, len(sizes))
        object.__setattr__(self, "sizes", sizes)
        object.__setattr__(self, "ranks", ranks)
        if any(r > n for r, n in zip(ranks, sizes, strict=True)):
            raise ValueError(f"each rank must be at most the size of its mode, got {self!r}")
        if max(ranks) ** 2 > math.prod(ranks):
            raise ValueError(
                f"each rank must be at most the product of the others, since no tensor has the "
                f"ranks {ranks}"
            )

    def _arguments(self) -> dict[str, Any]:
        return {k: self.sizes if k == "shape" else a for k, a in super()._arguments().items()}

    @property
    def _lengths(self) -> list[int]:
        """How many entries the core has, and each factor."""
        factors = [n * r for n, r in zip(self.sizes, self.ranks, strict=True)]
        return [math.prod(self.ranks), *factors]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self._lengths),)

    @property
    def dim(self) -> int:
        return self.shape[0] - sum(r * r for r in self.ranks)

    def to_factors(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The core and the factors, as views of `x`."""
        core, factors = self._split(as_tensors(self, ["x"], [x])[0])
        return core.reshape(*core.shape[:-1], *self.ranks), tuple(factors)

    @operation(1)
    def to_dense(self, x: Tensor) -> Tensor:
        """The full tensor."""
        return multiply(*self._split(x)).reshape(*x.shape[:-1], *self.sizes)

    @operation(1)
    def entries(self, x: Tensor, *indices: Any) -> Tensor:
        """The tensor's entries at these indices, one array of them for each mode."""
        if len(indices) != len(self.sizes):
            raise TypeError(
                f"entries takes an array of indices for each of the {len(self.sizes)} modes, "
                f"got {len(indices)}; for the columns of a matrix, pass *indices.T"
            )
        names = [f"indices[{k}]" for k in range(len(indices))]
        first, *others = as_indices(names, indices, self.sizes, x)
        core, (u, *factors) = self._split(x)
        values = matmul(u, unfold(core, self.ranks, 0)).index_select(-2, first.flatten())
        for k, (u, index) in enumerate(zip(factors, others, strict=True), 1):
            rows = u.index_select(-2, index.flatten()).unsqueeze(-1)
            values = (rows * unfold(values, self.ranks[k:], 0)).sum(-2)
        return values.reshape(x.shape[:-1] + first.shape)

    def from_factors(self, core: Tensor, factors: Sequence[Tensor]) -> Tensor:
        """The point for this core and these size × rank matrices, which need not be orthonormal."""
        core = as_finite("core", core, self.ranks)
        if not hasattr(factors, "__len__") or len(factors) != len(self.ranks):
            got = len(factors) if hasattr(factors, "__len__") else f"a {type(factors).__name__}"
            raise ValueError(f"factors must be a sequence of {len(self.ranks)} matrices, got {got}")
        factors = [
            widen(as_finite(f"factors[{k}]", a, (self.sizes[k], self.ranks[k]), core))
            for k, a in enumerate(factors)
        ]
        with no_autocast(core):
            frames = [q_factor(a) for a in factors]
            flat = _in_frames(widen(core).flatten(-len(self.ranks)), factors, frames)
            flat = self._each_unfolding(core_of_full_rank, flat.to(working_dtype(core.dtype)))
            return _joined(flat, frames).to(core.dtype)

    def from_dense(self, a: Tensor) -> Tensor:
        """The truncated higher-order SVD of `a`: within √(number of modes) of the least error.

        Where an unfolding's singular values tie across the cut, the gradient is NaN.
        """
        a = as_finite("a", a, self.sizes)
        with no_autocast(a):
            flat = widen(a).flatten(-len(self.sizes))
            frames = [
                leading_frame(unfold(flat, self.sizes, k), r) for k, r in enumerate(self.ranks)
            ]
            core = multiply(flat, [u.mT for u in frames]).to(working_dtype(a.dtype))
            return _joined(self._each_unfolding(core_of_full_rank, core), frames).to(a.dtype)

    def raise_rank(
        self, x: Tensor, by: int | Sequence[int] = 1, *, generator: torch.Generator | None = None
    ) -> tuple[Self, Tensor]:
        """The manifold whose ranks are higher `by` this much, and a start on it that is near `x`.

        `by` is one number for all modes, or one for each. The factors gain random columns, and the
        core small random slices.
        """
        d = len(self.ranks)
        by = as_integers("by", by, 0, d) if hasattr(by, "__iter__") else (integer("by", by, 1),) * d
        if not any(by):
            raise ValueError(f"by must be at least 1 for some mode, got {by}")
        ranks = tuple(r + more for r, more in zip(self.ranks, by, strict=True))
        larger, x = copy.copy(self), checked_point(self, x)
        Tucker.__init__(larger, self.sizes, ranks)
        core, factors = self.to_factors(widen(x))
        values = [new_value(mode.s, x.dtype) for mode in self._place(x).modes]
        value = functools.reduce(torch.minimum, values)
        core = pad(core, [side for more in reversed(by) for side in (0, more)]).flatten(-d)
        for k, more in enumerate(by):
            old = unfold(core, ranks, k)[..., : self.ranks[k], :]
            new = value * new_columns(old.mT, more, generator).mT
            core = fold(torch.cat([old, new], -2), ranks, k)
        pairs = zip(factors, by, strict=True)
        frames = [torch.cat([u, new_columns(u, more, generator)], -1) for u, more in pairs]
        return larger, _joined(core, frames).to(x.dtype)

    def project(self, a: Tensor) -> Tensor:
        """The nearest vector: orthonormal factors, and the core, moved by a sliver if need be."""
        core, factors = self._split(a)
        return _joined(self._each_unfolding(of_full_rank, core), [polar(u) for u in factors])

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        """The change that moves the tensor as `a` does, and turns no factor against the core."""
        (core, factors), (change, moves) = self._split(x), self._split(a)
        for k, (u, du) in enumerate(zip(factors, moves, strict=True)):
            turn = matmul(skew(gram(u, du)), unfold(core, self.ranks, k))
            change = change + fold(turn, self.ranks, k)
        return _joined(change, list(map(across, factors, moves)))

    def _split(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The flat core, and the factors."""
        core, *flat = x.split_with_sizes(self._lengths, -1)
        shapes = zip(flat, self.sizes, self.ranks, strict=True)
        return core, [a.reshape(*x.shape[:-1], n, r) for a, n, r in shapes]

    def _each_unfolding(self, change: Callable[[Tensor], Tensor], core: Tensor) -> Tensor:
        for k in range(len(self.ranks)):
            core = fold(change(unfold(core, self.ranks, k)), self.ranks, k)
        return core

    # The coordinates (M, P₁, P₂, …), with UₖᵀPₖ = 0, stand for a sum of orthogonal terms: the core
    # M with the factors U, and for each mode the core whose unfolding is Vₖᵀ with Pₖ for Uₖ.

    def _locate(self, x: Tensor) -> Place:
        core, factors = self._split(x)
        modes = []
        for k, u in enumerate(factors):
            rows = unfold(core, self.ranks, k)
            v = q_factor(rows.mT)
            modes.append(Mode(u, matmul(rows, v), v))
        return Place(core, modes)

    def _each_mode(self, at: Place, a: Tensor) -> tuple[Tensor, list[tuple[Mode, Tensor]]]:
        """The part of `a` for the core, and each mode with its part."""
        core, parts = self._split(a)
        return core, list(zip(at.modes, parts, strict=True))

    def _whiten(self, at: Place, v: Tensor) -> Tensor:
        m, modes = self._each_mode(at, v)
        return _joined(m, [matmul(du, mode.s) for mode, du in modes])

    def _unwhiten(self, at: Place, w: Tensor) -> Tensor:
        m, modes = self._each_mode(at, w)
        return _joined(m, [matmul(across(u, p), inverse(s)) for (u, s, _), p in modes])

    def _white_gradient(self, at: Place, egrad: Tensor) -> Tensor:
        m, modes = self._each_mode(at, egrad)
        return _joined(m, [matmul(across(u, g), inverse(s).mT) for (u, s, _), g in modes])

    def _white_hessian(self, at: Place, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        # The cost's second derivative along a curve of factors whose product accelerates normally.
        (gc, modes), (dc, moves) = self._each_mode(at, egrad), self._split(v)
        core, factors = torch.zeros_like(dc), []
        for k, (((u, s, basis), gu), du) in enumerate(zip(modes, moves, strict=True)):
            gs, ds = (matmul(unfold(a, self.ranks, k), basis) for a in (gc, dc))
            back = matmul(gu, inverse(s).mT)
            core = core - fold(matmul(gram(du, back), basis.mT), self.ranks, k)
            factors.append(matmul(du, sym(matmul(gs, s.mT) - gram(u, gu))) - matmul(back, ds.mT))
        return self._white_gradient(at, ehess_v + _joined(core, factors))

    def _step(self, at: Place, w: Tensor) -> Tensor:
        # The integrator of Ceruti and Lubich (2022): each factor from the new tensor's unfolding
        # times its old rows, then the best core for them. Small singular values do it no harm.
        m, modes = self._each_mode(at, w)
        frames = []
        for k, ((u, s, v), p) in enumerate(modes):
            within = add_product(s, unfold(m, self.ranks, k), v, 1)
            frames.append(q_factor(add_product(u, p, inverse(within), 1)))
        terms = self._terms(at, at.core + m, [p for _, p in modes])
        return _joined(_in_frames(*terms, [u.unsqueeze(-3) for u in frames]).sum(-2), frames)

    def _carry(self, at: Place, to: Place, w: Tensor) -> Tensor:
        cores, factors = self._terms(at, *self._split(w))
        overlaps = [
            gram(mode.u.unsqueeze(-3), a) for mode, a in zip(to.modes, factors, strict=True)
        ]
        parts = []
        for k, ((u, _, v), a) in enumerate(zip(to.modes, factors, strict=True)):
            others = multiply(cores, [*overlaps[:k], identity(a), *overlaps[k + 1 :]])
            by_v = matmul(unfold(others, self.ranks, k), v.unsqueeze(-3))
            parts.append(across(u, matmul(a, by_v).sum(-3)))
        return _joined(multiply(cores, overlaps).sum(-2), parts)

    def _terms(self, at: Place, m: Tensor, parts: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The cores and factors of the terms of a tangent vector, along a last batch axis."""
        cores = [m, *(fold(mode.v.mT, self.ranks, k) for k, mode in enumerate(at.modes))]
        factors = [
            torch.stack(
                torch.broadcast_tensors(*(p if j == k else u for j in range(len(cores)))), -3
            )
            for k, ((u, _, _), p) in enumerate(zip(at.modes, parts, strict=True), 1)
        ]
        return torch.stack(torch.broadcast_tensors(*cores), -2), factors

    def _span(self, at: Place) -> Tensor:
        return length(at.core, 1, keepdim=True)

    def _toward(self, x: Tensor, y: Tensor) -> Tensor:
        at, to = self._locate(x), self._locate(y)
        # Each point is tangent at itself.
        here, there = (pad(a.core, (0, sum(self._lengths[1:]))) for a in (at, to))
        return self._unwhiten(at, self._carry(to, at, there) - here)

    def _draw(self, noise: Tensor) -> Tensor:
        core, factors = self._split(noise)
        for _ in range(2):  # So that no unfolding is near to a lower rank.
            core = self._each_unfolding(polar, core)
        return _joined(core, [polar(u) for u in factors])

    def _defect(self, x: Tensor) -> Tensor:
        modes = self._locate(x).modes
        each = [largest(gram_defect(u), 2).where(is_invertible(s), math.inf) for u, s, _ in modes]
        return functools.reduce(torch.maximum, each)

    def _rank_fault(self, x: Tensor) -> str:
        """What to tell of a finite start that is refused for its ranks; empty for any other."""
        squares = [mode.s for mode in self._locate(x.to(working_dtype(x.dtype))).modes]
        short = ~torch.stack([is_invertible(s) for s in squares]).all(0)
        if not short.any():
            return ""
        ranks = tuple(matrix_rank(widen(s[short][0])) for s in squares)
        return f"it has the ranks {ranks}, not {self.ranks} ({self._limit(x.dtype)})"

    def _limit(self, dtype: torch.dtype) -> str:
        return "each unfolding of the core must keep its full rank"


def _joined(core: Tensor, factors: Sequence[Tensor]) -> Tensor:
    parts = [core, *(u.flatten(-2) for u in factors)]
    batch = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*batch, -1) for part in parts], -1)


def _in_frames(core: Tensor, factors: Sequence[Tensor], frames: Sequence[Tensor]) -> Tensor:
    """The core that, with these orthonormal `frames`, is nearest to `core` with its `factors`."""
    return multiply(core, list(map(gram, frames, factors)))
