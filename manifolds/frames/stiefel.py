"""Orthonormal frames."""

from dataclasses import dataclass, field

from torch import Tensor

from .._linalg.products import gram, matmul, skew
from .._motion import Direction, EmbeddedMotion, Motion
from ._base import Frames


class StiefelGeometry(Frames):
    """Frames in which every column counts, so that square ones form a group."""

    @property
    def dim(self) -> int:
        return self.n * self.p - self.p * (self.p + 1) // 2

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Projection onto the tangent space at `y`; for square matrices, the isometry `y xᴴ v`."""
        if self.n == self.p:
            return matmul(y, skew(gram(x, v)))
        return self._raw_to_tangent(y, v)

    def _motion(self, ambient: bool) -> Motion:
        if not self._is_plain():
            return Motion(self)
        body = self.n == self.p and not ambient
        return (_BodyMotion if body else EmbeddedMotion)(self, self._retract)


@dataclass(frozen=True)
class Stiefel(StiefelGeometry):
    """The n × p matrices with orthonormal columns, with the metric trace(uᴴv).

    `retraction` is "polar", "qr" or "cayley"; each costs O(np²).
    """

    n: int
    p: int = field()
    retraction: str = field(default="polar", kw_only=True)


class _BodyMotion(EmbeddedMotion):
    """Holds the tangent vector xΩ of a square matrix as the skew matrix Ω, which transport fixes.

    A step then takes four matrix products instead of seven.
    """

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return skew(gram(x, egrad))

    def move(self, x: Tensor, step: Direction, reach: float | None) -> Tensor:
        return self.retract(x, Direction(matmul(x, step.vector), step.gain, step.divisor), reach)

    def carry(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v
