"""Which constraint and name each parameter of an optimizer has."""

from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from .._constraint import Constraint
from .._records import Found, Snapshot, find, record_of_group, require_agreement, under_curvatures
from .._weights import refuse_untied
from ..manifolds.hyperbolic.curvature import Curvature
from ._curvature import LOG_CURVATURE
from ._lost import refuse_lost
from ._member import Member
from ._native import Plan


@dataclass
class Registry:
    """Kept beside the parameter groups, where a manifold would break a weights-only load."""

    torch_keys: dict[str, str]
    names: dict[Tensor, str]
    #: What the groups' "manifold" entries said, by group and by weight, for which None means that
    #: it was lifted since; and what layers said.
    manifolds: dict[int, object] = field(default_factory=dict)
    declared: dict[Tensor, Constraint | None] = field(default_factory=dict)
    found: dict[Tensor, Found] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A copy has new weights, of which the lookup has yet to hear.
        named = {a: own.constraint for a, own in self.found.items() if own.by_group}
        for weight, constraint in (named | self.declared).items():
            if constraint is not None:
                record_of_group(weight, constraint)
        self.forget()

    def known(self) -> dict[str, Any]:
        """What a copy must be told."""
        self._look_up([*self.declared])
        return {own.name: getattr(self, own.name) for own in fields(self)[1:]}

    def forget(self) -> None:
        """Have the next step check every weight and its state afresh."""
        self.groups: list[Plan] = []
        #: For each learned curvature's parameter, the members that are points of its manifolds.
        self.curvatures: dict[Tensor, list[Member]] = {}
        self.seen: Snapshot | None = None

    def declare(self, options: dict[str, Any], index: int) -> None:
        """Move the "manifold" entry of the group `index` here."""
        manifold = options.pop("manifold", None)
        if manifold is not None and manifold is not self.manifolds.get(index):
            self.withdraw(options, index)
            self.manifolds[index], self.seen = manifold, None

    def withdraw(self, options: dict[str, Any], index: int) -> None:
        self.manifolds.pop(index, None)
        for weight in options["params"]:
            self.declared.pop(weight, None)

    def resolve(self, options: dict[str, Any], index: int) -> list[Member]:
        """Look up the constraints of the group `index`."""
        self._look_up(options["params"])
        members = []
        for i, weight in enumerate(options["params"]):
            recorded, name = self.found.get(weight, Found(None, "")), self._name(options, index, i)
            constraint = self.declared.get(weight)
            if weight not in self.declared and index in self.manifolds:
                constraint = Constraint.plain(self.manifolds[index], weight, name)
            if not recorded.by_group:
                require_agreement(constraint, recorded.constraint, name)
            members.append(Member(weight, constraint or recorded.constraint, name, self.torch_keys))
        return members

    def _look_up(self, weights: list[Tensor]) -> None:
        # What was found before still holds: under FSDP2 a module hides its shards at times.
        found = find(weights)
        for weight in (a for a in weights if id(a) in found):
            self.found[weight] = found[id(weight)]
            if weight in self.declared and self.found[weight].constraint is None:
                self.declared[weight] = None

    def record(self, index: int, members: list[Member]) -> None:
        """Tell the lookup what the group `index` names, once nothing in it has been refused."""
        for member in members if index in self.manifolds else ():
            if member.constraint and member.weight not in self.declared:
                self.declared[member.weight] = member.constraint
                record_of_group(member.weight, member.constraint)

    def current(self, param_groups: list[dict[str, Any]], state: dict[Tensor, Any]) -> list[Plan]:
        """The groups, with any constraints and parameters that were added since the last step."""
        for index, options in enumerate(param_groups):
            if "manifold" in options:
                self.declare(options, index)
        if self.seen and self.seen.holds(param_groups):
            return self.groups
        before = {member.weight: member for group in self.groups for member in group.members}
        groups = [Plan(self.resolve(options, i)) for i, options in enumerate(param_groups)]
        members = [member for group in groups for member in group.members]
        refuse_untied((m.weight, m.name, m.constraint) for m in members)
        # A constraint that was lifted on purpose has left a record.
        refuse_lost(
            [m for m in members if m.weight not in before and m.weight not in self.found], state
        )
        for index, group in enumerate(groups):
            self.record(index, group.members)
        learned = {id(log_c) for log_c, *_ in under_curvatures()}
        self.groups = groups
        self.curvatures = {m.weight: [] for m in members if id(m.weight) in learned}
        self.seen = Snapshot(param_groups)
        for member in members:
            if isinstance(c := member.layout.curvature, Curvature):
                self.curvatures.setdefault(c.log_c, []).append(member)
            old = before.get(member.weight)
            if old and old.constraint == member.constraint:
                member.admitted = old.admitted
            elif old:  # Momentum under another constraint means nothing under this one.
                state.pop(member.weight, None)
        for member in members:
            if member.weight in self.curvatures and member.free:
                member.layout, member.free = LOG_CURVATURE, False
        return self.groups

    def _name(self, options: dict[str, Any], index: int, i: int) -> str:
        weight = options["params"][i]
        name = options["param_names"][i] if "param_names" in options else self.names.get(weight)
        owner = self.found[weight].name if weight in self.found else ""
        place = f"parameter {i} of group {index}"
        return name or (f"{owner}, {place}," if owner else place)
