"""Frames that are orthonormal for another inner product: xᴴBx = I."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._image import Image
from .._large_matrix import is_large, read_large
from .._linalg.definite import cholesky, divide
from .._linalg.factorisations import eigh
from .._linalg.products import identity, largest, length, sym, widen
from .._matrix import Matrix, read_matrix, require_hermitian
from .._operations import use_variant
from .._volume import Volume, log_lyapunov
from ..base import Manifold
from ._weighted import Weighted, WeightedImage


def generalize(manifold: Any, kind: type, weighted: type[Weighted]) -> None:
    """Check the option `B` of a manifold, and have it take effect.

    The manifold's geometry is that of the class `kind`; `weighted` is the same for a large B.
    """
    names = [field.name for field in dataclasses.fields(kind) if field.name != "B"]
    options = {name: getattr(manifold, name) for name in names}
    variant: Image
    if is_large(manifold.B):
        _require_square(manifold.B.shape, manifold.n)
        weight = read_large(manifold.B, manifold._complex)
        options.pop("metric", None)
        variant = WeightedImage(weighted(**options), weight)
        object.__setattr__(manifold, "B", weight)
    else:
        matrix, root = _read_dense(manifold.B, manifold.n, manifold._complex)
        variant = _Generalized(kind(**options), root)
        object.__setattr__(manifold, "B", matrix)
    object.__setattr__(variant.core._variant or variant.core, "_stands_for", repr(manifold))
    use_variant(manifold, variant)


def _require_square(shape: tuple[int, ...], n: int) -> None:
    if shape != (n, n):
        raise ValueError(f"B must have shape ({n}, {n}), got {tuple(shape)}")


def _read_dense(given: Any, n: int, complex: bool) -> tuple[Matrix, Matrix]:
    """B and its Cholesky factor."""
    matrix = read_matrix("B", given, complex)
    _require_square(matrix.shape, n)
    require_hermitian(largest(matrix - matrix.mH, 2), largest(matrix, 2), matrix.dtype)
    matrix = sym(widen(matrix))
    root = cholesky(matrix)
    if not root.isfinite().all():
        least = eigh(matrix)[0][0].item()
        raise ValueError(f"B must be positive definite, but has the eigenvalue {least:.3g}")
    return Matrix(matrix), Matrix(root)


class _Generalized(Image, reference=True):
    """With B = LLᴴ, the frame Lᴴx is an ordinary one."""

    def __init__(self, core: Manifold, root: Matrix) -> None:
        self.core, self.root = core, root
        entries = root._entries
        self.isotropic = torch.equal(entries, entries[0, 0] * identity(entries))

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

    def _volume(self) -> Volume | None:
        # By the coarea formula: the derivative of xᴴBx, times its adjoint, is Z ↦ MZ + ZM with
        # M = (Bx)ᴴBx. A square x gives M the eigenvalues of B.
        if self.isotropic or self.shape[0] == self.shape[1]:
            return None
        return Volume(
            "the area of xᴴBx = I in the space of matrices",
            lambda x: log_lyapunov(self.root._like(x) @ self._down(x)),
            smooth=False,
        )

    def _defect(self, x: Tensor) -> Tensor:
        # An ill-conditioned B magnifies the rounding of x by this much.
        x = widen(x)
        magnified = largest(length(x.mT.abs() @ self.root._like(x).abs(), 1), 1)
        return self.core._defect(self._down(x)) / (magnified / 30).clamp_min(1)
