"""The Poincaré ball and the hyperboloid."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._inputs import as_tensors, no_autocast, tolerance
from .._linalg.autograd import with_value
from .._linalg.products import dot, largest, safe_length, widen, zero_or_nan
from .._motion import Scalar
from .._operations import operation
from .._volume import Volume
from ._base import Hyperbolic, Spot, squared
from ._eager import wide_square
from ._radial import Profile
from ._range import RADIUS


@dataclass(frozen=True, eq=False, repr=False)
class PoincareBall(Hyperbolic, reference=True):
    """Hyperbolic space of curvature −c, as the vectors of Rⁿ with c|x|² < 1.

    `c` is a number, a tensor to differentiate by, or a `Curvature` to learn.
    """

    _pole = 1
    _outward = Profile(torch.tanh, lambda t, _: t.cosh().pow_(-2), -1 / 3, 2 / 15, stretch=0.5)
    _inward = Profile(torch.atanh, lambda _, f: (cosh := f.cosh()) * cosh, 1 / 3, 1 / 5, gain=2.0)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n,)

    @operation(1)
    def to_lorentz(self, x: Tensor) -> Tensor:
        """The same point on `Lorentz(n, c)`."""
        at = self._place(x)
        return _on_hyperboloid(_with_time(at.ball) * (2 / at.gap), at.c).to(x.dtype)

    def project(self, a: Tensor) -> Tensor:
        """`a` if it is in range; else the point in its direction at half the largest distance."""
        inside = self._place(a.detach()).gap > 0
        size = safe_length(torch.where(inside, 1, widen(a)), 1).unsqueeze(-1)
        wanted = math.tanh(RADIUS[a.dtype] / 4) / self._curvature(size) ** 0.5
        return torch.where(inside, a, (a / size * wanted).to(a.dtype))

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return a

    def _locate(self, x: Tensor) -> Spot:
        c = self._curvature(x)
        return Spot(x, x, 1 - c * squared(x), c)

    def _point(self, ball: Tensor, gap: Tensor, c: Scalar) -> Tensor:
        return ball

    def _extent(self, distance: float) -> float:
        return math.tanh(distance / 2)

    def _lift(self, square: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        factor = torch.rsub(square, 0.5, alpha=0.5).reciprocal().to(dtype)
        return factor, factor - 1

    def _unlift(self, factor: Tensor, time: Tensor, by_log: Tensor, by_time: Tensor) -> Tensor:
        return torch.addcmul(by_log, factor, by_time).mul_(factor)

    def _lowered(self, sinh: Tensor, square: Tensor, root: Scalar) -> Tensor:
        return sinh * ((1 + (1 + square).sqrt()) * root).reciprocal().to(sinh.dtype)

    def _whiten(self, at: Spot, v: Tensor) -> Tensor:
        return v * (2 / at.gap)

    def _unwhiten(self, at: Spot, w: Tensor) -> Tensor:
        return w * (at.gap / 2)

    def _white_gradient(self, at: Spot, egrad: Tensor) -> Tensor:
        return self._unwhiten(at, egrad)

    def _white_hessian(self, at: Spot, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        # The Christoffel symbols of a conformal metric, whose logarithmic slope is 2cx/gap.
        x, g = at.x, egrad
        bending = dot(g, x, 1, True) * v - dot(x, v, 1, True) * g - dot(g, v, 1, True) * x
        return self._white_gradient(at, ehess_v) + at.c * bending

    def _volume(self) -> Volume:
        entries = "Lebesgue measure in the entries"
        return Volume(entries, lambda x: self.n * self._locate(x).gap.log())

    def _defect(self, x: Tensor) -> Tensor:
        return zero_or_nan(self._place(x).gap.squeeze(-1))


@dataclass(frozen=True, eq=False, repr=False)
class Lorentz(Hyperbolic, reference=True):
    """Hyperbolic space of curvature −c, as the x in Rⁿ⁺¹ with x₀ = √(1/c + x₁² + … + xₙ²).

    The formulas read the last n entries alone, and derive the first: far from the origin the
    Minkowski product cancels. `c` is as on `PoincareBall`.
    """

    _pole = 0
    _outward = Profile(torch.sinh, lambda t, _: t.cosh(), 1 / 6, 1 / 120)
    _inward = Profile(torch.asinh, lambda _, f: f.cosh().reciprocal_(), -1 / 6, 3 / 40)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n + 1,)

    @operation(1)
    def to_ball(self, x: Tensor) -> Tensor:
        """The same point on `PoincareBall(n, c)`."""
        at = self._place(x)
        return (at.x[..., 1:] * (at.gap / 2)).to(x.dtype)

    def project(self, a: Tensor) -> Tensor:
        """`a` with its first entry recomputed."""
        space = _timeless(widen(a))
        return _on_hyperboloid(space, self._curvature(space)).to(a.dtype)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        """The projection that is orthogonal under the Minkowski product."""
        x, wide = self._unchecked.project(widen(x)), widen(a)
        product, size = _minkowski(x, wide)
        # Far out, taking away a normal part that is only rounding would move the tangent part.
        real = product.abs() > 4 * torch.finfo(a.dtype).eps * size
        v = wide + self._curvature(x) * with_value(product, real * product) * x
        time = dot(x[..., 1:], v[..., 1:], 1, keepdim=True) / x[..., :1]
        return torch.cat([time, v[..., 1:]], -1).to(a.dtype)

    def is_tangent(self, x: Tensor, v: Tensor) -> Tensor:
        x, v = as_tensors(self, ["x", "v"], [x, v])
        with no_autocast(x):
            product, _ = _minkowski(widen(x), widen(v))
        size = widen(x[..., 0]) * largest(widen(v), 1).clamp_min(1)
        return product.abs().squeeze(-1) <= tolerance(x.dtype) * size

    def _space(self, x: Tensor) -> Tensor:
        return x[..., 1:]

    def _completed(self, space: Tensor) -> Tensor:
        time = (wide_square(space) + 1 / self._curvature_beside(space)).sqrt()
        return torch.cat([time.to(space.dtype), space], -1)

    def _extent(self, distance: float) -> float:
        return math.sinh(distance)

    def _lift(self, square: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return square.new_ones(1, dtype=dtype), (1 + square).sqrt().to(dtype)

    def _unlift(self, factor: Tensor, time: Tensor, by_log: Tensor, by_time: Tensor) -> Tensor:
        return by_time / time

    def _lowered(self, sinh: Tensor, square: Tensor, root: Scalar) -> Tensor:
        return torch.cat([(1 + square).sqrt().to(sinh.dtype), sinh], -1) / root

    # Places and coordinates have a first entry of zero, so that they keep the shape of a point.

    def _embedded(self, a: Tensor) -> Tensor:
        return _with_time(a)

    def _locate(self, x: Tensor) -> Spot:
        c, space = self._curvature(x), _timeless(x)
        half_gap = 1 / (1 + (1 + c * squared(space)).sqrt())
        return Spot(space, space * half_gap, 2 * half_gap, c)

    def _point(self, ball: Tensor, gap: Tensor, c: Scalar) -> Tensor:
        return _on_hyperboloid(ball * (2 / gap), c)

    def _chord(self, at: Spot, to: Spot) -> Tensor:
        change, outward = to.x - at.x, to.gap < at.gap
        rise = at.c * dot(change, to.x + at.x, 1, keepdim=True) / (_cosh(at) + _cosh(to))
        # Of the two ways to write it, the one that multiplies by the smaller gap and point.
        least, nearer = torch.where(outward, to.gap, at.gap), torch.where(outward, at.x, to.x)
        return change * (least / 2) - nearer * (at.gap * to.gap * rise / 4)

    def _whiten(self, at: Spot, v: Tensor) -> Tensor:
        return _timeless(v) - at.c * dot(at.x, v, 1, keepdim=True) / _cosh(at) * at.ball

    def _unwhiten(self, at: Spot, w: Tensor) -> Tensor:
        along = dot(at.x, w, 1, keepdim=True)
        return torch.cat([at.c**0.5 * along, (w + at.c * along * at.ball)[..., 1:]], -1)

    def _white_gradient(self, at: Spot, egrad: Tensor) -> Tensor:
        along = at.c * dot(at.ball, egrad, 1, keepdim=True) + at.c**0.5 * egrad[..., :1]
        return torch.addcmul(_timeless(egrad), along, at.x)

    def _white_hessian(self, at: Spot, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        outward = at.c * dot(_on_hyperboloid(at.x, at.c), egrad, 1, keepdim=True)
        return self._white_gradient(at, ehess_v) + outward * self._whiten(at, v)

    def _volume(self) -> Volume:
        entries = "Lebesgue measure in all entries but the first"
        return Volume(entries, lambda x: _cosh(self._locate(x)).log())

    def _defect(self, x: Tensor) -> Tensor:
        return (x[..., 0] / self._unchecked.project(x)[..., 0] - 1).abs()


def _with_time(space: Tensor) -> Tensor:
    return torch.nn.functional.pad(space, (1, 0))


def _on_hyperboloid(space: Tensor, c: Scalar) -> Tensor:
    """`space`, whose first entry is zero, with the right one there."""
    return torch.addcmul(space, (squared(space) + 1 / c).sqrt(), 1 - _mask(space))


def _mask(like: Tensor) -> Tensor:
    return torch.arange(like.shape[-1], dtype=like.dtype, device=like.device).sign()


def _timeless(a: Tensor) -> Tensor:
    return a * _mask(a)


def _cosh(at: Spot) -> Tensor:
    """√c x₀: the hyperbolic cosine of √c times the distance from the origin."""
    return 2 / at.gap - 1


def _minkowski(x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """The product, and the sum of its terms' magnitudes."""
    terms = x * a
    return terms[..., 1:].sum(-1, True) - terms[..., :1], terms.detach().abs().sum(-1, True)
