"""The short cuts that a step on orthonormal frames takes."""

import torch
from numpy import ndarray
from torch import Tensor

from .._linalg.newton_schulz import iterate
from .._linalg.products import LONGEST_SUM, gram, matmul, skew
from .._motion import Direction, EmbeddedMotion, Motion
from ._base import Frames

# Up to this many multiplications a product, the cost of calling torch exceeds the arithmetic.
_SMALL_PRODUCT = 65536
# Up to this many, a product is best written out entry by entry.
_TINY_PRODUCT = 256
# Up to this many, a whole step that is written out so compiles in about ten seconds.
_WRITTEN_PRODUCT = 32


class FrameMotion(EmbeddedMotion):
    """Hands the step's reach to the retraction."""

    def __init__(self, manifold: Frames) -> None:
        super().__init__(manifold)
        self.frames = manifold
        small = manifold.n * manifold.p**2 <= _SMALL_PRODUCT and manifold.n <= LONGEST_SUM
        self.takes_arrays = small and not manifold._complex and manifold.retraction == "polar"
        self.tiny = manifold.n * manifold.p**2 <= _TINY_PRODUCT and manifold.retraction == "polar"
        self.fails_whole = manifold.retraction == "polar"
        self.entrywise = self.tiny and manifold.n * manifold.p**2 <= _WRITTEN_PRODUCT

    def move(self, x: Tensor, step: Direction, reach: float | None) -> Tensor:
        if not isinstance(x, ndarray):
            return self.frames._retract(x, step, reach)
        y = step.added_to(x)
        near = iterate(y)
        if near is not None:
            return near
        with torch.autocast("cpu", enabled=False):
            return self.frames._raw_project(torch.from_numpy(y)).numpy()


class CanonicalMotion(FrameMotion):
    """The same retractions, under the manifold's own metric."""

    def __init__(self, manifold: Frames) -> None:
        super().__init__(manifold)
        self.takes_arrays = False

    def squared_norm(self, x: Tensor, v: Tensor) -> Tensor:
        return Motion.squared_norm(self, x, v)

    def move(self, x: Tensor, step: Direction, reach: float | None) -> Tensor:
        # The reach is a length in the canonical metric, which is shorter by up to √2.
        return super().move(x, step, reach and reach * 2**0.5)


class BodyMotion(FrameMotion):
    """Holds the tangent vector xΩ of a square matrix as the skew matrix Ω, which transport fixes.

    A step then takes four matrix products instead of six.
    """

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return skew(gram(x, egrad))

    def move(self, x: Tensor, step: Direction, reach: float | None) -> Tensor:
        return super().move(x, Direction(matmul(x, step.vector), step.gain, step.divisor), reach)

    def carry(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v

    def mend(self, x: Tensor, v: Tensor) -> Tensor:
        return skew(v)
