"""What all manifolds of orthonormal frames share: projection, retractions and geodesics.

The formulas are those of Edelman, Arias and Smith (1998).
"""

from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from .._inputs import check_sizes, choice
from .._linalg.angles import rotation_exp
from .._linalg.factorisations import solve
from .._linalg.newton_schulz import newton_schulz_step, orthonormalize
from .._linalg.polar import polar, q_factor
from .._linalg.products import (
    add_product,
    dot,
    gram,
    gram_defect,
    identity,
    largest,
    length,
    matmul,
    plus_adjoint,
    skew,
    sym,
    widen,
)
from .._linalg.spectral import exponential
from ..base import Formula, Manifold


class Frames(Manifold):
    """A manifold whose points are n × p matrices with orthonormal columns."""

    if TYPE_CHECKING:
        n: int
        retraction: str

        @property
        def p(self) -> int: ...

    constant_norm: ClassVar[bool] = True
    #: What the metric weighs the part of a vector with that turns the frame within its span.
    _turn_weight: ClassVar[float] = 1.0

    def __post_init__(self) -> None:
        check_sizes(self, *(name for name in ("n", "p") if name in vars(self)))
        if self.p > self.n:
            raise ValueError(
                f"p must be at most n, got n={self.n} and p={self.p}; "
                "for orthonormal rows, work with the transpose"
            )
        choice("retraction", self.retraction, ("polar", "qr", "cayley"))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, self.p)

    @property
    def _retracts_by_projection(self) -> bool:  # type: ignore[override]
        return self.retraction == "polar"

    def project(self, a: Tensor) -> Tensor:
        """The polar factor of `a`; one of the many nearest points if `a` is rank-deficient."""
        return polar(a)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return add_product(a, x, plus_adjoint(self._gram(x, a)), -0.5)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        """The polar factor of `x + v`, its Q factor, or a Cayley transform, by `retraction`."""
        return self._retracted(x, v, None)

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        return self._unchecked.to_tangent(x, ehess_v - self._bending(x, egrad)(v))

    def _bending(self, x: Tensor, egrad: Tensor) -> Formula:
        multipliers = sym(self._gram(x, egrad))
        return lambda v: matmul(v, multipliers)

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        # In double precision, since vᴴv squares the spread of the step's singular values.
        dtype = x.dtype
        x, v = torch.broadcast_tensors(widen(x), widen(v))
        along = self._gram(x, v)
        if self.n == self.p:
            y = matmul(x, rotation_exp(skew(along)))
        else:
            across = add_product(v, x, along, -1)
            stay, leave = flow(skew(along), self._gram(across, across), self._turn_weight)
            y = matmul(x, stay) + matmul(across, leave)
        return self._orthonormalize(y, None).to(dtype)

    def _retract_within(self, x: Tensor, v: Tensor, reach: float | None) -> Tensor:
        return self._retracted(x, v, reach)

    def _retracted(self, x: Tensor, v: Tensor, reach: float | None) -> Tensor:
        if self.retraction == "qr":
            return self._q_factor(x + v)
        reach = reach and reach / self._turn_weight**0.5  # As a length in the surrounding space.
        if self.retraction == "polar":
            return self._orthonormalize(x + v, reach)
        # The Cayley transform keeps the rounding error of x, so repair that.
        return self._orthonormalize(self._cayley(x, v), reach and min(reach, 1.0))

    def _cayley(self, x: Tensor, v: Tensor) -> Tensor:
        """(I − W/2)⁻¹(I + W/2)x for the skew n × n generator W of v, by one p × p solve."""
        dtype = x.dtype
        x, v = widen(x), widen(v)
        along = self._gram(x, v)
        across = add_product(v, x, along, -1)
        core = identity(along) - skew(along) / 2 + self._gram(across, across) / 4
        return (solve(core, 2 * x + across, left=False) - x).to(dtype)

    def _gram(self, a: Tensor, b: Tensor) -> Tensor:
        """The inner products of columns of length n, which `Weighted` takes with a matrix B."""
        return gram(a, b)

    def _dot(self, u: Tensor, v: Tensor) -> Tensor:
        """The real part of the trace of `_gram`."""
        return dot(u, v, 2)

    def _across(self, x: Tensor, a: Tensor) -> Tensor:
        """The part of `a` that is orthogonal to the columns of `x`."""
        return add_product(a, x, self._gram(x, a), -1)

    def _polished(self, x: Tensor) -> Tensor:
        """A frame that is off by rounding, made orthonormal again."""
        return newton_schulz_step(x)

    def _orthonormalize(self, y: Tensor, reach: float | None) -> Tensor:
        return orthonormalize(y, self._unchecked.project, reach)

    def _q_factor(self, a: Tensor) -> Tensor:
        return q_factor(a)

    def _defect(self, x: Tensor) -> Tensor:
        return largest(gram_defect(x), 2)


def flow(turn: Tensor, square: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """The P and Q with exp(x, x·turn + u) = xP + uQ, for a u with xᴴu = 0 and uᴴu = `square`."""
    # Scaling gives the two off-diagonal blocks one size, which long steps need.
    scale = length(square.detach(), 2, keepdim=True).sqrt().clamp_min(1)
    top = torch.cat([2 * weight * turn, -square / scale], -1)
    bottom = torch.cat([scale * identity(turn), torch.zeros_like(turn)], -1)
    p = turn.shape[-1]
    both = exponential(torch.cat([top, bottom], -2))[..., :p]
    both = matmul(both, rotation_exp((1 - 2 * weight) * turn))
    return both[..., :p, :], both[..., p:, :] / scale
