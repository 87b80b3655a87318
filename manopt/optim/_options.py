"""From a rule and the options of a group, to a step for each of its parameters."""

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import MISSING
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.nn.parameter import is_lazy

from .._constraint import Constraint
from ..manifolds import Euclidean
from ..manifolds._inputs import choice, integer, number
from ..manifolds._torch import versions_of
from ..steppers import Stepper
from ..steppers._step import Step
from ._member import Member
from ._second_moment import chosen, leaves_choice

# The options that every rule has.
COMMON = ("lr", "weight_decay", "decoupled_weight_decay", "maximize", "stabilize", "capturable")
_BOOKKEEPING = ("params", "param_names", "manifold")
Factory = TypeVar("Factory", bound=Callable[..., Stepper])


def decays_by_default(rule: Factory) -> Factory:
    """Marks a rule whose weight decay nobody asked for, so that it is left out in silence."""
    rule.decays_by_default = True  # type: ignore[attr-defined]
    return rule


def takes_layout(rule: Factory) -> Factory:
    """Marks a rule that is built from a `Layout`, and not from a manifold alone."""
    rule.takes_layout = True  # type: ignore[attr-defined]
    return rule


class Layout(NamedTuple):
    """All of a weight that its step depends on."""

    constraint: Constraint
    #: For a rule that `takes_layout`, the number of columns of a matrix, if each is a point.
    columns: int = 0


class _Built(NamedTuple):
    options: dict[str, Any]
    snapshot: list[Any]
    steps: dict[tuple[int, int], tuple[Layout, Step]]
    #: The options that torch lets be tensors, read once: on a device, that waits.
    numbers: dict[str, Any]


class Steps:
    """Builds steps, and builds them again when a scheduler has changed an option."""

    def __init__(self, rule: Callable[..., Stepper], given: dict[str, Any]) -> None:
        if not (issubclass(rule, Stepper) if isinstance(rule, type) else callable(rule)):
            raise TypeError(f"rule must be a Stepper class such as manopt.Adam, got {rule!r}")
        self.rule, self.given = rule, given
        keywords = [p for p in inspect.signature(rule).parameters.values() if p.name != "nonfinite"]
        named = {p.name: p.default for p in keywords[1:] if p.kind != p.VAR_KEYWORD}
        #: The options that the rule takes.
        self.own, self._open = [*named], any(p.kind == p.VAR_KEYWORD for p in keywords)
        self.admit(given)
        for name in given:
            choice("each option", name, dict.fromkeys([*self.own, *COMMON]))
        made = [
            f.name
            for f in getattr(rule, "__dataclass_fields__", {}).values()
            if f.default is MISSING
        ]
        known = {
            k: a for k, a in named.items() if a is not inspect.Parameter.empty and k not in made
        }
        self._chooses = "second_moment" in known and leaves_choice(rule)
        if self._chooses:
            known["second_moment"] = None
        self.defaults = {"weight_decay": 0, "maximize": False, "stabilize": None} | known | given
        #: Switches that the rule has a field for, and that the optimizer so leaves off.
        self.taken_over = {name: None for name in COMMON[2:-1] if name in named}
        self._groups: dict[int, _Built] = {}
        self._takes_layout = hasattr(rule, "takes_layout")
        self._warned = hasattr(rule, "decays_by_default")

    def admit(self, group: dict[str, Any]) -> None:
        """A rule that takes any keyword gets all that a new group has."""
        if self._open:
            self.own += [k for k in group if k not in (*self.own, *COMMON, *_BOOKKEEPING)]

    def follow(self, index: int, group: dict[str, Any]) -> _Built:
        """Read the options of the group `index`. The answer is another object if they changed."""
        built = self._groups.get(index)
        if built is None or built.snapshot != [_as_now(group.get(k)) for k in built.options]:
            names = [*self.own, *(name for name in COMMON[1:] if name in self.defaults)]
            options = {name: group[name] for name in names if name in group}
            tensors = {
                k: options[k] for k in ("betas", "weight_decay") if _has_tensor(options.get(k))
            }
            if tensors and options.get("capturable"):
                raise ValueError(
                    f"with capturable=True, give {next(iter(tensors))} as numbers: a graph follows "
                    "the changes of no tensor but lr"
                )
            numbers = {
                k: [*map(float, a)] if k == "betas" else float(a) for k, a in tensors.items()
            }
            built = _Built(options, [*map(_as_now, options.values())], {}, numbers)
            self._groups[index] = built
        return built

    def of(self, index: int, members: list[Member]) -> list[Step]:
        """The step of each member of that group. Equal constraints share one."""
        options, _, steps, _ = self._groups[index]

        def step_of(member: Member) -> Step:
            own = member.layout
            by_column = self._takes_layout and (own.ndim, own.layout) == (2, -2)
            layout = Layout(own, member.weight.shape[1] if by_column else 0)
            if (key := (id(own), layout.columns)) not in steps:
                twin = next((step for other, step in steps.values() if other == layout), None)
                steps[key] = layout, twin or self._build(layout, options)
            return steps[key][1]

        for member in members:
            weight = member.weight
            if member.free and step_of(member).rule.per_tensor and not is_lazy(weight):
                member.layout = _one_point(tuple(member.own(weight).shape), weight.is_complex())
                member.free = False  # Its entries may no longer be joined with those of others.
        return [step_of(member) for member in members]

    def _build(self, layout: Layout, options: dict[str, Any]) -> Step:
        manifold, scale = layout.constraint.manifold, layout.constraint.scale
        decay = options["weight_decay"]
        decay = number("weight_decay", decay.item() if isinstance(decay, Tensor) else decay)
        decoupled = bool((options | self.taken_over).get("decoupled_weight_decay"))
        if options["stabilize"] is not None:
            integer("stabilize", options["stabilize"], 1)
        if decay and manifold.constant_norm and not self._warned:
            self._warned = True
            warnings.warn(
                f"weight_decay is left out where all points have one norm, as on {manifold!r}",
                stacklevel=2,
            )
        options = options | {"weight_decay": 0.0 if manifold.constant_norm else decay}
        if self._chooses:
            options["second_moment"] = chosen(options["second_moment"], manifold)
        domain = layout if self._takes_layout else manifold
        rule = self.rule(domain, **{name: options[name] for name in self.own if name in options})
        if not isinstance(rule, Stepper):
            raise TypeError(f"rule must build a manopt.Stepper, got a {type(rule).__name__}")
        decay = decay or rule.weight_decay
        return Step(rule, manifold, decay, scale=scale, decoupled=decoupled, hold=True)


@functools.cache
def _one_point(shape: tuple[int, ...], complex: bool) -> Constraint:
    return Constraint(Euclidean(*shape, field="complex" if complex else "real"), len(shape))


def _has_tensor(value: Any) -> bool:
    return any(
        isinstance(a, Tensor) for a in (value if isinstance(value, (tuple, list)) else [value])
    )


def _as_now(value: Any) -> Any:
    """Something to compare that changes with `value`, into which a scheduler may write."""
    if type(value) in (float, bool, int, str, type(None)):  # A test for tensors takes longer.
        return value
    if isinstance(value, (tuple, list)):
        return tuple(map(_as_now, value))
    return id(value), versions_of([value]) if isinstance(value, Tensor) else None
