"""Finding the constraint of a parameter.

A mark on a Parameter is lost whenever torch replaces it: by `assign=True`, `to_empty` or FSDP2.
So the record stays on the module that owns the parameter. To serve `model.parameters()`, which does
not tell the owner, every live record is listed here too. A manifold that an optimizer's group names
has no module, and stays with the tensor for as long as that lives.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._constraint import Constraint
from .manifolds import Curvature
from .manifolds._torch import flattened_parameters, members
from .manifolds.geoopt import is_geoopt_parameter

_ATTRIBUTE = "_manopt_record"
_RECORDS: "weakref.WeakSet[Record]" = weakref.WeakSet()
# For a parameter that outlives its module, as after `torch.export`.
_MARKS = WeakIdKeyDictionary()
_NAMED = WeakIdKeyDictionary()
#: Called whenever a constraint is made, copied or loaded.
LISTENERS: list[Callable[[], None]] = []


class Found(NamedTuple):
    constraint: Constraint | None
    name: str
    #: Whether it comes from an optimizer's group, and so gives way to any other.
    by_group: bool = False


class Record:
    """The constraints of one module, by its parameters' names. None is one that was lifted."""

    #: Grows with every change to any record, so that an optimizer knows when to look again.
    edition = 0

    def __init__(
        self, owner: str, parameters: Any, children: Any, constraints: dict[str, Constraint | None]
    ) -> None:
        # The module's own dicts: holding the module itself would make a reference cycle.
        self.owner, self.parameters, self.children = owner, parameters, children
        self.constraints = constraints
        for name, constraint in constraints.items():
            if parameters.get(name) is not None:
                _MARKS[parameters[name]] = Found(constraint, self.title(name))
        _RECORDS.add(self)
        _announce()

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and unpickled models pass through __init__, and so join the list.
        return Record, (self.owner, self.parameters, self.children, dict(self.constraints))

    def title(self, name: str) -> str:
        return f"{name} of {self.owner}"

    def successors(self) -> list[Tensor]:
        """The parameters that may have taken the place of one that is gone."""
        wrappers = self.children.get("parametrizations")
        return [*self.parameters.values(), *(wrappers.parameters() if wrappers else ())]


def record(module: torch.nn.Module, name: str, constraint: Constraint | None) -> None:
    """Note the constraint of `module`'s parameter `name`."""
    old = getattr(module, _ATTRIBUTE, None)
    constraints = {**(old.constraints if old else {}), name: constraint}
    if old:
        _RECORDS.discard(old)
    owner = f"{type(module).__name__}({module.extra_repr()})"
    setattr(module, _ATTRIBUTE, Record(owner, *members(module), constraints))
    if constraint is None:  # The old parameter may have moved, and kept its mark.
        for weight in getattr(module, _ATTRIBUTE).successors():
            if (
                weight is not None
                and weight in _MARKS
                and _MARKS[weight].name == f"{name} of {owner}"
            ):
                del _MARKS[weight]
    if (weight := members(module)[0].get(name)) is not None:
        _NAMED.pop(weight, None)
    Record.edition += 1


def record_of_group(weight: Tensor, constraint: Constraint) -> None:
    """Note the constraint that a group names, in place of what an earlier group named."""
    _NAMED[weight] = Found(constraint, "", by_group=True)
    Record.edition += 1
    _announce()


def _announce() -> None:
    for listener in LISTENERS:
        listener()


def lift(module: torch.nn.Module, name: str) -> bool:
    """Free the parameter here and in the layers that it is tied to. Was it ever constrained?"""
    weight, own = members(module)[0].get(name), getattr(module, _ATTRIBUTE, None)
    places = [
        (entry, key)
        for entry in list(_RECORDS)
        for key in entry.constraints
        if weight is not None and entry.parameters.get(key) is weight
    ]
    named = weight is not None and weight in _NAMED
    if not (places or named or (own and name in own.constraints)):
        return False
    for entry, key in places:
        if entry is not own or key != name:  # The marks of its own record are for `record`.
            entry.constraints[key] = None
    record(module, name, None)
    return True


def recorded(module: torch.nn.Module, name: str) -> Constraint | None:
    own = getattr(module, _ATTRIBUTE, None)
    return own.constraints.get(name) if own else None


def find(tensors: Iterable[Tensor]) -> dict[int, Found]:
    """The constraints of these tensors by `id`: from geoopt, from their layers, or from a group."""
    wanted = {id(tensor): tensor for tensor in tensors}
    found = {
        key: Found(Constraint.plain(tensor.manifold, tensor, "a ManifoldParameter"), "")  # type: ignore[attr-defined]
        for key, tensor in wanted.items()
        if is_geoopt_parameter(tensor)
    }
    for entry in list(_RECORDS):
        for name, constraint in entry.constraints.items():
            weight, title = entry.parameters.get(name), entry.title(name)
            if weight is None and constraint is not None:
                if any(id(a) in wanted for a in entry.successors()):
                    raise _moved(title, name)
            elif id(weight) in wanted:
                earlier = found.get(id(weight), Found(None, ""))
                if earlier.constraint is None:
                    found[id(weight)] = Found(constraint, title)
                else:
                    require_agreement(earlier.constraint, constraint, title)
    for key, tensor in wanted.items():
        if key not in found and tensor in _MARKS:
            found[key] = _MARKS[tensor]
        if tensor in _NAMED and not (key in found and found[key].constraint):
            found[key] = _NAMED[tensor]
        for module, name in flattened_parameters(tensor):
            if recorded(module, name):
                raise ValueError("FSDP1 flattens constrained weights; use FSDP2's fully_shard")
    return found


def constraints_of(tensors: Sequence[Tensor]) -> list[Constraint | None]:
    """What `find` says, in order."""
    found = find(tensors)
    return [found[id(a)].constraint if id(a) in found else None for a in tensors]


class Snapshot:
    """Tells whether `find` may have another answer for the parameters of an optimizer's groups."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.edition, self.ids = Record.edition, _ids(groups)
        wanted = {key for group in self.ids for key in group}
        self.homes = [
            (entry.parameters, name)
            for entry in list(_RECORDS)
            for name, constraint in entry.constraints.items()
            if constraint and id(entry.parameters.get(name)) in wanted
        ]

    def holds(self, groups: list[dict[str, Any]]) -> bool:
        same = self.edition == Record.edition and self.ids == _ids(groups)
        return same and all(name in home for home, name in self.homes)


def _ids(groups: list[dict[str, Any]]) -> list[list[int]]:
    return [[*map(id, group["params"])] for group in groups]


def under_curvatures() -> list[tuple[Tensor, Tensor, Found]]:
    """For each layer's weight that depends on a `Curvature`: log c, the weight and its record."""
    return [
        (c.log_c, entry.parameters[name], Found(constraint, entry.title(name)))
        for entry in list(_RECORDS)
        for name, constraint in entry.constraints.items()
        if constraint and isinstance(c := constraint.curvature, Curvature)
        if name in entry.parameters
    ]


def require_agreement(first: Constraint | None, second: Constraint | None, name: str) -> None:
    if first is not None and second is not None and first != second:
        raise ValueError(f"{name} has two different constraints: {first} and {second}")


def _moved(title: str, name: str) -> ValueError:
    return ValueError(
        f"{title} is constrained but is no longer a parameter, as after pruning, weight_norm "
        f"or a parametrization. Undo that, or call manopt.nn.unconstrain(layer, {name!r})."
    )
