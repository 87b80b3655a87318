"""The accelerated proximal gradient method on a manifold.

After Chen, Ma, So and Zhang (2020) and Huang and Wei (2022), with the restarts of O'Donoghue and
Candès (2015).
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, every, on_host, some
from .._space import widened
from ..newton_test import NewtonTest
from ..sample import Sample
from ..solver import Solver
from ..stopping import Polish, State, Stopping, Verdict, flags
from ._edges import leave_edges
from ._newton import Schedule, search
from ._penalised import Penalised

# The step lengths that one iteration may try.
_TRIALS = 40
# The step length doubles until it has once been too long, and then grows by this factor.
_GROWTH = 1.05
# After an overshoot it shrinks to this share of what was safe, within these bounds.
_SAFETY, _SHRINKAGE = 0.9, (0.1, 0.7)


@dataclass
class _State(State):
    previous: Sample
    #: The steps since the momentum was last dropped.
    age: Array
    schedule: Schedule


@dataclass(frozen=True)
class ProximalGradient(Solver):
    """For a smooth cost with a `penalty=`.

    A step extrapolates as Nesterov's does, and minimises the cost's linear model plus the penalty
    over the tangent plane there. It returns to the manifold through the prox, so every iterate has
    exact zeros. The step length follows the curvature that the steps meet. Once the zeros have
    settled, Newton steps in the other entries finish the solve.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An old pickle names a stopping rule that is gone."""
        rule = state["stopping"]
        vars(self).update(state, stopping=rule if isinstance(rule, Stopping) else NewtonTest())

    def start(self, problem: Any, here: Sample) -> _State:
        return _State(here, here, np.zeros((problem.count, 1)), Schedule(problem, here))

    def step(self, problem: Any, state: Any, active: Tensor) -> _State:
        mask = on_host(active)
        if every(state.schedule.due | ~mask):
            new, moved = state.schedule.newton(state.here, mask)
            previous, age = new.where(moved, state.previous), state.age * ~moved
            state = replace(state, here=new, previous=previous, age=age, exhausted=mask & False)
            mask = mask & ~moved
        if some(mask):
            support, state = problem.support, _accelerated_step(problem, state, mask)
            state.schedule.stepped(mask, problem.support == support)
        result: _State = state
        return result

    def judge(self, problem: Any, state: Any, running: Tensor) -> Verdict:
        problem.face = None
        verdict, going = super().judge(problem, state, running), problem.progress.running
        if verdict.ended is not None:
            ended = flags(problem, verdict.ended) & going
            if problem.face and some(ended):
                better, left = leave_edges(problem, problem.face, state.here, ended)
                if problem.face.offset is None:
                    norm = problem.read(problem.face.here).norm
                    problem.stationarity = np.where(ended & ~left, norm, problem.stationarity)
                if some(left):
                    return verdict._replace(ended=ended & ~left, better=better, polish=None)
            going = going & ~ended
        # The problems of a batch take their Newton steps together.
        if verdict.polish is None and some(going & state.schedule.due):
            waiting = flags(problem, verdict.waiting) | state.schedule.due
            return verdict._replace(waiting=waiting) if some(going & ~waiting) else verdict
        return verdict

    def polish(self, problem: Any, here: Sample, polish: Polish) -> tuple[Sample, Array]:
        return search(problem, here, polish)


def _accelerated_step(problem: Penalised, state: _State, mask: Array) -> _State:
    here, age = state.here, state.age
    before, new, searching, ceiling = problem.read(here), here, mask, problem.ceiling(here)
    x, egrad = _extrapolate(problem, here, state.previous, age * mask)
    guessed = mask & (age > 0)
    for _ in range(_TRIALS):
        trial = problem.advance(x, egrad, searching)
        low, safe = trial.cost <= ceiling, trial.overshoot <= 1
        new = problem.take(trial, new, searching & low & safe)
        if not some(searching := searching & ~(low & safe)):
            break
        # The momentum is blamed for a rise before the step length is.
        dropped = searching & ~low & (age > 0)
        shorter = searching & ~(dropped & safe)
        factor = np.where(trial.overshoot > 1, (_SAFETY / trial.overshoot).clip(*_SHRINKAGE), 0.5)
        problem.t, problem.bracketed = (
            np.where(shorter, problem.t * factor, problem.t),
            problem.bracketed | shorter,
        )
        if some(guessed & searching & ~dropped):
            egrad, guessed = problem.sample(x).egrad, guessed & False
        if some(dropped):
            back, age = problem.column(dropped), age * ~dropped
            x, egrad = here.x.where(back, x), here.egrad.where(back, egrad)
    now = problem.read(new)
    moved = mask & ~now.same(before)
    problem.firm = np.where(now.cost < problem.floor(here), problem.t, problem.firm)
    problem.t = problem.t * np.where(moved, np.where(problem.bracketed, _GROWTH, 2), 1)
    uphill = problem.measure(new, problem.inner(new.x, new.grad, widened(new.x) - here.x))[0] > 0
    age = np.where(mask, (age + 1) * (moved & ~uphill), state.age)
    return _State(
        new, here.where(mask, state.previous), age, state.schedule, exhausted=mask & ~moved
    )


def _extrapolate(
    problem: Penalised, here: Sample, previous: Sample, age: Array
) -> tuple[Tensor, Tensor]:
    """Nesterov's point, and a guess at the gradient there that is exact for a quadratic cost."""
    if not some(age > 0):
        return here.x, here.egrad
    share = problem.column(-age / (age + 3))
    back = problem.to_tangent(here.x, widened(previous.x) - here.x)
    return problem.retract(here.x, share * back), torch.lerp(here.egrad, previous.egrad, share)
