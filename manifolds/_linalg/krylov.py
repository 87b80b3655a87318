"""Conjugate gradients for a batch of linear systems."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._host import has_values


def conjugate_gradients(
    operator: Callable[[Tensor], Tensor],
    b: Tensor,
    inner: Callable[[Tensor, Tensor], Tensor],
    accuracy: float | Tensor,
    most: int,
) -> tuple[Tensor, Tensor]:
    """The solution of `operator(z) = b`, and whether its relative residual met `accuracy`.

    The operator must be positive and self-adjoint for `inner`, whose values broadcast against `b`.
    """
    z, residual, direction = torch.zeros_like(b), b, b
    square = inner(b, b)
    goal = accuracy**2 * square
    for _ in range(most):
        active = square > goal
        if has_values(active) and not active.any():
            break
        image = operator(direction)
        curvature = inner(direction, image)
        active = active & (curvature > 0)
        length = torch.where(active, square / curvature, 0)
        z, residual = z + length * direction, residual - length * image
        previous, square = square, inner(residual, residual)
        direction = torch.where(active, residual + square / previous * direction, 0)
    return z, square <= goal
