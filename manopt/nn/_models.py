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
from .._weights import projection
from ..manifolds._inputs import working_dtype
from ._far import reflected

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

    A point outside an open manifold is reflected in its boundary, as by `constrain`. Call it after
    whatever changes weights behind the optimizer: initialising or loading.
    """
    for name, weight, constraint in list(constrained(model)):
        given = weight if weight.is_meta else reflected(weight, constraint)[0]
        if (value := projection(given, constraint, name)) is not None:
            assign(weight, value)
    return model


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
