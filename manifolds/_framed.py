"""Manifolds with a metric of their own, written in orthonormal coordinates."""

import math
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from ._inputs import as_tensors, like_point, per_point, read_time
from ._linalg.lengths import smooth_length
from ._linalg.products import dot, widen
from ._mean_search import Pull, Pulled
from ._motion import Motion
from ._operations import missing, operation
from .base import Manifold

Place = TypeVar("Place")


class Framed(Manifold, Generic[Place]):
    """A manifold that can "whiten" tangent vectors, into coordinates with the plain dot product.

    A subclass works on places and coordinates alone. A place is a point with what the formulas
    need to know about it, such as its factors. Coordinates have the shape of a point.

    The public operations run in double precision. Steps keep their momentum in coordinates, and
    run in the precision of the point.
    """

    _ambient_metric = _retracts_by_projection = False
    #: Whether a sum of squared distances has one stationary point, and the metric a flat chart.
    _unique_means: ClassVar[bool] = False
    _flat_chart: ClassVar[bool] = False

    def _locate(self, x: Tensor) -> Place:
        """The place of `x`, which holds NaN if `x` is out of range."""
        raise NotImplementedError

    def _whiten(self, at: Place, v: Tensor) -> Tensor:
        raise NotImplementedError

    def _unwhiten(self, at: Place, w: Tensor) -> Tensor:
        """The tangent vector whose coordinates are nearest to `w`."""
        raise NotImplementedError

    def _white_gradient(self, at: Place, egrad: Tensor) -> Tensor:
        """The coordinates of the Riemannian gradient: the adjoint of `_unwhiten`."""
        raise NotImplementedError

    def _white_hessian(self, at: Place, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        raise NotImplementedError

    def _exp(self, at: Place, w: Tensor) -> Tensor:
        raise missing(self, "exp")

    def _log(self, at: Place, to: Place) -> Tensor:
        raise missing(self, "log")

    def _parallel(self, at: Place, to: Place, w: Tensor) -> Tensor:
        raise missing(self, "parallel_transport")

    def _step(self, at: Place, w: Tensor) -> Tensor:
        """The retraction."""
        return self._exp(at, w)

    def _carry(self, at: Place, to: Place, w: Tensor) -> Tensor:
        """The transport that goes with the retraction."""
        return self._parallel(at, to, w)

    def _held(self, y: Tensor) -> Tensor:
        """`y`, with NaN for the points that are out of the range of their dtype."""
        return y

    def _arrive(self, y: Tensor) -> tuple[Tensor, Place | None]:
        """`_held`, and the `_place` of `y` if that is found on the way."""
        return self._held(y), None

    def _travel(self, at: Place, w: Tensor, riders: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """`_step`, `_held` and `_carry` together, which a subclass may do more cheaply."""
        y = self._held(self._step(at, w))
        if not riders:
            return y, []
        to = self._locate(y)
        return y, [self._carry(at, to, rider) for rider in riders]

    def _place(self, x: Tensor) -> Place:
        return self._locate(widen(x))

    def _coordinates(self, x: Tensor, v: Tensor) -> tuple[Place, Tensor]:
        at = self._place(x)
        return at, self._whiten(at, widen(v))

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return self._held(self._step(*self._coordinates(x, v)).to(x.dtype))

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self._held(self._exp(*self._coordinates(x, v)).to(x.dtype))

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        (at, w), to = self._coordinates(x, v), self._place(y)
        return self._unwhiten(to, self._carry(at, to, w)).to(x.dtype)

    def parallel_transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        (at, w), to = self._coordinates(x, v), self._place(y)
        return self._unwhiten(to, self._parallel(at, to, w)).to(x.dtype)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        at, w = self._coordinates(x, u)
        return like_point(dot(w, self._whiten(at, widen(v)), len(self.shape)), x)

    def norm(self, x: Tensor, v: Tensor) -> Tensor:
        return like_point(self._length(*self._coordinates(x, v)), x)

    def riemannian_gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        at = self._place(x)
        return self._unwhiten(at, self._white_gradient(at, widen(egrad))).to(x.dtype)

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        at = self._place(x)
        w = self._white_hessian(at, widen(egrad), widen(ehess_v), widen(v))
        return self._unwhiten(at, w).to(x.dtype)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        at = self._place(x)
        return self._unwhiten(at, self._log(at, self._place(y))).to(x.dtype)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        at = self._place(x)
        return like_point(self._length(at, self._log(at, self._place(y))), x)

    def _length(self, at: Place, w: Tensor) -> Tensor:
        def span() -> Tensor | float:
            far = self._span(at)
            return far.flatten(-len(self.shape))[..., 0] if isinstance(far, Tensor) else far

        return smooth_length(w, len(self.shape), span)

    def geodesic(self, x: Tensor, y: Tensor, t: float | Tensor) -> Tensor:
        x, y = as_tensors(self, ["x", "y"], [x, y])
        time = per_point(self, read_time(t, widen(x)))
        # From the nearer end and in coordinates: negative curvature magnifies every rounding.
        late = time > 0.5
        return self._part_way(
            torch.where(late, y, x), torch.where(late, x, y), torch.where(late, 1 - time, time)
        )

    @operation(2)
    def _part_way(self, x: Tensor, y: Tensor, time: Tensor) -> Tensor:
        at = self._place(x)
        return self._held(self._exp(at, time * self._log(at, self._place(y))).to(x.dtype))

    def _stride(self, x: Tensor, noise: Tensor) -> Tensor:
        return self._stride_at(self._place(x), widen(noise)).to(x.dtype)

    def _stride_at(self, at: Place, noise: Tensor) -> Tensor:
        return self._unwhiten(at, noise * (self._span(at) / math.sqrt(max(self.dim, 1))))

    def _span(self, at: Place) -> Tensor | float:
        """A distance that counts as a long way."""
        return 1.0

    def _pulls(self, points: Tensor, weights: Tensor) -> Pull:
        targets = self._locate(points)

        def pull(x: Tensor) -> Pulled:
            at = self._locate(x)
            w = self._log(at, targets)
            total = self._unwhiten(at, (per_point(self, weights) * w).sum(0))
            cost = (weights * dot(w, w, len(self.shape))).sum(0)
            return Pulled(total, cost, unique=self._unique_means, flat=self._flat_chart)

        return pull

    def _motion(self, own_coordinates: bool) -> Motion:
        return Motion(self) if own_coordinates else OrthonormalMotion(self)


class OrthonormalMotion(Motion):
    manifold: Framed[Any]
    coordinates = "orthonormal"

    def encode(self, x: Tensor, v: Tensor) -> Tensor:
        return self.manifold._coordinates(x, v)[1].to(x.dtype)

    def decode(self, x: Tensor, w: Tensor) -> Tensor:
        return self.manifold._unwhiten(self.manifold._place(x), widen(w)).to(x.dtype)

    def locate(self, x: Tensor) -> Any:
        return self.manifold._locate(x)

    def gradient(self, x: Any, egrad: Tensor) -> Tensor:
        return self.manifold._white_gradient(x, egrad)

    def square(self, x: Any, w: Tensor) -> Tensor:
        return dot(w, w, len(self.manifold.shape), keepdim=True)

    def travel(
        self, x: Any, step: Tensor, vectors: list[Tensor], reach: float | None
    ) -> tuple[Tensor, list[Tensor]]:
        return self.manifold._travel(x, step, vectors)
