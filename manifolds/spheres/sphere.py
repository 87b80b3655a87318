"""Unit vectors."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._host import can_look, on_host
from .._inputs import Field, check_sizes, flag, positive
from .._linalg import series
from .._linalg.lengths import smooth_length
from .._linalg.products import largest, length, row_dot
from .._operations import SET_BY_VARIANT, use_variant
from ..base import Formula, Manifold
from ._section import Section, read_subspace


@dataclass(frozen=True, repr=False)
class Sphere(Manifold, reference=True):
    """The vectors of length `radius` in Rⁿ, or in Cⁿ with the metric of R²ⁿ.

    With a `subspace`, an n × k matrix, only those in the span of its columns; or with
    `complement=True`, only those orthogonal to them.
    """

    n: int
    _: KW_ONLY
    field: Field = "real"
    radius: float = 1.0
    subspace: Any = None
    complement: bool = False
    constant_norm: ClassVar[bool] = True
    _derived = SET_BY_VARIANT

    def __post_init__(self) -> None:
        check_sizes(self, "n")
        object.__setattr__(self, "radius", positive("radius", self.radius))
        object.__setattr__(self, "complement", flag("complement", self.complement))
        rows, mirror = range(self.n), None
        if self.subspace is not None:
            subspace, mirror, k = read_subspace(self.subspace, self.n, self._complex)
            object.__setattr__(self, "subspace", subspace)
            rows = rows[k:] if self.complement else rows[:k]
        elif self.complement:
            raise ValueError("complement=True needs a subspace")
        if not rows:
            raise ValueError("subspace spans everything, so its complement holds no point")
        if self.radius != 1 or mirror is not None:
            core = Sphere(len(rows), field=self.field)
            use_variant(self, Section(core, self.n, self.radius, mirror, rows.start))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n,)

    @property
    def dim(self) -> int:
        return self._variant.dim if self._variant else self.n * (1 + self._complex) - 1

    def project(self, a: Tensor) -> Tensor:
        """`a`, scaled to the radius. Zero, to which all are equally near, gets a fixed point."""
        return _normalize(a)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return torch.addcmul(a, x, row_dot(x, a), value=-1)

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        return self._unchecked.to_tangent(x, ehess_v - self._bending(x, egrad)(v))

    def _bending(self, x: Tensor, egrad: Tensor) -> Formula:
        return row_dot(x, egrad).mul

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        square = row_dot(v, v)
        return _normalize(series.cos(square) * x + series.sinc(square) * v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """At the antipode every direction is shortest; one is chosen from `x` alone."""
        cos = row_dot(x, y)
        # The shorter chord has the same tangent part as y, and suffers no cancellation.
        chord = torch.where(cos >= 0, y - x, y + x)
        u = self._unchecked.to_tangent(x, self._unchecked.to_tangent(x, chord))
        sin2 = row_dot(u, u)
        eps = torch.finfo(x.dtype).eps
        near, opposite = (sin2 < eps) & (cos > 0), (sin2 < eps**3) & (cos < 0)
        sin = torch.where(near | opposite, 1, sin2).sqrt()
        v = u * torch.where(near, 1 + sin2 / 6, torch.atan2(sin, cos) / sin)
        if self._complex:
            return torch.where(opposite, math.pi * 1j * x, v)
        if self.n == 1:  # Two points, which no path joins.
            return torch.where(opposite, math.nan, v)
        axis = torch.arange(self.n, device=x.device) == x.abs().argmin(-1, keepdim=True)
        detour = _normalize(self._unchecked.to_tangent(x, axis.to(x.dtype)))
        return torch.where(opposite, math.pi * detour, v)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        """Great-circle distance, at most π times the radius."""
        # acos(<x, y>) loses half its digits near 0 and π; the chord form loses none.
        chords = [smooth_length(a, 1, lambda: 1.0, length) for a in (x - y, x + y)]
        return 2 * torch.atan2(*chords)

    def parallel_transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        # The part of v along u turns with the geodesic. In half angles nothing cancels near u = 0.
        u = self._unchecked.log(x, y)
        square = row_dot(u, u) / 4
        cos, sinc = series.cos(square), series.sinc(square)
        return v - row_dot(u, v) * sinc * (cos * x + sinc / 2 * u)

    def _retract_within(self, x: Tensor, v: Tensor, reach: float | None) -> Tensor:
        if reach is None or on_host(x):
            return self._unchecked.retract(x, v)
        y = x + v  # It is no shorter than x, so only a step of unknown length needs scaling.
        y = y if reach < math.inf else y / largest(y.detach(), 1, keepdim=True)
        return y / length(y, 1, keepdim=True)

    def _defect(self, x: Tensor) -> Tensor:
        return (length(x, 1) - 1).abs()

    def _components(self, x: Tensor) -> list[Tensor]:
        return [x, -x] if self.dim == 0 else [x]


def _normalize(a: Tensor) -> Tensor:
    """`a / |a|` for any finite `a`."""
    if can_look(a) and a.numel():
        size = length(a, 1, keepdim=True)
        least, most = torch.aminmax(size.detach())
        if least.item() > 1e-12 and most.item() < math.inf:
            return a / size
    # The squares may overflow or underflow, so bring the largest entry to 1 first.
    scale = largest(a.detach(), 1, keepdim=True)
    first_axis = torch.arange(a.shape[-1], device=a.device) == 0
    a = torch.where(scale == 0, first_axis.to(a.dtype), a / torch.where(scale == 0, 1, scale))
    return a / length(a, 1, keepdim=True)
