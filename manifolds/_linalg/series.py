"""Even functions of an angle, from its square: at zero the angle itself has no derivative."""

import math
from collections.abc import Callable, Sequence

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


_SINE = [(-1) ** k / math.factorial(2 * k + 3) for k in range(7)]
_ARCTANGENT = [(-1) ** k / (2 * k + 3) for k in range(9)]


def sinc_and_remainder(square: Tensor) -> tuple[Tensor, Tensor]:
    """sin θ / θ, and (θ − sin θ) / θ³."""
    return _with_remainder(square, torch.sin, _SINE, 1 / 4)


def atanc_and_remainder(square: Tensor) -> tuple[Tensor, Tensor]:
    """atan t / t, and (t − atan t) / t³."""
    return _with_remainder(square, torch.atan, _ARCTANGENT, 1 / 64)


def _with_remainder(
    square: Tensor, odd: Callable[[Tensor], Tensor], terms: Sequence[float], limit: float
) -> tuple[Tensor, Tensor]:
    """f(θ) / θ, and (θ − f(θ)) / θ³, whose series in θ² has these terms and serves below `limit`.

    The difference cancels, and each derivative loses a further factor θ. So the series reaches
    much further than that of `even`, and is long enough for its second derivative.
    """
    small = square < limit
    near, far = torch.where(small, square, 0), torch.where(small, 1, square)
    series = terms[-1] * near + terms[-2]
    for term in reversed(terms[:-2]):
        series = series * near + term
    angle = far.sqrt()
    ratio = torch.where(small, 1 - near * series, odd(angle) / angle)
    return ratio, torch.where(small, series, (1 - ratio) / far)
