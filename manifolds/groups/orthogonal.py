"""The orthogonal and unitary groups, and the rotations."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from .._group import Group
from .._host import can_look
from .._inputs import Field
from .._linalg.newton_schulz import newton_schulz_step
from .._linalg.polar import orient, polar
from .._linalg.products import identity, matmul, skew
from .._linalg.screws import screw_exp, screw_log
from .._linalg.skew_coordinates import (
    skew_coordinates,
    skew_hermitian_coordinates,
    skew_hermitian_matrix,
    skew_matrix,
)
from ..frames.stiefel import StiefelGeometry, sign


@dataclass(frozen=True, repr=False)
class _Square(StiefelGeometry, Group):
    n: int
    retraction: str = field(default="polar", kw_only=True)

    @property
    def p(self) -> int:
        return self.n

    def _neutral(self, zeros: Tensor) -> Tensor:
        return zeros + identity(zeros)

    def _compose(self, x: Tensor, y: Tensor) -> Tensor:
        return newton_schulz_step(matmul(x, y))

    def _inverse(self, x: Tensor) -> Tensor:
        return x.mH.clone(memory_format=torch.contiguous_format)

    def _group_exp(self, v: Tensor) -> Tensor:
        return screw_exp(skew(v))[0]

    def _group_log(self, x: Tensor) -> Tensor:
        return screw_log(x)[0]

    def _hat(self, coordinates: Tensor) -> Tensor:
        return (skew_hermitian_matrix if self._complex else skew_matrix)(coordinates, self.n)

    def _vee(self, v: Tensor) -> Tensor:
        return (skew_hermitian_coordinates if self._complex else skew_coordinates)(v)


@dataclass(frozen=True, repr=False)
class Orthogonal(_Square, reference=True):
    """The n × n orthogonal matrices O(n), with the metric trace(uᴴv).

    Rotations and reflections are separate components, and steps stay in the one they start in.
    """

    def _group_log(self, x: Tensor) -> Tensor:
        reflects = (sign(x) < 0)[..., None, None]
        if can_look(x) and reflects.any():
            raise ValueError(
                f"group_log on {self!r} needs a rotation, but x holds a reflection "
                "(determinant −1), which has no logarithm"
            )
        rotation = torch.where(reflects, identity(x), x)
        return super()._group_log(rotation).masked_fill(reflects, math.nan)


@dataclass(frozen=True, repr=False)
class Unitary(_Square, reference=True):
    """The n × n unitary matrices U(n), with the metric Re trace(uᴴv)."""

    field: ClassVar[Field] = "complex"


@dataclass(frozen=True, repr=False)
class SpecialOrthogonal(_Square, reference=True):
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
        return torch.where(sign(x) < 0, 2, super()._defect(x))
