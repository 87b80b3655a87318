"""Levenberg–Marquardt in its trust-region form, from products with J and Jᵀ alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from .._arrays import Array, on_host, some
from ..sample import Sample
from ..smooth.trust_regions import TrustRegions
from ..smooth.trust_regions import _State as Region
from ._fit import Fit

# The cost falls quickly while a step leaves less than this share of it.
_QUICK = 0.99


@dataclass
class _State(Region):
    #: The problems whose last step lowered the cost quickly.
    quick: Array


@dataclass(frozen=True)
class MatrixFree(TrustRegions):
    """JᵀJ is the model for as long as the cost falls quickly, and then the true Hessian is."""

    def start(self, problem: Any, here: Sample) -> _State:
        region, first = super().start(problem, here), problem.progress.iterations == 0
        return _State(here, region.radius, region.first, first)

    def step(self, problem: Any, state: Any, active: Tensor) -> _State:
        fit: Fit = problem
        here = state.here
        quick = some(state.quick & on_host(active))
        operator = fit.evaluate(here.x).gauss_newton() if quick else None
        new = self._step_with(operator or fit.hessian(here), fit, state, active)
        before, after = fit.read(here).cost, fit.read(new.here).cost
        fell = np.where(after != before, after < _QUICK * before, state.quick)
        return _State(new.here, new.radius, new.first, fell, exhausted=new.exhausted)
