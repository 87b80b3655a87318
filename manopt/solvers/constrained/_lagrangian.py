"""The augmented Lagrangian, as a problem for a smooth method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._gradient import filled
from ...manifolds.base import Point
from ...manifolds.product import flatten, unflatten
from .._objective import DIFFERENCES, Functions, Objective, Sample
from .._space import Space
from .._variables import Variables
from ..problem import Problem
from ._constraints import Constraints


class Terms(NamedTuple):
    """Of f + Σ (λc + wc²/2), in which the c of an inequality counts only down to −λ/w."""

    multipliers: Tensor
    weights: Tensor
    #: The constraints that count whatever their sign.
    binding: Tensor
    with_cost: bool = True

    def _pushing(self, values: Tensor) -> Tensor:
        return self.binding | ~(self.multipliers + self.weights * values <= 0)

    def shortfall(self, values: Tensor) -> Tensor:
        """Zero where the constraints hold and no multiplier pushes on one that is slack."""
        return values.where(self._pushing(values), -self.multipliers / self.weights)

    def next_multipliers(self, values: Tensor) -> Tensor:
        """Those with which the plain Lagrangian has the same gradient."""
        return (self.multipliers + self.weights * values).where(self._pushing(values), 0)


class Travelled(Variables):
    """An entry that starts and ends on a bound of zero shows its unit only on the way."""

    def __init__(self, space: Space, bounded: bool) -> None:
        super().__init__(space, bounded)
        self._farthest = space.column(0)
        #: The size of the terms in the cost, which may cancel.
        self.terms = space.column(0)

    def visit(self, x: Tensor) -> None:
        self._farthest, self._sized = self.travel(x), None

    def bound_sizes(self, x: Tensor, cost: Tensor, curvature: Tensor, mask: Tensor) -> None:
        super().bound_sizes(x, cost.abs().maximum(self.terms), curvature, mask)

    def unbound(self, mask: Tensor) -> None:
        """Drop what the curvatures of another cost have said of the sizes."""
        self._most, self.least = self._most.where(~mask, torch.inf), self.least.where(~mask, 0)
        self._sized = None

    def travel(self, x: Tensor) -> Tensor:
        return super().travel(x).maximum(self._farthest)


class Lagrangian:
    """The user's functions, each with its part of the present `terms` added."""

    def __init__(self, base: Objective, constraints: Constraints) -> None:
        self.base, self.constraints, self.space = base, constraints, base.space
        zeros = base.space.column(0) * constraints.equal
        self.terms = Terms(zeros, zeros + 1, constraints.equal)
        self.variables = Travelled(base.space, bounded=not base.functions.differenced)

    def _plus_penalty(self, value: Tensor, values: Tensor) -> Tensor:
        terms, c = self.terms, self.terms.shortfall(values)
        total = (c * (terms.multipliers + terms.weights * c / 2)).sum(-1).view(self.space.batch)
        return total + value.to(total) if terms.with_cost else total

    def _cost(self, x: Point) -> Tensor:
        manifold, parts = self.space.manifold, flatten(self.space.manifold, x, "x")
        values = self.constraints.of(lambda: unflatten(manifold, [a.clone() for a in parts]))
        return self._plus_penalty(self.base.functions.value(x), values)

    def _rows(self, x: Point) -> Tensor:
        return self.space.join(flatten(self.space.manifold, x, "x"))

    def _cost_and_gradient(self, point: Point) -> tuple[Tensor, Point]:
        """From the user's own gradient. It has a graph if the point has."""
        x, graph = self._rows(point), torch.is_grad_enabled()
        value, given = self.base.functions.evaluate(self.space.point(x))
        leaves, values = self.constraints.traced(x)
        pull = self.constraints.pull(leaves, values, self.terms.next_multipliers(values), graph)
        egrad = self.base.given_gradient(x, given) * self.terms.with_cost + pull
        return self._plus_penalty(value, values), self.space.point(egrad)

    def _hessp(self, point: Point, vector: Point) -> Point:
        functions, x, v = self.base.functions, self._rows(point).clone(), self._rows(vector).clone()
        assert functions.hessp is not None
        functions.calls["hessp"] += 1
        image = self.base.rows("hessp(x, v)", functions.hessp(point, vector))
        leaves, values = self.constraints.traced(x)
        with torch.enable_grad():
            pull = self.constraints.pull(leaves, values, self.terms.next_multipliers(values), True)
        grads: Any = [None] * len(leaves)
        if pull.requires_grad:
            grads = torch.autograd.grad(pull, leaves, v, allow_unused=True)
        return self.space.point(
            image * self.terms.with_cost + self.space.join(filled(grads, leaves))
        )

    def objective(self) -> Objective:
        given = self.base.functions
        hessp: Callable[[Point, Point], Point] | None = given.hessp and self._hessp
        if given.automatic or given.differenced:
            functions = Functions(self._cost, DIFFERENCES if given.differenced else None, hessp)
        else:
            functions = Functions(self._cost_and_gradient, True, hessp)
        objective = Objective(functions, self.space)
        objective.variables = self.variables
        return objective


class Subproblem(Problem):
    """One problem for all rounds, so that what is known of the variables' curvatures lasts."""

    _calibrated = False

    def calibrate(self, first: Sample) -> None:
        if not self._calibrated:
            super().calibrate(first)
        self._calibrated = True

    def fell(self, decrease: Tensor) -> None:
        self._decrease = self._decrease + decrease.nan_to_num(0, 0, 0).clamp_min(0)

    def forget(self, mask: Tensor) -> None:
        """For a cost that has another size in `mask`. Curvatures are measured for all at once."""
        self._calibrated, self._decrease = False, self._decrease.where(~mask, 0)
        self.second_order.curvature = self.column(1)
