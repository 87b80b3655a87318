"""Products of manifolds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ._linalg.products import safe_length
from .base import Device, Manifold, Point
from .geoopt import adapted


@dataclass(frozen=True, init=False, repr=False)
class Product(Manifold):
    """Several manifolds as one, with the sum of their metrics.

    Points of `Product((m1, m2))` are tuples, and points of `Product({"u": m1, "s": m2})` are dicts.
    Products nest.
    """

    _factors: tuple[Manifold, ...]
    _names: tuple[str, ...] | None
    _composite: ClassVar[bool] = True

    def __init__(self, factors: Sequence[Manifold] | Mapping[str, Manifold]) -> None:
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

    def __repr__(self) -> str:
        return f"Product({self.factors!r})"

    @property
    def factors(self) -> Any:
        """The factors, as a tuple or dict like the points."""
        return self._pack(self._factors)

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
        return _side_by_side(self._each("inner", x=x, u=u, v=v)).sum(-1)

    def norm(self, x: Point, v: Point) -> Tensor:
        return safe_length(_side_by_side(self._each("norm", x=x, v=v)), 1)

    def riemannian_gradient(self, x: Point, egrad: Point) -> Point:
        return self._pack(self._each("riemannian_gradient", x=x, egrad=egrad))

    def riemannian_hessian(self, x: Point, egrad: Point, ehess_v: Point, v: Point) -> Point:
        return self._pack(self._each("riemannian_hessian", x=x, egrad=egrad, ehess_v=ehess_v, v=v))

    def exp(self, x: Point, v: Point) -> Point:
        return self._pack(self._each("exp", x=x, v=v))

    def log(self, x: Point, y: Point) -> Point:
        return self._pack(self._each("log", x=x, y=y))

    def dist(self, x: Point, y: Point) -> Tensor:
        return safe_length(_side_by_side(self._each("dist", x=x, y=y)), 1)

    def parallel_transport(self, x: Point, y: Point, v: Point) -> Point:
        return self._pack(self._each("parallel_transport", x=x, y=y, v=v))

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
        return self._unflatten(
            leaf.random_tangent(part, generator) * (leaf.dim / max(self.dim, 1)) ** 0.5
            for (_, leaf), part in zip(self._leaves(), self._flatten(x, "x"), strict=True)
        )

    def contains(self, x: Point) -> Tensor:
        return _side_by_side(self._each("contains", x=x)).all(-1)

    def is_tangent(self, x: Point, v: Point) -> Tensor:
        return _side_by_side(self._each("is_tangent", x=x, v=v)).all(-1)

    @property
    def _keys(self) -> Sequence[int | str]:
        return self._names or range(len(self._factors))

    def _each(self, operation: str, **arguments: Point) -> list[Any]:
        columns = [self._unpack(value, name) for name, value in arguments.items()]
        return [
            getattr(factor, operation)(*parts)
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

    def _leaves(self) -> list[tuple[tuple[int | str, ...], Manifold]]:
        return [
            ((key, *path), leaf)
            for key, factor in zip(self._keys, self._factors, strict=True)
            for path, leaf in factor._leaves()
        ]

    def _flatten(self, x: Point, name: str) -> list[Any]:
        """The tensors of `x` in order; a factor that is None gives None for each of its own."""
        leaves: list[Any] = []
        for key, factor, part in zip(self._keys, self._factors, self._unpack(x, name), strict=True):
            if part is None:
                leaves += [None] * len(factor._leaves())
            else:
                leaves += factor._flatten(part, f"{name}[{key!r}]")
        return leaves

    def _unflatten(self, leaves: Iterator[Any]) -> Point:
        return self._pack([factor._unflatten(leaves) for factor in self._factors])

    def _arguments(self) -> dict[str, Any]:
        # Two lists, since JSON tools are free to reorder the keys of an object.
        return {"factors": self._factors, "names": self._names}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        factors, names = arguments.get("factors", ()), arguments.get("names")
        manifolds = [Manifold.from_config(factor) for factor in factors]
        return cls(manifolds if names is None else dict(zip(names, manifolds, strict=True)))


def _side_by_side(values: list[Tensor]) -> Tensor:
    try:
        return torch.stack(torch.broadcast_tensors(*values), -1)
    except RuntimeError:
        got = ", ".join(f"{tuple(value.shape)} on {value.device}" for value in values)
        raise ValueError(
            f"the factors must share a device and have batches that broadcast, got {got}"
        ) from None
