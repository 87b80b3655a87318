"""What a stepper must say about its Euclidean rule."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, TypeAlias

from torch import Tensor

from .._start import as_manifold
from ..manifolds import Manifold
from ..manifolds._config import Configurable
from ..manifolds._inputs import choice, number
from ..manifolds._motion import Direction, Scalar

# What a rule remembers about one tensor of the point. Every entry starts at zero.
Slots: TypeAlias = dict[str, Tensor]
Square: TypeAlias = Callable[[Tensor], Tensor]
SecondMoment: TypeAlias = Literal["point", "element"]


@dataclass(frozen=True)
class Rule(Configurable):
    """A recurrence that turns gradients into directions, knowing nothing of retractions."""

    manifold: Manifold
    _: KW_ONLY
    weight_decay: float = 0.0
    nonfinite: Literal["raise", "skip"] = "raise"

    #: The slots that hold tangent vectors, which the step transports.
    _vectors: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        self._set("manifold", as_manifold(self.manifold))
        self._set("weight_decay", number("weight_decay", self.weight_decay))
        choice("nonfinite", self.nonfinite, ("raise", "skip"))

    def _direction(
        self, g: Tensor, slots: Slots, count: Scalar, square: Square
    ) -> tuple[Direction, Slots]:
        """The direction and new slots for the gradient `g`, at step number `count` (from 1)."""
        raise NotImplementedError(f"{type(self).__name__} has no rule; use one such as Adam")

    @property
    def _moments(self) -> tuple[str, ...]:
        """The slots that hold averages of `square(g)`."""
        return ()

    @property
    def _per_element(self) -> bool:
        """Whether `square` keeps the coordinates apart on every manifold."""
        return False

    @property
    def _longest(self) -> float:
        """A bound on the length of a direction (of each coordinate, if they are kept apart)."""
        return math.inf

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _flag(self, name: str) -> None:
        choice(name, getattr(self, name), (False, True))
        self._set(name, bool(getattr(self, name)))
