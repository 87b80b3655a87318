"""Binding a layer's weight to a manifold."""

import math
from typing import TypeVar

import torch
from torch import Tensor

from .._constraint import Constraint
from .._records import find, record, recorded, require_agreement
from ..manifolds import Curvature, Manifold, Sphere, Stiefel
from ..manifolds._inputs import Field, integer, positive
from ..manifolds._torch import members
from ._models import project_weight

Layer = TypeVar("Layer", bound=torch.nn.Module)


def orthogonal(layer: Layer, name: str = "weight", *, scale: float = 1.0) -> Layer:
    """Make a weight `scale` times a matrix with orthonormal columns, or rows if it is wide.

    Axes after the first are flattened, so a convolution's filter bank is one matrix. The weight is
    projected now, unless it already complies. Returns the layer.
    """
    weight = _parameter(layer, name)
    if weight.ndim < 2:
        raise ValueError(f"{name} must have at least 2 axes, got shape {tuple(weight.shape)}")
    positive("scale", scale)
    rows, columns = weight.shape[0], math.prod(weight.shape[1:])
    manifold = Stiefel(max(rows, columns), min(rows, columns), field=_field(weight))
    if rows >= columns and weight.ndim == 2:
        return _bind(layer, name, Constraint(manifold, 2, "plain", float(scale)))
    constraint = Constraint(
        manifold, weight.ndim, "rows" if rows < columns else "columns", float(scale)
    )
    return _bind(layer, name, constraint)


def unit_norm(layer: Layer, name: str = "weight", dim: int = -1) -> Layer:
    """Make the vectors along axis `dim` of a weight unit vectors: its rows, by default.

    The weight is projected now, unless it already complies. Returns the layer.
    """
    weight = _parameter(layer, name)
    if integer("dim", dim, -weight.ndim) >= weight.ndim:
        raise ValueError(f"dim must be an axis of {name}, which has {weight.ndim}, got {dim}")
    axis = dim % weight.ndim - weight.ndim
    sphere = Sphere(weight.shape[axis], field=_field(weight))
    return _bind(layer, name, Constraint(sphere, weight.ndim, "plain" if axis == -1 else axis))


def constrain(layer: Layer, name: str, manifold: Manifold) -> Layer:
    """Make a parameter a point of `manifold`, or a batch of points if it has further leading axes.

    The weight is projected now, unless it already complies. A `Curvature` of the manifold joins
    the layer as `<name>_curvature`, unless it is there already. Returns the layer.
    """
    constraint = Constraint.plain(manifold, _parameter(layer, name), name)
    _bind(layer, name, constraint)
    c = constraint.curvature
    if isinstance(c, Curvature) and not any(c is module for module in layer.modules()):
        layer.add_module(f"{name}_curvature", c)
    return layer


def unconstrain(layer: Layer, name: str = "weight") -> Layer:
    """Lift the constraint of a parameter, which keeps its value. Returns the layer."""
    if recorded(layer, name) is None:
        raise ValueError(f"{name} of this {type(layer).__name__} is not constrained")
    record(layer, name, None)
    return layer


def _parameter(layer: torch.nn.Module, name: str) -> Tensor:
    if not isinstance(layer, torch.nn.Module):
        raise TypeError(f"layer must be a torch.nn.Module, got {type(layer).__name__}")
    names = [key for key, value in members(layer)[0].items() if value is not None]
    if name not in names:
        raise ValueError(
            f"name must be one of the {type(layer).__name__}'s own parameters {names}, got {name!r}"
        )
    weight: Tensor = layer.get_parameter(name)
    if torch.nn.parameter.is_lazy(weight):
        raise ValueError(f"{name} has no shape yet; run the lazy layer once before constraining it")
    return weight


def _field(weight: Tensor) -> Field:
    return "complex" if weight.is_complex() else "real"


def _bind(layer: Layer, name: str, constraint: Constraint) -> Layer:
    weight = layer.get_parameter(name)
    constraint.check(weight, name)
    if recorded(layer, name) is None and (tied := find([weight]).get(id(weight))):
        require_agreement(tied.constraint, constraint, name)
    project_weight(weight, constraint, name, unless_contained=True)
    record(layer, name, constraint)
    return layer
