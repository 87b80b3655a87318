"""The smooth problem that the Newton test sees near a point."""

import contextlib
import functools
import math
from typing import NamedTuple, Protocol

from torch import Tensor

from ._arrays import Array
from ._basis import Basis
from ._equilibration import balance
from ._hessian import Hessian, Operator
from ._space import dot, widened
from .progress import Progress
from .sample import Reading, Sample

# A cost may refuse a far point, as a distribution does a scale of zero. That is no fault of it.
_REFUSALS = (ValueError, ArithmeticError)


class Host(Protocol):
    """What is needed here of the `Problem`."""

    second_order: Hessian
    progress: Progress

    def read(self, sample: Sample) -> Reading: ...

    def host_noise(self, here: Sample) -> Array: ...

    def precondition(self, x: Tensor, v: Tensor) -> Tensor: ...


class Change(NamedTuple):
    """What a move does."""

    sample: Sample
    #: The gradient there, carried back to the point from which the move began.
    grad: Tensor
    #: The change of the cost, less what the trapezoid rule makes of the gradients at both ends.
    misfit: Tensor


class Local:
    """By default the problem itself. Least squares, constraints and penalties subclass it.

    The gradient of `here` is the one that is to vanish. Vectors may be stacks.
    """

    #: A part of the step to the solution outside the directions that count, such as the way to
    #: feasibility. It adds to the Newton step, and so to the error.
    offset: Tensor | None = None
    #: A stack of two samples of its noise.
    offset_noise: Tensor | None = None
    #: A curvature below this is measured twice, since terms of the Hessian may have cancelled.
    least_sure = 0.0
    #: Whether `precondition` is about the inverse Hessian as it is, or else needs each variable's
    #: curvature measured first.
    preconditioned = False
    #: Where its own steps have converged quickly, which shows that it is close to that inverse.
    close: Array | bool = False
    #: The entries that count, or None for all.
    moving: Tensor | None = None

    def __init__(self, problem: Host, here: Sample) -> None:
        self.problem, self.here, self.second_order = problem, here, problem.second_order
        self.objective, self.space = self.second_order.objective, self.second_order.space

    def hold_resting_entries(self) -> None:
        """Those of `Positive` that lie on its floor are at a bound, and do not count."""
        here, floor = self.here, self.objective.floor
        if floor and (resting := floor.resting(here.x, here.cost, here.egrad)).any():
            self.moving = ~resting
            self.here = Sample(here.x, here.cost, here.grad * self.moving, here.egrad)

    def continues(self, earlier: "Local") -> bool:
        """Whether the same directions count as at an `earlier` point, so its Hessian may serve."""
        return type(self) is Local and self.moving is earlier.moving

    @property
    def whole(self) -> bool:
        """Whether this is the problem itself, so that `sample` gives iterates of the solve."""
        return type(self).sample is Local.sample

    @property
    def dim(self) -> int:
        """A bound on the number of directions that count."""
        return self.space.most_dim

    @property
    def accuracy(self) -> Tensor:
        """The relative error to expect of a product with `hessian`."""
        return self.second_order.accuracy

    def sample(self, x: Tensor) -> Sample:
        """This smooth problem at another point."""
        return self.objective.sample(x)

    def cost(self, v: Tensor) -> Tensor:
        """The cost of `sample` at the point reached along `v`, if possible with no gradient."""
        x = self.retract(v)
        return self.objective.cost(x) if self.whole else self.sample(x).cost

    def settled_sample(self, x: Tensor) -> Sample:
        """`sample`, for a point too far for what was fitted at `here` to hold."""
        return self.sample(x)

    def far_sample(self, x: Tensor) -> Sample:
        """That, but NaN where the cost refuses a point that is far from any iterate."""
        with contextlib.suppress(*_REFUSALS):
            return self.settled_sample(x)
        return Sample.without_gradient(x, self.space.column(math.nan))

    def far_cost(self, v: Tensor) -> Tensor:
        with contextlib.suppress(*_REFUSALS):
            return self.cost(v)
        return self.space.column(math.nan)

    def far_change(self, v: Tensor) -> Change:
        with contextlib.suppress(*_REFUSALS):
            return self.change(v)
        lost = Sample.without_gradient(self.here.x, self.space.column(math.nan))
        return Change(lost, lost.grad, lost.cost)

    def retract(self, v: Tensor) -> Tensor:
        return self.space.retract(self.here.x, v)

    def project(self, v: Tensor) -> Tensor:
        """The part of the tangent vector `v` along the directions that count."""
        return v if self.moving is None else v * self.moving

    def precondition(self, v: Tensor) -> Tensor:
        return self.project(self.problem.precondition(self.here.x, v))

    def hessian_at(self, there: Sample) -> Operator:
        """The Hessian at `here`, or at a sample a few roundings from it."""
        product, moving = self.second_order.at(there, trust=True), self.moving
        return product if moving is None else lambda v: product(v) * moving

    @functools.cached_property
    def hessian(self) -> Operator:
        return self.hessian_at(self.here)

    def forget_hessian(self) -> None:
        """Free its graph."""
        vars(self).pop("hessian", None)

    def check_hessian(self, mask: Array) -> None:
        """Compare the Hessian with differences of the gradient, and use those if they disagree."""
        self.second_order.at(self.here, check=self.space.column(mask))
        self.forget_hessian()

    def give_up_formula(self) -> None:
        """Use differences of the Riemannian gradient, and not the manifold's formula."""
        self.second_order.give_up_formula()
        self.forget_hessian()

    def change(self, v: Tensor) -> Change:
        here, there = self.here, self.sample(self.retract(v))
        chord = widened(there.x) - here.x
        misfit = there.cost - here.cost - dot(there.egrad + here.egrad, chord) / 2
        return Change(
            there, self.project(self.space.transport(there.x, here.x, there.grad)), misfit
        )

    def frame(self) -> Tensor:
        """A stack of vectors that span the directions that count; zero vectors pad a batch."""
        frame = self.basis.at(self.here.x, exact=False)
        return frame if self.moving is None else frame * self.moving

    @property
    def basis(self) -> Basis:
        return self.second_order.basis

    def matrix(self, frame: Tensor) -> Tensor:
        """The Hessian in that frame, with the shape (count, vectors, vectors)."""
        return self.space.products(self.here.x, frame, self.hessian(frame))

    def scaling(self, matrix: Array, slopes: Array, mask: Array) -> Array | None:
        """What to multiply each vector of the frame by, so that units play no part in `matrix`.

        A subclass whose frame is not `basis`, or `basis` with some vectors zeroed, gives None.
        """
        source = self.second_order
        if source.variables.alone:
            return None
        scaling, curvature = balance(self.basis, self.here, matrix, slopes)
        flags = self.space.column(mask)
        source.curvature = curvature.where(flags, source.curvature)
        source.variables.bound_sizes(self.here.x, self.here.cost, source.curvature, flags)
        return scaling
