"""Learning-rate schedules: picklable callables from a step index, counted from 0, to a rate.

A rate or `gamma` may be a tensor of one number, which differentiable steps can then learn.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .manifolds._host import can_look
from .manifolds._inputs import integer, number
from .manifolds._motion import Scalar

__all__ = ["constant", "cosine", "exponential", "inverse_sqrt", "step", "warmup"]

Schedule = Callable[[int], Scalar]


def _check(name: str, value: Scalar) -> None:
    if not isinstance(value, Tensor):
        number(name, value)
    elif value.numel() != 1:
        raise ValueError(f"{name} must be one number, got a tensor of shape {tuple(value.shape)}")
    elif can_look(value):
        number(name, value.item())


@dataclass(frozen=True)
class constant:
    """`lr` at every step."""

    lr: Scalar

    def __post_init__(self) -> None:
        _check("lr", self.lr)

    def __call__(self, i: int) -> Scalar:
        return self.lr


@dataclass(frozen=True)
class step:
    """`lr`, multiplied by `gamma` after every `step_size` steps."""

    lr: Scalar
    step_size: int
    gamma: Scalar = 0.1

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        integer("step_size", self.step_size, 1)
        _check("gamma", self.gamma)

    def __call__(self, i: int) -> Scalar:
        return self.lr * self.gamma ** (i // self.step_size)


@dataclass(frozen=True)
class exponential:
    """`lr * gamma**i`."""

    lr: Scalar
    gamma: Scalar

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        _check("gamma", self.gamma)

    def __call__(self, i: int) -> Scalar:
        return self.lr * self.gamma**i


@dataclass(frozen=True)
class cosine:
    """Half a cosine wave from `lr` at step 0 to `final_lr` at `num_steps`, where it stays."""

    lr: Scalar
    num_steps: int
    final_lr: Scalar = 0.0

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        integer("num_steps", self.num_steps, 1)
        _check("final_lr", self.final_lr)

    def __call__(self, i: int) -> Scalar:
        weight = (1 + math.cos(math.pi * min(i / self.num_steps, 1))) / 2
        return weight * self.lr + (1 - weight) * self.final_lr


@dataclass(frozen=True)
class inverse_sqrt:
    """`lr / sqrt(1 + i / timescale)`."""

    lr: Scalar
    timescale: int = 1

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        integer("timescale", self.timescale, 1)

    def __call__(self, i: int) -> Scalar:
        return self.lr / math.sqrt(1 + i / self.timescale)


@dataclass(frozen=True)
class warmup:
    """A linear rise over `num_steps` steps to the first rate of `schedule`, which then begins.

    `schedule` is a callable or a number. The rise starts above zero, so that no step is wasted.
    """

    schedule: Schedule | Scalar
    num_steps: int

    def __post_init__(self) -> None:
        if not callable(self.schedule):
            _check("schedule", self.schedule)
        integer("num_steps", self.num_steps, 0)

    def __call__(self, i: int) -> Scalar:
        since = i - self.num_steps
        lr = self.schedule(max(since, 0)) if callable(self.schedule) else self.schedule
        return lr * (i + 1) / self.num_steps if since < 0 else lr
