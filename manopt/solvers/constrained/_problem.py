"""A problem with constraints, which keeps their multipliers."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, every, read, some
from .._objective import Objective
from ..newton._estimate import is_dense
from ..problem import Problem
from ..result import Result, Status
from ..sample import Sample
from ._constraints import Constraints, largest
from ._expansion import Expansion, Trace
from ._lagrangian import Lagrangian, Reaches
from ._local import Active, Iterate, LargeActive, SmallActive

#: In its own units, a constraint must hold to this multiple of `tol`.
OWN_UNITS = 100
# No constraint is asked to hold to fewer roundings of its variables than this.
_FINEST = 16


class Constrained(Problem):
    """Its samples hold the cost, with the gradient of the Lagrangian."""

    variables: Reaches

    def __init__(self, objective: Objective, constraints: Constraints, **given: Any) -> None:
        self.lagrangian = Lagrangian(objective, constraints, **given)
        super().__init__(objective, **given)
        self.constraints, self.second_order = constraints, self.lagrangian.problem.second_order
        self.values = constraints.at(self.start)
        self.multipliers, self.equal = (
            torch.zeros_like(self.values),
            constraints.equal.cpu().numpy(),
        )
        if not objective.functions.differenced:
            constraints.require_autograd()
        #: Whether the constraints hold; whether the method can do no more, so that the problem is
        #: to be tested; and whether SQP has left it to the augmented Lagrangian.
        self.met = self.settled = self.by_rounds = np.zeros((self.count, 1), np.bool_)
        #: The inequalities without a multiplier that count as active, since they bar a way down.
        self.held: Array = np.zeros(self.values.shape, np.bool_)
        #: What the test saw last.
        self.seen: Active | None = None
        self._model: Expansion | None = None

    @property
    def feasibility(self) -> float:
        """The share of its variables' range to which a constraint must hold."""
        return max(self.tolerance or self.default_tol, _FINEST * self.eps)

    def allowed(self, scales: Array, rounding: Array) -> Array:
        """What constraints may miss by, if a long step changes them by `scales`."""
        most: Array = np.maximum(self.feasibility * np.minimum(scales, OWN_UNITS), rounding)
        return most

    def first(self, sample: Sample) -> Sample:
        finite = self.values.isfinite().all(-1, keepdim=True)
        return sample._replace(cost=sample.cost.where(finite, torch.nan))

    def calibrate(self, first: Sample) -> None:
        """Only the subproblem has a use for that."""

    def within_gtol(self, here: Sample) -> Array:
        flags: Array = self.met & super().within_gtol(here)
        return flags

    def basis(self, x: Tensor) -> Tensor:
        return self._axes if self.space.euclidean else super().basis(x)

    @functools.cached_property
    def _axes(self) -> Tensor:
        return super().basis(self.start)

    def trace(self, x: Tensor) -> Trace:
        return Trace(self.objective, self.constraints, x)

    def move_to(self, x: Tensor, multipliers: Tensor, mask: Array) -> Sample:
        """The sample at `x`. The problems in `mask` take it and these multipliers as theirs."""
        sample, values = self.lagrangian.sample(x, multipliers)
        self.take(x, multipliers, values, mask)
        return sample

    def take(
        self,
        x: Tensor,
        multipliers: Tensor,
        values: Tensor,
        mask: Array,
        model: Expansion | None = None,
    ) -> None:
        if not every(mask):
            flags = self.column(mask)
            multipliers, values = (
                multipliers.where(flags, self.multipliers),
                values.where(flags, self.values),
            )
        self.multipliers, self.values, self._model = multipliers, values, model
        self.held = self.held & ~mask
        self.variables.visit(x)

    def report(self, mask: Array, met: Array | bool, settled: Array | bool) -> None:
        self.met, self.settled = (
            np.where(mask, met, self.met),
            np.where(mask, settled, self.settled),
        )

    def local(self, here: Sample, mask: Array) -> Active:
        """An inequality whose multiplier comes out negative or nil is released."""
        iterate = Iterate(here, self.multipliers, self.values, self._model)
        y, values = read(self.multipliers, self.values)
        active = (self.equal | (y > 0) | (values > 0) | self.held) & mask
        small = self._model is not None or is_dense(self, self.space.most_dim, mask)
        self.variables.note_zeros(here.x, max(self.default_tol, OWN_UNITS * self.eps))
        while True:
            local = (SmallActive if small else LargeActive)(self.lagrangian, iterate, active, mask)
            negative = local.shares < -np.where(self.held, self.eps**0.5, self.feasibility)
            nil = self.met & ~self.held & ~(local.shares > self.feasibility)
            if self._model is not None:  # A tiny feasible set may be missed by less than `tol`.
                nil &= values <= self._model.rounding / self.eps**0.5
            released = active & ~self.equal & (negative | nil)
            # Where the cost has no slope, a multiplier is all error, and so is its curvature.
            wrong = (released & negative) | (abs(local.fitted) <= self.eps**0.5 * abs(y))
            if not some(released | (wrong := wrong & mask & (y != 0))):
                self.seen = local
                return local
            if some(wrong):
                multipliers = self.column(y := y * ~wrong)
                sample = self.lagrangian.sample(here.x, multipliers)[0]
                iterate = Iterate(sample, multipliers, self.values, None)
            active = active & ~released

    def notes(self) -> Tensor:
        return torch.cat([self.values, self.multipliers], -1)

    def completed(self, result: Result, notes: Tensor) -> Result:
        values, multipliers = notes.tensor_split(2, -1)
        slack = (multipliers * values).where(multipliers > 0, 0) * ~self.constraints.equal
        violation, slack = (
            largest(a).to(result.cost).view(result.cost.shape)
            for a in (self.constraints.excess(values), slack)
        )
        status = result.status
        if not self.space.most_dim:  # The points cannot move, so no method has judged them.
            codes = torch.as_tensor(status, device=violation.device)
            broken = result.success & (violation > OWN_UNITS * self.eps)
            codes = codes.where(~broken, Status.INFEASIBLE)
            status = codes if codes.ndim else Status(int(codes))
        counts, functions = self.second_order.objective.functions.calls, self.objective.functions
        own = result.evaluations
        assert own is not None
        return dataclasses.replace(
            result,
            status=status,
            evaluations=own._replace(
                grad=own.grad + counts["grad"] * (functions.automatic or functions.differenced),
                hessp=counts["hessp"] + own.hessp * (functions.hessp is None),
            ),
            multipliers=self.constraints.multipliers(multipliers),
            violation=violation,
            kkt_residual=result.grad_norm.maximum(violation).maximum(slack),
        )
