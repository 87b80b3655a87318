"""A sphere of any radius within a subspace, as the image of a smaller unit sphere."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._image import Image
from .._linalg.polar import polar
from .._linalg.products import length, matmul, widen
from .._matrix import Matrix, read_matrix
from ..base import Manifold


def read_subspace(given: Any, n: int, complex: bool) -> tuple[Matrix, Matrix, int]:
    """The option, its dimension k, and a W for which I − 2WWᴴ swaps it with the first k axes.

    That reflection gives bases of the subspace and of its complement, in O(nk) memory.
    """
    matrix = read_matrix("subspace", given, complex)
    matrix = matrix.unsqueeze(-1) if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or len(matrix) != n or not matrix.numel():
        raise ValueError(f"subspace must have shape ({n}, k), got {tuple(matrix.shape)}")
    k = matrix.shape[1]
    columns = (widen(matrix) / length(widen(matrix).mT, 1)).nan_to_num(0)
    if torch.linalg.matrix_rank(columns, rtol=k * torch.finfo(matrix.dtype).eps) < k:
        raise ValueError("the columns of subspace must be linearly independent")
    basis = polar(columns)
    # Of all bases, this one is furthest from the axes, so that nothing cancels.
    basis = -matmul(basis, polar(basis[:k]).mH)
    return Matrix(matrix), Matrix(polar(torch.eye(n, k, device="cpu") - basis)), k


class Section(Image, reference=True):
    """The points of `core` are the coordinates from `first` on, after the reflection."""

    constant_norm: ClassVar[bool] = True
    _ambient_metric = True

    def __init__(
        self, core: Manifold, n: int, radius: float, mirror: Matrix | None, first: int
    ) -> None:
        self.core, self.n, self.scale, self.mirror = core, n, radius, mirror
        self.first, self.last = first, first + core.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n,)

    def _reflected(self, a: Tensor) -> Tensor:
        if self.mirror is None:
            return a
        w = self.mirror._like(a)
        return a - 2 * ((a @ w.conj()) @ w.T)

    def _up(self, z: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(z, (self.first, self.n - self.last))
        return self.scale * self._reflected(padded)

    def _down(self, x: Tensor) -> Tensor:
        return self._cropped(self._reflected(x)) / self.scale

    def _pull(self, egrad: Tensor) -> Tensor:
        return self._down(egrad)

    def _cropped(self, a: Tensor) -> Tensor:
        return a[..., self.first : self.last]

    def _defect(self, x: Tensor) -> Tensor:
        z = self._down(widen(x))
        return self.core._defect(z) + length(x - self._up(z), 1) / self.scale
