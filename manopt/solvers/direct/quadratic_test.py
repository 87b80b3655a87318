"""The stopping rule of the methods that use no gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._objective import Sample
from ..problem import Problem
from ..result import Status
from ..stopping import State, Stopping, Verdict
from ._model import Model
from ._search import coincide, tolerance

# A model of points with more entries would not fit in memory, or in a lifetime.
MOST_ENTRIES = 2000


@dataclass
class _Record:
    first_cost: Tensor
    #: The points that the solver last started from, and whether they were its own result.
    anchor: Sample
    restarted: bool


@dataclass(frozen=True)
class QuadraticTest(Stopping):
    """A problem has converged when neither a quadratic model nor a restart finds a lower cost.

    A cloud of points can collapse short of a minimum, which its solver reports as `exhausted`. The
    model is then fitted to costs along conjugate directions, each as long as the cost's rounding
    requires, so that it does not depend on the variables' units or origins.
    """

    def start(self, problem: Problem, here: Sample) -> _Record:
        return _Record(here.cost, here, False)

    def judge(self, problem: Problem, state: State, running: Tensor) -> Verdict:
        record, here = state.record, state.here
        if (problem.progress.running & ~problem.progress.stalled).any():
            return Verdict(waiting=problem.progress.stalled)
        if here.x.shape[-1] > MOST_ENTRIES:
            return Verdict(running, Status.STALLED)
        scale = here.cost.abs().minimum(record.first_cost - here.cost)
        margin = 16 * problem.eps * here.cost.abs() + tolerance(problem) ** 2 * scale

        def improves(old: Sample, new: Sample) -> Tensor:
            return (old.cost - new.cost > margin) & ~coincide(problem, new.x, old.x, 10)

        model = Model(problem, here, running)
        model.refine(improves)
        ended = ~improves(record.anchor, model.best) & record.restarted
        blind = model.is_blind(record.first_cost)
        record.anchor, record.restarted = model.best, True
        status = torch.where(blind, Status.NO_DIGITS_LEFT, Status.CONVERGED)
        return Verdict(ended, status, better=model.best)
