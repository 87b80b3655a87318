"""Learning-rate schedules: picklable callables from a step index, counted from 0, to a rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .manifolds._inputs import integer, number

__all__ = ["constant", "cosine", "exponential", "inverse_sqrt", "step", "warmup"]

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class constant:
    """`lr` at every step."""

    lr: float

    def __post_init__(self) -> None:
        number("lr", self.lr)

    def __call__(self, i: int) -> float:
        return self.lr


@dataclass(frozen=True)
class step:
    """`lr`, multiplied by `gamma` after every `step_size` steps."""

    lr: float
    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        number("lr", self.lr)
        integer("step_size", self.step_size, 1)
        number("gamma", self.gamma)

    def __call__(self, i: int) -> float:
        return self.lr * self.gamma ** (i // self.step_size)


@dataclass(frozen=True)
class exponential:
    """`lr * gamma**i`."""

    lr: float
    gamma: float

    def __post_init__(self) -> None:
        number("lr", self.lr)
        number("gamma", self.gamma)

    def __call__(self, i: int) -> float:
        return self.lr * self.gamma**i


@dataclass(frozen=True)
class cosine:
    """Half a cosine wave from `lr` at step 0 to `final_lr` at `num_steps`, where it stays."""

    lr: float
    num_steps: int
    final_lr: float = 0.0

    def __post_init__(self) -> None:
        number("lr", self.lr)
        integer("num_steps", self.num_steps, 1)
        number("final_lr", self.final_lr)

    def __call__(self, i: int) -> float:
        weight = (1 + math.cos(math.pi * min(i / self.num_steps, 1))) / 2
        return weight * self.lr + (1 - weight) * self.final_lr


@dataclass(frozen=True)
class inverse_sqrt:
    """`lr / sqrt(1 + i / timescale)`."""

    lr: float
    timescale: int = 1

    def __post_init__(self) -> None:
        number("lr", self.lr)
        integer("timescale", self.timescale, 1)

    def __call__(self, i: int) -> float:
        return self.lr / math.sqrt(1 + i / self.timescale)


@dataclass(frozen=True)
class warmup:
    """A linear rise over `num_steps` steps to the first rate of `schedule`, which then begins.

    `schedule` is a callable or a number. The rise starts above zero, so that no step is wasted.
    """

    schedule: Schedule | float
    num_steps: int

    def __post_init__(self) -> None:
        if not callable(self.schedule):
            number("schedule", self.schedule)
        integer("num_steps", self.num_steps, 0)

    def __call__(self, i: int) -> float:
        since = i - self.num_steps
        lr = self.schedule(max(since, 0)) if callable(self.schedule) else self.schedule
        return lr * (i + 1) / self.num_steps if since < 0 else lr
