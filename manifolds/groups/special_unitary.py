"""The special unitary group."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .._inputs import Field
from .._linalg.factorisations import eigh
from .._linalg.newton_schulz import orthonormalize
from .._linalg.polar import polar
from .._linalg.products import gram, identity, matmul, skew
from .._linalg.spectral import from_eigen
from .._linalg.unit_determinant import nearest_special_unitary, traceless, without_phase
from .._motion import Motion
from ..frames._motion import SkewMotion
from .orthogonal import _Square


@dataclass(frozen=True, repr=False)
class SpecialUnitary(_Square, reference=True):
    """The n × n unitary matrices with determinant 1, SU(n), with the metric Re trace(uᴴv).

    A retraction is that of `Unitary`, with the phase of the determinant divided out. The
    Hessian has the same formula too, since a gradient along ix adds a term iv, which is normal.
    """

    field: ClassVar[Field] = "complex"

    @property
    def dim(self) -> int:
        return self.n**2 - 1

    @property
    def _retracts_by_projection(self) -> bool:  # type: ignore[override]
        return False

    def project(self, a: Tensor) -> Tensor:
        """A nearest point to `a`. The small singular values take most of the change of phase."""
        return nearest_special_unitary(a)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return matmul(x, traceless(skew(gram(x, a))))

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The isometry `y xᴴ v`."""
        return matmul(y, traceless(skew(gram(x, v))))

    def _generator(self, x: Tensor, y: Tensor) -> Tensor:
        x, y, unitary = self._precise(x), self._precise(y), super()._generator
        return _least_log(lambda phase: unitary(x, phase * y))

    def _orthonormalize(self, y: Tensor, reach: float | None) -> Tensor:
        return without_phase(orthonormalize(y, polar, reach))

    def _q_factor(self, a: Tensor) -> Tensor:
        return without_phase(super()._q_factor(a))

    def _defect(self, x: Tensor) -> Tensor:
        phase: Tensor = torch.linalg.slogdet(x).sign.angle()
        return super()._defect(x).maximum(phase.abs() / self.n)

    def _motion(self, own_coordinates: bool) -> Motion:
        return Motion(self) if own_coordinates else _TracelessMotion(self)

    def _compose(self, x: Tensor, y: Tensor) -> Tensor:
        return without_phase(super()._compose(x, y))

    def _group_exp(self, v: Tensor) -> Tensor:
        return super()._group_exp(traceless(v))

    def _group_log(self, x: Tensor) -> Tensor:
        precise, unitary = self._precise(x), super()._group_log
        return _least_log(lambda phase: unitary(phase * precise)).to(x.dtype)

    def _hat(self, coordinates: Tensor) -> Tensor:
        beside, own = coordinates.tensor_split([self.n * (self.n - 1)], -1)
        diagonal = (own.unsqueeze(-1) * _gell_mann(self.n, own)).sum(-2)
        return super()._hat(torch.cat([beside, diagonal], -1))

    def _vee(self, v: Tensor) -> Tensor:
        beside, diagonal = super()._vee(v).tensor_split([self.n * (self.n - 1)], -1)
        own = (diagonal.unsqueeze(-2) * _gell_mann(self.n, diagonal)).sum(-1) / 2
        return torch.cat([beside, own], -1)


class _TracelessMotion(SkewMotion):
    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return traceless(super().gradient(x, egrad))


def _gell_mann(n: int, like: Tensor) -> Tensor:
    """The n − 1 diagonals of Gell-Mann's matrices: k ones and −k, scaled to the length √2."""
    column = torch.arange(n, dtype=like.dtype, device=like.device)
    k = column[1:, None]
    return ((column < k).to(k) - k * (column == k)) * (2 / (k * (k + 1))).sqrt()


def _least_log(log: Callable[[Tensor | float], Tensor]) -> Tensor:
    """The least logarithm of trace zero of a matrix z, from `log(c)`, the least logarithm of cz.

    Its angles span at most a full turn. A phase c centres them, and so makes them the principal
    ones, with the same derivatives. Only on the cut locus are both ends then at ±π, where rounding
    may still put one on the wrong side.
    """
    angles = eigh(-1j * log(1.0).detach())[0]
    angles = angles - _excess(angles)
    low, high = angles.amin(-1)[..., None, None], angles.amax(-1)[..., None, None]
    centre = torch.where(high - low > 2, (low + high) / 2, 0)  # Small angles keep their digits.
    turn = log(torch.exp(-1j * centre))
    turn = turn + 1j * centre * identity(turn)
    angles, vectors = eigh(-1j * turn.detach())
    return traceless(turn - skew(from_eigen(1j * _excess(angles), vectors)))


def _excess(angles: Tensor) -> Tensor:
    """The full turns to take from the ends of these rising angles, for them to sum to zero."""
    n, turns = angles.shape[-1], (angles.sum(-1, keepdim=True) / math.tau).round()
    place = torch.arange(n, dtype=angles.dtype, device=angles.device)
    return math.tau * ((place + turns) / n).floor()
