"""The orthogonal and unitary groups, and the rotations."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from .._host import has_values
from .._inputs import Field, as_tensors, in_field, no_autocast, real_dtype, working_dtype
from .._linalg.angles import rotation_log
from .._linalg.newton_schulz import newton_schulz_step
from .._linalg.polar import orient, polar
from .._linalg.products import gram, matmul, safe_length, skew, widen
from .._linalg.spectral import exponential
from ..base import Device
from ..frames.stiefel import StiefelGeometry


@dataclass(frozen=True)
class _Group(StiefelGeometry):
    n: int
    retraction: str = field(default="polar", kw_only=True)

    @property
    def p(self) -> int:
        return self.n

    def identity(
        self, *batch: int, dtype: torch.dtype | None = None, device: Device = None
    ) -> Tensor:
        """The identity matrix, or a batch of them."""
        kind = in_field(dtype or torch.get_default_dtype(), self._complex)
        return torch.eye(self.n, dtype=kind, device=device).repeat(*batch, 1, 1)

    def compose(self, x: Tensor, y: Tensor) -> Tensor:
        """The product `x y`, with its rounding repaired so that long chains do not drift."""
        x, y = as_tensors(self, ["x", "y"], [x, y])
        with no_autocast(x):
            dtype = working_dtype(x.dtype)
            return newton_schulz_step(matmul(x.to(dtype), y.to(dtype))).to(x.dtype)

    def inverse(self, x: Tensor) -> Tensor:
        """The conjugate transpose of `x`."""
        return as_tensors(self, ["x"], [x])[0].mH.clone(memory_format=torch.contiguous_format)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """Raises if one matrix is a rotation and the other a reflection."""
        return matmul(widen(x), self._generator(x, y)).to(x.dtype)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        """The norm of the phases of the eigenvalues of xᴴy; inf between two components."""
        apart = _apart(x, y)
        size = safe_length(self._generator(x, torch.where(self._spread(apart), x, y)), 2)
        return torch.where(apart, math.inf, size.to(real_dtype(x)))

    def parallel_transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        half = exponential(self._generator(x, y) / 2)
        turned = gram(half, matmul(skew(gram(widen(x), widen(v))), half))
        return matmul(y, turned.to(y.dtype))

    def _generator(self, x: Tensor, y: Tensor) -> Tensor:
        """The skew matrix Ω of least norm with y = x exp(Ω), in double precision."""
        if has_values(x) and _apart(x, y).any():
            raise ValueError(
                f"no geodesic of {self!r} joins x and y: their determinants have opposite signs"
            )
        if real_dtype(x) != torch.float64:
            # Near a half turn the logarithm would magnify single precision's rounding.
            x, y = newton_schulz_step(widen(x)), newton_schulz_step(widen(y))
        return rotation_log(gram(x, y - x))


@dataclass(frozen=True)
class Orthogonal(_Group):
    """The n × n orthogonal matrices O(n), with the metric trace(uᴴv).

    Rotations and reflections are separate components, and steps stay in the one they start in.
    """


@dataclass(frozen=True)
class Unitary(_Group):
    """The n × n unitary matrices U(n), with the metric Re trace(uᴴv)."""

    field: ClassVar[Field] = "complex"


@dataclass(frozen=True)
class SpecialOrthogonal(_Group):
    """The rotations SO(n): orthogonal matrices with determinant +1, with the metric trace(uᴴv)."""

    def project(self, a: Tensor) -> Tensor:
        """A nearest rotation to `a`."""
        return polar(a, proper=True)

    def _components(self, x: Tensor) -> list[Tensor]:
        return [x]

    def _q_factor(self, a: Tensor) -> Tensor:
        # After a very long step, rounding decides the sign of the last column.
        return orient(super()._q_factor(a))

    def _defect(self, x: Tensor) -> Tensor:
        return torch.where(_sign(x) < 0, 2, super()._defect(x))


def _sign(x: Tensor) -> Tensor:
    sign: Tensor = torch.linalg.slogdet(x.detach()).sign
    return sign


def _apart(x: Tensor, y: Tensor) -> Tensor:
    if x.is_complex():  # The unitary group is connected.
        return x.new_zeros((), dtype=torch.bool)
    return _sign(x) * _sign(y) < 0
