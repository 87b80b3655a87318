"""RMSProp (Tieleman and Hinton, 2012)."""

import math
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ..manifolds._inputs import choice, number
from ..manifolds._linalg.products import blend
from ..manifolds._motion import Direction, Scalar
from ._rule import SecondMoment, Slots, Square
from .base import Stepper


@dataclass(frozen=True)
class RMSProp(Stepper):
    """`a = rho a + (1 − rho) g²` from zero, and `d = g / (sqrt(a) + eps)`.

    `g²` is per coordinate on `Euclidean`. Elsewhere it is the squared Riemannian norm, one number
    a point, unless `second_moment` is "element".
    """

    rho: float = 0.9
    eps: float = 2**-23
    _: KW_ONLY
    second_moment: SecondMoment = "point"

    def __post_init__(self) -> None:
        self._set("rho", number("rho", self.rho, below=1))
        self._set("eps", number("eps", self.eps))
        choice("second_moment", self.second_moment, ("point", "element"))
        super().__post_init__()

    def _direction(
        self, g: Tensor, slots: Slots, count: Scalar, square: Square
    ) -> tuple[Direction, Slots]:
        a = blend(slots["square_average"], square(g), 1 - self.rho)
        return Direction.over_root(g, 1.0, a, self.eps), {"square_average": a}

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("square_average",)

    @property
    def _per_element(self) -> bool:
        return self.second_moment == "element"

    @property
    def _longest(self) -> float:
        return 1 / math.sqrt(1 - self.rho)
