"""A preconditioner that does not magnify a free gauge."""

import numpy as np
import torch

from ...manifolds._linalg.sparse_solves import Array, Map

# One more than the similarities of space have. A larger null space is deflated only in part.
_VECTORS = 8


def deflated(solve: Map, times: Map, shift: Array, squares: Array, least: float) -> Map:
    """The inverse of JᵀJ + diag(shift), but on the null space of J that of its diagonal `squares`.

    Along a gauge the shift alone divides, and so makes much of rounding, and of the turn that the
    gauge has taken since the factorisation. Two steps of inverse iteration find such directions:
    those along which JᵀJ, scaled to a unit diagonal, is at most `least`. `times` multiplies by J.
    """
    root, used = np.sqrt(shift)[:, None], (squares > 0)[:, None]
    start = np.random.default_rng(0).standard_normal((len(shift), _VECTORS)) * used
    image = root * solve(root * start)
    # With lengths measured by the shift, a step leaves a null vector as it is, and shrinks others.
    if not 1 / _VECTORS < np.linalg.norm(image) < np.inf:
        return solve
    norms = np.where(used, np.sqrt(squares)[:, None], np.inf)
    basis = np.linalg.qr(np.sqrt(squares)[:, None] * solve(root * image))[0]
    basis = basis[:, : used.sum()] / norms
    _, values, turn = np.linalg.svd(np.linalg.qr(times(basis), "r"))
    null = basis @ turn[np.count_nonzero(values**2 > least) :].T
    if not null.size:
        return solve
    dual = squares[:, None] * null

    def inverse(b: Array) -> Array:
        along = _product(null.T, b)
        x = solve(b - _product(dual, along))
        result: Array = x + _product(null, along - _product(dual.T, x))
        return result

    return inverse


def _product(a: Array, b: Array) -> Array:
    """By torch, since the threads of NumPy's BLAS would spin against its own."""
    return (torch.from_numpy(a) @ torch.from_numpy(b)).numpy()
