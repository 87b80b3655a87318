"""The solver of problems with constraints."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, on_host, read, some
from ..newton._subspace import MOST_NUMBERS
from ..sample import Sample
from ..solver import Solver
from ..stopping import Polish, State, Verdict
from ._local import Active
from ._problem import Constrained
from ._quadratic import total
from ._rounds import Rounds
from ._sqp import SQP

# SQP takes problems of up to so many dimensions and constraints. Its time grows as their cube.
_MOST_DIM, _MOST_CONSTRAINTS = 100, 250
# The multiples of a Newton step that are tried.
_TRIALS = [4.0**-k for k in range(6)]


@dataclass
class _State(State):
    sqp: SQP | None = None
    rounds: Rounds | None = None


@dataclass(frozen=True)
class ConstrainedSolver(Solver):
    """The augmented Lagrangian around `inner`; with `newton`, SQP first if the problem is small.

    A problem on which SQP fails begins again with the other.
    """

    max_iterations: ClassVar[int] = 200

    inner: Solver
    newton: bool

    @property
    def name(self) -> str:
        return "SQP, else " * self.newton + f"augmented Lagrangian by {self.inner.name}"

    def start(self, problem: Any, here: Sample) -> _State:
        if not (self.newton and _suits_sqp(problem)):
            problem.by_rounds = np.ones_like(problem.by_rounds)
        return _State(here)

    def judge(self, problem: Any, state: Any, running: Tensor) -> Verdict:
        """The Lagrangian's gradient is small after any round, so the method says when to test."""
        going = problem.progress.running & ~problem.settled
        if not some(going):
            state.ready = problem.settled
            return self.stopping.judge(problem, state, running)
        # Every evaluation is one of the whole batch, so the two methods take turns.
        waiting = problem.settled | (problem.by_rounds & some(going & ~problem.by_rounds))
        if state.rounds is None:
            return Verdict(waiting=waiting)
        return Verdict(state.rounds.failed, state.rounds.status, waiting)

    def step(self, problem: Any, state: Any, active: Tensor) -> _State:
        going, here = on_host(active) & ~problem.settled, state.here
        if some(mask := going & ~problem.by_rounds):
            state.sqp = state.sqp or SQP(problem, here.x)
            here = state.sqp.advance(mask).where(mask, here)
            if some(again := mask & problem.by_rounds):
                zeros = torch.zeros_like(problem.multipliers)
                here = problem.move_to(problem.start, zeros, again).where(again, here)
                problem.report(again, False, False)
        elif some(going):
            state.rounds = state.rounds or Rounds(problem, self.inner, here.x)
            here = state.rounds.advance(here, going)
        return _State(here, state.sqp, state.rounds, exhausted=problem.settled)

    def polish(self, problem: Any, here: Sample, polish: Polish) -> tuple[Sample, Array]:
        """Inequalities that bar even a short step are held as active, for the next test."""
        outer: Constrained = problem
        local = outer.seen
        assert local is not None
        x, taken, barring = _search(outer, local, polish)
        outer.held = outer.held | barring
        if some(moved := taken > 0):
            fitted = np.nan_to_num(np.where(outer.equal | (local.fitted > 0), local.fitted, 0))
            here = outer.move_to(x, outer.column(fitted), moved).where(moved, here)
            # After a long step, the method must find the multipliers again.
            (extent,) = read(outer.extent(local.here.x, polish.step))
            outer.report(taken * extent > outer.eps ** (1 / 3), False, False)
        return here, np.where(barring.any(-1, keepdims=True), 1, taken)


def _search(problem: Constrained, local: Active, polish: Polish) -> tuple[Tensor, Array, Array]:
    """The points reached, the multiples of the step, and what bars those that could not move.

    A step must lower the Lagrangian, and break no inequality that is not active. One from a saddle
    may go either way, and must lower the cost too.
    """
    x = start = local.here.x
    level, y, values = read(local.here.cost, local.multipliers, local.values)
    # The step to feasibility changes the Lagrangian by less than it does the cost.
    slack = problem.host_noise(local.here) + total(abs(y * values))
    limits = values.clip(0) + problem.feasibility * abs(values)
    taken, barring, pending = np.zeros_like(level), np.zeros_like(local.active), polish.mask
    for t, sign in itertools.product(_TRIALS, (1, -1)):
        if not some(trying := pending & (polish.concave | (sign > 0))):
            continue
        there = local.retract(sign * t * polish.step.nan_to_num(0))
        new, ends, moved = read(*local.evaluate(there), (there != start).any(-1, keepdim=True))
        falls = (new <= level) & (new - level - total(y * (ends - values)) <= slack)
        crossed = ~local.active & (ends > limits)
        good = trying & (moved > 0) & np.where(polish.concave, falls, new <= level + slack)
        good &= ~crossed.any(-1, keepdims=True)
        x, taken = there.where(problem.column(good), x), np.where(good, t, taken)
        barring, pending = crossed if sign > 0 else barring, pending & ~good
    return x, taken, barring & pending


def _suits_sqp(problem: Constrained) -> bool:
    """Whether autograd has all derivatives, and their matrices are small."""
    functions, dim, count = (
        problem.objective.functions,
        problem.space.most_dim,
        problem.constraints.count,
    )
    by_autograd = (
        functions.automatic and functions.hessp is None and problem.second_order.by_formula
    )
    numbers = problem.count * (dim + count) ** 2 + dim * (functions.graph_size or 0)
    return (
        by_autograd and dim <= _MOST_DIM and count <= _MOST_CONSTRAINTS and numbers <= MOST_NUMBERS
    )
