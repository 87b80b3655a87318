"""Momentum on square frames."""

import torch
from torch import Tensor

from .._linalg.factorisations import solve
from .._linalg.products import gram, matmul, skew
from .._motion import Motion


class SkewMotion(Motion):
    """Holds the tangent vector xΩ of a square matrix as the skew matrix Ω, which transport fixes.

    A step then takes four matrix products instead of six.
    """

    coordinates = "skew"

    def encode(self, x: Tensor, v: Tensor) -> Tensor:
        # Unlike xᴴv, this loses nothing where a subclass has made the points something else.
        return solve(x, v)

    def decode(self, x: Tensor, w: Tensor) -> Tensor:
        return matmul(x, w)

    def upgraded(self, x: Tensor, v: Tensor) -> Tensor:
        return torch.where((v == -v.mH).all(), v, self.encode(x, v))  # It may be the parent's.

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return skew(gram(x, egrad))

    def travel(
        self, x: Tensor, step: Tensor, vectors: list[Tensor], reach: float | None
    ) -> tuple[Tensor, list[Tensor]]:
        return self.manifold._retract_within(x, matmul(x, step), reach), vectors
