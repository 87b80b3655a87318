"""Finding the constraint of a parameter.

A mark on a Parameter is lost whenever torch replaces it: by `assign=True`, `to_empty` or FSDP2.
So the record stays on the module that owns the parameter. To serve `model.parameters()`, which does
not tell the owner, every live record is listed here too.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._constraint import Constraint
from .manifolds._torch import flattened_parameters, members
from .manifolds.geoopt import is_geoopt_parameter

_ATTRIBUTE = "_manopt_record"
_RECORDS: "weakref.WeakSet[Record]" = weakref.WeakSet()
#: The records with a weight that no optimizer is yet known to have, as in an average of a model.
UNATTENDED: "weakref.WeakSet[Record]" = weakref.WeakSet()
# For a parameter that outlives its module, as after `torch.export`.
_MARKS = WeakIdKeyDictionary()
#: The live optimizers, whose groups may name manifolds.
OPTIMIZERS: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Found(NamedTuple):
    constraint: Constraint | None
    name: str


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
        UNATTENDED.add(self)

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
        UNATTENDED.discard(old)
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
    Record.edition += 1


def lift(module: torch.nn.Module, name: str) -> bool:
    """Free the parameter here and in the layers that it is tied to. Was it ever constrained?"""
    weight, own = members(module)[0].get(name), getattr(module, _ATTRIBUTE, None)
    places = [
        (entry, key)
        for entry in list(_RECORDS)
        for key in entry.constraints
        if weight is not None and entry.parameters.get(key) is weight
    ]
    if not (places or (own and name in own.constraints)):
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
    """What layers and geoopt's parameters say about these tensors, by `id`."""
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
        for module, name in flattened_parameters(tensor):
            if recorded(module, name):
                raise ValueError("FSDP1 flattens constrained weights; use FSDP2's fully_shard")
    return found


def homes(tensors: Iterable[Tensor]) -> list[tuple[Any, str]]:
    """The dicts that hold these tensors as constrained parameters, and their names there."""
    wanted = set(map(id, tensors))
    return [
        (entry.parameters, name)
        for entry in list(_RECORDS)
        for name, constraint in entry.constraints.items()
        if constraint and id(entry.parameters.get(name)) in wanted
    ]


def with_curvature(curvature: object) -> list[tuple[Tensor, str]]:
    """Each layer's parameter that is constrained under this curvature, with its title."""
    return [
        (entry.parameters[name], entry.title(name))
        for entry in list(_RECORDS)
        for name, constraint in entry.constraints.items()
        if constraint and constraint.curvature is curvature and name in entry.parameters
    ]


def find_with_groups(tensors: list[Tensor]) -> list[Constraint | None]:
    """The constraint of each tensor, counting the manifolds in live optimizers' groups too."""
    known = {key: found.constraint for key, found in find(tensors).items() if found.constraint}
    for optimizer in list(OPTIMIZERS):
        for weight, constraint in optimizer._manopt_registry.declared.items():
            known.setdefault(id(weight), constraint)
    return [known.get(id(tensor)) for tensor in tensors]


def require_agreement(first: Constraint | None, second: Constraint | None, name: str) -> None:
    if first is not None and second is not None and first != second:
        raise ValueError(f"{name} has two different constraints: {first} and {second}")


def _moved(title: str, name: str) -> ValueError:
    return ValueError(
        f"{title} is constrained but is no longer a parameter, as after pruning, weight_norm "
        f"or a parametrization. Undo that, or call manopt.nn.unconstrain(layer, {name!r})."
    )
