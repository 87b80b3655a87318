"""A problem with constraints, which keeps their multipliers."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._objective import Objective, Sample
from ..problem import Problem
from ..result import Result, Status
from ._constraints import Constraints, largest
from ._lagrangian import Lagrangian, Subproblem, Terms
from ._scales import Scales, measure, rounding


class Constrained(Problem):
    """Its samples hold the cost, with the gradient of the Lagrangian."""

    def __init__(self, objective: Objective, constraints: Constraints, **given: Any) -> None:
        super().__init__(objective, **given)
        self.constraints, self.lagrangian = constraints, Lagrangian(objective, constraints)
        self.subproblem = Subproblem(self.lagrangian.objective(), **given)
        self.multipliers, self.values = self.lagrangian.terms.multipliers, constraints(self.start)
        if not objective.functions.differenced:
            constraints.require_autograd()

    def first(self, sample: Sample) -> Sample:
        finite = self.values.isfinite().all(-1, keepdim=True)
        return sample._replace(cost=sample.cost.where(finite, torch.nan))

    def calibrate(self, first: Sample) -> None:
        """Only the subproblem has a use for that."""

    def scales(self, x: Tensor, usual: Tensor) -> Scales:
        """A cost that is flat at `x` keeps its `usual` scale."""
        scales = measure(self.objective, self.constraints, self.subproblem.variables, x)
        if (shrunk := (scales.cost < usual / 100) & (scales.cost > 0)).any():
            self.subproblem.forget(shrunk)
        return scales._replace(cost=scales.cost.where(scales.cost > 0, usual))

    def rounding(self, x: Tensor, values: Tensor) -> Tensor:
        return rounding(self.constraints, self.flat_entries, x, values)

    def move_to(self, x: Tensor, multipliers: Tensor, mask: Tensor) -> Sample:
        """The sample at `x`. The problems in `mask` take it and these multipliers as theirs."""
        cost, values, every = self.cost(x), self.constraints(x), self.column(True)
        self.lagrangian.terms = Terms(multipliers, torch.zeros_like(multipliers), every)
        self.lagrangian.variables.visit(x)
        sample = self.subproblem.sample(x)._replace(cost=cost)
        self.multipliers = multipliers.where(mask, self.multipliers)
        self.values = values.where(mask, self.values)
        return sample

    def notes(self) -> Tensor:
        return torch.cat([self.values, self.multipliers], -1)

    def completed(self, result: Result, notes: Tensor) -> Result:
        values, multipliers = notes.tensor_split(2, -1)
        violation, slack = (
            largest(a).to(result.cost).view(result.cost.shape)
            for a in (
                self.constraints.excess(values),
                multipliers * values * ~self.constraints.equal,
            )
        )
        status = result.status
        if not self.space.most_dim:  # The points cannot move, so no round has judged them.
            codes = torch.as_tensor(status, device=violation.device)
            codes = codes.where(~(result.success & (violation > 100 * self.eps)), Status.INFEASIBLE)
            status = codes if codes.ndim else Status(int(codes))
        counts = self.subproblem.objective.functions.calls
        own = result.evaluations
        assert own is not None
        functions = self.objective.functions
        return dataclasses.replace(
            result,
            status=status,
            evaluations=own._replace(
                grad=own.grad + counts["grad"] * (functions.automatic or functions.differenced),
                hessp=counts["hessp"],
            ),
            multipliers=self.constraints.multipliers(multipliers),
            violation=violation,
            kkt_residual=result.grad_norm.maximum(violation).maximum(slack),
        )
