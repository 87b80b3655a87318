"""Adam (Kingma and Ba, 2015) and AMSGrad, on manifolds as in Bécigneul and Ganea (2019)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..manifolds._inputs import choice, number
from ..manifolds._linalg.products import blend, larger, stored
from ..manifolds._motion import Direction, Scalar
from ._rule import SecondMoment, Slots, Square
from .base import Stepper


@dataclass(frozen=True)
class Adam(Stepper):
    """`d = m̂ / (sqrt(v̂) + eps)`, for bias-corrected averages `m` of `g` and `v` of `g²`.

    `g²` is per coordinate on `Euclidean`. Elsewhere it is the squared Riemannian norm, one number
    a point, unless `second_moment` is "element". With `amsgrad` the largest `v` so far is used.
    """

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    amsgrad: bool = False
    _: KW_ONLY
    second_moment: SecondMoment = "point"

    _vectors: ClassVar[tuple[str, ...]] = ("first_moment",)

    def __post_init__(self) -> None:
        if not isinstance(self.betas, (tuple, list)) or len(self.betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, got {self.betas!r}")
        self._set("betas", tuple(number("each of betas", beta, below=1) for beta in self.betas))
        self._set("eps", number("eps", self.eps))
        self._flag("amsgrad")
        choice("second_moment", self.second_moment, ("point", "element"))
        super().__post_init__()

    def _direction(
        self, g: Tensor, slots: Slots, count: Scalar, square: Square
    ) -> tuple[Direction, Slots]:
        beta1, beta2 = self.betas
        m = blend(slots["first_moment"], g, 1 - beta1)
        v = blend(slots["second_moment"], square(g), 1 - beta2)
        new = {"first_moment": m, "second_moment": v}
        if self.amsgrad:
            v = new["max_second_moment"] = larger(slots["max_second_moment"], v)
        # The bias corrections are moved onto the scalars, which saves two passes over the tensors.
        root = _one_minus_power(beta2, count) ** 0.5
        gain = root / _one_minus_power(beta1, count)
        return Direction.over_root(m, gain, v, self.eps * root), new

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("second_moment", "max_second_moment") if self.amsgrad else ("second_moment",)

    @property
    def _per_element(self) -> bool:
        return self.second_moment == "element"

    @property
    def _longest(self) -> float:
        # Cauchy–Schwarz between the weights of the two averages.
        beta1, beta2 = self.betas
        if beta1**2 >= beta2:
            return math.inf
        return (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))


def _one_minus_power(beta: float, count: Scalar) -> Scalar:
    """1 − beta**count, which written so would lose half of float32's digits."""
    exponent = count * (math.log(beta) if beta else -math.inf)
    return stored(-torch.expm1(exponent)) if isinstance(exponent, Tensor) else -math.expm1(exponent)
