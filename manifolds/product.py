"""Products of manifolds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from ._inputs import positive
from ._joined import Joined
from ._linalg.lengths import smooth_length
from ._median import geometric_median
from .base import Device, Manifold, Point
from .geoopt import adapted


@dataclass(frozen=True, init=False, repr=False)
class Product(Manifold, reference=True):
    """Several manifolds as one, with the sum of their metrics.

    Points of `Product((m1, m2))` are tuples, and points of `Product({"u": m1, "s": m2})` are dicts.
    Products nest.

    `weights`, a sequence or dict like the factors, multiplies each factor's metric by a positive
    number, and so its lengths by the root of that number.
    """

    _factors: tuple[Manifold, ...]
    _names: tuple[str, ...] | None
    #: None if all are 1, which is also what a pickle that holds no weights gets.
    _metric_weights: tuple[float, ...] | None = None
    _composite: ClassVar[bool] = True

    def __init__(
        self,
        factors: Sequence[Manifold] | Mapping[str, Manifold],
        weights: Sequence[float] | Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(factors, (Mapping, tuple, list)):
            raise TypeError(f"factors must be a tuple or dict of manifolds, got {factors!r}")
        names = tuple(factors) if isinstance(factors, Mapping) else None
        manifolds = tuple(
            map(adapted, factors.values() if isinstance(factors, Mapping) else factors)
        )
        if not manifolds:
            raise ValueError("factors must hold at least one manifold, got none")
        for manifold in manifolds:
            if not isinstance(manifold, Manifold):
                raise TypeError(f"each of factors must be a Manifold, got {manifold!r}")
        for name in names or ():
            # A dot joins the keys of nested factors in a stepper's state.
            if not isinstance(name, str) or "." in name:
                raise ValueError(f"each key of factors must be a string with no dot, got {name!r}")
        object.__setattr__(self, "_factors", manifolds)
        object.__setattr__(self, "_names", names)
        if weights is not None:
            object.__setattr__(self, "_metric_weights", self._read_weights(weights))
        for (path, _), weight in zip(leaves_of(self), leaf_weights(self), strict=True):
            positive(f"the product of the nested weights of the factor {list(path)}", weight)

    def _read_weights(self, given: Any) -> tuple[float, ...] | None:
        if isinstance(given, Tensor) and given.requires_grad:
            raise ValueError("weights are constants, but got a tensor that requires grad")
        parts = self._unpack(
            given.tolist() if isinstance(given, (Tensor, np.ndarray)) else given, "weights"
        )
        weights = tuple(
            positive(f"weights[{key!r}]", part) for key, part in zip(self._keys, parts, strict=True)
        )
        return None if set(weights) == {1} else weights

    def __repr__(self) -> str:
        weights = f", weights={self.weights!r}" if self._metric_weights else ""
        return f"Product({self.factors!r}{weights})"

    @property
    def factors(self) -> Any:
        """The factors, as a tuple or dict like the points."""
        return self._pack(self._factors)

    @property
    def weights(self) -> Any:
        """What each factor's metric is multiplied by, as a tuple or dict like the points."""
        return self._pack(self._factor_weights)

    @property
    def shape(self) -> Any:
        """The shapes of the factors, as a tuple or dict like the points."""
        return self._pack([factor.shape for factor in self._factors])

    @property
    def dim(self) -> int:
        return sum(factor.dim for factor in self._factors)

    def project(self, a: Point) -> Point:
        return self._pack(self._each("project", a=a))

    def to_tangent(self, x: Point, a: Point) -> Point:
        return self._pack(self._each("to_tangent", x=x, a=a))

    def retract(self, x: Point, v: Point) -> Point:
        return self._pack(self._each("retract", x=x, v=v))

    def transport(self, x: Point, y: Point, v: Point) -> Point:
        return self._pack(self._each("transport", x=x, y=y, v=v))

    def inner(self, x: Point, u: Point, v: Point) -> Tensor:
        return _side_by_side(self._weighted(self._each("inner", x=x, u=u, v=v), 1)).sum(-1)

    def norm(self, x: Point, v: Point) -> Tensor:
        return self._length(x, self._each("norm", x=x, v=v))

    def riemannian_gradient(self, x: Point, egrad: Point) -> Point:
        return self._pack(self._weighted(self._each("riemannian_gradient", x=x, egrad=egrad), -1))

    def riemannian_hessian(self, x: Point, egrad: Point, ehess_v: Point, v: Point) -> Point:
        # A constant multiple of a metric has the same connection, and so the same geodesics.
        parts = self._each("riemannian_hessian", x=x, egrad=egrad, ehess_v=ehess_v, v=v)
        return self._pack(self._weighted(parts, -1))

    def exp(self, x: Point, v: Point) -> Point:
        return self._pack(self._each("exp", x=x, v=v))

    def log(self, x: Point, y: Point) -> Point:
        return self._pack(self._each("log", x=x, y=y))

    def dist(self, x: Point, y: Point) -> Tensor:
        return self._length(x, self._each("dist", x=x, y=y))

    def _length(self, x: Point, lengths: list[Tensor]) -> Tensor:
        parts = _side_by_side(self._weighted(lengths, 0.5))
        return smooth_length(parts, 1, lambda: self._magnitude(x), of_lengths=True)

    def _magnitude(self, x: Point) -> Tensor | float:
        """That of the factors that are given as tensors."""
        parts = zip(self._factors, self._unpack(x, "x"), strict=True)
        extents = [
            m._magnitude(a) if m._composite or isinstance(a, Tensor) else 0.0 for m, a in parts
        ]
        total: Tensor | float = sum(self._weighted(extents, 0.5))
        return total

    def parallel_transport(self, x: Point, y: Point, v: Point) -> Point:
        return self._pack(self._each("parallel_transport", x=x, y=y, v=v))

    def geodesic(self, x: Point, y: Point, t: float | Tensor) -> Point:
        return self._pack(self._each("geodesic", t, x=x, y=y))

    def frechet_mean(
        self,
        points: Point,
        weights: Any = None,
        *,
        tol: float | None = None,
        max_iterations: int = 1000,
    ) -> Point:
        parts = zip(self._factors, self._unpack(points, "points"), strict=True)
        return self._pack(
            [m.frechet_mean(a, weights, tol=tol, max_iterations=max_iterations) for m, a in parts]
        )

    def _median(self, points: Point, weights: Any, tol: float | None, most: int) -> Point:
        space = Joined(repr(self), [leaf for _, leaf in leaves_of(self)], leaf_weights(self))
        parts = flatten(self, points, "points")
        return unflatten(self, geometric_median(space, parts, weights, tol, most))

    def random_point(
        self,
        *batch: int,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> Point:
        return self._pack(
            [
                factor.random_point(*batch, generator=generator, dtype=dtype, device=device)
                for factor in self._factors
            ]
        )

    def random_tangent(self, x: Point, generator: torch.Generator | None = None) -> Point:
        """A unit vector whose square is shared among the factors as their dimensions are."""
        parts = zip(leaves_of(self), leaf_weights(self), flatten(self, x, "x"), strict=True)
        return unflatten(
            self,
            (
                leaf.random_tangent(part, generator) * (leaf.dim / max(self.dim, 1) / weight) ** 0.5
                for (_, leaf), weight, part in parts
            ),
        )

    def contains(self, x: Point) -> Tensor:
        return _side_by_side(self._each("contains", x=x)).all(-1)

    def is_tangent(self, x: Point, v: Point) -> Tensor:
        return _side_by_side(self._each("is_tangent", x=x, v=v)).all(-1)

    @property
    def _keys(self) -> Sequence[int | str]:
        return self._names or range(len(self._factors))

    @property
    def _factor_weights(self) -> tuple[float, ...]:
        return self._metric_weights or (1.0,) * len(self._factors)

    def _weighted(self, parts: list[Any], power: float) -> list[Any]:
        """Each factor's number or vector, times that power of its weight."""
        return [
            part if weight == 1 else map_parts(partial(torch.mul, other=weight**power), part)
            for part, weight in zip(parts, self._factor_weights, strict=True)
        ]

    def _each(self, operation: str, *rest: Any, **arguments: Point) -> list[Any]:
        columns = [self._unpack(value, name) for name, value in arguments.items()]
        return [
            getattr(factor, operation)(*parts, *rest)
            for factor, *parts in zip(self._factors, *columns, strict=True)
        ]

    def _pack(self, parts: Sequence[Any]) -> Point:
        return tuple(parts) if self._names is None else dict(zip(self._names, parts, strict=True))

    def _unpack(self, x: Point, name: str) -> list[Any]:
        if self._names is None:
            expected = f"{name} must be a tuple of {len(self._factors)} parts"
            if not isinstance(x, (tuple, list)):
                raise TypeError(f"{expected} on {self!r}, got {type(x).__name__}")
            if len(x) != len(self._factors):
                raise ValueError(f"{expected} on {self!r}, got {len(x)}")
            return list(x)
        expected = f"{name} must be a dict with the keys {list(self._names)}"
        if not isinstance(x, Mapping):
            raise TypeError(f"{expected}, got {type(x).__name__}")
        if set(x) != set(self._names):
            raise ValueError(f"{expected}, got {list(x)}")
        return [x[key] for key in self._names]

    def _arguments(self) -> dict[str, Any]:
        # Lists, since JSON tools are free to reorder the keys of an object.
        weights = {"weights": self._metric_weights} if self._metric_weights else {}
        return {"factors": self._factors, "names": self._names, **weights}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        def named(parts: Any) -> Any:
            names = arguments.get("names")
            if names is not None and len(names) != len(parts):
                raise TypeError(f"it has the names {names} for {len(parts)} factors or weights")
            if names is not None and len(set(names)) < len(names):
                raise TypeError(f"its names must differ, got {names}")
            return parts if names is None else dict(zip(names, parts, strict=True))

        factors = named([Manifold._from_config(factor) for factor in arguments.get("factors", ())])
        weights = arguments.get("weights")
        return cls(factors) if weights is None else cls(factors, named(weights))


# A point is a tree of tensors. Off a `Product` it has one leaf.


def leaves_of(manifold: Manifold) -> list[tuple[tuple[int | str, ...], Manifold]]:
    """The manifold of each tensor in a point, with the keys that lead to it."""
    if not isinstance(manifold, Product):
        return [((), manifold)]
    factors = zip(manifold._keys, manifold._factors, strict=True)
    return [((key, *path), leaf) for key, factor in factors for path, leaf in leaves_of(factor)]


def leaf_weights(manifold: Manifold) -> list[float]:
    """What the metric of each leaf is multiplied by."""
    if not isinstance(manifold, Product):
        return [1.0]
    factors = zip(manifold._factor_weights, manifold._factors, strict=True)
    return [weight * nested for weight, factor in factors for nested in leaf_weights(factor)]


def flatten(manifold: Manifold, x: Point, name: str) -> list[Any]:
    """The tensors of `x` in order; a factor that is None gives None for each of its own."""
    if not isinstance(manifold, Product):
        return [x]
    leaves: list[Any] = []
    parts = zip(manifold._keys, manifold._factors, manifold._unpack(x, name), strict=True)
    for key, factor, part in parts:
        absent = part is None
        leaves += (
            [None] * len(leaves_of(factor)) if absent else flatten(factor, part, f"{name}[{key!r}]")
        )
    return leaves


def unflatten(manifold: Manifold, leaves: Iterable[Any]) -> Point:
    leaves = iter(leaves)
    if not isinstance(manifold, Product):
        return next(leaves)
    return manifold._pack([unflatten(factor, leaves) for factor in manifold._factors])


def map_parts(function: Callable[[Any], Any], x: Point) -> Point:
    """`function` of each leaf, in order, in tuples and dicts like those of `x`."""
    if isinstance(x, dict):
        return {key: map_parts(function, part) for key, part in x.items()}
    if not isinstance(x, tuple):
        return function(x)
    parts = [map_parts(function, part) for part in x]
    return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)


def _side_by_side(values: list[Tensor]) -> Tensor:
    try:
        return torch.stack(torch.broadcast_tensors(*values), -1)
    except RuntimeError:
        got = ", ".join(f"{tuple(value.shape)} on {value.device}" for value in values)
        raise ValueError(
            f"the factors must share a device and have batches that broadcast, got {got}"
        ) from None
