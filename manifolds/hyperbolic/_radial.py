"""Maps that change the length of a vector and keep its direction, as exp and log do at the origin.

The vectors stay in their precision, and the one number that each needs is found in double.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg import series
from .._linalg.products import largest
from .._motion import Scalar
from ._eager import Gradients, wide_square

# At this length f(t)/t is 1 for any curvature, and its square is still a float32.
_SHORTEST = 1e-18
#: Vectors longer than this many `max_norm` are `scaled_down` before they are cut.
FAR = 1024


class Profile(NamedTuple):
    """An odd function h(θ) = gain · f(stretch · θ), with f(t) = t + first·t³ + second·t⁵ + …"""

    f: Callable[[Tensor], Tensor]
    #: The derivative of f, from t and f(t).
    slope: Callable[[Tensor, Tensor], Tensor]
    first: float
    second: float
    gain: float = 1.0
    stretch: float = 1.0


def shortening(square: Tensor, max_norm: float) -> Tensor:
    """The factor that cuts a vector with this squared length to `max_norm`."""
    return max_norm * square.clamp_min(max_norm**2).rsqrt()


def scaled_down(x: Tensor, max_norm: float) -> Tensor:
    """`x`, with each vector scaled so that no entry exceeds `FAR` times `max_norm`.

    The gradient of a cut divides by powers of the length, which underflow for long vectors. The
    cut itself does not depend on the length, so the factor counts as a constant in all derivatives.
    """
    return x / (largest(x.detach(), 1, keepdim=True) / (FAR * max_norm)).clamp_min(1)


class Radial(NamedTuple):
    """A `Rule` that changes the length r of x, first cut to `max_norm`, to h(√c r)/√c."""

    profile: Profile
    max_norm: float | None
    #: The values of √c and of r.
    root: Scalar
    length: Tensor

    def formula(self, c: Scalar, x: Tensor) -> Tensor:
        f, _, first, second, gain, stretch = self.profile
        square = wide_square(x)
        cut = 1.0 if self.max_norm is None else shortening(square, self.max_norm)
        ratio = series.even(square * (cut**2 * c * stretch**2), lambda t: f(t) / t, first, second)
        return x * (ratio * (cut * gain * stretch)).to(x.dtype)

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        f, _, _, _, gain, stretch = self.profile
        length = self.length.clamp_min(_SHORTEST)
        cut = length if self.max_norm is None else length.clamp_max(self.max_norm)
        t = cut * (self.root * stretch)
        value = f(t)
        ratio = (value * (gain / self.root)).div_(length)
        factor = _rounded(ratio, x)
        return x * factor, (length, t, value, ratio, factor)

    def backward(self, grad: Tensor, needs: Sequence[bool], x: Tensor, *saved: Tensor) -> Gradients:
        length, t, value, ratio, factor = saved
        slope, gain = self.profile.slope(t, value), self.profile.gain * self.profile.stretch
        along, by_log_c, by_x = (grad * x).sum(-1, True, dtype=ratio.dtype), None, None
        # By how much the map stretches more across `x` than along it, times `along`.
        if self.max_norm is None:
            excess = of_c = along.mul_(ratio.sub(slope, alpha=gain))
        else:
            excess = along * ratio.addcmul(slope, length <= self.max_norm, value=-gain)
            if needs[0]:
                of_c = along * ratio.addcmul(
                    slope, (self.max_norm / length).clamp_max_(1), value=-gain
                )
        if needs[0]:
            by_log_c = of_c.sum() * -0.5
        if needs[1]:
            inward = _rounded(excess.div_(length * length), x)
            by_x = torch.addcmul(grad * factor, x, inward, value=-1)
        return by_log_c, by_x


def _rounded(a: Tensor, like: Tensor) -> Tensor:
    return a.float() if like.itemsize == 4 else a  # In half the time of `to`.
