"""The square R of the QR factorisation of each [J r] in a batch, and solves with its J part."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._kernels import select_triangles
from ...manifolds._linalg.factorisations import qr
from ...manifolds._linalg.products import length


def triangle(columns: Sequence[Tensor]) -> Tensor:
    """From columns of shape (problems, rows).

    A large batch takes modified Gram–Schmidt on all its matrices at once. For R that is as stable
    as Householder's method (Björck and Paige, 1992).
    """
    if kernel := select_triangles(columns[0], len(columns)):
        return kernel.triangle(columns)
    stacked = torch.stack(list(columns), 1)
    count, k, rows = stacked.shape
    if count < 4 * k * k:
        return torch.nn.functional.pad(qr(stacked.mT)[1], (0, 0, 0, max(k - rows, 0)))
    upper = stacked.new_zeros(count, k, k)
    for j in range(k):
        first, rest = stacked[:, j : j + 1], stacked[:, j + 1 :]
        size = upper[:, j : j + 1, j : j + 1] = length(first, 1, keepdim=True)
        size = size.where(size > 0, 1)
        overlaps = (rest * first).sum(-1, keepdim=True) / size
        upper[:, j, j + 1 :] = overlaps[..., 0]
        rest.addcmul_(overlaps / size, first, value=-1)
    return upper


def damped(upper: Tensor, damping: Tensor) -> Tensor:
    """That of [J r; d 0], for the diagonal d whose squares are `damping`; but for its last row."""
    if kernel := select_triangles(upper[:, 0], upper.shape[-1]):
        return kernel.damped(upper, damping)
    bottom = torch.nn.functional.pad(damping.sqrt().diag_embed(), (0, 1))
    return triangle(torch.cat([upper[:, :-1], bottom], 1).unbind(-1))


def solve(upper: Tensor, b: Tensor, twice: bool) -> Tensor:
    """R⁻¹b, or with `twice` R⁻¹R⁻ᵀb."""
    if kernel := select_triangles(upper[:, 0], upper.shape[-1]):
        return kernel.solve(upper, b, twice)
    r, x = upper[:, :-1, :-1], b.unsqueeze(-1)
    if twice:
        x = torch.linalg.solve_triangular(r.mT, x, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(r, x, upper=True)
    return solution[..., 0]
