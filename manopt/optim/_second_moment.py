"""The optimizers' choice of a second moment for each weight."""

import functools
from typing import Any

from ..manifolds import Manifold
from ..manifolds._inputs import choice
from ..steppers import Adam, RMSProp
from ..steppers._rule import SecondMoment

_BUILT_IN = [rule.__dataclass_fields__["second_moment"] for rule in (Adam, RMSProp)]


def chosen(given: SecondMoment | None, manifold: Manifold) -> SecondMoment:
    """`given`, or for None one for each entry as in torch, where that is sure to go downhill."""
    choice("second_moment", given, (None, "point", "element"))
    return given or ("element" if manifold._ambient_metric else "point")


def leaves_choice(rule: Any) -> bool:
    """Whether `rule` has the option of `Adam` or `RMSProp`, and nobody has given it a default."""
    if isinstance(rule, functools.partial):
        return "second_moment" not in rule.keywords and leaves_choice(rule.func)
    field = getattr(rule, "__dataclass_fields__", {}).get("second_moment")
    return field in _BUILT_IN and rule.second_moment == field.default
