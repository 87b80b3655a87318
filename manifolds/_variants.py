"""Options that change the geometry, served by a private manifold that stands in for the class."""

from typing import Any, TypeVar

from ._operations import add_checks, deferring

Kind = TypeVar("Kind", bound=type)

_HOOKS = (
    *("random_point", "_defect", "_limit", "_stride"),
    *("_toward", "_geodesic", "_components", "_pulls", "_motion"),
)


def with_variants(cls: Kind) -> Kind:
    """Make the geometry of `cls` give way to that of an instance's `_variant`, if it has one."""
    for name in _HOOKS:
        setattr(cls, name, deferring(getattr(cls, name), name))
    cls._has_variants = True  # type: ignore[attr-defined]
    add_checks(cls)
    return cls


def use_variant(manifold: Any, variant: Any) -> None:
    """For the constructor of a class `with_variants`."""
    object.__setattr__(variant, "_stands_for", repr(manifold))
    object.__setattr__(manifold, "_variant", variant)
    object.__setattr__(manifold, "constant_norm", variant.constant_norm)
