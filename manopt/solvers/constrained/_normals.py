"""The gradients of the active constraints, and the directions that keep those constraints."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...manifolds._linalg.krylov import conjugate_gradients
from .._arrays import Array, finite, read
from .._hessian import one_by_one
from .._space import Space, dot, widened
from ..problem import Problem
from ._constraints import Constraints, backward
from ._expansion import Expansion
from ._quadratic import times

# Unit gradients are dependent below so many roundings, and below this at any precision: some are
# only so on the feasible set, which the point misses by `tol`.
_ROUNDINGS, _DEPENDENT = 100, 1e-8
# The random vectors that size the gradients, and the most iterations of a projection.
_DRAWS, _ITERATIONS = 8, 200
# The logarithm of such a size errs by about the first number, and seldom by more than the second.
_SPREAD, _FARTHEST = 0.3, 1.5


class Jacobian:
    """Products with the Jacobian J of the constraints, by autograd or else by differences."""

    def __init__(self, problem: Problem, constraints: Constraints, x: Tensor) -> None:
        self.problem, self.constraints, self.x = problem, constraints, x
        self._table: tuple[Tensor, Tensor] | None = None
        if problem.objective.functions.differenced or not self._trace():
            basis = problem.basis(x)
            self._table = basis, torch.stack([self._difference(v) for v in basis], -1)

    def _trace(self) -> bool:
        """Whether autograd has Jv, as the derivative of Jᵀy by y."""
        constraints, x = self.constraints, self.x
        self._leaves, self._values = constraints.traced(x)
        self._seed = torch.zeros_like(self._values, requires_grad=True)
        self._pulls = backward([self._values], [self._seed], self._leaves, graph=True)
        v, y = self.problem.variables.directions(x, 0), constraints.generic
        try:
            terms = y * self.times(v)
        except RuntimeError:
            return False
        gap = terms.sum(-1, True) - self.problem.inner(x, self.pull(y), v)
        size = terms.abs().sum(-1, True) + dot(self._euclidean(y).abs(), v.abs())
        return not (gap.abs() > self.problem.eps**0.5 * size).any()

    def _difference(self, v: Tensor) -> Tensor:
        problem, x = self.problem, self.x
        h = problem.extent(x, v).reciprocal().nan_to_num(0, 0) * math.cbrt(problem.eps)
        ahead, behind = (self.constraints(problem.retract(x, a * v)) for a in (h, -h))
        return ((ahead - behind) / (2 * h)).nan_to_num(0, 0, 0)

    def times(self, v: Tensor) -> Tensor:
        if self._table is not None:
            basis, matrix = self._table
            return (matrix @ self.problem.space.products(self.x, basis, v[None]))[..., 0]
        space = self.problem.space
        return backward(self._pulls, space.split(v.to(space.dtype)), [self._seed])[0]

    def pull(self, y: Tensor) -> Tensor:
        """Jᵀy, as a tangent vector."""
        if self._table is not None:
            basis, matrix = self._table
            return (y[:, None] @ matrix @ basis.transpose(0, 1))[:, 0]
        return self.problem.space.gradient(self.x, self._euclidean(y))

    def _euclidean(self, y: Tensor) -> Tensor:
        return widened(
            self.constraints.pull(self._leaves, self._values, y.expand_as(self._values), False)
        )


class DenseNormals:
    """By the singular values of J, with the variables multiplied by `scaling`.

    The projections are orthogonal in those variables, so that units play no part. A vector and a
    gradient then need projections that are each other's transposes.
    """

    def __init__(
        self, space: Space, x: Tensor, model: Expansion, scaling: Array, active: Array
    ) -> None:
        self.space, self.x, self.model = space, x, model
        count, n = scaling.shape
        self._rows = rows = np.flatnonzero(active.any(0))
        normals = np.zeros((count, max(len(rows), n), n))
        normals[:, : len(rows)] = model.jacobian[:, rows] * scaling[:, None]
        lengths = np.linalg.norm(normals[:, : len(rows)], axis=-1)
        weights = np.where(active[:, rows] & (lengths > 0), 1 / lengths, 0)
        normals[:, : len(rows)] *= weights[..., None]
        left, singular, right = np.linalg.svd(finite(normals), full_matrices=False)
        free = singular <= max(_ROUNDINGS * space.eps, _DEPENDENT)
        left = left[:, : len(rows)] * weights[..., None] * np.where(free, 0, 1 / singular)[:, None]
        self._inverse = left @ right * scaling[:, None]
        null = (right * free[..., None])[:, n - max(free.sum(-1).max(), 1) :]
        #: The coordinates of the `frame` of the null space, in which `duals` measure a vector.
        self.null = null * scaling[:, None]
        both = model.vectors(np.concatenate([self.null, null / scaling[:, None]], 1))
        self.frame, self.duals = both.chunk(2)

    def _through(self, measure: Tensor, span: Tensor, v: Tensor) -> Tensor:
        shares = self.space.products(self.x, v if v.ndim > 2 else v[None], measure)
        image = torch.bmm(shares, span.transpose(0, 1))
        return image.transpose(0, 1) if v.ndim > 2 else image[:, 0]

    def project(self, v: Tensor) -> Tensor:
        return self._through(self.duals, self.frame, v)

    def restrict(self, gradient: Tensor) -> Tensor:
        return self._through(self.frame, self.duals, gradient)

    def operator(self, matrix: Tensor) -> Callable[[Tensor], Tensor]:
        """The Hessian with this matrix in the frame."""
        images = torch.bmm(matrix, self.duals.transpose(0, 1)).transpose(0, 1)
        return functools.partial(self._through, self.duals, images)

    def gradient(self, slopes: Array) -> Tensor:
        """The one with these slopes along the frame."""
        return torch.bmm(self.space.column(slopes[:, None]), self.duals.transpose(0, 1))[:, 0]

    def steps(self, values: Array) -> Array:
        """The coordinates of `lift`, for values of shape (count, steps, constraints)."""
        steps: Array = finite(values[..., self._rows]) @ self._inverse
        return steps

    def lift(self, values: Tensor) -> Tensor:
        """The shortest step that changes the active constraints by these values."""
        return self.model.vectors(self.steps(read(values)[0][:, None]))[0]

    def fit(self, gradient: Array) -> Array:
        """The y for which Jᵀy is nearest to a gradient with these coordinates."""
        y = np.zeros_like(self.model.values)
        y[:, self._rows] = times(self._inverse, gradient)
        return y


def _pooled(lengths: Tensor, counted: Tensor) -> Tensor:
    """Estimates drawn to their mean, as far as chance explains their spread (James and Stein).

    Like constraints, such as bounds, then get like weights, and JJᵀ stays close to the identity.
    """
    logs = lengths.log().where(counted, torch.nan)
    gaps = logs - logs.nanmean(-1, keepdim=True)
    share = (_SPREAD**2 / gaps.square().nanmean(-1, keepdim=True)).clamp_max(1)
    return (logs - (share * gaps).clamp(-_FARTHEST, _FARTHEST)).exp()


class LargeNormals:
    """By conjugate gradients on JJᵀ. The projection is orthogonal."""

    def __init__(self, jacobian: Jacobian, active: Tensor, rounding: Tensor) -> None:
        self.jacobian, problem, x = jacobian, jacobian.problem, jacobian.x
        draws = problem.variables.directions(x, 0, _DRAWS)
        #: About the length of each gradient; zero for a constraint that the manifold implies.
        self.lengths = torch.stack([jacobian.times(v) for v in draws]).square().mean(0).sqrt()
        varies = self.lengths * problem.variables.sizes(x).amax(-1, keepdim=True) > rounding
        self.weights = _pooled(self.lengths, active & varies).reciprocal().where(active & varies, 0)
        self.accuracy = math.sqrt(_ROUNDINGS) * problem.eps

    def _solve(self, values: Tensor) -> Tensor:
        jacobian, weights = self.jacobian, self.weights

        def gram(z: Tensor) -> Tensor:
            # Damped, so that constraints may be redundant.
            return weights * jacobian.times(jacobian.pull(weights * z)) + self.accuracy * z

        b = (weights * values).nan_to_num(0, 0, 0)
        return weights * conjugate_gradients(gram, b, dot, self.accuracy, _ITERATIONS)[0]

    def fit(self, gradient: Tensor) -> Tensor:
        return self._solve(self.jacobian.times(gradient))

    def lift(self, values: Tensor) -> Tensor:
        return self.jacobian.pull(self._solve(values))

    def project(self, v: Tensor) -> Tensor:
        return one_by_one(self._project, v)

    def _project(self, v: Tensor) -> Tensor:
        problem, x = self.jacobian.problem, self.jacobian.x
        rest = v - self.jacobian.pull(self.fit(v))
        # At a vertex nothing but rounding is left, which is no direction.
        return rest * (problem.norm(x, rest) > _ROUNDINGS * self.accuracy * problem.norm(x, v))

    restrict = project
