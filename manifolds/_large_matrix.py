"""A sparse matrix or a linear operator as the option `B`. Neither is ever made dense."""

import functools
import hashlib
import pickle
import sys
from typing import Any

import numpy as np
import torch

from ._linalg.products import widen
from ._linalg.sparse_solves import (
    MOST_ITERATIONS,
    NO_CONVERGENCE,
    Array,
    ConjugateGradients,
    Map,
    probes,
    sparse_solver,
)
from ._matrix import config_entries, read_matrix, require_field, require_hermitian
from ._operator import Operator
from ._sparse import is_sparse, stored_entries


def is_large(value: Any) -> bool:
    """Whether `value` is a sparse matrix or a linear operator."""
    linalg = sys.modules.get("scipy.sparse.linalg")
    return is_sparse(value) or isinstance(
        value, (Operator, linalg.LinearOperator if linalg else ())
    )


def read_large(value: Any, complex: bool) -> Operator:
    """`value`, which is square, checked to be Hermitian and positive definite."""
    if not isinstance(value, Operator):
        value = _read_sparse(value, complex) if is_sparse(value) else MatrixFree(value)
    operator: Operator = value
    require_field("B", operator._complex, complex)
    operator._check()
    return operator


def _read_sparse(value: Any, complex: bool) -> "SparseMatrix":
    from scipy.sparse import csr_array

    indices, values = stored_entries("B", value)
    entries = read_matrix("B", values, complex)
    matrix = csr_array((widen(entries).numpy(force=True), indices.numpy(force=True)), value.shape)
    adjoint = matrix.conj().T
    require_hermitian(abs(matrix - adjoint).max(), abs(matrix).max(), entries.dtype)
    return SparseMatrix((matrix + adjoint) / 2)


class SparseMatrix(Operator):
    """A copy in double precision, which compares and hashes by its entries."""

    def __init__(self, matrix: Any) -> None:
        matrix = matrix.tocsr(copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        matrix.data += 0  # This turns −0 into 0.
        self._matrix = matrix if matrix.data.imag.any() else matrix.real.copy()
        super().__init__(matrix.shape, np.iscomplexobj(self._matrix.data))
        parts = matrix.indptr.astype("i8"), matrix.indices.astype("i8"), self._matrix.data
        self._digest = hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SparseMatrix) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<{' × '.join(map(str, self.shape))} sparse matrix {self._digest[:8]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseMatrix, (self._matrix,)

    @functools.cached_property
    def _inverse(self) -> Map:
        return sparse_solver(self._matrix)

    def _check(self) -> None:
        _ = self._inverse

    def _multiply_columns(self, columns: Array) -> Array:
        image: Array = self._matrix @ columns
        return image

    def _solve_columns(self, columns: Array) -> Array:
        return self._inverse(columns)

    def _arguments(self) -> dict[str, Any]:
        listed = self._matrix.tocoo()
        return {
            "shape": [int(size) for size in self.shape],
            "rows": listed.row.tolist(),
            "columns": listed.col.tolist(),
            "real": listed.data.real.tolist(),
            "imag": listed.data.imag.tolist() if self._complex else None,
        }

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> "SparseMatrix":
        from scipy.sparse import coo_array

        places = arguments.get("rows"), arguments.get("columns")
        shape = tuple(arguments.get("shape", ()))
        entries = config_entries(arguments).numpy()
        if any(size > entries.size for size in shape):  # Before memory is taken for its rows.
            raise ValueError(f"B of shape {shape} cannot be definite with {entries.size} entries")
        return _read_sparse(coo_array((entries, places), shape), True)


class MatrixFree(Operator):
    """A user's `LinearOperator`. It cannot be copied or read, so it compares by identity."""

    def __init__(self, operator: Any) -> None:
        self._operator = operator
        super().__init__(operator.shape, np.dtype(operator.dtype).kind == "c")
        self._inverse = ConjugateGradients(_product(operator), np.ones(operator.shape[0]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MatrixFree) and self._operator is other._operator

    def __hash__(self) -> int:
        return id(self._operator)

    def __repr__(self) -> str:
        return f"<{' × '.join(map(str, self.shape))} linear operator>"

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickle.dumps(self._operator)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"B is a LinearOperator that cannot be pickled ({error}); define its functions "
                "at the top level of a module, or give B as a sparse matrix"
            ) from error
        return MatrixFree, (self._operator,)

    def _check(self) -> None:
        dtype = np.dtype("c16" if self._complex else "f8")
        u, v = vectors = probes(2, self.shape[0], dtype)
        bu, bv = images = self._multiply_columns(vectors.T).T
        if not np.isfinite(images).all():
            raise ValueError("B must be finite, but its product with a vector holds NaN or inf")
        # For Gaussian vectors, these estimate the Frobenius norms of B − Bᴴ and of B.
        skew, size = abs(np.vdot(u, bv) - np.vdot(bu, v)), np.linalg.norm(bv)
        require_hermitian(skew, size, torch.float64)
        if not self._inverse.converges(dtype, MOST_ITERATIONS):
            raise ValueError(NO_CONVERGENCE)

    def _multiply_columns(self, columns: Array) -> Array:
        # `matmat` would hand n × 1 matrices to a function that may be written for vectors.
        return np.stack([self._inverse.times(np.array(column)) for column in columns.T], 1)

    def _solve_columns(self, columns: Array) -> Array:
        return self._inverse(columns)

    def _arguments(self) -> dict[str, Any]:
        raise TypeError(
            "B is a LinearOperator, which is code, and cannot be written to a config or a "
            "checkpoint; give B as a sparse matrix, or save the point and state with torch.save"
        )


def _product(operator: Any) -> Map:
    """The operator's product with a vector, in the dtype of that vector."""
    return lambda v: np.asarray(operator.matvec(v)).astype(v.dtype, casting="same_kind", copy=False)
