"""RMSProp (Tieleman and Hinton, 2012)."""

import math
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from ..manifolds._inputs import choice, number
from ..manifolds._linalg.products import root
from ._rule import Context, SecondMoment, Slot, State, declare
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
        object.__setattr__(self, "rho", number("rho", self.rho, below=1))
        object.__setattr__(self, "eps", number("eps", self.eps))
        choice("second_moment", self.second_moment, ("point", "element"))
        super().__post_init__()

    @property
    def per_element(self) -> bool:
        return self.second_moment == "element"

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"square_average": Slot("moment")}

    def _longest(self) -> float:
        return 1 / math.sqrt(1 - self.rho)

    @declare(pointwise=True, coordinate_free=True, pure=True, longest=_longest)
    def direction(self, g: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        a = state["square_average"].lerp(context.square(g), 1 - self.rho)
        return g / (root(a) + self.eps), {"square_average": a}
