"""The base class of every method of `minimize`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from ._objective import Sample
from .newton_test import NewtonTest
from .problem import Problem
from .stopping import State, Stopping, Verdict


@dataclass(frozen=True)
class Solver:
    """Frozen options, with a state that the solver starts, steps and judges.

    A subclass must give `step`. Pass an instance to `minimize` as its `method`.
    """

    #: Whether the first sample has a gradient.
    uses_gradient: ClassVar[bool] = True
    #: Whether the cost must be differentiable, so that a start with no gradient is a failure.
    smooth: ClassVar[bool] = True
    #: The default of `minimize`.
    max_iterations: ClassVar[int] = 10_000

    stopping: Stopping = field(default=NewtonTest(), kw_only=True)

    def start(self, problem: Problem, here: Sample) -> State:
        """The state at the start, and after a verdict that has found better points."""
        return State(here)

    def step(self, problem: Problem, state: Any, active: Tensor) -> State:
        """The state after one iteration, which may be the same object.

        Whatever it does to the points of problems that are not `active` is undone.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step")

    def judge(self, problem: Problem, state: Any, running: Tensor) -> Verdict:
        """Which of the running problems have ended; by default, what `stopping` says."""
        return self.stopping.judge(problem, state, running)
