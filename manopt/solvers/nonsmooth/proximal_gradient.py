"""The accelerated proximal gradient method on a manifold.

After Chen, Ma, So and Zhang (2020) and Huang and Wei (2022), with the restarts of O'Donoghue and
Candès (2015).
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._objective import Sample
from ..solver import Solver
from ..stopping import State, Stopping
from ._penalised import Penalised
from .proximal_test import ProximalTest

_TRIALS = 40
# The step length doubles until it has once been too long, and then grows by this factor.
_GROWTH = 1.05


@dataclass
class _State(State):
    previous: Tensor
    #: The steps since the momentum was last dropped.
    age: Tensor


@dataclass(frozen=True)
class ProximalGradient(Solver):
    """For a smooth cost with a `penalty=`.

    A step extrapolates as Nesterov's does, and minimises the cost's linear model plus the penalty
    over the tangent plane there. It returns to the manifold through the prox, so every iterate has
    exact zeros. The step length follows the curvature that the steps meet.
    """

    stopping: Stopping = field(default=ProximalTest(), kw_only=True)

    def start(self, problem: Any, here: Sample) -> _State:
        return _State(here, here.x, problem.column(0))

    def step(self, problem: Any, state: Any, active: Tensor) -> _State:
        own: Penalised = problem
        here, age, searching = state.here, state.age, active
        base, new, ceiling = _extrapolate(own, state, active), here, own.ceiling(here)
        start = base.x
        own.t = own.t.minimum(own.longest(here.x))
        for _ in range(_TRIALS):
            trial = own.advance(base, searching)
            low, safe = trial.sample.cost <= ceiling, trial.overshoot <= 1
            new, start = (
                own.take(trial, new, searching & low & safe),
                base.x.where(searching, start),
            )
            if not (searching := searching & ~(low & safe)).any():
                break
            # The momentum is blamed for a rise before the step length is.
            dropped = searching & ~low & (age > 0)
            base, age = here.where(dropped, base), age.where(~dropped, 0)
            shorter = searching & ~(dropped & safe)
            factor = (0.9 / trial.overshoot).clamp(0.1, 0.7).where(trial.overshoot > 1, 0.5)
            own.t, own.bracketed = own.t * factor.where(shorter, 1), own.bracketed | shorter
        moved = active & (new.x != here.x).any(-1, keepdim=True)
        own.t = own.t * torch.where(own.bracketed, _GROWTH, 2).where(moved, 1)
        x = new.x.to(new.grad)
        uphill = own.inner(new.x, start - x, own.stiffness * (x - here.x)) > 0
        age = ((age + 1) * (moved & ~uphill)).where(active, state.age)
        return _State(new, here.x.where(active, state.previous), age, exhausted=active & ~moved)


def _extrapolate(problem: Penalised, state: _State, active: Tensor) -> Sample:
    here, moving = state.here, active & (state.age > 0)
    if not moving.any():
        return here
    back = problem.to_tangent(here.x, state.previous.to(here.grad) - here.x)
    ahead = problem.retract(here.x, (-state.age / (state.age + 3) * back).where(moving, 0))
    sample = problem.sample(ahead)
    return sample.where(moving & sample.cost.isfinite(), here)
