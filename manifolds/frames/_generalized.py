"""Frames that are orthonormal for another inner product: xᴴBx = I."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._image import Image
from .._inputs import tolerance
from .._linalg.definite import cholesky, divide
from .._linalg.products import largest, length, sym, widen
from .._matrix import Matrix, read_matrix
from .._variants import use_variant
from ..base import Manifold


def generalize(manifold: Any, kind: type) -> None:
    """Check the option `B` of a manifold of the class `kind`, and have it take effect."""
    n, matrix = manifold.n, read_matrix("B", manifold.B, manifold._complex)
    if matrix.shape != (n, n):
        raise ValueError(f"B must have shape ({n}, {n}), got {tuple(matrix.shape)}")
    allowed = max(tolerance(matrix.dtype), tolerance(torch.float32))
    if largest(matrix - matrix.mH, 2) > allowed * largest(matrix, 2):
        raise ValueError("B must be symmetric (Hermitian), but differs from its transpose")
    matrix = sym(widen(matrix))
    root = cholesky(matrix)
    if not root.isfinite().all():
        least = torch.linalg.eigvalsh(matrix)[0].item()
        raise ValueError(f"B must be positive definite, but has the eigenvalue {least:.3g}")
    object.__setattr__(manifold, "B", Matrix(matrix))
    names = [field.name for field in dataclasses.fields(kind) if field.name != "B"]
    core = kind(**{name: getattr(manifold, name) for name in names})
    object.__setattr__(core._variant or core, "_stands_for", repr(manifold))
    use_variant(manifold, _Generalized(core, Matrix(root)))


class _Generalized(Image):
    """With B = LLᴴ, the frame Lᴴx is an ordinary one."""

    def __init__(self, core: Manifold, root: Matrix) -> None:
        self.core, self.root = core, root

    @property
    def shape(self) -> tuple[int, ...]:
        return self.core.shape

    def _up(self, z: Tensor) -> Tensor:
        x: Tensor = torch.linalg.solve_triangular(self.root._like(z).mH, z, upper=True)
        return x

    def _down(self, x: Tensor) -> Tensor:
        return self.root._like(x).mH @ x

    def _pull(self, egrad: Tensor) -> Tensor:
        return divide(self.root._like(egrad), egrad)

    def _defect(self, x: Tensor) -> Tensor:
        # An ill-conditioned B magnifies the rounding of x by this much.
        x = widen(x)
        magnified = largest(length(x.mT.abs() @ self.root._like(x).abs(), 1), 1)
        return self.core._defect(self._down(x)) / (magnified / 30).clamp_min(1)
