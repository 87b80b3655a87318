"""Which constraint and name each parameter of an optimizer has."""

from typing import Any

from torch import Tensor

from .._constraint import Constraint
from .._records import Found, Record, find, require_agreement
from ._group import Group
from ._member import Member


class Roster:
    """Kept beside the parameter groups, where a manifold would break a weights-only load."""

    def __init__(self, names: dict[Tensor, str], compile: bool) -> None:
        self.names, self.compile = names, compile
        #: What the groups' "manifold" entries said, and what layers and geoopt said.
        self.declared: dict[Tensor, Constraint] = {}
        self.found: dict[Tensor, Found] = {}
        self.forget()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "groups": [], "seen": None}

    def forget(self) -> None:
        """Have the next step check every weight and its state afresh."""
        self.groups: list[Group] = []
        self.seen: Any = None

    def declare(self, options: dict[str, Any], index: int, manifold: object) -> None:
        """Constrain every parameter of the group `index` to `manifold`."""
        for i, weight in enumerate(options["params"]):
            self.declared[weight] = Constraint.plain(
                manifold, weight, self._name(options, index, i)
            )

    def resolve(self, options: dict[str, Any], index: int) -> Group:
        """Look up the constraints of the group `index`."""
        found, members = find(options["params"]), []
        for i, weight in enumerate(options["params"]):
            # What was found before still holds: under FSDP2 a module hides its shards at times.
            if id(weight) in found:
                self.found[weight] = found[id(weight)]
            recorded = self.found[weight].constraint if weight in self.found else None
            name = self._name(options, index, i)
            require_agreement(self.declared.get(weight), recorded, name)
            members.append(Member(weight, self.declared.get(weight, recorded), name))
        return Group(members, self.compile)

    def current(self, param_groups: list[dict[str, Any]], state: dict[Tensor, Any]) -> list[Group]:
        """The groups, with any constraints and parameters that were added since the last step."""
        now = (Record.edition, [[*map(id, options["params"])] for options in param_groups])
        if now == self.seen:
            return self.groups
        before = {member.weight: member for group in self.groups for member in group.members}
        self.groups = [self.resolve(options, i) for i, options in enumerate(param_groups)]
        self.seen = now
        for member in (member for group in self.groups for member in group.members):
            old = before.get(member.weight)
            if old and old.constraint == member.constraint:
                member.admitted = old.admitted
            elif old:  # Momentum under another constraint means nothing under this one.
                state.pop(member.weight, None)
        return self.groups

    def _name(self, options: dict[str, Any], index: int, i: int) -> str:
        weight = options["params"][i]
        name = options["param_names"][i] if "param_names" in options else self.names.get(weight)
        owner = self.found[weight].name if weight in self.found else ""
        place = f"parameter {i} of group {index}"
        return name or (f"{owner}, {place}," if owner else place)
