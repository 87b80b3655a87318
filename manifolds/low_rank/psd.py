"""Positive semidefinite matrices of a fixed rank, each held as a factor."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from .._inputs import Field, as_tensors, check_sizes, integer, like_point, working_dtype
from .._linalg.autograd import zero_where_equal
from .._linalg.factorisations import matrix_rank
from .._linalg.lyapunov import Lyapunov
from .._linalg.polar import of_full_rank, polar
from .._linalg.products import add_product, dot, gram, identity, largest, matmul, skew, widen
from .._operations import missing, operation
from .._volume import Volume
from ..base import Manifold
from ..euclidean import Euclidean
from ..spheres.sphere import Sphere
from ._raising import checked_point, missing_directions, new_columns, new_value


@dataclass(frozen=True, repr=False)
class _Factors(Manifold):
    """Factors y that stand for yyᴴ, so that y and yQ are one point (Journée and others, 2010).

    The rows of `_rows(y)` are points of `_each_row`, whose geometry this one inherits, less the
    directions that only rotate a factor.
    """

    n: int
    rank: int
    _quotient: ClassVar[bool] = True
    _derived = ("_part",)

    def __post_init__(self) -> None:
        check_sizes(self, "n", "rank")
        if self.rank > self.n:
            raise ValueError(f"rank must be at most n, got n={self.n} and rank={self.rank}")
        object.__setattr__(self, "_part", self._each_row())

    def _each_row(self) -> Manifold:
        raise NotImplementedError

    def _rows(self, a: Tensor) -> Tensor:
        return a.flatten(-2).unsqueeze(-2)

    def _total(self, operation: str, *tensors: Tensor) -> Tensor:
        rows: Tensor = getattr(self._part._unchecked, operation)(*map(self._rows, tensors))  # type: ignore[attr-defined]
        return rows.reshape(*rows.shape[:-2], *self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, self.rank)

    @property
    def dim(self) -> int:
        part = self._each_row()
        turns = self.rank**2 if self._complex else self.rank * (self.rank - 1) // 2
        return self.n * self.rank // part.shape[0] * part.dim - turns

    @operation(1)
    def to_dense(self, x: Tensor) -> Tensor:
        """The n × n matrix xxᴴ that the factor `x` stands for."""
        return matmul(x, x.mH)

    def raise_rank(
        self, x: Tensor, by: int = 1, *, generator: torch.Generator | None = None
    ) -> tuple[Self, Tensor]:
        """The manifold whose rank is higher `by` this much, and a start on it that is near `x`.

        The factor gains short random columns, which take it off the saddle that zeros would make.
        """
        larger = replace(self, rank=self.rank + integer("by", by, 1))
        x = checked_point(self, x)
        y = widen(x)
        columns = new_value(y, x.dtype, degree=2) * new_columns(y, by, generator)
        return larger, larger._total("project", torch.cat([y, columns], -1)).to(x.dtype)

    def project(self, a: Tensor) -> Tensor:
        """The nearest factor, moved by a sliver if that has too low a rank."""
        return self._total("project", of_full_rank(self._total("project", a)))

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return _horizontal(x, self._total("to_tangent", x, a))

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return self._total("retract", x, v)

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        return _horizontal(x, self._total("riemannian_hessian", x, egrad, ehess_v, v))

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self._total("exp", x, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The way to the factor of the same matrix as `y` that is nearest to `x`."""
        here = widen(x)
        v = self._total("log", here, _aligned(here, widen(y)))
        return zero_where_equal(x, y, _horizontal(here, v)).to(x.dtype)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        # Near the cut locus the derivative of `log` is huge, and cancels only if it is not rounded.
        here, there = (x, y) if self._replaced else (widen(x), widen(y))
        return like_point(self._unchecked.norm(here, self._unchecked.log(here, there)), x)

    def contains(self, x: Tensor) -> Tensor:
        # A solve may end at a lower rank, so only a column of zeros, which never moves, is refused.
        return super().contains(x) & _moves(as_tensors(self, ["x"], [x])[0])

    def _of_full_rank(self, x: Tensor) -> Tensor:
        """`x`, or if its columns are dependent a factor of full rank for the same matrix.

        No gradient raises the rank. To refuse such a start would also refuse the end of a run whose
        optimum has a lower rank, for its columns are just as dependent.
        """
        extra = missing_directions(x)
        if not (short := largest(extra, 2, keepdim=True) > 0).any():
            return x
        full = self._total("project", (x + extra).to(working_dtype(x.dtype)))
        return torch.where(short, full.to(x.dtype), x)

    def _toward(self, x: Tensor, y: Tensor) -> Tensor:
        return _aligned(x, y) - x

    def _defect(self, x: Tensor) -> Tensor:
        return largest(self._part._defect(self._rows(x)), 1)  # type: ignore[attr-defined]

    def _volume(self) -> Volume:
        return Volume("the entries of a factor x and those of xxᴴ give different laws", None)

    def _rank_fault(self, x: Tensor) -> str:
        """What to tell of a finite start that is refused for its rank; empty for any other."""
        stuck = x[~_moves(x)]
        if not len(stuck):
            return ""
        # `project` alone is no cure: its sliver is so near a saddle that a solver stops there.
        return (
            f"it has rank {matrix_rank(widen(stuck[0]))}, not {self.rank}, and "
            "no gradient can move its column of zeros. To go on from a point of lower rank, use "
            "`raise_rank` of its own manifold, or first add noise: "
            "x = x + 0.01 * x.abs().max() * torch.randn_like(x)"
        )


@dataclass(frozen=True, repr=False)
class PSDFixedRank(_Factors, reference=True):
    """The positive semidefinite n × n matrices yyᴴ of this rank, each held as its factor y.

    A cost must depend on yyᴴ alone. The distance is the Bures–Wasserstein one.
    """

    _: KW_ONLY
    field: Field = "real"

    def _each_row(self) -> Manifold:
        return Euclidean(self.n * self.rank, field=self.field)

    def _draw(self, noise: Tensor) -> Tensor:
        return noise / math.sqrt(self.rank)


@dataclass(frozen=True, repr=False)
class Spectrahedron(_Factors, reference=True):
    """Those of `PSDFixedRank` with trace 1: the factor has unit Frobenius norm."""

    constant_norm: ClassVar[bool] = True

    def _each_row(self) -> Manifold:
        return Sphere(self.n * self.rank)


@dataclass(frozen=True, repr=False)
class Elliptope(_Factors, reference=True):
    """Those of `PSDFixedRank` with a unit diagonal, the correlation matrices: rows are unit."""

    constant_norm: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rank == 1:
            raise ValueError("rank must be at least 2, since rows of one entry are only ±1")

    def _each_row(self) -> Manifold:
        return Sphere(self.rank)

    def _rows(self, a: Tensor) -> Tensor:
        return a

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        raise missing(self, "log")


def _moves(x: Tensor) -> Tensor:
    """Whether each factor is free of columns of zeros."""
    return (largest(x.mT, 1) > 0).all(-1)


def _aligned(x: Tensor, y: Tensor) -> Tensor:
    sizes = gram(y.detach().abs(), x.detach().abs())  # The overlap's rounding is relative to this.
    floor = x.shape[-1] * 16 * torch.finfo(x.dtype).eps * largest(sizes, 2, keepdim=True)
    return matmul(y, polar(gram(y, x), floor=floor))


def _horizontal(y: Tensor, a: Tensor) -> Tensor:
    """`a`, less its part yΩ with a skew Ω."""
    y, wide = widen(y), widen(a)
    # The shift keeps the turn bounded as the rank drops, and the floor where rounding cancels it.
    shift = torch.finfo(y.dtype).eps * dot(y, y, 2, keepdim=True).detach()
    turn = Lyapunov(gram(y, y) + shift * identity(y), shift).solve(2 * skew(gram(y, wide)))
    return like_point(add_product(wide, y, turn, -1), a)
