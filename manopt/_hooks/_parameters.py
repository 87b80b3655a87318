"""The parameters of another library's optimizer that a constraint depends on."""

from typing import Any, NamedTuple

from torch.optim import Optimizer

from .._constraint import Constraint
from .._records import find, under_curvatures
from .._weights import refuse_untied
from ..manifolds import Euclidean, Manifold
from ..manifolds.geoopt import is_geoopt_parameter
from . import _rules


class Parameter(NamedTuple):
    weight: Any
    constraint: Constraint
    name: str
    group: int
    #: Equal for equal constraints, which need not be hashable.
    kind: int
    #: False for a learned curvature, which has the constraint and name of a weight under it.
    is_point: bool

    def refusal(self, optimizer: Optimizer, why: str) -> ValueError:
        name = self.name if self.is_point else f"{self.name}, whose Curvature it steps,"
        return _rules.refusal(optimizer, name, self.constraint.manifold, why)


def constrained(optimizer: Optimizer, earlier: list[Parameter]) -> list[Parameter]:
    """geoopt's parameters are left to geoopt's optimizers."""
    groups = optimizer.param_groups
    found = find(a for group in groups for a in group["params"] if not is_geoopt_parameter(a))
    # What was found before still holds: under FSDP2 a module hides its shards at times.
    points: dict[int, Any] = {id(p.weight): p[1:3] for p in earlier if p.is_point} | found
    known = {id(log_c): own for log_c, _, own in under_curvatures()} | points
    kinds: list[Constraint] = []
    parameters, everything = [], []
    for index, group in enumerate(groups):
        for i, weight in enumerate(group["params"]):
            constraint, name = known.get(id(weight), (None, ""))[:2]
            is_point = id(weight) in points
            if "param_names" in group and (is_point or not name):
                name = group["param_names"][i]
            name = name or f"parameter {i} of group {index}"
            everything.append((weight, name, constraint))
            if constraint is None:
                unread = isinstance(group.get("manifold"), Manifold)
                if unread and id(weight) not in _rules.delegated(optimizer):
                    raise _rules.refusal(optimizer, name, group["manifold"], _rules.GROUP_ENTRY)
            elif type(constraint.manifold) is not Euclidean:
                kinds += [constraint] * (constraint not in kinds)
                kind = kinds.index(constraint)
                parameters.append(Parameter(weight, constraint, name, index, kind, is_point))
    refuse_untied(everything if parameters else ())
    return parameters
