"""What a stopping rule sees, what it answers, and how rules combine."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ._arrays import Array, on_host
from .problem import Problem
from .result import Cause, Status, is_success
from .sample import Sample


@dataclass
class State:
    """Where a solver stands. Subclass it for whatever else the solver remembers."""

    here: Sample
    #: The problems for which the last iteration found no step. If the solver leaves it None, the
    #: driver marks those that stood still.
    exhausted: Any = field(default=None, kw_only=True)
    #: Flags on the host for the problems that are worth testing now, if the solver can tell better
    #: than the fall of the gradient does.
    ready: Array | None = field(default=None, kw_only=True)
    #: What the stopping rule remembers.
    record: Any = field(default=None, kw_only=True)


class Polish(NamedTuple):
    """Newton steps that a rule asks the driver to search along."""

    mask: Array
    step: Tensor
    #: The decrease that a step predicts, and whether that is by a negative curvature.
    gain: Array
    concave: Array
    #: Whether the step is more than noise explains.
    real: Array
    #: For the sample that a step has led to, a further step back to the floor of a curved valley.
    correction: Callable[[Sample], Tensor] | None = None


class Verdict(NamedTuple):
    """What is to become of the running problems.

    Flags are columns, as tensors or as arrays; None stands for all False.
    """

    #: The problems that have ended, and how: one status for all, or a column of them.
    ended: Any = None
    status: Status | Tensor | Array = Status.CONVERGED
    #: The problems that sit out the next step, until the others are ready to be judged too.
    waiting: Any = None
    #: Better points. Taking one counts as an iteration, and the solver starts afresh from them.
    better: Sample | None = None
    #: The distance of each that has ended to its minimiser. The driver estimates it where NaN.
    error: Tensor | Array | float = np.nan
    #: What the message is to say.
    cause: Cause | Array = Cause.NONE
    polish: Polish | None = None


class Stopping:
    """A stopping rule: options, and two functions.

    `a | b` ends a problem when either rule does. `a & b` ends it when both have seen it succeed,
    or one has seen it fail.
    """

    def start(self, problem: Problem, here: Sample) -> Any:
        """What to keep as `state.record`. It outlives a restart of the solver."""
        return None

    def judge(self, problem: Problem, state: State, running: Tensor) -> Verdict:
        """Called before each step, and again if a limit has ended some problems meanwhile."""
        raise NotImplementedError(f"{type(self).__name__} must define judge")

    def __or__(self, other: "Stopping") -> "Stopping":
        return _Pair(self, other, False) if isinstance(other, Stopping) else NotImplemented

    def __and__(self, other: "Stopping") -> "Stopping":
        return _Pair(self, other, True) if isinstance(other, Stopping) else NotImplemented


def flags(problem: Problem, given: Tensor | Array | None) -> Array:
    """A verdict's flags on the host."""
    if given is None:
        return np.zeros((problem.count, 1), np.bool_)
    if tuple(given.shape) != (problem.count, 1):
        raise ValueError(
            f"a verdict's flags must be columns of shape {(problem.count, 1)}, "
            f"got {tuple(given.shape)}"
        )
    array: Array = on_host(given)
    return array


@dataclass(frozen=True, repr=False)
class _Pair(Stopping):
    first: Stopping
    second: Stopping
    both: bool

    def __repr__(self) -> str:
        return f"({self.first!r} {'&' if self.both else '|'} {self.second!r})"

    def start(self, problem: Problem, here: Sample) -> list[list[Any]]:
        """Each rule's own record, and the problems that it has seen succeed."""
        rules = (self.first, self.second)
        return [[rule.start(problem, here), flags(problem, None)] for rule in rules]

    def judge(self, problem: Problem, state: State, running: Tensor) -> Verdict:
        verdicts, ends, wins = [], [], []
        for rule, memory in zip((self.first, self.second), state.record, strict=True):
            own = copy.copy(state)
            own.record, passed = memory
            verdict = rule.judge(problem, own, running)
            ended = flags(problem, verdict.ended)
            won = ended & is_success(on_host(verdict.status))
            memory[:] = own.record, passed | won
            verdicts.append(verdict)
            ends.append(ended)
            wins.append(won)
        (a, b), lost = verdicts, [ended & ~won for ended, won in zip(ends, wins, strict=True)]
        if self.both:
            ended = lost[0] | lost[1] | (state.record[0][1] & state.record[1][1])
            by_first = lost[0] | (wins[0] & ~lost[1])
        else:
            ended, by_first = ends[0] | ends[1], wins[0] | (ends[0] & ~wins[1])
        pairs = ((a.status, b.status), (a.error, b.error), (a.cause, b.cause))
        status, error, cause = (np.where(by_first, *map(on_host, pair)) for pair in pairs)
        waiting = flags(problem, a.waiting) | flags(problem, b.waiting)
        better = b.better if a.better is None else a.better
        return Verdict(ended, status, waiting, better, error, cause, a.polish or b.polish)
