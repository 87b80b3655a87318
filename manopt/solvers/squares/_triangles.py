"""The square R of the QR factorisation of each [J r] in a batch, and solves with its J part.

A triangle is small, so it is read once and stays on the host.
"""

import numpy as np
import torch
from torch import Tensor

from ..._kernels import select_triangles
from ...manifolds._linalg.factorisations import r_factor
from ...manifolds._linalg.products import length
from .._arrays import Array, on_host


def triangle(columns: Tensor) -> Array:
    """From the shape (columns, problems, rows)."""
    kernel = select_triangles(columns)
    return kernel.triangle(columns) if kernel else on_host(_triangle(columns.transpose(0, 1)))


def _triangle(stacked: Tensor) -> Tensor:
    """A large batch takes modified Gram–Schmidt on all its matrices at once.

    For R that is as stable as Householder's method (Björck and Paige, 1992).
    """
    count, k, rows = stacked.shape
    if count < 4 * k * k:
        upper = r_factor(stacked.mT)
        return torch.nn.functional.pad(upper, (0, 0, 0, k - rows)) if rows < k else upper
    stacked = stacked.clone(memory_format=torch.contiguous_format)
    upper = stacked.new_zeros(count, k, k)
    for j in range(k):
        first, rest = stacked[:, j : j + 1], stacked[:, j + 1 :]
        size = upper[:, j : j + 1, j : j + 1] = length(first, 1, keepdim=True)
        size = size.where(size > 0, 1)
        overlaps = (rest * first).sum(-1, keepdim=True) / size
        upper[:, j, j + 1 :] = overlaps[..., 0]
        rest.addcmul_(overlaps / size, first, value=-1)
    return upper


def damped(upper: Array, damping: Array) -> Array:
    """That of [J r; d 0], for the diagonal d whose squares are `damping`; but for its last row."""
    count, k, _ = upper.shape
    if count and (kernel := select_triangles(k)):
        return kernel.damped(upper, damping)
    stacked = np.concatenate([upper[:, :-1], np.sqrt(damping)[..., None] * np.eye(k - 1, k)], 1)
    return on_host(_triangle(torch.from_numpy(stacked).mT))


def solve(upper: Array, b: Array, twice: bool) -> Array:
    """R⁻¹b, or with `twice` R⁻¹R⁻ᵀb."""
    if len(upper) and (kernel := select_triangles(upper.shape[-1])):
        return kernel.solve(upper, b, twice)
    r, x = torch.from_numpy(upper[:, :-1, :-1]), torch.from_numpy(b[..., None])
    if twice:
        x = torch.linalg.solve_triangular(r.mT, x, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(r, x, upper=True)
    return on_host(solution[..., 0])
