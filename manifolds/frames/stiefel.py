"""Orthonormal frames."""

import dataclasses
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .._inputs import Field
from .._linalg.products import gram, matmul, skew
from .._motion import Motion
from ._base import Frames
from ._motion import BodyMotion, FrameMotion


class StiefelGeometry(Frames):
    """Frames in which every column counts, so that square ones form a group."""

    @property
    def dim(self) -> int:
        if self._complex:
            return self.p * (2 * self.n - self.p)
        return self.n * self.p - self.p * (self.p + 1) // 2

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Projection onto the tangent space at `y`; for square matrices, the isometry `y xᴴ v`."""
        if self.n == self.p:
            return matmul(y, skew(gram(x, v)))
        return self._raw_to_tangent(y, v)

    def _components(self, x: Tensor) -> list[Tensor]:
        split = self.n == self.p and not self._complex
        return [x, torch.cat([-x[..., :1], x[..., 1:]], -1)] if split else [x]

    def _motion(self, ambient: bool) -> Motion:
        if not self._is_plain():
            return Motion(self)
        return BodyMotion(self) if self.n == self.p and not ambient else FrameMotion(self)


@dataclass(frozen=True)
class Stiefel(StiefelGeometry):
    """The n × p matrices with orthonormal columns, with the metric trace(uᴴv).

    `retraction` is "polar", "qr" or "cayley"; each costs O(np²).
    """

    n: int
    p: int = dataclasses.field()
    _: KW_ONLY
    field: Field = "real"
    retraction: str = "polar"
