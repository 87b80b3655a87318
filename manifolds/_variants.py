"""Options that change the geometry, served by a private manifold that stands in for the class."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ._motion import Motion

Kind = TypeVar("Kind", bound=type)

_HOOKS = (
    *("random_point", "_defect", "_limit", "_stride"),
    *("_toward", "_components", "_pulls", "_motion"),
)


def with_variants(cls: Kind) -> Kind:
    """Make the geometry of `cls` give way to that of an instance's `_variant`, if it has one."""
    for name in _HOOKS:
        setattr(cls, name, deferring(getattr(cls, name), name))
    cls._has_variants = True  # type: ignore[attr-defined]
    cls._add_checks()  # type: ignore[attr-defined]
    return cls


def use_variant(manifold: Any, variant: Any) -> None:
    """For the constructor of a class `with_variants`."""
    object.__setattr__(variant, "_stands_for", repr(manifold))
    object.__setattr__(manifold, "_variant", variant)
    object.__setattr__(manifold, "constant_norm", variant.constant_norm)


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
        if target == "_motion" and not self._is_plain():
            return Motion(self)
        return getattr(self._variant, target)(*args, **kwargs)

    return method
