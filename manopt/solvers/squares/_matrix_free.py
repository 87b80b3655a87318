"""Levenberg–Marquardt in its trust-region form, from products with J and Jᵀ alone."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..sample import Sample
from ..smooth.trust_regions import TrustRegions
from ..smooth.trust_regions import _State as Region
from ._fit import Fit

# The cost falls quickly while a step leaves less than this share of it.
_QUICK = 0.99


@dataclass
class _State(Region):
    #: The problems whose last step lowered the cost quickly.
    quick: Tensor


@dataclass(frozen=True)
class MatrixFree(TrustRegions):
    """JᵀJ is the model for as long as the cost falls quickly, and then the true Hessian is."""

    def start(self, problem: Any, here: Sample) -> _State:
        region, first = super().start(problem, here), problem.progress.iterations == 0
        return _State(here, region.radius, region.first, problem.column(first))

    def step(self, problem: Any, state: Any, active: Tensor) -> _State:
        fit: Fit = problem
        here = state.here
        operator = fit.evaluate(here.x).gauss_newton() if (state.quick & active).any() else None
        new = self._step_with(operator or fit.hessian(here), fit, state, active)
        quick = (new.here.cost < _QUICK * here.cost).where(new.here.cost != here.cost, state.quick)
        return _State(new.here, new.radius, new.first, quick, exhausted=new.exhausted)
