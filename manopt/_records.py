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

from ._constraint import Constraint
from .manifolds.geoopt import is_geoopt_parameter

_ATTRIBUTE = "_manopt_record"
_RECORDS: "weakref.WeakSet[Record]" = weakref.WeakSet()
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
        self, owner: str, parameters: Any, constraints: dict[str, Constraint | None]
    ) -> None:
        # The module's own dict of parameters: holding the module would make a reference cycle.
        self.owner, self.parameters, self.constraints = owner, parameters, constraints
        self.last_seen = {
            name: weakref.ref(parameters[name])
            for name in constraints
            if parameters.get(name) is not None
        }
        _RECORDS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and unpickled models pass through __init__, and so join the list.
        return Record, (self.owner, self.parameters, dict(self.constraints))


def record(module: torch.nn.Module, name: str, constraint: Constraint | None) -> None:
    """Note the constraint of `module`'s parameter `name`."""
    old = getattr(module, _ATTRIBUTE, None)
    constraints = {**(old.constraints if old else {}), name: constraint}
    if old:
        _RECORDS.discard(old)
    owner = f"{type(module).__name__}({module.extra_repr()})"
    setattr(module, _ATTRIBUTE, Record(owner, module._parameters, constraints))
    Record.edition += 1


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
            weight, title = entry.parameters.get(name), f"{name} of {entry.owner}"
            if weight is None and constraint is not None:
                _refuse_moved(entry, name, title, wanted)
            elif id(weight) in wanted:
                earlier = found.get(id(weight), Found(None, ""))
                if earlier.constraint is None:
                    found[id(weight)] = Found(constraint, title)
                else:
                    require_agreement(earlier.constraint, constraint, title)
    return found


def find_with_groups(tensors: list[Tensor]) -> list[Constraint | None]:
    """The constraint of each tensor, counting the manifolds in live optimizers' groups too."""
    known = {key: found.constraint for key, found in find(tensors).items() if found.constraint}
    for optimizer in list(OPTIMIZERS):
        for weight, constraint in optimizer._roster.declared.items():
            known.setdefault(id(weight), constraint)
    return [known.get(id(tensor)) for tensor in tensors]


def require_agreement(first: Constraint | None, second: Constraint | None, name: str) -> None:
    if first is not None and second is not None and first != second:
        raise ValueError(f"{name} has two different constraints: {first} and {second}")


def _refuse_moved(entry: Record, name: str, title: str, wanted: dict[int, Tensor]) -> None:
    last_seen = entry.last_seen[name]() if name in entry.last_seen else None
    if any(id(a) in wanted for a in (last_seen, *entry.parameters.values())):
        raise ValueError(
            f"{title} is constrained but is no longer a parameter, as after pruning, weight_norm "
            f"or a parametrization. Undo that, or call manopt.nn.unconstrain(layer, {name!r})."
        )
