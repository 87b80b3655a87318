"""How a manifold's formulas become its public operations."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ._host import can_look
from ._inputs import HALF, as_tensors, no_autocast
from ._linalg.products import all_finite
from ._motion import Motion

Formula = TypeVar("Formula", bound=Callable[..., Any])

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


def checked(formula: Callable[..., Any], name: str, arity: int) -> Callable[..., Any]:
    """The public form of a manifold's method whose first `arity` arguments are tensors.

    The formula gets validated tensors in float32 or float64, with autocast off.
    """
    signature = inspect.signature(formula)
    names = [*signature.parameters][1 : arity + 1]
    names += [f"argument {i + 1}" for i in range(len(names), arity)]
    needs_finite, scalar = name == "project", name in ("inner", "norm", "dist")

    @functools.wraps(formula)
    def public(self: Any, *args: Any, **kwargs: Any) -> Any:
        for keyword in names[len(args) :]:
            if keyword not in kwargs:
                raise TypeError(f"{name}() is missing the argument {keyword!r}")
            args = (*args, kwargs.pop(keyword))
        tensors = as_tensors(self, names, args[:arity])
        first = tensors[0]
        if needs_finite and can_look(first) and not first.isfinite().all():
            raise ValueError(f"{names[0]} must be finite to be projected, but holds NaN or inf")
        if first.dtype in HALF:
            tensors = [tensor.float() for tensor in tensors]
        with no_autocast(first):
            result = formula(self, *tensors, *args[arity:], **kwargs)
        limit = can_look(first) and self._limit(tensors[0].dtype)
        if limit and not all_finite(result) and all(map(all_finite, tensors)):
            raise ValueError(
                f"{name} on {self!r} met a point that is off the manifold or out of range: {limit}"
            )
        if any(tensor.shape != first.shape for tensor in tensors[1:]):
            # A formula need not touch every argument, but its result has the batch of them all.
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
            result = result.expand(shape[: len(shape) - len(self.shape)] if scalar else shape)
            result = result.contiguous()
        if first.dtype in HALF:
            result = result.to(first.dtype)
            if name in ("project", "retract", "exp"):
                require_held(self, result, f"the result of {name}")
        return result

    return public


def operation(arity: int) -> Callable[[Formula], Formula]:
    """A decorator that gives a further method of a manifold the entry checks."""

    def decorate(formula: Formula) -> Formula:
        return cast(Formula, checked(formula, formula.__name__, arity))

    return decorate


def add_checks(cls: Any) -> None:
    """Wrap each operation of `cls` in the entry checks, and keep its formula as `_raw_<name>`."""
    for name, arity in OPERATIONS.items():
        method, raw = getattr(cls, name), f"_raw_{name}"
        if isinstance(inspect.getattr_static(cls, name), (staticmethod, classmethod)):
            raise TypeError(f"{cls.__name__}.{name} must be an ordinary method, which takes self")
        formula = getattr(method, "formula", method)
        if formula is method and not cls._composite:
            public = checked(deferring(formula, raw), name, arity)
            public.formula = formula  # type: ignore[attr-defined]
            setattr(cls, name, public)
        setattr(cls, raw, deferring(formula, raw) if cls._has_variants else formula)
    if is_built_in(cls.norm) and not is_built_in(cls.inner):
        # A built-in norm may not go by `inner`; that of the base class does.
        formula = [vars(base)["norm"] for base in cls.__mro__ if "norm" in vars(base)][-1].formula
        cls.norm, cls._raw_norm = checked(formula, "norm", 2), formula
        cls.norm.formula = formula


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
