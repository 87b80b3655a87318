"""What turns a gradient into a step: about the inverse Hessian, by the best means at hand."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..manifolds.base import Point
from ._arrays import Array, read, some
from ._hessian import Hessian
from ._inverse_hessian import InverseHessian
from ._space import magnitude
from .sample import Sample

# A gradient of so many roundings has a direction.
_ROUNDINGS = 100


class Preconditioner:
    """A multiple of the one `given` by the user, an `inverse`, or each variable's curvature."""

    def __init__(self, hessian: Hessian, given: Callable[[Point, Point], Point] | None) -> None:
        self.hessian, self.given, self.inverse = hessian, given, InverseHessian(hessian)
        self._factor = hessian.space.ones

    def __call__(self, x: Tensor, v: Tensor) -> Tensor:
        space, objective = self.hessian.space, self.hessian.objective
        if self.inverse.known:
            return space.tangent(x, self.inverse.times(v))
        if self.given is None:
            return v / self.hessian.curvature
        v = space.tangent(x, v)
        size = magnitude(v)
        image = objective.functions.call(self.given, space.point(x), space.point(v / size))
        return self._factor * size * space.tangent(x, objective.rows("preconditioner(x, v)", image))

    @property
    def divisors(self) -> Tensor | None:
        """What it divides the entries by, if it does no more."""
        return self.hessian.curvature if self.given is None and not self.inverse.known else None

    def calibrate(self, first: Sample, norm: Array) -> None:
        """Scale it so that its step from `first` ends near the minimum along its line."""
        x, space, objective = first.x, self.hessian.space, self.hessian.objective
        view, tensor, finite = space.algebra.view, space.algebra.tensor, space.algebra.finite
        self._factor, h = space.ones, math.sqrt(space.eps)
        v = unit = tensor(finite(view(first.grad) / view(space.column(norm))))
        if self.given is not None:
            v = self(x, unit)
            self._require_ascent(first, norm, space.inner(x, unit, v))
        moved = objective.variables.extent(x, v)
        near = objective.sample(space.retract(x, tensor(finite(view(v) * (-h / view(moved))))))
        y = space.transport(near.x, x, near.grad) - first.grad
        change, extent, length = space.algebra.read(space.norm(x, y), moved, space.norm(x, v))
        share = np.minimum(h * norm / change, 1)
        # A gradient of zero, or a neighbour that has none, leaves the length of the probe.
        multiple = np.where(share > 0, share, h) / extent
        factor, curvature = multiple / norm, norm / (multiple * length)
        self._factor, self.hessian.curvature = (
            space.column(np.where((a > 0) & (a < np.inf), a, 1)) for a in (factor, curvature)
        )

    def _require_ascent(self, here: Sample, norm: Array, slope: Tensor) -> None:
        ascent, largest = read(slope, magnitude(here.egrad))
        clear = norm > _ROUNDINGS * self.hessian.space.eps * largest
        if some(clear & np.isfinite(norm) & ~(ascent > 0)):
            raise ValueError(
                "preconditioner must be positive definite, but it turns the gradient into a "
                "direction that does not ascend"
            )
