"""Measuring and restoring the constraints of a whole model."""

import math
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from .._constraint import Constraint
from .._records import find_with_groups
from .._shards import assign, whole
from .._start import distance_from
from ..manifolds._inputs import working_dtype
from ..manifolds._operations import require_held

Model = TypeVar("Model", bound=torch.nn.Module)


def check(model: torch.nn.Module) -> dict[str, float]:
    """The Euclidean distance of each constrained weight from its manifold, by name.

    For a batch of points it is that of the furthest; for a weight that is not finite, inf.
    """
    report = {}
    for name, weight, constraint in _constrained(model):
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values to check")
        x = constraint.to_points(whole(weight).to(working_dtype(weight.dtype)))
        finite = x.isfinite().all()
        report[name] = (
            constraint.scale * distance_from(constraint.manifold, x) if finite else math.inf
        )
    return report


def project_(model: Model) -> Model:
    """Move each constrained weight to the nearest point of its manifold. Returns the model.

    Call it after whatever changes weights behind the optimizer: initialising, loading, averaging.
    """
    for name, weight, constraint in list(_constrained(model)):
        project_weight(weight, constraint, name)
    return model


@torch.no_grad()
def project_weight(
    weight: Tensor, constraint: Constraint, name: str, unless_contained: bool = False
) -> None:
    """Project `weight` in place. One on the meta device has nothing to project."""
    if weight.is_meta:
        return
    value, manifold = whole(weight), constraint.manifold
    if not value.isfinite().all():
        raise ValueError(f"{name} must be finite to be projected, but holds NaN or inf")
    if not (unless_contained and manifold.contains(constraint.to_points(value)).all()):
        x = manifold.project(constraint.to_points(value.to(working_dtype(value.dtype))))
        require_held(manifold, x.to(value.dtype), f"the projection of {name}")
        assign(weight, constraint.to_weight(x, weight.shape))


def _constrained(model: torch.nn.Module) -> Iterator[tuple[str, Tensor, Constraint]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    named = dict(model.named_parameters())
    constraints = find_with_groups(list(named.values()))
    for (name, weight), constraint in zip(named.items(), constraints, strict=True):
        if constraint is not None:
            constraint.check(weight, name)
            yield name, weight, constraint
