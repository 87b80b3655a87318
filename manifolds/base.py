"""The interface of a manifold, with defaults for one embedded in Euclidean space."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from ._config import Configurable
from ._inputs import (
    as_tensors,
    batch_sizes,
    integer,
    no_autocast,
    number,
    per_point,
    point_dtype,
    read_time,
    tolerance,
)
from ._inputs import working_dtype as working
from ._joined import Joined
from ._linalg.lengths import smooth_length
from ._linalg.products import dot, largest, length, safe_length
from ._mean import frechet_mean
from ._mean_search import Pull, Pulled
from ._median import geometric_median
from ._motion import STEPPING, Motion
from ._operations import Unchecked, declare, missing, wrap_methods
from ._volume import Volume

# A tensor or, on a `Product`, a tuple or dict of points. Arrays and lists are accepted as input.
Point: TypeAlias = Any
Device: TypeAlias = torch.device | str | int | None

Formula: TypeAlias = Callable[..., Tensor]


def _projected(manifold: "Manifold", retract: Formula, x: Tensor, v: Tensor) -> Point:
    return manifold._unchecked.project(x + v if manifold._retracts_by_projection else retract(x, v))


def _tangent_at_end(manifold: "Manifold", formula: Formula, *tensors: Tensor) -> Point:
    return manifold._unchecked.to_tangent(tensors[-2], formula(*tensors))


class Manifold(Configurable):
    """A Riemannian manifold whose points and tangent vectors are tensors.

    The last axes of a tensor have the manifold's `shape`; any axes before them are a batch, and
    broadcast. For a manifold of your own, subclass this and give `shape`, `dim`, `project` and
    `to_tangent`. The defaults then use the metric of the surrounding space.

    Each operation of a subclass is wrapped in the entry checks, so it receives validated float32
    or float64 tensors.
    """

    if TYPE_CHECKING:  # A subclass may give these as attributes, fields or properties.

        @property
        def shape(self) -> tuple[int, ...]:
            """The shape of one point."""

        @property
        def dim(self) -> int:
            """The real dimension of the manifold."""

    #: True if all points have the same Euclidean norm, so that weight decay can do nothing.
    constant_norm: ClassVar[bool] = False

    # What a built-in class declares. It says `reference=True` among its bases, which vouches for
    # these, and for the private methods at the end, under the operations that it has.

    #: True if points are trees of tensors, whose parts get the entry checks.
    _composite: ClassVar[bool] = False
    #: True if many tensors stand for one point, so that their difference means nothing.
    _quotient: ClassVar[bool] = False
    #: True if the metric is that of the surrounding space.
    _ambient_metric: ClassVar[bool] = True
    #: True if `retract(x, v)` is `project(x + v)`, however it is computed.
    _retracts_by_projection: ClassVar[bool] = True
    #: A private manifold whose formulas serve this one's options; see `use_variant`.
    _variant: ClassVar["Manifold | None"] = None

    #: The nearest class that has said so, and the operations that this one has replaced since.
    _reference_class: ClassVar[type["Manifold"]]
    _replaced: ClassVar[frozenset[str]]

    def __init_subclass__(cls, reference: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if reference:
            cls._reference_class = cls
        wrap_methods(cls, Manifold)

    def _derive(self) -> None:
        self._reference_class.__post_init__(self)  # type: ignore[attr-defined]

    @property
    def _unchecked(self) -> Unchecked:
        """The operations without their entry checks, for tensors that have passed them."""
        return Unchecked(self)

    @property
    def _complex(self) -> bool:
        """Whether points have complex entries."""
        return getattr(self, "field", "real") == "complex"

    def __repr__(self) -> str:
        if not dataclasses.is_dataclass(self):
            return f"{type(self).__name__}(shape={getattr(self, 'shape', None)})"
        shown = [
            f"{field.name}={value!r}"
            if field.kw_only or field.default is not dataclasses.MISSING
            else repr(value)
            for field in dataclasses.fields(self)
            if isinstance(value := getattr(self, field.name), Tensor) or value != field.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    @declare(1, "nearest point")
    def project(self, a: Point) -> Point:
        """A nearest point of the manifold to `a`."""
        raise missing(self, "project")

    @declare(2)
    def to_tangent(self, x: Point, a: Point) -> Point:
        """The orthogonal projection of `a` onto the tangent space at `x`."""
        raise missing(self, "to_tangent")

    @declare(2, "point", ("project",), _projected)
    def retract(self, x: Point, v: Point) -> Point:
        """A point that agrees with `exp(x, v)` to first order in `v`, and costs less."""
        return self._unchecked.project(x + v)

    @declare(3, "vector", ("to_tangent",), _tangent_at_end)
    def transport(self, x: Point, y: Point, v: Point) -> Point:
        """Carry the tangent vector `v` from `x` to a nearby `y`; it need not keep its length."""
        return self._unchecked.to_tangent(y, v)

    @declare(3, "number")
    def inner(self, x: Point, u: Point, v: Point) -> Tensor:
        """The inner product of two tangent vectors at `x`, one value a point."""
        return dot(u, v, len(self.shape))

    @declare(2, "number", ("inner",))
    def norm(self, x: Point, v: Point) -> Tensor:
        """The length of a tangent vector at `x`, one value a point."""

        def square(u: Tensor) -> Tensor:
            return self._unchecked.inner(x, u, u)

        def scaled(u: Tensor, rank: int) -> Tensor:  # So that no square overflows or underflows.
            scale = largest(u.detach(), rank)
            zero = scale == 0
            unit = u / per_point(self, torch.where(zero, 1, scale))
            return scale * torch.where(zero, 1, square(unit)).sqrt()

        metric = None if self._ambient_metric else square
        return smooth_length(v, len(self.shape), lambda: self._magnitude(x), scaled, metric)

    @declare(2, "vector", ("to_tangent",), _tangent_at_end)
    def riemannian_gradient(self, x: Point, egrad: Point) -> Point:
        """The Riemannian gradient of a cost whose Euclidean gradient at `x` is `egrad`."""
        return self._unchecked.to_tangent(x, egrad)

    @declare(4)
    def riemannian_hessian(self, x: Point, egrad: Point, ehess_v: Point, v: Point) -> Point:
        """The Riemannian Hessian applied to `v`, given the Euclidean Hessian applied to `v`."""
        if not self._ambient_metric:  # Another metric has another formula.
            raise missing(self, "riemannian_hessian")
        # The tangent part of the derivative of the gradient field along v.
        x, egrad, ehess_v, v = (a.clone() for a in torch.broadcast_tensors(x, egrad, ehess_v, v))
        change = torch.func.jvp(self._unchecked.riemannian_gradient, (x, egrad), (v, ehess_v))[1]
        return self._unchecked.to_tangent(x, change)

    @declare(2, "point")
    def exp(self, x: Point, v: Point) -> Point:
        """The point at time 1 on the geodesic that leaves `x` with velocity `v`."""
        raise missing(self, "exp")

    @declare(2)
    def log(self, x: Point, y: Point) -> Point:
        """A shortest tangent vector `v` at `x` with `exp(x, v) = y`."""
        raise missing(self, "log")

    @declare(2, "number")
    def dist(self, x: Point, y: Point) -> Tensor:
        """The length of a shortest geodesic, one value a point."""
        return self._unchecked.norm(x, self._unchecked.log(x, y))

    @declare(3)
    def parallel_transport(self, x: Point, y: Point, v: Point) -> Point:
        """Carry `v` from `x` to `y` along the geodesic of `log(x, y)`, keeping inner products."""
        raise missing(self, "parallel_transport")

    @declare(follows=("exp", "log"))
    def geodesic(self, x: Point, y: Point, t: float | Tensor) -> Point:
        """The point at time `t` on a shortest geodesic that has `x` at time 0 and `y` at time 1.

        A tensor `t` holds one time a point, and broadcasts against the batch.
        """
        v = self.log(x, y)
        return self.exp(x, per_point(self, read_time(t, v)) * v)

    def frechet_mean(
        self,
        points: Point,
        weights: Any = None,
        *,
        tol: float | None = None,
        max_iterations: int = 1000,
    ) -> Point:
        """The point with the least weighted sum of squared distances to `points`.

        The points lie along the first axis, and further batch axes are separate means. `tol` is
        relative to their spread. Gradients flow to `points` and `weights`. Where curvature is
        positive, widely spread points may have several local means, of which this finds one.
        """
        tol = None if tol is None else number("tol", tol)
        most = integer("max_iterations", max_iterations, 0)
        return frechet_mean(self, points, weights, tol, most)

    def geometric_median(
        self,
        points: Point,
        weights: Any = None,
        *,
        tol: float | None = None,
        max_iterations: int = 1000,
    ) -> Point:
        """The point with the least weighted sum of distances to `points`: a robust centre.

        The arguments are those of `frechet_mean`; `tol` is the share of the total weight by which
        the pulls of the points may fail to cancel. A median on a data point is exactly that point,
        and has its gradient. A tie among points on one geodesic gives the midpoint of the middle
        two. Where curvature is positive, the minimum may be local.
        """
        tol = None if tol is None else number("tol", tol)
        most = integer("max_iterations", max_iterations, 0)
        return self._median(points, weights, tol, most)

    def _median(self, points: Point, weights: Any, tol: float | None, most: int) -> Point:
        return geometric_median(Joined(repr(self), [self], [1]), [points], weights, tol, most)[0]

    @declare()
    def random_point(
        self,
        *batch: int,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> Point:
        """A random point, or a batch of them. It is uniform on spheres, frames and rotations."""
        dtype = point_dtype(dtype, self._complex)
        shape = (*batch_sizes(batch), *self.shape)
        return self._draw(_noise(shape, generator, working(dtype), device)).to(dtype)

    @declare(1)
    def random_tangent(self, x: Point, generator: torch.Generator | None = None) -> Point:
        """A tangent vector at `x` of unit length (zero if `dim` is 0), in a random direction."""
        if None not in self.shape and self.dim == 0:
            return torch.zeros_like(x)
        v = _noise(x.shape, generator, x.dtype, x.device)
        stride = self._stride(x, v)
        # Twice: noise that is almost normal leaves a remainder which is mostly rounding.
        v = self._unchecked.to_tangent(
            x, self._unchecked.to_tangent(x, v) if stride is None else stride
        )
        return v / per_point(self, self._unchecked.norm(x, v))

    def contains(self, x: Point) -> Tensor:
        """Whether `x` is on the manifold up to the rounding of its dtype, one bool a point."""
        (x,) = as_tensors(self, ["x"], [x])
        with no_autocast(x):
            return self._defect(x.detach().to(working(x.dtype))) <= tolerance(x.dtype)

    def is_tangent(self, x: Point, v: Point) -> Tensor:
        """Whether `v` is tangent at `x` up to the rounding of its dtype, one bool a point."""
        x, v = as_tensors(self, ["x", "v"], [x, v])
        limit = tolerance(x.dtype)
        x, v = (a.detach().to(working(a.dtype)) for a in (x, v))
        normal = safe_length(v - self.to_tangent(x, v), len(self.shape))
        size, own = (safe_length(a, len(self.shape)) for a in (v, x))
        return normal <= limit * size.maximum(own.clamp_max(1))

    # The set of points.

    @declare()
    def _defect(self, x: Tensor) -> Tensor:
        """How far each point is from meeting the constraint; NaN or inf if it is not finite."""
        rank = len(self.shape)
        nearest = self._unchecked.project(x.nan_to_num(0, 0, 0))
        return length(x - nearest, rank) / length(nearest, rank).clamp_min(1)

    @declare()
    def _limit(self, dtype: torch.dtype) -> str:
        """What points must satisfy to be held in `dtype`, as a clause; empty if there is no limit.

        Past it a formula answers NaN, never a clamped value. A public operation then raises with
        this text where it can look, a step is held back, and a line search backs off.
        """
        return ""

    @declare()
    def _components(self, x: Tensor) -> list[Tensor]:
        """`x`, and a counterpart of it in each other connected component."""
        return [x]

    def _magnitude(self, x: Tensor) -> Tensor | float:
        """About how far rounding moves each point, in the metric and in units of eps."""
        return length(x.detach(), len(self.shape)).nan_to_num(0, 0) if self._ambient_metric else 1.0

    def _draw(self, noise: Tensor) -> Tensor:
        """A random point from Gaussian `noise` of its shape."""
        point: Tensor = self.project(noise)
        return point

    def _is_learned(self) -> bool:
        """Whether the set of points depends on a tensor that requires grad."""
        return False

    # For steps.

    @declare(follows=tuple(STEPPING), instead=lambda self, own, mode: Motion(self, own(mode)))
    def _motion(self, own_coordinates: bool) -> Motion:
        """The view for a step, which keeps vectors in the point's `own_coordinates` if asked."""
        return Motion(self)

    @declare(follows=("retract", "project"))
    def _retract_within(self, x: Tensor, v: Tensor, reach: float | None) -> Tensor:
        """`retract`, reading no value if given a `reach`. A longer step may then give NaN."""
        return self._unchecked.retract(x, v)

    # For samplers.

    @declare()
    def _volume(self) -> Volume | None:
        """How the volume differs from the measure of the entries; None if by a constant factor."""
        return None

    # For solvers and means.

    @declare()
    def _stride(self, x: Tensor, noise: Tensor) -> Tensor | None:
        """Gaussian `noise` as a tangent vector that goes a long way, in no favoured direction.

        Solvers probe along small multiples of it. None leaves them to size it by the entries of
        `x`, which will not do where the metric is far from that of the surrounding space.
        """
        return None

    def _bending(self, x: Tensor, egrad: Tensor) -> Formula | None:
        """The linear W for which the Riemannian Hessian is the tangent part of `ehess_v` − W(v).

        Solvers ask only the manifolds that have a kernel for `to_tangent`. None stands for zero.
        """
        return None

    @declare()
    def _toward(self, x: Tensor, y: Tensor) -> Tensor:
        """A cheap vector at `x` that points to `y`, and need not be tangent."""
        return self._unchecked.log(x, y) if self._quotient else y - x

    @declare(follows=tuple(STEPPING))
    def _squares(self, x: Tensor, v: Tensor) -> Tensor:
        """The squared length of `v` in each variable of a point, ready to broadcast against it.

        A variable is a part that has a unit of its own: an entry in flat space, and otherwise the
        whole point. Scaling each variable by its own factor keeps a vector tangent.
        """
        return per_point(self, self._unchecked.inner(x, v, v))

    @declare(follows=(*STEPPING, "exp", "log"))
    def _flat_entries(self, x: Tensor) -> Tensor | bool:
        """Which entries range over a line, on which the geometry singles out no length."""
        return False

    @declare(follows=("inner", "exp", "log"))
    def _pulls(self, points: Tensor, weights: Tensor) -> Pull:
        """What the search for a mean evaluates. It may share work between its calls."""

        def pull(x: Tensor) -> Pulled:
            logs = self._unchecked.log(x, points)
            squares = self._unchecked.inner(x, logs, logs)
            return Pulled((per_point(self, weights) * logs).sum(0), (weights * squares).sum(0))

        return pull


Manifold._reference_class = Manifold
wrap_methods(Manifold, Manifold)


def _noise(
    shape: tuple[int, ...], generator: torch.Generator | None, dtype: torch.dtype, device: Device
) -> Tensor:
    if generator is None:
        return torch.randn(shape, dtype=dtype, device=device)
    # Drawn where the generator lives, so that one seed gives the same points on every device.
    noise = torch.randn(shape, generator=generator, dtype=dtype, device=generator.device)
    return noise if device is None else noise.to(device)
