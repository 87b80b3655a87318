"""Solving with a large Hermitian matrix B, and finding out on the way if it is positive definite.

SciPy is imported within the functions, since that is slow and most programs never need it.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
#: A linear map, applied to one vector or to each column of a matrix.
Map: TypeAlias = Callable[[Array], Array]

_EPS = float(np.finfo(np.float64).eps)
# Enough iterations for a condition number of about 1e6.
MOST_ITERATIONS = 20_000
# A matrix that needs more iterations than this is better factorised, whatever that costs.
_FEW_ITERATIONS = 500
# The multiplications that a factorisation may take before iterations are tried: a second or two.
_CHEAP_FACTORISATION = 2e10

NO_CONVERGENCE = (
    "B must be positive definite, but is singular or too ill-conditioned for conjugate gradients; "
    "if it is only ill-conditioned, give it as a sparse matrix, which can be factorised"
)


def sparse_solver(matrix: Any) -> Map:
    """B⁻¹ for a CSR matrix: by a factorisation, or by iterations if its factors would fill in.

    A mass matrix needs few iterations, since its diagonal preconditions it on any mesh.
    """
    diagonal = matrix.diagonal().real
    if not (diagonal > 0).all():
        i = diagonal.argmin()
        raise ValueError(f"B must be positive definite, but B[{i}, {i}] is {diagonal[i]:g}")
    if _factorisation_work(matrix) > _CHEAP_FACTORISATION:
        solver = ConjugateGradients(matrix.dot, diagonal)
        if solver.converges(matrix.dtype, _FEW_ITERATIONS):
            return solver
    return _factorised(matrix, diagonal)


def _factorisation_work(matrix: Any) -> float:
    """An estimate from the band that holds the factors, in the reverse Cuthill–McKee order."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    position = np.argsort(reverse_cuthill_mckee(matrix, symmetric_mode=True))
    widths = position - np.minimum.reduceat(position[matrix.indices], matrix.indptr[:-1])
    return float(np.square(widths, dtype=np.float64).sum())


def _factorised(matrix: Any, diagonal: Array) -> Map:
    """Elimination on the diagonal, whose pivots have the signs of the eigenvalues (Sylvester)."""
    from scipy.sparse.linalg import splu

    singular = "B must be positive definite, but is singular"
    try:
        factors = splu(
            matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
        )
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        raise ValueError(singular) from None
    least = (factors.U.diagonal().real[factors.perm_c] / diagonal).min()
    # Each of the n steps of the elimination may leave its rounding in the last pivot.
    rounding = 4 * len(diagonal) * _EPS
    if (factors.perm_r != factors.perm_c).any() or least < -rounding:
        raise ValueError("B must be positive definite, but has a negative eigenvalue")
    if least <= rounding:
        raise ValueError(f"{singular} up to rounding")
    solve: Map = factors.solve
    return solve


class ConjugateGradients:
    """B⁻¹ to rounding, for the B that `times` applies to a vector, preconditioned by `diagonal`."""

    def __init__(self, times: Map, diagonal: Array) -> None:
        self.times, self.diagonal = times, diagonal

    def __call__(self, columns: Array) -> Array:
        solutions = np.empty_like(columns)
        for k, column in enumerate(columns.T):
            scale = np.abs(column).max()
            if not 0 < scale < np.inf:  # Zero stays zero, and what is not finite becomes NaN.
                solutions[:, k] = 0 * scale
                continue
            solution, converged = self._iterate(column / scale, MOST_ITERATIONS)
            if not converged:
                raise ValueError(NO_CONVERGENCE)
            solutions[:, k] = scale * solution
        return solutions

    def converges(self, dtype: Any, most: int) -> bool:
        """Whether this many iterations solve for a random vector. If so, B is positive definite.

        For as long as every direction has positive curvature, the residual's part along an
        eigenvector whose eigenvalue is not positive cannot shrink.
        """
        b = probes(1, len(self.diagonal), dtype)[0] * np.sqrt(self.diagonal)
        with np.errstate(all="ignore"):
            solution, converged = self._iterate(b, most)
            # On a singular matrix the residual of the recurrence parts from the true one.
            residual = (self.times(solution) - b) / np.sqrt(self.diagonal)
        return converged and bool(np.linalg.norm(residual) < 1e-3)

    def _iterate(self, b: Array, most: int) -> tuple[Array, bool]:
        from scipy.sparse.linalg import LinearOperator, cg

        # With a unit diagonal, so that the residual is small in every unit that the rows have.
        unit = self.diagonal**-0.5
        scaled = LinearOperator(
            (len(b), len(b)), lambda v: unit * self._curved(unit * v), dtype=b.dtype
        )
        solution, unfinished = cg(scaled, unit * b, rtol=4 * _EPS, maxiter=most)
        return unit * solution, not unfinished

    def _curved(self, v: Array) -> Array:
        image = self.times(v)
        curvature = np.vdot(v, image).real
        if not np.isfinite(curvature):  # The iterates of a singular system overflow.
            raise ValueError(NO_CONVERGENCE)
        if curvature <= 0:
            raise ValueError(
                "B must be positive definite, but a vector v has "
                f"vᴴBv = {curvature / np.vdot(v, v).real:.3g} vᴴv"
            )
        return image


def probes(count: int, size: int, dtype: Any) -> Array:
    """Gaussian rows that are the same in every run, and leave the user's random numbers alone."""
    return np.random.default_rng(0x5DEECE66D).standard_normal((count, size)).astype(dtype)
