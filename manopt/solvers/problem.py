"""What a solver sees of the user's problem."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..manifolds import Manifold
from ..manifolds.base import Point
from ._algebra import Plain, widened
from ._arrays import Array, between, read, some
from ._bounds import Bounds
from ._equilibration import equilibrate
from ._hessian import Hessian, Operator
from ._objective import Objective
from ._preconditioner import Preconditioner
from ._random import seeded_from
from .local import Local
from .progress import Progress
from .result import Result
from .sample import Reading, Sample

# The default `tol` in float64 and in float32.
_TOLERANCES = (1e-10, 2e-6)
# Beyond this length, and below its inverse, the squares of a vector or of its noise may be out of
# range.
_MODERATE = 1e60
# The roundings that an evaluation of the cost may add up to.
_ROUNDINGS = 4
# Noise that was measured still holds while the cost is within this multiple of it.
_NEARBY = 100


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
        self.objective, self.variables = objective, objective.variables
        self.space = space = objective.space
        self.second_order, self.deadline = Hessian(objective), deadline
        #: What serves `precondition`.
        self.scaling = Preconditioner(self.second_order, preconditioner)
        #: Columns of ones, of True and of False. Do not write into them.
        self.ones, self.everywhere, self.nowhere = space.ones, *map(space.column, (True, False))
        self.bounds, self._generator = Bounds(self.variables), generator
        self._measured: tuple[Array, Array] | None = None
        #: The manifold, and the number of problems.
        self.manifold: Manifold = space.manifold
        self.count = space.count
        #: The machine epsilon of the points, or of the cost if that is coarser.
        self.eps = space.eps
        #: The user's tolerances, or None.
        self.tol, self.gtol = tol, gtol
        #: Whether the metric is the surrounding space's, so that `inner` takes any two rows.
        self.ambient_metric = space.ambient
        #: The starting points, and how the solve has gone since.
        self.start, self.progress = space.start, Progress(space.count)

    @property
    def flat_entries(self) -> Tensor:
        """Which entries of the rows range over a line."""
        return self.variables.flat

    @property
    def iterations(self) -> Tensor:
        """How many iterations each problem has taken."""
        return self.column(self.progress.iterations.astype(np.float64))

    @property
    def default_tol(self) -> float:
        return _TOLERANCES[self.space.eps > _TOLERANCES[0]]

    @property
    def tolerance(self) -> float:
        """The user's `tol`, or the default; zero if `gtol` has replaced that."""
        if self.tol is not None:
            return self.tol
        return self.default_tol if self.gtol is None else 0.0

    @property
    def dim(self) -> int:
        """The dimension of each problem."""
        return self.space.dim

    def to_point(self, rows: Tensor) -> Point:
        """A copy of a point or tangent vector, shaped and typed as the user's cost takes it."""
        return self.space.point(rows)

    def to_rows(self, point: Point) -> Tensor:
        """The inverse of `to_point`."""
        return self.objective.rows("point", point)

    def column(self, value: float | Array) -> Tensor:
        """The same number, or flag, for each problem; or an array of the host, on the device."""
        return self.space.column(value)

    def cost(self, x: Tensor) -> Tensor:
        """The costs at `x`; NaN where a step has left the manifold's range."""
        return self.objective.cost(x)

    def sample(self, x: Tensor) -> Sample:
        """The costs and gradients at `x`."""
        return self.objective.sample(x)

    def hessian(self, here: Sample) -> Operator:
        """The Riemannian Hessian, as a function of tangent vectors."""
        return self.second_order.at(here)

    def plain(self, sample: Sample) -> tuple[Plain, Plain]:
        """The point and the gradient's coordinates, if it has any, in the space's `algebra`."""
        if sample.plain is None:
            space, x, view = self.space, sample.x, self.space.algebra.view
            g = view(space.coordinates(x, widened(sample.grad))) if space.orthonormal else None
            sample.plain = view(widened(x)), g
        return sample.plain

    def measure(self, sample: Sample, *columns: Plain) -> list[Array]:
        """These columns as arrays. The same transfer fetches the sample's reading, if need be."""
        space, algebra = self.space, self.space.algebra
        if sample.reading is not None:
            return algebra.read(*columns) if columns else []
        x, g = self.plain(sample)
        arrays = algebra.read(
            sample.cost,
            space.quick_norm(sample.x, sample.grad) if g is None else algebra.length(g),
            algebra.length(x),
            algebra.absolute_dot(algebra.view(sample.egrad), x),
            *columns,
        )
        cost, norm, size, sensitivity = arrays[:4]
        usual = between(1 / _MODERATE, norm, _MODERATE) and between(-1, size, _MODERATE)
        if not usual or space.moderate is None:
            norm = self._careful_norm(sample, norm, size)
        sample.reading = Reading(cost, norm, size, sensitivity)
        return arrays[4:]

    def _careful_norm(self, sample: Sample, norm: Array, size: Array) -> Array:
        """The gradient's `norm`, again if its square may be out of range; notes whether it is."""
        space, tiny, huge = self.space, norm < 1 / _MODERATE, np.maximum(norm, size) > _MODERATE
        if some(tiny | huge):
            (norm,) = read(space.careful_norm(sample.x, sample.grad))
            space.moderate = False if some((tiny & (norm > 0)) | huge) else space.moderate
        elif space.moderate is None:
            space.moderate = not some((size < 1 / _MODERATE) & (size > 0))
        return norm

    def read(self, sample: Sample) -> Reading:
        """The cost, the gradient's norm and the point's size, on the host."""
        if sample.reading is None:
            self.measure(sample)
        assert sample.reading is not None
        return sample.reading

    def noise(self, here: Sample) -> Tensor:
        """How much of a change of the cost near `here` may be rounding."""
        return self.column(self.host_noise(here))

    def host_noise(self, here: Sample) -> Array:
        """The same, on the host."""
        reading = self.read(here)
        noise: Array = _ROUNDINGS * self.eps * (np.abs(reading.cost) + reading.sensitivity)
        if self._measured is not None:
            cost, measured = self._measured
            noise = noise + np.where(np.abs(reading.cost - cost) <= _NEARBY * measured, measured, 0)
        return noise

    def note_noise(self, here: Sample, noise: Array) -> None:
        """Let `noise` include what was measured at `here`."""
        self._measured = self.read(here).cost, noise

    def precondition(self, x: Tensor, v: Tensor) -> Tensor:
        """About the inverse Hessian times `v`, which turns a gradient into a step.

        It is a multiple of the user's preconditioner, or else divides each variable by the cost's
        curvature in it. It is positive definite, and may change between iterations.
        """
        return self.scaling(x, v)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The inner product of tangent vectors at `x`."""
        return self.space.inner(x, u, v)

    def norm(self, x: Tensor, v: Tensor) -> Tensor:
        """The length of a tangent vector at `x`."""
        return self.space.norm(x, v)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        """The part of `a` that is tangent at `x`."""
        return self.space.tangent(x, a)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        """The point reached from `x` along `v`."""
        return self.space.retract(x, v)

    def retract_from(self, here: Sample, v: Tensor) -> Tensor:
        """The same from an iterate, where an entry of `Positive` does not collapse for nothing."""
        if floor := self.objective.floor:
            v = v.maximum(floor.least_step(here.x, here.cost, here.egrad))
        return self.space.retract(here.x, v)

    def toward(self, x: Tensor, y: Tensor) -> Tensor:
        """A tangent vector at `x` that leads to `y`, to first order in their distance."""
        return self.to_tangent(x, self.space.toward(x, y))

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """A tangent vector at `x`, carried to `y`."""
        return self.space.transport(x, y, v)

    def longest_step(self, x: Tensor, v: Tensor) -> Tensor:
        """The multiple of `v` that moves some bounded factor by the length of its point, or inf."""
        algebra = self.space.algebra
        return algebra.tensor(self.bounds.longest(algebra.view(v)))

    def first_trial(self, x: Tensor, v: Tensor, t: Tensor) -> Tensor:
        """`t`, or less if that multiple of `v` is too long to try first.

        A leap of many times the size that the start suggests tends to land on a far plateau.
        """
        algebra = self.space.algebra
        return algebra.tensor(self.bounds.first_trial(*map(algebra.view, (widened(x), v, t))))

    def extent(self, x: Tensor, v: Tensor) -> Tensor:
        """The most that `v` moves any variable, where 1 is a long way.

        For an entry in flat space, that is the larger of its distances to zero and to the start.
        """
        return self.variables.extent(x, v)

    def basis(self, x: Tensor) -> Tensor:
        """A stack of `dim` orthonormal tangent vectors, each within one variable."""
        return self.second_order.basis.at(x)

    def random_tangent(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Random tangent vectors about as large as the points, which may be a stack."""
        return self.space.long_tangent(x, self.space.noise(generator, *x.shape[:-2]))

    def generator(self) -> torch.Generator:
        """A new CPU generator, seeded by one draw from the user's."""
        return seeded_from(self._generator)

    def out_of_time(self) -> bool:
        """Whether `max_time` has passed, for a solver with a long inner loop."""
        return self.deadline < math.inf and time.perf_counter() >= self.deadline

    def local(self, here: Sample, mask: Array) -> Local:
        """What `NewtonTest` is to see of the problems in `mask`."""
        return Local(self, here)

    def within_gtol(self, here: Sample) -> Array:
        """Whether `gtol`, which is not None, ends each problem."""
        flags: Array = self.read(here).norm <= self.gtol
        return flags

    def begin(self, first: Sample) -> Progress:
        """A new record, for a descent from `first`."""
        self.progress = Progress(self.count)
        self.progress.begin(self.read(first))
        return self.progress

    def first(self, sample: Sample) -> Sample:
        """The first sample, from that of the user's cost alone."""
        return sample

    def notes(self) -> Tensor:
        """Rows that belong to the current points, for `completed`."""
        return self.column(0)

    def completed(self, result: Result, notes: Tensor) -> Result:
        return result

    def calibrate(self, first: Sample) -> None:
        """Scale `precondition` so that its step ends near the minimum along its line."""
        norm = self.read(first).norm
        if type(self) is Problem and self.scaling.given is None:
            self.scaling.inverse.allow(norm)
        self.scaling.calibrate(first, norm)

    def equilibrate(self, here: Sample, mask: Tensor, hessian: Operator | None = None) -> Operator:
        """Estimate each variable's curvature anew; returns the Hessian, by default checked."""
        source = self.second_order
        self.scaling.inverse.forget()
        hessian = hessian or source.at(here, check=mask)
        source.curvature = equilibrate(self.variables, here, hessian, source.curvature, mask)
        return hessian
