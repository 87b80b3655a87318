"""Adam (Kingma and Ba, 2015) and AMSGrad, on manifolds as in Bécigneul and Ganea (2019)."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from ..manifolds._inputs import choice, flag, number
from ..manifolds._linalg.products import root
from ._rule import Context, SecondMoment, Slot, State, declare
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

    def __post_init__(self) -> None:
        if not isinstance(self.betas, (tuple, list)) or len(self.betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, got {self.betas!r}")
        object.__setattr__(
            self, "betas", tuple(number("each of betas", beta, below=1) for beta in self.betas)
        )
        object.__setattr__(self, "eps", number("eps", self.eps))
        object.__setattr__(self, "amsgrad", flag("amsgrad", self.amsgrad))
        choice("second_moment", self.second_moment, ("point", "element"))
        super().__post_init__()

    @property
    def per_element(self) -> bool:
        return self.second_moment == "element"

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        slots = {"first_moment": Slot("tangent"), "second_moment": Slot("moment")}
        return slots | {"max_second_moment": Slot("moment")} if self.amsgrad else slots

    def _longest(self) -> float:
        # Cauchy–Schwarz between the weights of the two averages.
        beta1, beta2 = self.betas
        if beta1**2 >= beta2:
            return math.inf
        return (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))

    @declare(pointwise=True, coordinate_free=True, pure=True, longest=_longest)
    def direction(self, g: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        beta1, beta2 = self.betas
        m = state["first_moment"].lerp(g, 1 - beta1)
        v = state["second_moment"].lerp(context.square(g), 1 - beta2)
        new = {"first_moment": m, "second_moment": v}
        if self.amsgrad:
            v = new["max_second_moment"] = torch.maximum(state["max_second_moment"], v)
        m, v = _unbiased(m, beta1, context.step), _unbiased(v, beta2, context.step)
        return m / (root(v) + self.eps), new


def _unbiased(average: Tensor, beta: float, count: Tensor) -> Tensor:
    """`average / (1 − beta**count)`, which written so would lose half of float32's digits."""
    odds = torch.expm1(count * (-math.log(beta) if beta else math.inf))
    return torch.addcdiv(average, average, odds)
