"""What a solver sees of the user's problem."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..manifolds import Manifold
from ..manifolds.base import Point
from ._equilibration import equilibrate
from ._hessian import Hessian, Operator
from ._objective import Objective, Sample
from ._space import dot, magnitude, seeded_from
from .result import Result


class Problem:
    """A batch of independent problems on one manifold, in the user's units. `minimize` builds it.

    Points and tangent vectors are *rows*: tensors of shape (count, entries), whatever the manifold.
    A number or flag for each problem is a *column* of shape (count, 1), which broadcasts against
    rows. Points have the user's dtype; vectors and numbers are float64. All are on the user's
    device. The geometric methods also take a stack of rows as their last argument.
    """

    def __init__(
        self,
        objective: Objective,
        *,
        tol: float | None = None,
        gtol: float | None = None,
        preconditioner: Callable[[Point, Point], Point] | None = None,
        generator: torch.Generator | None = None,
        deadline: float = math.inf,
    ) -> None:
        self._objective, self._variables = objective, objective.variables
        self._space = space = objective.space
        self._hessian, self._deadline = Hessian(objective), deadline
        self._preconditioner, self._generator = preconditioner, generator
        self._factor = self._measured_noise = self._measured_at = space.column(0)
        #: How far the cost has fallen in earlier solves that led to this one.
        self._decrease = space.column(0)
        #: The manifold, and the number of problems.
        self.manifold: Manifold = space.manifold
        self.count = space.count
        #: The machine epsilon of the points, or of the cost if that is coarser.
        self.eps = space.eps
        #: The user's tolerances, or None.
        self.tol, self.gtol = tol, gtol
        #: Whether the metric is the surrounding space's, so that `inner` takes any two rows.
        self.ambient_metric = space.ambient
        #: The starting points, and which of their entries range over a line.
        self.start, self.flat_entries = space.start, objective.variables.flat
        #: How many iterations each problem has taken.
        self.iterations = space.column(0)

    @property
    def dim(self) -> int:
        """The dimension of each problem."""
        return self._space.dim

    def to_point(self, rows: Tensor) -> Point:
        """A copy of a point or tangent vector, shaped and typed as the user's cost takes it."""
        return self._space.point(rows)

    def to_rows(self, point: Point) -> Tensor:
        """The inverse of `to_point`."""
        return self._objective.rows("point", point)

    def column(self, value: float) -> Tensor:
        """The same number, or flag, for each problem."""
        return self._space.column(value)

    def cost(self, x: Tensor) -> Tensor:
        """The costs at `x`; NaN where a step has left the manifold's range."""
        return self._objective.cost(x)

    def sample(self, x: Tensor) -> Sample:
        """The costs and gradients at `x`."""
        return self._objective.sample(x)

    def hessian(self, here: Sample) -> Operator:
        """The Riemannian Hessian, as a function of tangent vectors."""
        return self._hessian.at(here)

    def noise(self, here: Sample) -> Tensor:
        """How much of a change of the cost near `here` may be rounding."""
        estimate = self.eps * (here.cost.abs() + dot(here.egrad.abs(), here.x.abs()))
        still = (here.cost - self._measured_at).abs() <= 100 * self._measured_noise
        return 4 * estimate + still * self._measured_noise

    def precondition(self, x: Tensor, v: Tensor) -> Tensor:
        """About the inverse Hessian times `v`, which turns a gradient into a step.

        It is a multiple of the user's preconditioner, or else divides each variable by the cost's
        curvature in it. It is positive definite, and may change between iterations.
        """
        if self._preconditioner is None:
            return v / self._hessian.curvature
        v = self.to_tangent(x, v)
        size = magnitude(v)
        image = self._preconditioner(self.to_point(x), self.to_point(v / size))
        image = self.to_tangent(x, self._objective.rows("preconditioner(x, v)", image))
        return self._factor * size * image

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The inner product of tangent vectors at `x`."""
        return self._space.inner(x, u, v)

    def norm(self, x: Tensor, v: Tensor) -> Tensor:
        """The length of a tangent vector at `x`."""
        return self._space.norm(x, v)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        """The part of `a` that is tangent at `x`."""
        return self._space.tangent(x, a)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        """The point reached from `x` along `v`."""
        return self._space.retract(x, v)

    def toward(self, x: Tensor, y: Tensor) -> Tensor:
        """A tangent vector at `x` that leads to `y`, to first order in their distance."""
        return self.to_tangent(x, self._space.toward(x, y))

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """A tangent vector at `x`, carried to `y`."""
        return self._space.transport(x, y, v)

    def longest_step(self, x: Tensor, v: Tensor) -> Tensor:
        """The multiple of `v` that moves some bounded factor by the length of its point, or inf."""
        space, longest = self._space, self.column(math.inf)
        for leaf, own, part in zip(space.leaves, space.parts(x), space.parts(v), strict=True):
            if leaf.constant_norm:
                longest = longest.fmin((dot(own, own) / dot(part, part)).sqrt())
        return longest

    def extent(self, x: Tensor, v: Tensor) -> Tensor:
        """The most that `v` moves any variable, where 1 is a long way.

        For an entry in flat space, that is the larger of its distances to zero and to the start.
        """
        if v.ndim > 2:
            return torch.stack([self.extent(x, one) for one in v])
        return self._variables.extent(x, v)

    def basis(self, x: Tensor) -> Tensor:
        """A stack of `dim` vectors that span the tangent space, each within one variable."""
        return self._variables.basis(x)

    def random_tangent(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Random tangent vectors about as large as the points, which may be a stack."""
        return self._space.long_tangent(x, self._space.noise(generator, *x.shape[:-2]))

    def generator(self) -> torch.Generator:
        """A new CPU generator, seeded by one draw from the user's."""
        return seeded_from(self._generator)

    def out_of_time(self) -> bool:
        """Whether `max_time` has passed, for a solver with a long inner loop."""
        return self._deadline < math.inf and time.perf_counter() >= self._deadline

    def _first(self, sample: Sample) -> Sample:
        """The first sample, from that of the user's cost alone."""
        return sample

    def _notes(self) -> Tensor:
        """Rows that belong to the current points, for `_completed`."""
        return self.column(0)

    def _completed(self, result: Result, notes: Tensor) -> Result:
        return result

    def _calibrate(self, first: Sample) -> None:
        """Scale `precondition` so that its step ends near the minimum along its line."""
        x, finite = first.x, first.cost.isfinite()
        self._factor = self.column(1)
        g = first.grad.nan_to_num(0, 0, 0)
        v = self.precondition(x, g / magnitude(g))
        if self._preconditioner is not None:
            descends = self.inner(x, g / magnitude(g), v) > 0
            if (
                finite & (self.norm(x, g) > 100 * self.eps * magnitude(first.egrad)) & ~descends
            ).any():
                raise ValueError(
                    "preconditioner must be positive definite, but it turns the gradient into a "
                    "direction that does not ascend"
                )
        length = self.extent(x, v)
        v, h = (v / length).where(finite & (length > 0), 0), math.sqrt(self.eps)
        near = self.sample(self.retract(x, -h * v))
        change = self.norm(x, self.transport(near.x, x, near.grad) - g) / h
        extent = (self.norm(x, g) / change).nan_to_num(0, 1).clamp_max(1)
        extent = extent.where(extent > 0, h)  # A gradient of zero, or a neighbour that has none.
        factor = extent / (length * magnitude(g))
        self._factor = factor.where(length > 0, 1)
        curvature = self.norm(x, g) / (extent * self.norm(x, v))
        self._hessian.curvature = curvature.where(curvature.isfinite() & (curvature > 0), 1)

    def _equilibrate(self, here: Sample, mask: Tensor) -> Operator:
        """Estimate each variable's curvature anew; returns the Hessian, checked."""
        source = self._hessian
        hessian = source.at(here, check=mask)
        source.curvature = equilibrate(self._variables, here, hessian, source.curvature, mask)
        return hessian
