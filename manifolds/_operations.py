"""How a manifold's formulas become its public operations."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._host import can_look
from ._inputs import HALF, checked
from ._motion import Motion

# The operations that get entry checks, and how many tensors each takes.
OPERATIONS = {
    "project": 1,
    "to_tangent": 2,
    "retract": 2,
    "transport": 3,
    "inner": 3,
    "norm": 2,
    "riemannian_gradient": 2,
    "riemannian_hessian": 4,
    "exp": 2,
    "log": 2,
    "dist": 2,
    "parallel_transport": 3,
    "random_tangent": 1,
}


def add_checks(cls: Any) -> None:
    """Wrap each operation of `cls` in the entry checks, and keep its formula as `_raw_<name>`."""
    for name, arity in OPERATIONS.items():
        method, raw = getattr(cls, name), f"_raw_{name}"
        if isinstance(inspect.getattr_static(cls, name), (staticmethod, classmethod)):
            raise TypeError(f"{cls.__name__}.{name} must be an ordinary method, which takes self")
        formula = getattr(method, "formula", method)
        if formula is method and not cls._composite:
            public = checked(deferring(formula, raw), name, arity)
            public = (
                _held_in_half(public, name) if name in ("project", "retract", "exp") else public
            )
            public.formula = formula  # type: ignore[attr-defined]
            setattr(cls, name, public)
        setattr(cls, raw, deferring(formula, raw) if cls._has_variants else formula)
    if is_built_in(cls.norm) and not is_built_in(cls.inner):
        # A built-in norm may not go by `inner`; that of the base class does.
        formula = [vars(base)["norm"] for base in cls.__mro__ if "norm" in vars(base)][-1].formula
        cls.norm, cls._raw_norm = checked(formula, "norm", 2), formula
        cls.norm.formula = formula


def _held_in_half(public: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(public)
    def operation(self: Any, *args: Any, **kwargs: Any) -> Any:
        point = public(self, *args, **kwargs)
        if point.dtype in HALF:
            require_held(self, point, f"the result of {name}")
        return point

    return operation


def require_held(manifold: Any, point: Tensor, name: str) -> None:
    """Raise if rounding to half precision has taken `point` out of an open manifold."""
    limited = can_look(point) and manifold._limit(torch.float32)
    if limited and not point.isnan().any() and not manifold.contains(point).all():
        raise ValueError(
            f"{name} is out of range of {manifold!r} once rounded to {point.dtype}; use float32"
        )


def is_built_in(function: Callable[..., Any]) -> bool:
    return function.__module__.startswith(f"{__package__}.")


def deferring(own: Callable[..., Any], target: str) -> Callable[..., Any]:
    """The method `own`, which calls the variant's `target` instead. A user's stays as it is."""
    if not is_built_in(own):
        return own

    @functools.wraps(own)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._variant is None:
            return own(self, *args, **kwargs)
        if target in ("_motion", "_geodesic") and not self._is_plain():
            return Motion(self) if target == "_motion" else own(self, *args, **kwargs)
        return getattr(self._variant, target)(*args, **kwargs)

    return method
