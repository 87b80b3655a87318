"""The augmented Lagrangian, as a problem for a smooth method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...manifolds.base import Point
from ...manifolds.product import flatten, unflatten
from .._arrays import Array
from .._objective import DIFFERENCES, Functions, Objective
from .._space import Space
from .._variables import Variables
from ..problem import Problem
from ..progress import Progress
from ..sample import Sample
from ._constraints import Constraints, backward
from ._expansion import Trace
from ._scales import Scales, measure

# Curvatures are measured again once the cost's scale has shrunk by this factor.
_SHRUNK = 100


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


class Reaches(Variables):
    """The sizes of variables that constraints, and not the cost's curvature, may hold in place."""

    def __init__(self, space: Space, bounded: bool) -> None:
        super().__init__(space, bounded)
        #: The size of the terms in the cost, which may cancel.
        self.terms = space.column(0)
        self._farthest = space.column(0)

    def magnitudes(self, x: Tensor) -> Tensor:
        """The sizes, without regard to the start."""
        if not self.any_flat:
            return self.sizes(x)
        own = self.along_lines(x, x)
        return own if self.all_flat else own.where(self.flat, self.sizes(x))

    def visit(self, x: Tensor) -> None:
        """An entry that starts and ends on a bound of zero shows its unit only on the way."""
        if self.any_flat:
            self._farthest, self._sized = self.way(x), None

    def note_zeros(self, x: Tensor, tol: float) -> None:
        """One that has never left zero by more than `tol` of the largest takes that one's size."""
        if self.any_flat:
            sizes = self.along_lines(x, x).maximum(self.way(x))
            most = sizes.amax(-1, keepdim=True)
            zero = (sizes <= tol * most) & (self.space.start == 0) & self.flat
            self._farthest, self._sized = most.where(zero, self._farthest), None

    def way(self, x: Tensor) -> Tensor:
        return super().way(x).maximum(self._farthest)

    def bound_sizes(self, x: Tensor, cost: Tensor, curvature: Tensor, mask: Tensor) -> None:
        super().bound_sizes(x, cost.abs().maximum(self.terms), curvature, mask)


class Lagrangian:
    """The user's functions, each with its part of the present `terms` added."""

    def __init__(self, base: Objective, constraints: Constraints, **given: Any) -> None:
        self.base, self.constraints, self.space = base, constraints, base.space
        self.variables = base.variables = Reaches(base.space, not base.functions.differenced)
        self.problem = Subproblem(self._objective(), **given)
        self.problem.gtol = 0.0  # So that the driver asks where a round `ends`.
        self.terms: Terms

    def use(self, multipliers: Tensor) -> None:
        """Be the plain Lagrangian."""
        self.terms = Terms(multipliers, torch.zeros_like(multipliers), ~self.problem.nowhere)

    def sample(self, x: Tensor, multipliers: Tensor) -> tuple[Sample, Tensor]:
        """The cost with the plain Lagrangian's gradient, and the values of the constraints."""
        if self.base.functions.automatic:
            trace = Trace(self.base, self.constraints, x)
            return trace.sample(multipliers), trace.values
        self.use(multipliers)
        return self.problem.sample(x)._replace(cost=self.base.cost(x)), self.constraints(x)

    def scales(self, x: Tensor, usual: Tensor) -> Scales:
        """A cost that is flat at `x` keeps its `usual` scale."""
        scales = measure(self.base, self.constraints, self.variables, x)
        if ((scales.cost < usual / _SHRUNK) & (scales.cost > 0)).any():
            self.problem.forget()
        return scales._replace(cost=scales.cost.where(scales.cost > 0, usual))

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
        image = self.base.rows("hessp(x, v)", functions.call(functions.hessp, point, vector))
        leaves, values = self.constraints.traced(x)
        with torch.enable_grad():
            pulls = backward([values], [self.terms.next_multipliers(values)], leaves, graph=True)
        added = self.space.join(backward(pulls, self.space.split(v), leaves))
        return self.space.point(image * self.terms.with_cost + added)

    def _objective(self) -> Objective:
        given = self.base.functions
        hessp: Callable[[Point, Point], Point] | None = given.hessp and self._hessp
        if given.automatic or given.differenced:
            functions = Functions(self._cost, DIFFERENCES if given.differenced else None, hessp)
        else:
            functions = Functions(self._cost_and_gradient, True, hessp)
        functions.graph_size = given.graph_size
        objective = Objective(functions, self.space)
        objective.variables = self.variables
        return objective


class Subproblem(Problem):
    """One problem for all rounds, so that what is known of the variables' curvatures lasts."""

    #: Where a round is to end early, and whether an earlier one has left the start.
    ends: Callable[[Sample], Array]
    has_moved: Array
    _calibrated = False

    def begin(self, first: Sample) -> Progress:
        """A stationary point that has been descended to needs no deep search for a saddle."""
        progress = super().begin(first)
        progress.iterations = progress.iterations + self.has_moved
        return progress

    def within_gtol(self, here: Sample) -> Array:
        return self.ends(here)

    def calibrate(self, first: Sample) -> None:
        if not self._calibrated:
            super().calibrate(first)
            # Rounds may all be too short for the test to measure the variables' units.
            if not self.variables.alone and self.scaling.given is None:
                self.equilibrate(first, self.column(self.progress.running))
        self._calibrated = True

    def forget(self) -> None:
        """For a cost that has another size. Curvatures are measured for all problems at once."""
        self._calibrated, self.second_order.curvature = False, self.ones
