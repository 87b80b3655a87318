"""Robust losses for `least_squares`, which minimises ½ Σ ρ(s) over the squared residuals s.

Each has ρ(s) ≈ s for residuals shorter than its `scale`, and grows more slowly beyond. Any function
of s that is written in torch and does not fall may stand in their place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from .manifolds._inputs import choice, positive

__all__ = ["Cauchy", "GemanMcClure", "Huber"]

Loss: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Scaled:
    #: In the units of a residual. A tensor that requires grad can be learned.
    scale: float | Tensor = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.scale, Tensor):
            object.__setattr__(self, "scale", positive("scale", self.scale))
        elif not ((self.scale > 0) & self.scale.isfinite()).all():
            raise ValueError(f"scale must be positive and finite, got {self.scale}")


class Huber(_Scaled):
    """ρ(s) = s up to c², and 2c√s − c² beyond, for the scale c. It is convex in the residual."""

    def __call__(self, square: Tensor) -> Tensor:
        c = self.scale
        inside = square <= c * c
        return square.where(inside, 2 * c * square.where(~inside, 1).sqrt() - c * c)


class Cauchy(_Scaled):
    """ρ(s) = c² log(1 + s/c²), for the scale c. The pull of an outlier fades as it recedes."""

    def __call__(self, square: Tensor) -> Tensor:
        return self.scale**2 * torch.log1p(square / self.scale**2)


class GemanMcClure(_Scaled):
    """ρ(s) = s / (1 + s/c²), for the scale c. No outlier costs more than c²."""

    def __call__(self, square: Tensor) -> Tensor:
        c2 = self.scale**2
        inside, share = square <= c2, 1 / (1 + square / c2)
        # Far out, the two terms in the slope of the first form cancel.
        return (square.where(inside, 0) * share).where(inside, c2 * (1 - share))


_NAMED = {"huber": Huber, "cauchy": Cauchy, "geman-mcclure": GemanMcClure}


def _read(loss: Loss | str | None) -> Loss | None:
    if isinstance(loss, str):
        choice("loss", loss, _NAMED)
        named: Loss = _NAMED[loss]()  # type: ignore[assignment]
        return named
    if isinstance(loss, type):
        raise TypeError(f"loss must be an instance, such as {loss.__name__}(1.0), got the class")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a name or a function of squared residuals, got {loss!r}")
    return loss
