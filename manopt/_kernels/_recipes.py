"""The built-in rules in the kernels' terms. A subclass with another `direction` has no recipe."""

from typing import Any

from ..optim.rmsprop import _FullRMSProp
from ..steppers import Adam, GradientDescent, Momentum, RMSProp
from . import RECIPES, Recipe


def _momentum(rule: Momentum) -> Recipe:
    fields = {"first": rule.momentum, "dampening": rule.dampening, "variant": rule.nesterov}
    return Recipe("momentum", ("velocity",), (), tuple(fields.items()))


def _rmsprop(rule: Any, momentum: float = 0.0, centered: bool = False) -> Recipe:
    vectors = ("mean",) * centered + ("velocity",) * (momentum > 0)
    fields = {"first": momentum, "second": rule.rho, "eps": rule.eps, "variant": centered}
    return Recipe("rmsprop", vectors, ("square_average",), tuple(fields.items()))


def _adam(rule: Adam) -> Recipe:
    moments = ("second_moment", "max_second_moment")[: 1 + rule.amsgrad]
    first, second = rule.betas
    fields = {"first": first, "second": second, "eps": rule.eps, "variant": rule.amsgrad}
    return Recipe("adam", ("first_moment",), moments, tuple(fields.items()))


def register() -> None:
    RECIPES[GradientDescent.direction] = lambda rule: Recipe("descent")
    RECIPES[Momentum.direction] = _momentum
    RECIPES[RMSProp.direction] = _rmsprop
    RECIPES[_FullRMSProp.direction] = lambda r: _rmsprop(r, r.momentum, bool(r.centered))
    RECIPES[Adam.direction] = _adam
