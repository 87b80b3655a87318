"""Factorising the sparse normal equations on the host, by a library.

SciPy is imported within the functions, since that is slow and most programs never need it.
"""

import importlib
import importlib.util
from typing import Any

import numpy as np
import torch

from ...manifolds._linalg.sparse_solves import Array, Map
from ._pattern import Nodes


class NotDefinite(ArithmeticError):
    """Rounding has made the matrix singular or indefinite."""


def has_cholmod() -> bool:
    return importlib.util.find_spec("cvxopt") is not None


class Factoriser:
    """Gives the inverse of symmetric positive definite CSR matrices, as a map.

    The analysis of one is kept for the next if that has the same pattern.
    """

    def __init__(self, landmarks: Nodes | None = None) -> None:
        self.landmarks = landmarks
        self.analysis: Any = None
        self.reduced = Factoriser() if landmarks else None

    def __call__(self, matrix: Any) -> Map:
        size = matrix.shape[0]
        if self.landmarks:
            return self._by_schur_complement(matrix, self.landmarks)
        if 8 * matrix.nnz > size * size:
            return _dense(matrix.toarray())
        matrix.sort_indices()
        known = self.analysis
        if known is None or not all(map(np.array_equal, known.pattern, _pattern(matrix))):
            known = self.analysis = (_Cholmod if has_cholmod() else _SuperLU)(matrix)
        inverse: Map = known.factorise(matrix)
        return inverse

    def _by_schur_complement(self, matrix: Any, nodes: Nodes) -> Map:
        """That of the landmarks' blocks C = LLᵀ in [A Eᵀ; E C] is A − ZᵀZ, for Z = L⁻¹E."""
        from scipy import sparse

        assert self.reduced is not None
        own = slice(nodes.offset, nodes.offset + nodes.count * nodes.size)
        rest = np.delete(np.arange(matrix.shape[0]), own)
        rows = matrix[own]
        blocks = torch.from_numpy(rows[:, own].data).view(nodes.count, nodes.size, nodes.size)
        root, failed = torch.linalg.cholesky_ex(blocks)
        if failed.any():
            raise NotDefinite
        eye = torch.eye(nodes.size, dtype=root.dtype, device="cpu")
        inverse_roots = torch.linalg.solve_triangular(root, eye, upper=False).numpy()
        every = np.arange(nodes.count + 1)
        whiten = sparse.bsr_array((inverse_roots, every[:-1], every)).tocsr()
        z = whiten @ rows[:, rest]
        solve = self.reduced((matrix[rest][:, rest] - z.T.tocsr() @ z).tocsr())

        def inverse(b: Array) -> Array:
            x, white = np.empty_like(b), whiten @ b[own]
            x[rest] = solve(b[rest] - z.T @ white)
            x[own] = whiten.T @ (white - z @ x[rest])
            return x

        return inverse


def _pattern(matrix: Any) -> tuple[Array, Array]:
    return matrix.indptr, matrix.indices


def _dense(matrix: Array) -> Map:
    root, failed = torch.linalg.cholesky_ex(torch.from_numpy(matrix))
    if failed:
        raise NotDefinite
    return lambda b: torch.cholesky_solve(torch.from_numpy(b), root).numpy()


class _SuperLU:
    """Elimination on the diagonal. SciPy cannot keep an analysis, but for its ordering."""

    def __init__(self, matrix: Any) -> None:
        self.pattern = _pattern(matrix)

    def factorise(self, matrix: Any) -> Map:
        from scipy.sparse.linalg import splu

        try:
            factors = splu(
                matrix.T, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
            )
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            raise NotDefinite from None
        solve: Map = factors.solve
        return solve


class _Cholmod:
    """CHOLMOD's supernodal Cholesky, as the wheels of CVXOPT carry it."""

    def __init__(self, matrix: Any) -> None:
        self.pattern, self.cvxopt = _pattern(matrix), importlib.import_module("cvxopt")
        self.cholmod = importlib.import_module("cvxopt.cholmod")
        columns = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        self.lower = np.flatnonzero(matrix.indices >= columns)
        where = (
            self.cvxopt.matrix(a[self.lower].astype(np.int64)) for a in (matrix.indices, columns)
        )
        self.matrix = self.cvxopt.spmatrix(1.0, *where, matrix.shape)
        self.factors = self.cholmod.symbolic(self.matrix)

    def factorise(self, matrix: Any) -> Map:
        """This overwrites the factors of the map that it gave before."""
        self.matrix.V = self.cvxopt.matrix(matrix.data[self.lower])
        try:
            self.cholmod.numeric(self.matrix, self.factors)
        except ArithmeticError:
            raise NotDefinite from None
        return self._solve

    def _solve(self, b: Array) -> Array:
        x = self.cvxopt.matrix(b)
        self.cholmod.solve(self.factors, x)
        return np.array(x)
