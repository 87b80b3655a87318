"""The formulas of hyperbolic space, written once in the coordinates of the ball.

With a point b goes its gap g = 1 − c|b|² from the rim, which each model finds without cancellation.
Every formula is then in terms of gaps and differences. The coordinates of a tangent vector are its
parallel transport to the origin.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._framed import Framed
from .._host import can_look, is_differentiated
from .._inputs import (
    as_tensor,
    batch_sizes,
    check_sizes,
    like_point,
    point_dtype,
    positive,
    working_dtype,
)
from .._linalg import series
from .._linalg.lengths import smooth_length
from .._linalg.products import length, matmul, row_dot, widen, zero_or_nan
from .._motion import Scalar
from .._operations import operation
from ..base import Device
from ._eager import wide_length
from ._midpoint import midpoint
from ._radial import Profile
from ._range import RADIUS as RADIUS
from ._range import explained, limit, seen_below
from .curvature import Curvature

# The relative error of a length that was found in float64.
_SLACK = 1e-14


class Spot(NamedTuple):
    x: Tensor
    ball: Tensor
    gap: Tensor
    c: Scalar


@dataclass(frozen=True, eq=False, repr=False)
class Hyperbolic(Framed[Spot]):
    n: int
    c: float | Tensor | Curvature = 1.0

    _unique_means = True  # The curvature is negative.
    #: At c = 1, the length of `_space(x)` from the distance of x from the origin; and the reverse.
    _outward: ClassVar[Profile]
    _inward: ClassVar[Profile]
    #: The point (x₀, x) of that hyperboloid has `_space` x / (1 + `_pole` x₀).
    _pole: ClassVar[int]

    exp = explained(Framed.exp)

    def __post_init__(self) -> None:
        check_sizes(self, "n")
        c = self.c
        if isinstance(c, Tensor):
            if c.ndim or not c.is_floating_point():
                raise ValueError(f"c must be one real number with no axes, got {c!r}")
            if can_look(c):
                positive("c", c.item())
        elif not isinstance(c, Curvature):
            object.__setattr__(self, "c", positive("c", c))

    def __eq__(self, other: Any) -> bool:
        return type(self) is type(other) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        values = (getattr(self, field.name) for field in fields(self))
        return tuple(("object", id(a)) if isinstance(a, Tensor) else a for a in values)

    @property
    def dim(self) -> int:
        return self.n

    # What a model supplies, besides `_locate` and the coordinates.

    def _point(self, ball: Tensor, gap: Tensor, c: Scalar) -> Tensor:
        """The point with these coordinates in the ball."""
        raise NotImplementedError

    def _chord(self, at: Spot, to: Spot) -> Tensor:
        """The difference of two points in the ball."""
        return to.ball - at.ball

    def _embedded(self, a: Tensor) -> Tensor:
        """A vector of Rⁿ in the shape of a point."""
        return a

    def _space(self, x: Tensor) -> Tensor:
        """The n entries that determine a point."""
        return x

    def _completed(self, space: Tensor) -> Tensor:
        """The inverse of `_space`."""
        return space

    def _extent(self, distance: float) -> float:
        """`_outward` of a number."""
        raise NotImplementedError

    def _lift(self, square: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """From c|`_space`|²: the factor that gives the hyperboloid's last entries, and √c x₀."""
        raise NotImplementedError

    def _unlift(self, factor: Tensor, time: Tensor, by_log: Tensor, by_time: Tensor) -> Tensor:
        """Twice the gradient of that square, from those of log `factor` and of `time`."""
        raise NotImplementedError

    def _lowered(self, sinh: Tensor, square: Tensor, root: Scalar) -> Tensor:
        """The point whose last entries on the hyperboloid are `sinh`/`root`, given |`sinh`|²."""
        raise NotImplementedError

    def origin(
        self, *batch: int, dtype: torch.dtype | None = None, device: Device = None
    ) -> Tensor:
        """The centre of the model, or a batch of them."""
        shape = (*batch_sizes(batch), self.n)
        return self._from_origin(torch.zeros(shape, dtype=point_dtype(dtype, False), device=device))

    @operation(2)
    def mobius_add(self, x: Tensor, y: Tensor) -> Tensor:
        """x ⊕ y: where `y` goes under the translation that takes the origin to `x`."""
        at, by = self._place(x), self._place(y)
        change, gap = _translated(at, by.ball, by.gap)
        return self._held(self._point(at.ball + change, gap, at.c).to(x.dtype))

    def mobius_matvec(self, matrix: Tensor, x: Tensor) -> Tensor:
        """`matrix` applied to `x` in the tangent space at the origin.

        A k × n matrix gives a point of the same model in k dimensions. Its leading axes broadcast.
        """
        result: Tensor = self._mobius_matvec(x, matrix)
        return result

    @operation(1)
    def _mobius_matvec(self, x: Tensor, matrix: Any) -> Tensor:
        half = isinstance(matrix, Tensor) and matrix.itemsize == 2 and matrix.is_floating_point()
        matrix = as_tensor("matrix", matrix.float() if half else matrix, x)
        if matrix.ndim < 2 or matrix.shape[-1] != self.n:
            raise ValueError(
                f"matrix must have shape (..., k, {self.n}), got {tuple(matrix.shape)}"
            )
        at = self._place(x)
        w = 2 * series.asinhc(at.c * row_dot(at.ball, at.ball) / at.gap) * at.gap.rsqrt() * at.ball
        image = matmul(w[..., None, -self.n :], widen(matrix).mT).squeeze(-2)
        return self._held(self._from_origin(image).to(x.dtype))

    def midpoint(self, points: Tensor, weights: Any = None) -> Tensor:
        """The point with the least weighted sum of cosh(√c · distance) to `points`.

        It is Einstein's midpoint and the Lorentzian centroid, and has a closed form. The arguments
        are those of `frechet_mean`, from which it differs little if the points are close together.
        """
        return midpoint(self, points, weights)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        at, to = self._place(x), self._place(y)
        factor = (at.c / (at.gap * to.gap)).sqrt().squeeze(-1)
        chord = smooth_length(self._chord(at, to), 1, lambda: 1 / (1 + at.c**-0.5) / factor, length)
        sinh = chord * factor
        return like_point(2 * sinh.asinh() / at.c**0.5, x)

    def _from_origin(self, w: Tensor) -> Tensor:
        c = self._curvature(w)
        return self._point(*_leaving(self._embedded(w), c), c)

    def _curvature_beside(self, a: Tensor) -> Scalar:
        """c in double precision, on the device of `a`."""
        if isinstance(self.c, Curvature):
            return self.c().to(a.device)  # type: ignore[no-any-return]
        return self.c if isinstance(self.c, float) else self._curvature(widen(a.new_empty(0)))

    def _root(self, beside: Tensor) -> Scalar:
        """The value of √c, as a number if it can be read."""
        c = self.c
        if isinstance(c, float):
            return math.sqrt(c)
        if type(c) is Curvature and can_look(log_c := c.log_c):
            return math.exp(log_c.item() / 2)
        return torch.as_tensor(self._curvature_beside(beside)).detach().sqrt()

    def _curvature(self, like: Tensor) -> Scalar:
        c = self.c() if isinstance(self.c, Curvature) else self.c
        return c if isinstance(c, float) else torch.where(c > 0, c, math.nan).to(like)

    def _place(self, x: Tensor) -> Spot:
        at = self._locate(widen(x))
        return at._replace(gap=_within(at.gap, x.dtype))

    def _held(self, y: Tensor) -> Tensor:
        return torch.where(self._place(y.detach()).gap > 0, y, math.nan)

    def _project_rounded(self, a: Tensor, dtype: torch.dtype) -> Tensor:
        """`project` for a result that is to be stored in `dtype`, in the precision of its steps.

        A point that only rounding takes out of range stays at the end of the range.
        """
        working, eps = working_dtype(dtype), torch.finfo(dtype).eps
        size = wide_length(self._space(a))
        share = size * self._curvature(size) ** 0.5 / self._extent(RADIUS[working])
        most = 1 - 0.8 * eps - _SLACK  # Rounding the factor and the product adds at most ¾ eps.
        if not seen_below(share, most):
            factor = torch.where(share <= 1 + 4 * eps + _SLACK, (most / share).clamp_max(1), 1)
            a = a * factor.to(a.dtype)
        nearest: Tensor = self._unchecked.project(a.to(working))
        return nearest

    def _exp(self, at: Spot, w: Tensor) -> Tensor:
        change, gap = _translated(at, *_leaving(w, at.c))
        return self._point(at.ball + change, gap, at.c)

    def _log(self, at: Spot, to: Spot) -> Tensor:
        chord, gaps = self._chord(at, to), at.gap * to.gap
        square = at.c * row_dot(chord, chord)
        factor = 2 * series.asinhc(square / gaps) * (gaps * (gaps + square)).rsqrt()
        return factor * (at.gap * chord - square * at.ball)

    def _parallel(self, at: Spot, to: Spot, w: Tensor) -> Tensor:
        return _gyrated(at, self._chord(at, to), to.gap, w)

    def _step(self, at: Spot, w: Tensor) -> Tensor:
        return self._travel(at, w, [])[0]

    def _travel(self, at: Spot, w: Tensor, riders: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Along the geodesic of a step of length θ, to the distance asinh θ.

        That is b ⊕ u for a multiple u of the step. It lies in the plane of b and w, which leaves
        nearly all the arithmetic to one number a point.
        """
        b, c = at.ball, at.c
        ww = squared(w) * c
        half_gap = (ww + 1).sqrt().add(1).reciprocal()
        uu, bu = ww * half_gap * half_gap, row_dot(b, w) * (c * half_gap)
        factor = at.gap / (1 + 2 * bu + uu * (1 - at.gap))
        gap = _within(2 * factor * half_gap, w.dtype)
        chord = torch.addcmul(w * (factor * half_gap + zero_or_nan(gap)), b, factor * uu)
        return self._point(b + chord, gap, c), [_gyrated(at, chord, gap, v) for v in riders]

    def _span(self, at: Spot) -> Scalar:
        return at.c**-0.5

    def _toward(self, x: Tensor, y: Tensor) -> Tensor:
        return self._unchecked.log(x, y)

    def _draw(self, noise: Tensor) -> Tensor:
        with torch.no_grad():
            scale = (self._curvature(noise) * self.n) ** -0.5
            return self._from_origin(noise[..., -self.n :] * scale)

    def _limit(self, dtype: torch.dtype) -> str:
        return limit(dtype)

    def _is_learned(self) -> bool:
        c = self.c.log_c if isinstance(self.c, Curvature) else self.c
        return isinstance(c, Tensor) and c.requires_grad

    def _arguments(self) -> dict[str, Any]:
        with torch.no_grad():
            c = float(self.c() if isinstance(self.c, Curvature) else self.c)
        return {**super()._arguments(), "c": c}


def _within(gap: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(gap >= math.cosh(RADIUS[dtype] / 2) ** -2, gap, math.nan)


def squared(a: Tensor) -> Tensor:
    # A norm takes one pass where a product takes two, but has no second derivative at zero.
    plain = a.dtype == torch.float32 and not is_differentiated(a)
    return length(a, 1, keepdim=True).square() if plain else row_dot(a, a)


def _leaving(w: Tensor, c: Scalar) -> tuple[Tensor, Tensor]:
    """Where the geodesic from the origin with velocity `w` ends, and the gap there."""
    square = row_dot(w, w) * (c / 4)
    return w * (series.tanhc(square) / 2), series.cosh(square) ** -2


def _translated(at: Spot, ball: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
    """(b ⊕ ball) − b, and the gap of that sum."""
    total = at.ball + ball
    factor = at.gap / (at.gap * gap + at.c * row_dot(total, total))
    return factor * torch.addcmul(total, gap, at.ball, value=-1), factor * gap


def _gyrated(at: Spot, chord: Tensor, gap: Tensor, w: Tensor) -> Tensor:
    """`w` under the rotation (p − A)/(p + A), with A = c(d bᵀ − b dᵀ) for the chord d."""
    b, c = at.ball, at.c
    bd, dd = c * row_dot(b, chord), c * row_dot(chord, chord)
    bw, dw = row_dot(b, w), row_dot(chord, w)
    p, factor = at.gap - bd, 2 * c / (at.gap * gap + dd)
    along = factor * (bw * (bd - p) - dw * (1 - at.gap))
    return torch.addcmul(torch.addcmul(w, along, chord), factor * (dw * (bd + p) - bw * dd), b)
