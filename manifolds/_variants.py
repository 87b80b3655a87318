"""Options that change the geometry, served by a private manifold that stands in for the class."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ._motion import Motion
from .base import OPERATIONS, Manifold, add_checks

Kind = TypeVar("Kind", bound=type[Manifold])

_HOOKS = ("random_point", "_defect", "_limit", "_stride", "_components", "_pulls", "_motion")


def with_variants(cls: Kind) -> Kind:
    """Make the geometry of `cls` give way to that of an instance's `_variant`, if it has one."""
    for name in (*OPERATIONS, *_HOOKS):
        own = getattr(cls, name)
        setattr(cls, name, _deferring(getattr(own, "formula", own), name))
    add_checks(cls)
    return cls


def use_variant(manifold: Manifold, variant: Manifold) -> None:
    """For the constructor of a class `with_variants`."""
    object.__setattr__(variant, "_stands_for", repr(manifold))
    object.__setattr__(manifold, "_variant", variant)
    object.__setattr__(manifold, "constant_norm", variant.constant_norm)


def _deferring(own: Callable[..., Any], name: str) -> Callable[..., Any]:
    target = f"_raw_{name}" if name in OPERATIONS else name

    @functools.wraps(own)
    def method(self: Manifold, *args: Any, **kwargs: Any) -> Any:
        if self._variant is None:
            return own(self, *args, **kwargs)
        if name == "_motion" and not self._is_plain():
            return Motion(self)
        return getattr(self._variant, target)(*args, **kwargs)

    return method
