"""A sum of squares as a `Problem`, which also has linear models."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...manifolds import Euclidean, Manifold, SpecialEuclidean
from ...manifolds._linalg.products import length, matmul
from ...manifolds.base import Point
from ...manifolds.product import flatten
from .._hessian import Operator
from .._objective import Functions, Objective, Sample
from .._space import Space
from ..problem import Problem
from ._chart import Chart, Part
from ._dense import Dense
from ._evaluation import Evaluation, by_columns, by_residuals
from ._model import Model
from ._selection import Layout, is_bounded, spread
from ._sparse import Algebra, Sparse
from ._terms import Term


class Fit(Problem):
    def __init__(
        self,
        space: Space,
        terms: list[Term],
        layout: Layout,
        parts: list[Part],
        fixed: list[Tensor],
        held: list[Tensor],
    ) -> None:
        """The variables that are `held` are those that the user has `fixed`, or put in no term."""
        super().__init__(Objective(Functions(functools.partial(_cost, terms)), space))
        self.terms, self.layout, self.parts, self.fixed = terms, layout, parts, fixed
        #: Rows that say which coordinates, and which entries, may move.
        self.free = ~spread(held, [part.dim for part in parts])
        self.free_entries = ~spread(held, [part.entries for part in parts])
        self.matrix_free = False
        #: That of a sparse Jacobian; None for a dense one.
        self.algebra: Algebra | None = None
        #: For each term, whether its Jacobian is taken by columns.
        self.forward = [False] * len(terms)
        #: The most that the length of each column has been.
        self.longest = space.column(0)
        self._latest: tuple[Sample, Model] | None = None
        self._calibrated = False

    @functools.cached_property
    def flat(self) -> Problem:
        """The coordinates as a space of their own, for `truncated_cg`."""
        size = self.free.shape[-1]
        space = Space(Euclidean(size), [self.column(0).expand(-1, size)], (self.count,))
        return Problem(Objective(Functions(torch.sum), space), deadline=self.deadline)

    @functools.cached_property
    def underflow(self) -> float:
        """The ‖r‖² below which digits are lost. Only a loss takes squares in single precision."""
        tiny = torch.finfo(torch.float32 if self.eps > 1e-10 else torch.float64).tiny / self.eps**2
        squared = self.eps < 1e-10 or any(term.loss is not None for term in self.terms)
        return tiny if squared else tiny**2

    def residuals(self, tensors: list[Tensor]) -> list[Tensor]:
        return [term(term.gather(tensors)) for term in self.terms]

    def first_sample(self) -> Sample:
        evaluation = self.evaluate(self.start)
        for traced in evaluation.traced:
            traced.require_independent_rows()
            traced.require_range()
        if self.matrix_free:
            return evaluation.sample([traced.pulls(False) for traced in evaluation.traced])
        return self.linearise(evaluation)[0]

    def evaluate(self, x: Tensor) -> Evaluation:
        return Evaluation(self.terms, self.space, x, self.objective.functions.calls)

    def linearise(self, evaluation: Evaluation) -> tuple[Sample, Model]:
        chart, blocks, pulls = Chart(self.space, self.parts, evaluation.x), [], []
        for i, traced in enumerate(evaluation.traced):
            pulls.append(traced.pulls(self.forward[i]))
            columns = by_columns(traced, chart, pulls[-1]) if self.forward[i] else None
            self.forward[i] = bool(columns)
            blocks.append(columns or by_residuals(traced, chart))
        roots = [traced.roots for traced in evaluation.traced]
        residuals, sample = evaluation.residuals(roots), evaluation.sample(pulls)
        if self.algebra is None:
            columns = blocks[0] if isinstance(blocks[0], list) else [*blocks[0].unbind(1)]
            model: Model = Dense(chart, columns, residuals[0], self.free)
        else:
            stacked = [torch.stack(a, 1) if isinstance(a, list) else a for a in blocks]
            model = Sparse(chart, stacked, residuals, self.free, self.algebra)
        model.roots, model.count = roots, evaluation.count
        if not self._agree(sample, model):
            for traced in evaluation.traced:
                traced.require_independent_rows()
            if any(self.forward):  # A custom function's second derivative is silently wrong.
                self.forward = [False] * len(self.terms)
                return self.linearise(evaluation)
        self._latest = sample, model
        return self._latest

    def _agree(self, sample: Sample, model: Model) -> bool:
        """Whether Jᵀr is autograd's gradient, which it is not if rows are mixed."""
        slopes = model.chart.slopes(sample.egrad)
        allowed = self.eps**0.5 * model.norms * model.square.sqrt()
        allowed = allowed + 100 * self.eps * length(sample.egrad, 1, keepdim=True)
        wrong = ~((model.gradient - slopes).abs() <= allowed) & self.free
        return not (wrong.any() and (wrong & slopes.isfinite()).any())

    def linearised(self, x: Tensor) -> tuple[Sample, Model]:
        """The same, but at no cost if it is the latest."""
        if self._latest is not None and self._latest[0].x.equal(x):
            return self._latest
        return self.linearise(self.evaluate(x))

    def advance(self, x: Tensor, v: Tensor) -> Tensor:
        """`retract`, but along the paths that keep residuals closest to linear."""
        space = self.space
        paths = [_path(leaf) for leaf in space.leaves]
        if not any(paths):
            return self.retract(x, v)
        points = space.split(x if all(paths) else self.retract(x, v))
        columns = zip(space.leaves, paths, space.split(x), space.split(v), strict=True)
        for i, (leaf, path, a, own) in enumerate(columns):
            if path:
                points[i] = path(leaf, a, own.to(a))
        return space.join(points)

    def inverse_at(self, x: Tensor) -> Operator:
        """About the inverse of JᵀJ, as a function of tangent vectors."""
        model = self.linearised(x)[1]
        squares = model.norms.square()
        damping = (self.eps**0.75 * squares).where(squares > 0, 1)
        chart, free = model.chart, self.free
        return lambda v: chart.rows(model.inverse(chart.lowered(v).where(free, 0), damping))

    def precondition(self, x: Tensor, v: Tensor) -> Tensor:
        """A sparse problem is too large for the general test to do without its Jacobian."""
        if self.algebra is None:
            return super().precondition(x, v)
        return self.to_tangent(x, self.inverse_at(x)(v))

    def calibrate(self, first: Sample) -> None:
        """Put off until `prepare_general_test`: the Jacobian gives the variables' scales."""

    def prepare_general_test(self, here: Sample) -> bool:
        """Returns whether that was still to do."""
        due, self._calibrated = not self._calibrated, True
        if due:
            super().calibrate(here)
        return due


def _path(leaf: Manifold) -> Callable[[Any, Tensor, Tensor], Tensor] | None:
    if isinstance(leaf, SpecialEuclidean) and not leaf._replaced:
        return _screw
    return _line if is_bounded(leaf) else None


def _screw(group: Any, x: Tensor, v: Tensor) -> Tensor:
    """The motion under which a rigid body stays rigid."""
    moved: Tensor = group._compose(x, group._group_exp(matmul(group._inverse(x), v)))
    return moved.where(v.ne(0).any((-2, -1), keepdim=True), x)


def _line(leaf: Any, x: Tensor, v: Tensor) -> Tensor:
    """Straight, and so able to leave the bound in one step; but never all the way to it."""
    return (x + v).maximum(x / 100)


def _cost(terms: list[Term], x: Point) -> Tensor:
    tensors = flatten(terms[0].layout.manifold, x, "x")
    return torch.stack([term.cost(term(term.gather(tensors))) for term in terms]).sum(0)
