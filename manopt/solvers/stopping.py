"""What a stopping rule sees, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ._objective import Sample
from .problem import Problem
from .result import Status


@dataclass
class State:
    """Where a solver stands. Subclass it for whatever else the solver remembers."""

    here: Sample
    #: The problems for which the last iteration found no step, if the solver can tell.
    exhausted: Tensor | None = field(default=None, kw_only=True)
    #: What the stopping rule remembers.
    record: Any = field(default=None, kw_only=True)


class Verdict(NamedTuple):
    """What is to become of the running problems. Flags are columns; None stands for all False."""

    #: The problems that have ended, and how: one status for all, or a column of them.
    ended: Tensor | None = None
    status: Status | Tensor = Status.CONVERGED
    #: The problems that sit out the next step, until the others are ready to be judged too.
    waiting: Tensor | None = None
    #: Better points. Taking one counts as an iteration, and the solver starts afresh from them.
    better: Sample | None = None


class Stopping:
    """A stopping rule: options, and two functions."""

    def start(self, problem: Problem, here: Sample) -> Any:
        """What to keep as `state.record`. It outlives a restart of the solver."""
        return None

    def judge(self, problem: Problem, state: State, running: Tensor) -> Verdict:
        """Called before each step, and again if a limit has ended some problems meanwhile."""
        raise NotImplementedError(f"{type(self).__name__} must define judge")
