"""The solver of problems with constraints."""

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
from ._problem import Constrained
from ._quadratic import top, total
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
        """The Lagrangian's gradient is small after any round, so only the method knows when to test."""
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
        """The step must lower the Lagrangian, and break no inequality that is not active.

        Those that bar even a short step are held as active, for the next test.
        """
        outer: Constrained = problem
        local, x, pending = outer.seen, here.x, polish.mask
        assert local is not None
        cost, y, values, extent = read(
            local.here.cost, local.multipliers, local.values, outer.extent(x, polish.step)
        )
        # The step to feasibility changes the Lagrangian by less than it does the cost.
        slack = np.where(polish.concave, 0, outer.host_noise(local.here) + total(abs(y * values)))
        taken, barring = np.zeros_like(cost), np.zeros_like(local.active)
        for t in _TRIALS:
            for sign in (1, -1) if some(pending & polish.concave) else (1,):
                trying = pending & (polish.concave | (sign > 0))
                there = local.retract(sign * t * polish.step.nan_to_num(0))
                new_cost, new_values, far = read(
                    *local.evaluate(there), (there != here.x).any(-1, True)
                )
                crossed = ~local.active & (
                    new_values > values.clip(0) + outer.feasibility * abs(values)
                )
                good = (
                    trying
                    & (far > 0)
                    & (new_cost <= cost + slack)
                    & ~crossed.any(-1, keepdims=True)
                )
                x, taken = there.where(outer.column(good), x), np.where(good, t, taken)
                barring, pending = np.where(trying & (sign > 0), crossed, barring), pending & ~good
                if not some(pending):
                    break
            if not some(pending):
                break
        moved, barring = taken > 0, barring & pending
        fitted = np.where(outer.equal | (local.fitted > 0), local.fitted, 0)
        outer.held = outer.held | barring
        if some(moved):
            here = outer.move_to(x, outer.column(np.nan_to_num(fitted)), moved).where(moved, here)
        # After a long step the method must bring the point back to the constraints.
        outer.report(moved & (taken * extent > outer.eps ** (1 / 3)), False, False)
        return here, np.where(top(barring) > 0, 1, taken)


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
