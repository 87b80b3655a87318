"""Even functions of an angle, from its square: at zero the angle itself has no derivative."""

from collections.abc import Callable

import torch
from torch import Tensor


def even(square: Tensor, exact: Callable[[Tensor], Tensor], first: float, second: float) -> Tensor:
    """`exact(θ)`, whose series near zero is 1 + first·θ² + second·θ⁴."""
    small = square < torch.finfo(square.dtype).eps ** 0.5
    series = 1 + square * (first + second * square)
    return torch.where(small, series, exact(torch.where(small, 1, square).sqrt()))


def cos(square: Tensor) -> Tensor:
    return even(square, torch.cos, -1 / 2, 1 / 24)


def sinc(square: Tensor) -> Tensor:
    """sin θ / θ."""
    return even(square, lambda angle: angle.sin() / angle, -1 / 6, 1 / 120)


def cosh(square: Tensor) -> Tensor:
    return even(square, torch.cosh, 1 / 2, 1 / 24)


def tanhc(square: Tensor) -> Tensor:
    """tanh θ / θ."""
    return even(square, lambda angle: angle.tanh() / angle, -1 / 3, 2 / 15)


def asinhc(square: Tensor) -> Tensor:
    """asinh θ / θ."""
    return even(square, lambda angle: angle.asinh() / angle, -1 / 6, 3 / 40)
