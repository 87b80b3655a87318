"""The interface of a manifold, with defaults for one embedded in Euclidean space."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from ._config import Configurable
from ._inputs import (
    as_tensor,
    as_tensors,
    batch_sizes,
    choice,
    integer,
    no_autocast,
    number,
    point_dtype,
    real_dtype,
    tolerance,
)
from ._inputs import working_dtype as working
from ._linalg.products import dot, largest, length, safe_length
from ._mean import Pull, Pulled, frechet_mean
from ._motion import Motion
from ._operations import OPERATIONS, add_checks, is_built_in

# A tensor or, on a `Product`, a tuple or dict of points. Arrays and lists are accepted as input.
Point: TypeAlias = Any
Device: TypeAlias = torch.device | str | int | None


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

    _raw_project: Callable[..., Tensor]
    _raw_to_tangent: Callable[..., Tensor]
    _raw_retract: Callable[..., Tensor]
    _raw_transport: Callable[..., Tensor]
    _raw_inner: Callable[..., Tensor]
    _raw_norm: Callable[..., Tensor]
    _raw_riemannian_gradient: Callable[..., Tensor]
    _raw_riemannian_hessian: Callable[..., Tensor]
    _raw_parallel_transport: Callable[..., Tensor]
    _raw_dist: Callable[..., Tensor]
    _raw_log: Callable[..., Tensor]
    _raw_exp: Callable[..., Tensor]
    _composite: ClassVar[bool] = False
    #: True if many tensors stand for one point, so that their difference means nothing.
    _quotient: ClassVar[bool] = False
    #: The private manifold that serves this one's options; see `_variants.py`.
    _has_variants: ClassVar[bool] = False
    _variant: ClassVar["Manifold | None"] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        add_checks(cls)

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

    def project(self, a: Point) -> Point:
        """A nearest point of the manifold to `a`."""
        raise self._missing("project")

    def to_tangent(self, x: Point, a: Point) -> Point:
        """The orthogonal projection of `a` onto the tangent space at `x`."""
        raise self._missing("to_tangent")

    def retract(self, x: Point, v: Point) -> Point:
        """A point that agrees with `exp(x, v)` to first order in `v`, and costs less."""
        return self._raw_project(x + v)

    def transport(self, x: Point, y: Point, v: Point) -> Point:
        """Carry the tangent vector `v` from `x` to a nearby `y`; it need not keep its length."""
        return self._raw_to_tangent(y, v)

    def inner(self, x: Point, u: Point, v: Point) -> Tensor:
        """The inner product of two tangent vectors at `x`, one value a point."""
        return dot(u, v, len(self.shape))

    def norm(self, x: Point, v: Point) -> Tensor:
        """The length of a tangent vector at `x`, one value a point."""
        # Scaled, so that no square overflows or underflows; the gradient at zero is zero.
        scale = largest(v.detach(), len(self.shape))
        zero = scale == 0
        unit = v / self._spread(torch.where(zero, 1, scale))
        return scale * torch.where(zero, 1, self._raw_inner(x, unit, unit)).sqrt()

    def riemannian_gradient(self, x: Point, egrad: Point) -> Point:
        """The Riemannian gradient of a cost whose Euclidean gradient at `x` is `egrad`."""
        return self._raw_to_tangent(x, egrad)

    def riemannian_hessian(self, x: Point, egrad: Point, ehess_v: Point, v: Point) -> Point:
        """The Riemannian Hessian applied to `v`, given the Euclidean Hessian applied to `v`."""
        if not self._has_ambient_metric():  # Another metric has another formula.
            raise self._missing("riemannian_hessian")
        # The tangent part of the derivative of the gradient field along v.
        x, egrad, ehess_v, v = (a.clone() for a in torch.broadcast_tensors(x, egrad, ehess_v, v))
        change = torch.func.jvp(self._raw_riemannian_gradient, (x, egrad), (v, ehess_v))[1]
        return self._raw_to_tangent(x, change)

    def exp(self, x: Point, v: Point) -> Point:
        """The point at time 1 on the geodesic that leaves `x` with velocity `v`."""
        raise self._missing("exp")

    def log(self, x: Point, y: Point) -> Point:
        """A shortest tangent vector `v` at `x` with `exp(x, v) = y`."""
        raise self._missing("log")

    def dist(self, x: Point, y: Point) -> Tensor:
        """The length of a shortest geodesic, one value a point."""
        return self._raw_norm(x, self._raw_log(x, y))

    def parallel_transport(self, x: Point, y: Point, v: Point) -> Point:
        """Carry `v` from `x` to `y` along the geodesic of `log(x, y)`, keeping inner products."""
        raise self._missing("parallel_transport")

    def geodesic(self, x: Point, y: Point, t: float | Tensor) -> Point:
        """The point at time `t` on a shortest geodesic that has `x` at time 0 and `y` at time 1.

        A tensor `t` holds one time a point, and broadcasts against the batch.
        """
        if not isinstance(t, (Tensor, float, int)):
            t = as_tensor("t", t)
        parts = zip(self._leaves(), self._flatten(x, "x"), self._flatten(y, "y"), strict=True)
        return self._unflatten(leaf._geodesic(a, b, t) for (_, leaf), a, b in parts)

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
        parts = zip(self._leaves(), self._flatten(points, "points"), strict=True)
        return self._unflatten(
            frechet_mean(leaf, part, weights, tol, most) for (_, leaf), part in parts
        )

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

    def random_tangent(self, x: Point, generator: torch.Generator | None = None) -> Point:
        """A tangent vector at `x` of unit length (zero if `dim` is 0), in a random direction."""
        if None not in self.shape and self.dim == 0:
            return torch.zeros_like(x)
        v = _noise(x.shape, generator, x.dtype, x.device)
        stride = self._stride(x, v)
        # Twice: noise that is almost normal leaves a remainder which is mostly rounding.
        v = self._raw_to_tangent(x, self._raw_to_tangent(x, v) if stride is None else stride)
        return v / self._spread(self._raw_norm(x, v))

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

    def _defect(self, x: Tensor) -> Tensor:
        """How far each point is from meeting the constraint; NaN or inf if it is not finite."""
        rank = len(self.shape)
        nearest = self._raw_project(x.nan_to_num(0, 0, 0))
        return length(x - nearest, rank) / length(nearest, rank).clamp_min(1)

    def _draw(self, noise: Tensor) -> Tensor:
        """A random point from Gaussian `noise` of its shape."""
        point: Tensor = self.project(noise)
        return point

    def _blindly(self, x: Tensor, v: Tensor, reach: float) -> Tensor:
        """`retract` without reading any value; see `Motion.move`."""
        return self._raw_retract(x, v)

    def _geodesic(self, x: Tensor, y: Tensor, t: float | Tensor) -> Tensor:
        v = self.log(x, y)
        time = torch.as_tensor(t, dtype=real_dtype(v), device=v.device)
        point: Tensor = self.exp(x, self._spread(time) * v)
        return point

    def _pulls(self, points: Tensor, weights: Tensor) -> Pull:
        """What the search for a mean evaluates. It may share work between its calls."""

        def pull(x: Tensor) -> Pulled:
            logs = self._raw_log(x, points)
            squares = self._raw_inner(x, logs, logs)
            return Pulled((self._spread(weights) * logs).sum(0), (weights * squares).sum(0))

        return pull

    def _motion(self, ambient: bool) -> Motion:
        """The view for steppers; `ambient` asks for tangent vectors in the point's coordinates."""
        return Motion(self)

    def _sizes(self, *names: str) -> None:
        """Check the named sizes and any field, for a constructor."""
        for name in names:
            object.__setattr__(self, name, integer(name, getattr(self, name), 1))
        choice("field", getattr(self, "field", "real"), ("real", "complex"))

    def _limit(self, dtype: torch.dtype) -> str:
        """What points must satisfy to be held in `dtype`, as a clause; empty if there is no limit.

        Past it a formula answers NaN, never a clamped value. A public operation then raises with
        this text where it can look, a step is dropped, and a line search backs off.
        """
        return ""

    def _stride(self, x: Tensor, noise: Tensor) -> Tensor | None:
        """Gaussian `noise` as a tangent vector that goes a long way, in no favoured direction.

        Solvers probe along small multiples of it. None leaves them to size it by the entries of
        `x`, which will not do where the metric is far from that of the surrounding space.
        """
        return None

    def _squares(self, x: Tensor, v: Tensor) -> Tensor:
        """The squared length of `v` in each variable of a point, ready to broadcast against it.

        A variable is a part that has a unit of its own: an entry in flat space, and otherwise the
        whole point. Scaling each variable by its own factor keeps a vector tangent.
        """
        return self._spread(self._raw_inner(x, v, v))

    def _flat_entries(self, x: Tensor) -> Tensor | bool:
        """Which entries range over a line, on which the geometry singles out no length."""
        return False

    def _read_gradient(self, x: Tensor, given: Any) -> Any:
        """A user's Euclidean gradient, converted if it has a form that only this manifold takes."""
        return given

    def _toward(self, x: Tensor, y: Tensor) -> Tensor:
        """A cheap vector at `x` that points to `y`, and need not be tangent."""
        return self._raw_log(x, y) if self._quotient else y - x

    def _components(self, x: Tensor) -> list[Tensor]:
        """`x`, and a counterpart of it in each other connected component."""
        return [x]

    def _has_ambient_metric(self) -> bool:
        """Whether `inner` is still that of the surrounding space."""
        inner, variant = type(self)._raw_inner, self._variant
        ambient = getattr(inner, "__wrapped__", inner) is Manifold._raw_inner
        return ambient and (variant is None or variant._has_ambient_metric())

    def _is_learned(self) -> bool:
        """Whether the set of points depends on a tensor that requires grad."""
        return False

    def _is_plain(self) -> bool:
        """Whether no user's subclass has replaced an operation, so that short cuts still hold."""
        return all(is_built_in(getattr(self, name)) for name in OPERATIONS)

    def _spread(self, values: Tensor) -> Tensor:
        """One value a point, given unit axes to broadcast against points."""
        return values.reshape(*values.shape, *[1] * len(self.shape)) if self.shape else values

    def _missing(self, operation: str) -> NotImplementedError:
        name = getattr(self, "_stands_for", None) or repr(self)
        return NotImplementedError(f"{operation} is not implemented on {name}")

    # A point is a tree of tensors, here of one. `Product` overrides these four.

    def _leaves(self) -> list[tuple[tuple[int | str, ...], "Manifold"]]:
        """The manifold of each tensor in a point, with the keys that lead to it."""
        return [((), self)]

    def _leaf_weights(self) -> list[float]:
        """What the metric of each of `_leaves` is multiplied by."""
        return [1.0]

    def _flatten(self, x: Point, name: str) -> list[Any]:
        return [x]

    def _unflatten(self, leaves: Iterator[Any]) -> Point:
        return next(leaves)


add_checks(Manifold)


def _noise(
    shape: tuple[int, ...], generator: torch.Generator | None, dtype: torch.dtype, device: Device
) -> Tensor:
    if generator is None:
        return torch.randn(shape, dtype=dtype, device=device)
    # Drawn where the generator lives, so that one seed gives the same points on every device.
    noise = torch.randn(shape, generator=generator, dtype=dtype, device=generator.device)
    return noise if device is None else noise.to(device)
