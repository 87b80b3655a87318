"""A sum of squares as a `Problem`, which also has linear models."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...manifolds import Euclidean, Manifold, SpecialEuclidean
from ...manifolds._linalg.products import length, matmul
from .._algebra import host_dot
from .._arrays import Array, largest, on_host, some
from .._hessian import Operator, one_by_one
from .._objective import Functions, Objective
from .._space import Space
from ..local import Local
from ..newton import is_dense
from ..problem import Problem
from ..sample import Sample
from ._chart import Chart, Part
from ._dense import Dense
from ._evaluation import Evaluation
from ._jacobian import Jacobian, Mode, fill_by_differences
from ._local import Expanded, Preconditioned
from ._model import Model
from ._objective import Squares
from ._selection import Layout, is_bounded, spread
from ._sparse import Algebra, Sparse, least_shift

#: One step leaves a bounded variable at least this share of its distance to the bound.
NEAREST_TO_BOUND = 0.01
# The roundings of a whole Euclidean gradient that its tangent part may inherit.
_ROUNDINGS = 100


class Fit(Problem):
    def __init__(
        self,
        objective: Squares,
        layout: Layout,
        parts: list[Part],
        fixed: list[Tensor],
        held: list[Tensor],
    ) -> None:
        """The variables that are `held` are those that the user has `fixed`, or put in no term."""
        super().__init__(objective)
        self.squares, space = objective, objective.space
        self.terms, self.layout, self.parts, self.fixed = objective.terms, layout, parts, fixed
        #: Rows that say which coordinates, and which entries, may move.
        self.free = ~spread(held, [part.dim for part in parts])
        self.free_entries = ~spread(held, [part.entries for part in parts])
        self.matrix_free = False
        #: That of a sparse Jacobian; None for a dense one.
        self.algebra: Algebra | None = None
        self.jacobians: list[Jacobian] = []
        #: The most that the length of each column has been.
        self.longest: Array | float = 0.0
        #: What the rounding of the point does to the latest residuals.
        self.floor: Array | float = 0.0
        #: Whether the latest Gauss–Newton step has left far less to gain than the one before.
        self.quick: Array | bool = False
        self.first_entries = on_host(self.start)
        self._free, self._paths = on_host(self.free), [_path(leaf) for leaf in space.leaves]
        self._held = None if self._free.all() else (~self.free[0]).nonzero()[:, 0]
        self._latest: tuple[Sample, Model] | None = None

    @functools.cached_property
    def flat(self) -> Problem:
        """The coordinates as a space of their own, for `truncated_cg`."""
        size = self.free.shape[-1]
        space = Space(Euclidean(size), [self.column(0).expand(-1, size)], (self.count,))
        return Problem(Objective(Functions(torch.sum), space), deadline=self.deadline)

    @functools.cached_property
    def underflow(self) -> float:
        """The ‖r‖² below which squares lose digits."""
        dtype = torch.float32 if self.space.single else self.space.dtype
        return torch.finfo(dtype).tiny / self.eps**2

    def residuals(self, tensors: list[Tensor]) -> list[Tensor]:
        return [term(term.gather(tensors)) for term in self.terms]

    def first_sample(self) -> Sample:
        evaluation = self.squares.evaluated(self.start)
        for traced in evaluation.traced:
            traced.require_independent_rows()
            traced.require_range()
        if self.matrix_free:
            return evaluation.sample(evaluation.egrad())
        return self.linearise(evaluation)[0]

    def evaluate(self, x: Tensor) -> Evaluation:
        return self.squares.evaluate(x)

    def linearise(self, evaluation: Evaluation) -> tuple[Sample, Model]:
        chart = Chart(self.space, self.parts, evaluation.x, evaluation.reading[1])
        evaluation.calls["grad"] += 1
        model, egrad = self._model(evaluation, chart, False)
        if not model.finite and some(largest(~np.isfinite(model.norms)) & np.isfinite(model.cost)):
            model, egrad = self._model(evaluation, chart, True)
        if any(a.mode is Mode.COLUMNS for a in self.jacobians) and not self._agree(model, egrad):
            for traced in evaluation.traced:
                traced.require_independent_rows()
            # A custom function's second derivative may be silently wrong.
            for jacobian in self.jacobians:
                jacobian.give_up_columns()
            return self.linearise(evaluation)
        self._latest = evaluation.sample(egrad), model
        return self._latest

    def _model(self, evaluation: Evaluation, chart: Chart, mend: bool) -> tuple[Model, Tensor]:
        """With the Euclidean gradient. To `mend` is to take differences where autograd has NaN."""
        roots, blocks, grads = [traced.roots for traced in evaluation.traced], [], []
        for jacobian, traced, root in zip(self.jacobians, evaluation.traced, roots, strict=True):
            (rows, k), n = traced.residuals.shape, jacobian.columns
            shape = (rows, n, k) if self.algebra else (n + 1, rows, k)
            blocks.append(evaluation.cost.new_empty(shape))
            columns = blocks[-1].transpose(0, 1) if self.algebra else blocks[-1][:-1]
            grads.append(jacobian.write(traced, chart, columns))
            if mend:
                fill_by_differences(traced, chart, columns)
            if root is not None:
                columns *= root
        residuals, egrad = evaluation.residuals(roots), evaluation.scattered(grads)
        if self.algebra:
            model: Model = Sparse(chart, blocks, residuals, self.free, self.algebra)
        else:
            blocks[0][-1] = residuals[0]
            if self._held is not None:
                blocks[0].index_fill_(0, self._held, 0)
            model = Dense(chart, blocks[0])
        model.roots, model.count, model.cost = roots, evaluation.count, evaluation.reading[0]
        if mend or any(a.mode is not Mode.RESIDUALS for a in self.jacobians):
            lost = largest(~np.isfinite(on_host(egrad)))
            if some(lost) and some(lost & np.isfinite(host_dot(model.gradient, model.gradient))):
                egrad = chart.egrad(chart.put(model.gradient)).where(chart.put(lost), egrad)
                self.squares.mended = lambda x: self.linearise(self.evaluate(x))[0]
        return model, egrad

    def _agree(self, model: Model, egrad: Tensor) -> bool:
        """Whether Jᵀr has the slopes of autograd's gradient."""
        slopes = on_host(model.chart.slopes(egrad))
        gap = abs(model.gradient - slopes) - self.eps**0.5 * model.norms * np.sqrt(model.square)
        if not some(wrong := (gap > 0) & self._free):
            return True
        return not some(
            wrong & (gap > _ROUNDINGS * self.eps * on_host(length(egrad, 1, keepdim=True)))
        )

    def linearised(self, x: Tensor) -> tuple[Sample, Model]:
        """The same, but at no cost if it is the latest."""
        if self._latest is not None and self._latest[0].x.equal(x):
            return self._latest
        return self.linearise(self.squares.evaluated(x))

    def advance(self, chart: Chart, step: Array) -> Tensor:
        """`retract` by coordinates, but along the paths that keep residuals closest to linear."""
        space, paths, x, v = self.space, self._paths, chart.x, chart.rows(chart.put(step))
        if space.euclidean:
            return space.retract(x, v)
        points = x if all(paths) else self.retract(x, v)
        if any(paths):
            parts = space.split(points)
            columns = zip(space.leaves, paths, space.split(x), space.split(v), strict=True)
            for i, (leaf, path, a, own) in enumerate(columns):
                if path:
                    parts[i] = path(leaf, a, own.to(a))
            points = space.join(parts)
        # A retraction may round a point that it does not move.
        moving = largest(step != 0)
        return points.where(chart.put(moving), x) if some(~moving) else points

    def inverse(self, v: Tensor) -> Tensor:
        """About the inverse of the latest JᵀJ, times a tangent vector at that point or near it."""
        return one_by_one(self._inverse, v)

    def _inverse(self, v: Tensor) -> Tensor:
        assert self._latest is not None
        model = self._latest[1]
        damping = np.where(model.norms > 0, least_shift(self.eps) * model.norms**2, 1)
        if (gaps := model.chart.gaps) is not None:  # The metric bends a slope toward its bound.
            damping = damping + np.maximum(model.gradient, 0) / gaps
        chart, slopes = model.chart, on_host(model.chart.lowered(v)) * self._free
        return chart.rows(chart.put(model.inverse(slopes, damping)))

    def precondition(self, x: Tensor, v: Tensor) -> Tensor:
        if self.matrix_free:
            return super().precondition(x, v)
        return self.to_tangent(x, self.inverse(v))

    def calibrate(self, first: Sample) -> None:
        """A Jacobian gives the variables' scales without that."""
        if self.matrix_free:
            super().calibrate(first)
            self.equilibrate(first, first.cost.isfinite())

    def equilibrate(self, here: Sample, mask: Tensor, hessian: Operator | None = None) -> Operator:
        """Nor does it need that."""
        if self.matrix_free:
            return super().equilibrate(here, mask, hessian)
        return hessian or (lambda v: self.hessian(here)(v))

    def rejects_all(self, x: Tensor) -> Array:
        """The problems whose every residual is so far out that the loss is flat there, and high."""
        if any(term.loss is None for term in self.terms) or not (self.count and self.dim):
            return on_host(self.nowhere)
        evaluation = self.squares.evaluated(x)
        traced, excess = evaluation.traced, evaluation.cost
        for a in traced:
            excess = excess - a.term.cost(torch.zeros_like(a.value)).reshape(-1, 1)
        weights = [a.weighed(torch.ones_like(a.residuals)).reshape(self.count, -1) for a in traced]
        flat = (torch.cat(weights, -1) <= self.eps).all(-1, keepdim=True)
        return on_host(flat & (evaluation.square() < self.eps * excess))

    def host_noise(self, here: Sample) -> Array:
        """Residuals cancel at a minimum, so their rounding is far above that of their squares."""
        size = np.sqrt(2 * abs(self.read(here).cost))
        noise: Array = np.fmax(super().host_noise(here), self.floor * (size + self.floor))
        return noise

    def local(self, here: Sample, mask: Array) -> Local:
        if self._latest is None:
            return Local(self, here)
        if self.algebra:
            self.algebra.deflate()
        sample, model = self._latest
        if model.r is not None:
            faint = abs(model.r.diagonal(0, 1, 2)) <= self.eps**0.5 * model.norms
            self.second_order.singular = some(faint & (model.norms > 0) & mask)
        if not is_dense(self, self.dim, mask):  # A dense Hessian shows each variable's curvature.
            gaps = model.chart.gaps  # A positive entry is measured by itself.
            norms = model.norms * (1 if gaps is None else np.where(gaps < np.inf, gaps, 1))
            curvature = model.chart.by_entry(norms**2)
            curvature = curvature.where(curvature > 0, curvature.amax(-1, keepdim=True))
            self.variables.bound_sizes(here.x, here.cost, curvature, self.column(mask))
        elif model.r is not None and self._is_plain() and sample.x.equal(here.x):
            return Expanded(self, here, model.r, functools.partial(self._second_term, here.x))
        by_blocks = self.algebra is not None and not self.algebra.direct
        return Preconditioned(self, here, not by_blocks and self.quick)

    def _is_plain(self) -> bool:
        """Whether the model has JᵀJ by all the entries, with no loss and to full precision."""
        exact = self.squares.mended is None and self.jacobians[0].mode is not Mode.DIFFERENCES
        whole = self.space.euclidean and self._held is None and self.terms[0].loss is None
        return exact and whole and self.eps == torch.finfo(torch.float64).eps

    def _second_term(self, x: Tensor) -> Tensor:
        self.objective.functions.calls["hessp"] += x.shape[-1]
        return self.jacobians[0].second_term(self.squares.evaluated(x).traced[0], self.space)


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
    return (x + v).maximum(NEAREST_TO_BOUND * x)
