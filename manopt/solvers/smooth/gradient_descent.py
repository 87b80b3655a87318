"""Steepest descent, with Armijo backtracking from a guessed step."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...manifolds._inputs import choice
from .._objective import Sample
from ..line_search import LineSearch
from ..problem import Problem
from ..solver import Solver
from ..stopping import State

# The short step of Barzilai and Borwein is taken while it is below this share of the long one.
_SHORT = 0.5


@dataclass
class _State(State):
    #: The multiple of the preconditioned gradient to try next.
    t: Tensor


@dataclass(frozen=True)
class SteepestDescent(Solver):
    """`guess` is "barzilai-borwein", or "armijo" for twice the last step."""

    guess: str = "barzilai-borwein"
    line_search: LineSearch = field(default=LineSearch(None), kw_only=True)

    def __post_init__(self) -> None:
        choice("step", self.guess, ("barzilai-borwein", "armijo"))

    def start(self, problem: Problem, here: Sample) -> _State:
        return _State(here, problem.column(1))

    def step(self, problem: Problem, state: _State, active: Tensor) -> _State:
        here = state.here
        d = -problem.precondition(here.x, here.grad)
        slope = problem.inner(here.x, here.grad, d)
        new, t = self.line_search(problem, here, d, slope, state.t, active)
        guess = 2 * t
        if self.guess == "barzilai-borwein":
            y = new.grad - problem.transport(here.x, new.x, here.grad)
            sy = t * problem.inner(new.x, problem.transport(here.x, new.x, d), y)
            long = -t * t * slope / sy
            short = sy / problem.inner(new.x, y, problem.precondition(new.x, y))
            # The short step damps the steep directions, after which the long one is safe to take.
            guess = torch.where(short < _SHORT * long, short, long).where(sy > 0, guess)
        return _State(new, guess.where(active, state.t))
