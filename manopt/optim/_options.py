"""From a rule and the options of a group, to a step for each of its parameters."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._constraint import Constraint
from ..manifolds._inputs import choice, flag, integer, number
from ..steppers import Stepper
from ..steppers._step import Step
from ._member import Member

# The options that every rule has.
_COMMON = ("weight_decay", "decoupled_weight_decay", "maximize", "stabilize")


class Steps:
    """Builds steps, and builds them again when a scheduler has changed an option."""

    def __init__(self, rule: Callable[..., Stepper], given: dict[str, Any]) -> None:
        if not (issubclass(rule, Stepper) if isinstance(rule, type) else callable(rule)):
            raise TypeError(f"rule must be a Stepper class such as manopt.Adam, got {rule!r}")
        self.rule, self.name = rule, getattr(getattr(rule, "func", rule), "__name__", "")
        keywords = [p for p in inspect.signature(rule).parameters.values() if p.name != "nonfinite"]
        named = {p.name: p.default for p in keywords[1:] if p.kind != p.VAR_KEYWORD}
        self.given = given
        #: The options that the rule takes.
        self.own = [*named]
        if any(p.kind == p.VAR_KEYWORD for p in keywords):
            self.own += [name for name in given if name not in (*named, *_COMMON, "lr")]
        for name in given:
            choice("each option", name, dict.fromkeys([*self.own, *_COMMON, "lr"]))
        known = {
            name: value for name, value in named.items() if value is not inspect.Parameter.empty
        }
        self.defaults = {"weight_decay": 0, "maximize": False, "stabilize": None} | known | given
        self._groups: dict[int, tuple[dict[str, Any], dict[int, tuple[Constraint, Step]]]] = {}
        self._warned = False

    def of(self, index: int, group: dict[str, Any], members: list[Member]) -> list[Step]:
        """The step of each member of the group `index`. Equal constraints share one."""
        options = {name: _as_now(group[name]) for name in (*self.own, *_COMMON) if name in group}
        if index not in self._groups or self._groups[index][0] != options:
            self._groups[index] = (options, {})
        steps = self._groups[index][1]
        for layout in (member.layout for member in members if id(member.layout) not in steps):
            twin = next((step for other, step in steps.values() if other == layout), None)
            steps[id(layout)] = layout, twin or self._build(layout, options)
        return [steps[id(member.layout)][1] for member in members]

    def _build(self, layout: Constraint, options: dict[str, Any]) -> Step:
        manifold, decay = layout.manifold, number("weight_decay", options["weight_decay"])
        decoupled = flag("decoupled_weight_decay", options.get("decoupled_weight_decay", False))
        if options["stabilize"] is not None:
            integer("stabilize", options["stabilize"], 1)
        if decay and manifold.constant_norm and not self._warned:
            self._warned = True
            warnings.warn(
                f"weight_decay is left out where all points have one norm, as on {manifold!r}",
                stacklevel=2,
            )
        options = options | {"weight_decay": 0.0 if manifold.constant_norm else decay}
        rule = self.rule(manifold, **{name: options[name] for name in self.own if name in options})
        if not isinstance(rule, Stepper):
            raise TypeError(f"rule must build a manopt.Stepper, got a {type(rule).__name__}")
        decay = decay or rule.weight_decay
        return Step(rule, manifold, decay, scale=layout.scale, decoupled=decoupled)


def _as_now(value: Any) -> Any:
    """A scheduler may write into a tensor or list."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_as_now, value))
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
