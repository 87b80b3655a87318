"""Matrices of a fixed rank, with the geometry of Vandereycken (2013)."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._framed import Framed
from .._inputs import as_tensor, as_tensors, check_sizes, integer, no_autocast, working_dtype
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
from .._linalg.truncation import core_of_full_rank, truncated
from .._operations import operation
from .._sparse import is_sparse, sparse_product, stored_entries
from ._arguments import as_finite, as_indices
from ._inverse import inverse, is_invertible
from ._raising import checked_point, new_columns, new_value


class Factors(NamedTuple):
    """The matrix u s vᵀ."""

    u: Tensor
    s: Tensor
    v: Tensor


@dataclass(frozen=True, repr=False)
class FixedRank(Framed[Factors], reference=True):
    """The m × n matrices of this rank, with the metric of their entries. None is ever formed.

    A point is one (m + rank + n) × rank tensor that stacks U, S and V, and stands for U S Vᵀ. U and
    V have orthonormal columns, and S is any invertible matrix. A cost must depend on the product
    alone; `to_factors` and `entries` give it what it needs. Steppers and `minimize` also take its
    gradient as an m × n matrix: dense, or a sparse one of SciPy or torch, which stays sparse.
    """

    m: int
    n: int
    rank: int
    _quotient: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_sizes(self, "m", "n", "rank")
        if self.rank > min(self.m, self.n):
            raise ValueError(f"rank must be at most m and n, got {self!r}")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.m + self.rank + self.n, self.rank)

    @property
    def dim(self) -> int:
        return (self.m + self.n - self.rank) * self.rank

    def to_factors(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """U, S and V, as views of `x`."""
        u, s, v = self._locate(as_tensors(self, ["x"], [x])[0])
        return u, s, v

    @operation(1)
    def to_dense(self, x: Tensor) -> Tensor:
        """The m × n matrix."""
        u, s, v = self._locate(x)
        return matmul(matmul(u, s), v.mT)

    @operation(1)
    def entries(self, x: Tensor, rows: Any, columns: Any) -> Tensor:
        """The matrix's entries at these pairs of indices, in O(rank) memory each."""
        u, s, v = self._locate(x)
        rows, columns = as_indices(["rows", "columns"], [rows, columns], (self.m, self.n), x)
        left = matmul(u, s).index_select(-2, rows.flatten())
        values = (left * v.index_select(-2, columns.flatten())).sum(-1)
        return values.reshape(x.shape[:-2] + rows.shape)

    def from_factors(self, left: Tensor, right: Tensor) -> Tensor:
        """The point for `left @ right.T`, of an m × rank and an n × rank matrix."""
        left = as_finite("left", left, (self.m, self.rank))
        right = as_finite("right", right, (self.n, self.rank), left)
        with no_autocast(left):
            a, b = widen(left), widen(right)
            u, v = q_factor(a), q_factor(b)
            s = matmul(gram(u, a), gram(b, v)).to(working_dtype(left.dtype))
            return _stacked(u, core_of_full_rank(s), v).to(left.dtype)

    def from_dense(self, a: Tensor) -> Tensor:
        """The nearest point to the m × n matrix `a`.

        Where singular values tie across the cut there are many, and the gradient is NaN.
        """
        a = as_finite("a", a, (self.m, self.n))
        left, right = truncated(widen(a), self.rank)
        return self.from_factors(left.to(a.dtype), right.to(a.dtype))

    def raise_rank(
        self, x: Tensor, by: int = 1, *, generator: torch.Generator | None = None
    ) -> tuple[Self, Tensor]:
        """The manifold whose rank is higher `by` this much, and a start on it that is near `x`.

        The matrix keeps its singular values and vectors, and gains small ones in random directions.
        """
        larger = replace(self, rank=self.rank + integer("by", by, 1))
        x = checked_point(self, x)
        u, s, v = self._place(x)
        u, v = (torch.cat([a, new_columns(a, by, generator)], -1) for a in (u, v))
        corner = pad(identity(u[..., :by]), (self.rank, 0, self.rank, 0))
        s = pad(s, (0, by, 0, by)) + new_value(s, x.dtype) * corner
        return larger, _stacked(u, s, v).to(x.dtype)

    def project(self, a: Tensor) -> Tensor:
        """The nearest stack: orthonormal U and V, and S, moved by a sliver if it is singular."""
        u, s, v = self._locate(a)
        return _stacked(polar(u), of_full_rank(s), polar(v))

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        """The change that does not merely turn U and V against S, and moves U S Vᵀ as `a` does."""
        (u, s, v), (du, ds, dv) = self._locate(x), self._locate(a)
        turns = matmul(skew(gram(u, du)), s) - matmul(s, skew(gram(v, dv)))
        return _stacked(across(u, du), ds + turns, across(v, dv))

    def _read_gradient(self, x: Tensor, given: Any) -> Any:
        """The gradient in U, S and V by the chain rule, if `given` is the one in U S Vᵀ."""
        if not is_sparse(given):
            if getattr(given, "shape", None) == x.shape:
                return given
            given = as_tensor("the gradient", given, x)
            if given.shape == x.shape:
                return given
        shape = (*x.shape[:-2], self.m, self.n)
        if given.shape != shape:
            raise ValueError(
                f"the gradient on {self!r} must have the matrix's shape {shape}, or be dense with "
                f"the point's shape {tuple(x.shape)}, got {tuple(given.shape)}"
            )
        u, s, v = self._locate(x.to(working_dtype(x.dtype)))
        with no_autocast(x):
            if is_sparse(given):
                indices, values = stored_entries("the gradient", given)
                values = as_tensor("the gradient", values, x).to(s.dtype)
                *batch, rows, columns = indices.to(x.device)
                gv = sparse_product(values, (*batch, rows), (*batch, columns), v, self.m)
                gu = sparse_product(values, (*batch, columns), (*batch, rows), u, self.n)
            else:
                gv, gu = matmul(given.to(s.dtype), v), gram(given.to(s.dtype), u)
            return _stacked(matmul(gv, s.mT), gram(u, gv), matmul(gu, s)).to(x.dtype)

    # The coordinates (P, M, Q), with UᵀP = VᵀQ = 0, stand for the change P Vᵀ + U M Vᵀ + U Qᵀ.

    def _locate(self, x: Tensor) -> Factors:
        return Factors(*x.split([self.m, self.rank, self.n], -2))

    def _whiten(self, at: Factors, v: Tensor) -> Tensor:
        du, ds, dv = self._locate(v)
        return _stacked(matmul(du, at.s), ds, matmul(dv, at.s.mT))

    def _unwhiten(self, at: Factors, w: Tensor) -> Tensor:
        return self._divided(at, w, inverse(at.s))

    def _white_gradient(self, at: Factors, egrad: Tensor) -> Tensor:
        return self._divided(at, egrad, inverse(at.s).mT)

    def _divided(self, at: Factors, a: Tensor, back: Tensor) -> Tensor:
        p, m, q = self._locate(a)
        return _stacked(matmul(across(at.u, p), back), m, matmul(across(at.v, q), back.mT))

    def _white_hessian(self, at: Factors, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        # The cost's second derivative along a curve of factors whose product accelerates normally.
        (gu, gs, gv), (du, ds, dv), back = self._locate(egrad), self._locate(v), inverse(at.s)
        gu_back, gv_back = matmul(gu, back.mT), matmul(gv, back)
        bending = _stacked(
            matmul(du, sym(matmul(gs, at.s.mT) - gram(at.u, gu))) - matmul(gu_back, ds.mT),
            -gram(du, gu_back) - gram(gv_back, dv),
            matmul(dv, sym(gram(gs, at.s) - gram(at.v, gv))) - matmul(gv_back, ds),
        )
        return self._white_gradient(at, ehess_v + bending)

    def _step(self, at: Factors, w: Tensor) -> Tensor:
        # The projector splitting of Lubich and Oseledets (2014): U from the new matrix times the
        # old V, then V from it and the new U. Small singular values do it no harm.
        p, m, q = self._locate(w)
        core = at.s + m
        u = q_factor(add_product(at.u, p, inverse(core), 1))
        overlap = gram(at.u, u)
        within, beside = gram(core, overlap) + gram(p, u), matmul(q, overlap)
        v = q_factor(add_product(at.v, beside, inverse(within), 1))
        return _stacked(u, gram(add_product(beside, at.v, within, 1), v), v)

    def _carry(self, at: Factors, to: Factors, w: Tensor) -> Tensor:
        p, m, q = self._locate(w)
        left = add_product(p, at.u, m, 1)
        by_v = matmul(left, gram(at.v, to.v)) + matmul(at.u, gram(q, to.v))
        by_u = matmul(at.v, gram(left, to.u)) + matmul(q, gram(at.u, to.u))
        return _stacked(across(to.u, by_v), gram(to.u, by_v), across(to.v, by_u))

    def _span(self, at: Factors) -> Tensor:
        return length(at.s, 2, keepdim=True)

    def _toward(self, x: Tensor, y: Tensor) -> Tensor:
        at, to = self._locate(x), self._locate(y)
        w = self._carry(to, at, _stacked(0 * to.u, to.s, 0 * to.v))  # y is tangent at itself.
        return self._unwhiten(at, w - _stacked(0 * at.u, at.s, 0 * at.v))

    def _draw(self, noise: Tensor) -> Tensor:
        u, s, v = self._locate(noise)
        return _stacked(polar(u), polar(s), polar(v))

    def _defect(self, x: Tensor) -> Tensor:
        u, s, v = self._locate(x)
        frames = torch.maximum(largest(gram_defect(u), 2), largest(gram_defect(v), 2))
        return torch.where(is_invertible(s), frames, math.inf)

    def _rank_fault(self, x: Tensor) -> str:
        """What to tell of a finite start that is refused for its rank; empty for any other."""
        s = self._locate(x).s
        singular = s[~is_invertible(s)]
        if not len(singular):
            return ""
        rank = matrix_rank(widen(singular[0]))
        return f"it has rank {rank}, not {self.rank} ({self._limit(x.dtype)})"

    def _limit(self, dtype: torch.dtype) -> str:
        return "S must stay invertible"


def _stacked(*parts: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(*(part.shape[:-2] for part in parts))
    return torch.cat([part.expand(*batch, -1, -1) for part in parts], -2)
