"""How the methods that `Manifold` declares are wrapped, in it and in every subclass."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from ._host import can_look
from ._inputs import HALF, as_tensors, has_double, no_autocast
from ._linalg.lengths import in_callers_precision
from ._linalg.products import all_finite

Method = TypeVar("Method", bound=Callable[..., Any])
Gives = Literal["vector", "point", "nearest point", "number"]
# These owe their digits to double precision, so a device that lacks it hands them to the CPU.
_IN_DOUBLE = ("exp", "log", "dist", "parallel_transport", "mobius_add")


class Declaration(NamedTuple):
    """What holds for a method of the base class, and for each that overrides it."""

    #: How many of its first arguments are tensors that get the entry checks.
    arity: int
    gives: Gives
    #: The operations that its result must agree with.
    follows: tuple[str, ...]
    #: What runs in place of a built-in formula where a subclass has replaced one of those. It gets
    #: the manifold, that formula and the arguments.
    instead: Callable[..., Any]


def declare(
    arity: int = 0,
    gives: Gives = "vector",
    follows: tuple[str, ...] = (),
    instead: Callable[..., Any] | None = None,
) -> Callable[[Method], Method]:
    """A decorator for a method of the base class, whose own formula is the default `instead`."""

    def mark(method: Method) -> Method:
        def general(self: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
            return method(self, *args, **kwargs)

        method.declaration = Declaration(arity, gives, follows, instead or general)  # type: ignore[attr-defined]
        return method

    return mark


def wrap_methods(cls: Any, base: Any) -> None:
    """Wrap what `cls` brings of the methods that `base` declares, and note which it replaces."""
    replaced = set()
    for name, declared in vars(base).items():
        if (declaration := getattr(declared, "declaration", None)) is None:
            continue
        method = getattr(cls, name)
        if declaration.arity and method is not getattr(cls._reference_class, name):
            replaced.add(name)
        if isinstance(inspect.getattr_static(cls, name), (staticmethod, classmethod)):
            if declaration.arity:
                raise TypeError(f"{cls.__name__}.{name} must be an ordinary method, with self")
        elif not (cls._composite or getattr(method, "wrapper", None) is method):
            formula = _dispatching(method, name, declaration, cls, cls is base)
            wrapper: Any = formula
            if declaration.arity:
                wrapper = _with_checks(formula, name, declaration.arity, declaration.gives)
            wrapper.wrapper, wrapper.formula = wrapper, formula
            setattr(cls, name, wrapper)
    cls._replaced = frozenset(replaced)
    if "inner" in replaced:
        cls._ambient_metric = False


def _dispatching(
    method: Callable[..., Any], name: str, declaration: Declaration, home: type, general: bool
) -> Callable[..., Any]:
    """`method`, which if it is built in gives way to a variant, and to what a subclass replaces."""

    @functools.wraps(method)
    def formula(self: Any, *args: Any, **kwargs: Any) -> Any:
        variant, replaced = self._variant, self._replaced
        if (variant is None and (general or not replaced)) or not issubclass(
            self._reference_class, home
        ):
            return method(self, *args, **kwargs)
        own = (
            functools.partial(method, self)
            if variant is None
            else getattr(variant._unchecked, name)
        )
        if any(operation in replaced for operation in declaration.follows):
            return declaration.instead(self, own, *args, **kwargs)
        return own(*args, **kwargs)

    return formula


class Unchecked:
    """A manifold's methods, without the entry checks."""

    def __init__(self, manifold: Any) -> None:
        self._manifold = manifold

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        method = getattr(type(self._manifold), name)
        return functools.partial(getattr(method, "formula", method), self._manifold)


def operation(arity: int) -> Callable[[Method], Method]:
    """A decorator that gives a further method of a manifold the entry checks."""

    def decorate(formula: Method) -> Method:
        return cast(Method, _with_checks(formula, formula.__name__, arity, "vector"))

    return decorate


def _with_checks(
    formula: Callable[..., Any], name: str, arity: int, gives: Gives
) -> Callable[..., Any]:
    """The formula gets validated tensors in float32 or float64, with autocast off."""
    names = [*inspect.signature(formula).parameters][1 : arity + 1]
    names += [f"argument {i + 1}" for i in range(len(names), arity)]
    call = in_callers_precision(formula) if name in ("dist", "norm") else formula

    @functools.wraps(formula)
    def public(self: Any, *args: Any, **kwargs: Any) -> Any:
        for keyword in names[len(args) :]:
            if keyword not in kwargs:
                raise TypeError(f"{name}() is missing the argument {keyword!r}")
            args = (*args, kwargs.pop(keyword))
        tensors = as_tensors(self, names, args[:arity])
        first = tensors[0]
        if gives == "nearest point" and can_look(first) and not first.isfinite().all():
            raise ValueError(f"{names[0]} must be finite to be projected, but holds NaN or inf")
        if first.dtype in HALF:
            tensors = [tensor.float() for tensor in tensors]
        moved = name in _IN_DOUBLE and not (has_double(first) or self._replaced)
        tensors = [tensor.cpu() for tensor in tensors] if moved else tensors
        with no_autocast(first):
            result = call(self, *tensors, *args[arity:], **kwargs)
        result = result.to(first.device) if moved else result
        limit = can_look(first) and self._limit(tensors[0].dtype)
        if limit and not all_finite(result) and all(map(all_finite, tensors)):
            raise ValueError(
                f"{name} on {self!r} met a point that is off the manifold or out of range: {limit}"
            )
        if any(tensor.shape != first.shape for tensor in tensors[1:]):
            # A formula need not touch every argument, but its result has the batch of them all.
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
            batch = shape[: len(shape) - len(self.shape)]
            result = result.expand(batch if gives == "number" else shape).contiguous()
        if first.dtype in HALF:
            result = result.to(first.dtype)
            if gives.endswith("point"):
                require_held(self, result, f"the result of {name}")
        return result

    return public


def require_held(manifold: Any, point: Tensor, name: str) -> None:
    """Raise if rounding to half precision has taken `point` out of an open manifold."""
    limited = can_look(point) and manifold._limit(torch.float32)
    if limited and not point.isnan().any() and not manifold.contains(point).all():
        raise ValueError(
            f"{name} is out of range of {manifold!r} once rounded to {point.dtype}; use float32"
        )


def use_variant(manifold: Any, variant: Any) -> None:
    """For a constructor: have the private manifold `variant` serve the options of `manifold`."""
    ambient = type(manifold)._ambient_metric and variant._ambient_metric
    object.__setattr__(variant, "_stands_for", repr(manifold))
    values = (variant, variant.constant_norm, ambient)
    for name, value in zip(SET_BY_VARIANT, values, strict=True):
        object.__setattr__(manifold, name, value)


SET_BY_VARIANT = ("_variant", "constant_norm", "_ambient_metric")


def missing(manifold: Any, name: str) -> NotImplementedError:
    """The error for an operation that `manifold` lacks."""
    owner = getattr(manifold, "_stands_for", None) or repr(manifold)
    return NotImplementedError(f"{name} is not implemented on {owner}")
