"""Positive definite matrices: their factors, and spectra that keep the small eigenvalues."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._host import can_look
from .factorisations import eigh, svd
from .products import largest, matmul, sym
from .spectral import LOG, Spectrum

# `eigh` loses as many digits of the smallest eigenvalue as the condition number has. Past this one
# the SVD of a factor takes over, which costs three times as much and loses half as many.
_WELL_CONDITIONED = 1e5
# Up to so many entries, calls take longer than the arithmetic.
_FEW = 4096


def cholesky(x: Tensor) -> Tensor:
    """The lower triangular L with LLᴴ = x, or NaN if `x` is not positive definite."""
    root, failure = torch.linalg.cholesky_ex(x)
    eps = torch.finfo(x.dtype).eps
    if (
        can_look(x) and type(x) is Tensor and x.numel() <= _FEW
    ):  # Where NumPy takes a fraction of the time.
        with np.errstate(all="ignore"):
            if _succeeded(x.numpy(force=True), root.numpy(force=True), failure.numpy(), eps).all():
                return root  # type: ignore[no-any-return]
    sound = _succeeded(x.detach(), root.detach(), failure, eps)
    return torch.where(sound[..., None, None], root, math.nan)


def _succeeded(x: Any, root: Any, failure: Any, eps: float) -> Any:
    """For tensors or arrays. A singular matrix may pass on a pivot that is only rounding."""
    pivots, entries = root.diagonal(0, -2, -1).real, x.diagonal(0, -2, -1).real
    return (failure == 0) & (pivots * pivots > 4 * eps * entries).all(-1)


def divide(root: Tensor, a: Tensor) -> Tensor:
    """L⁻¹a for the lower triangular L."""
    quotient: Tensor = torch.linalg.solve_triangular(root, a, upper=False)
    return quotient


def whiten(root: Tensor, v: Tensor) -> Tensor:
    """L⁻¹vL⁻ᴴ, for the Hermitian part of `v`."""
    return sym(divide(root, divide(root, v).mH))


def congruence(a: Tensor, v: Tensor) -> Tensor:
    """avaᴴ, for the Hermitian part of `v`."""
    return sym(matmul(matmul(a, v), a.mH))


def logarithm(
    excess: Tensor, shift: Tensor | float, factor: Callable[[], Tensor]
) -> tuple[Spectrum, Spectrum]:
    """The spectra of the positive definite `excess + shift·I`, and of its logarithm.

    `shift` is 0 or 1 for each matrix; 1 keeps small logarithms accurate. `factor()` gives an F with
    FFᴴ equal to the matrix, and is called only if need be.
    """
    rest, vectors = eigh(excess.detach())
    values = rest + shift
    logs = torch.where(values == rest, values.log(), rest.log1p())
    hard = ~(values[..., :1] * _WELL_CONDITIONED > values[..., -1:].clamp_min(shift))
    if not can_look(hard):
        roots, left = _singular(factor().detach().expand_as(excess))
        values, logs = torch.where(hard, roots**2, values), torch.where(hard, 2 * roots.log(), logs)
        vectors = torch.where(hard.unsqueeze(-1), left, vectors)
    elif (hard := hard[..., 0]).any():
        roots, vectors[hard] = _singular(factor().detach().expand_as(excess)[hard])
        values[hard], logs[hard] = roots**2, 2 * roots.log()
    matrix = Spectrum(excess, values, vectors)
    return matrix, Spectrum(matrix.of(LOG, logs), logs, vectors)


def _singular(a: Tensor) -> tuple[Tensor, Tensor]:
    finite = largest(a, 2).isfinite()
    left, values, _ = svd(torch.where(finite[..., None, None], a, 0))
    return torch.where(finite.unsqueeze(-1), values, math.nan), left
