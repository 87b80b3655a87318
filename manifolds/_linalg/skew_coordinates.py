"""Skew matrices from their real coordinates, and back."""

import torch
from torch import Tensor

from .products import skew


def skew_matrix(coordinates: Tensor, n: int) -> Tensor:
    """The real skew matrix with these entries below the diagonal; for n = 3, a ↦ w × a."""
    if n == 3:
        x, y, z = coordinates.unbind(-1)
        zero = torch.zeros_like(x)
        half = torch.stack([zero, zero, y, z, zero, zero, zero, x, zero], -1).view(*x.shape, 3, 3)
    else:
        half = _lower_triangle(coordinates, n)
    return half - half.mT


def skew_coordinates(a: Tensor) -> Tensor:
    """The inverse of `skew_matrix`, for the skew part of `a`."""
    a = skew(a)
    if a.shape[-1] == 3:
        return torch.stack([a[..., 2, 1], a[..., 0, 2], a[..., 1, 0]], -1)
    return _below_diagonal(a)


def skew_hermitian_matrix(coordinates: Tensor, n: int) -> Tensor:
    """From those of its real part, then its imaginary part below the diagonal, and on it."""
    pairs = n * (n - 1) // 2
    real, below, diagonal = coordinates.split([pairs, pairs, n], -1)
    half = _lower_triangle(below, n)
    return torch.complex(skew_matrix(real, n), half + half.mT + diagonal.diag_embed())


def skew_hermitian_coordinates(a: Tensor) -> Tensor:
    """The inverse of `skew_hermitian_matrix`, for the skew-Hermitian part of `a`."""
    a = skew(a)
    parts = skew_coordinates(a.real), _below_diagonal(a.imag), a.imag.diagonal(dim1=-2, dim2=-1)
    return torch.cat(parts, -1)


def _lower_triangle(entries: Tensor, n: int) -> Tensor:
    """The matrix with these entries below the diagonal, row by row, and zeros elsewhere."""
    column = torch.arange(n, device=entries.device)
    row = column.unsqueeze(-1)
    places = (row * (row - 1) // 2 + column + 1).tril(-1)
    return torch.nn.functional.pad(entries, (1, 0))[..., places]


def _below_diagonal(a: Tensor) -> Tensor:
    n = a.shape[-1]
    rows, columns = torch.tril_indices(n, n, -1, device=a.device)
    return a[..., rows, columns]
