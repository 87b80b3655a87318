"""How a descent has been going lately: for a batch in arrays, for one problem in plain numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ._space import choose

# The iterations without progress after which rounding is suspected.
_SUSPICION = 5
# The iterations with a small gradient that must find no lower cost. One would miss a valley that is
# much flatter than its walls, along which the gradient says little.
_CALM = 3
# How many times its estimate the rounding of a cost may be.
_MARGIN = 8


@dataclass
class Progress:
    cost: Any
    norm: Any
    best_cost: Any
    best_norm: Any
    #: What rounding the point and the cost should do to the cost, and what it was seen to add.
    rounding: Any
    measured_noise: Any
    #: The gradient's norm that is within tolerance, and the fall in cost that may lie beyond it.
    tolerated: Any
    leeway: Any
    #: Counts of the last iterations: within tolerance; without progress; and of those, failed.
    calm: Any
    idle: Any
    failures: Any
    failed: Any
    steps: int = 0

    def single(self) -> "Progress":
        return Progress(**{name: np.asarray(a).item() for name, a in vars(self).items()})

    def batched(self) -> "Progress":
        arrays: dict[str, Any] = {name: np.array([a]) for name, a in vars(self).items()}
        return Progress(**{**arrays, "steps": self.steps})

    @property
    def noise(self) -> Any:
        """The change of cost that rounding can explain."""
        return _MARGIN * self.rounding + self.measured_noise

    def note(self, cost: Any, norm: Any, rounding: Any, failed: Any) -> None:
        fall, self.steps = self.cost - cost, self.steps + 1
        self.cost, self.norm, self.rounding, self.failed = cost, norm, rounding, failed
        noise = self.noise
        self.calm = (self.calm + 1) * ((norm <= self.tolerated) & (fall <= noise + self.leeway))
        lower = cost < self.best_cost - noise
        gained = lower | (norm < 0.9 * self.best_norm)
        self.best_cost = choose(lower, cost, self.best_cost)
        self.best_norm = choose(gained, norm, self.best_norm)
        self.idle = choose(gained, 0, self.idle + 1)
        self.failures = choose(gained, 0, self.failures) + failed

    def doubtful(self) -> Any:
        """Whether it is time to ask if rounding is what holds the descent up."""
        return self.failed | (self.idle % _SUSPICION == _SUSPICION - 1)

    def settled(self) -> Any:
        return (self.norm <= self.tolerated) & ((self.calm >= _CALM) | (self.norm == 0))
