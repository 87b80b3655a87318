"""Measuring and restoring the constraints of a whole model."""

import math
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from .._constraint import Constraint
from .._records import constraints_of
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
    for name, weight, constraint in constrained(model):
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

    Call it after whatever changes weights behind the optimizer: initialising or loading.
    """
    for name, weight, constraint in list(constrained(model)):
        if (value := projection(weight, constraint, name)) is not None:
            assign(weight, value)
    return model


@torch.no_grad()
def projection(
    weight: Tensor, constraint: Constraint, name: str, unless_contained: bool = False
) -> Tensor | None:
    """All of `weight`, projected; None if it is to stay, as on the meta device."""
    if weight.is_meta:
        return None
    value, manifold = whole(weight), constraint.manifold
    points = constraint.to_points(value)
    if not constraint.arrange(value).isfinite().all():
        raise ValueError(f"{name} must be finite to be projected, but holds NaN or inf")
    if unless_contained and manifold.contains(points).all():
        return None
    value = value.clone()
    for run, own in constraint.runs():
        if own is not None:
            part = constraint.part(value, run)
            x = manifold.project(own.to_points(part.to(working_dtype(part.dtype))))
            require_held(manifold, x.to(part.dtype), f"the projection of {name}")
            part.copy_(own.to_weight(x, part.shape))
    return value


def require_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def constrained(model: torch.nn.Module) -> Iterator[tuple[str, Tensor, Constraint]]:
    """Each constrained weight of the model, once, with its name."""
    require_model(model)
    named = dict(model.named_parameters())
    constraints = constraints_of(list(named.values()))
    for (name, weight), constraint in zip(named.items(), constraints, strict=True):
        if constraint is not None:
            constraint.check(weight, name)
            yield name, weight, constraint
