"""Binding a layer's weight to a manifold."""

import math
from collections.abc import Sequence
from typing import Literal, TypeVar

import torch
from torch import Tensor

from .._constraint import Constraint
from .._records import find, lift, record, recorded, require_agreement
from .._shards import assign
from ..manifolds import Curvature, Manifold, Sphere, Stiefel
from ..manifolds._inputs import Field, integer, positive
from ..manifolds._torch import members
from ._far import starting_value

Layer = TypeVar("Layer", bound=torch.nn.Module)


def orthogonal(
    layer: Layer,
    name: str = "weight",
    *,
    scale: float = 1.0,
    blocks: int = 1,
    which: Sequence[int] | None = None,
    dim: int | None = None,
    batch_dims: int = 0,
) -> Layer:
    """Make a weight `scale` times a matrix with orthonormal columns, or rows if it is wide.

    Axes after the first are flattened, so a convolution's filter bank is one matrix. `blocks` cuts
    the first axis, or the second if that is `dim`, into equal slices, each a matrix of its own;
    those that `which` omits stay free. With `batch_dims`, so many leading axes are a batch, and
    the matrix starts at the next.

    The weight is projected now, unless it already complies. Returns the layer.
    """
    weight = parameter(layer, name)
    constraint = as_orthogonal(
        weight, name, scale=scale, blocks=blocks, which=which, dim=dim, batch_dims=batch_dims
    )
    return _bind(layer, name, constraint)


def unit_norm(layer: Layer, name: str = "weight", dim: int = -1) -> Layer:
    """Make the vectors along axis `dim` of a weight unit vectors: its rows, by default.

    The weight is projected now, unless it already complies. Returns the layer.
    """
    return _bind(layer, name, as_unit_norm(parameter(layer, name), name, dim=dim))


def constrain(layer: Layer, name: str, manifold: Manifold) -> Layer:
    """Make a parameter a point of `manifold`, or a batch of points if it has further leading axes.

    The weight is projected now, unless it already complies; a point outside an open manifold is
    reflected in its boundary. A `Curvature` of the manifold joins the layer as `<name>_curvature`,
    unless it is there already. Returns the layer.
    """
    constraint = Constraint.plain(manifold, parameter(layer, name), name)
    _bind(layer, name, constraint)
    adopt_curvature(layer, name, constraint)
    return layer


def unconstrain(layer: Layer, name: str = "weight") -> Layer:
    """Lift the constraint of a parameter, which keeps its value. Returns the layer.

    A tied weight is freed in all its layers, by a call on any of them.
    """
    if not lift(layer, name):
        raise ValueError(f"{name} of this {type(layer).__name__} is not constrained")
    return layer


def as_orthogonal(
    weight: Tensor,
    name: str,
    *,
    scale: float = 1.0,
    blocks: int = 1,
    which: Sequence[int] | None = None,
    dim: int | None = None,
    batch_dims: int = 0,
) -> Constraint:
    shape, first = tuple(weight.shape), integer("batch_dims", batch_dims, 0)
    if weight.ndim < first + 2:
        raise ValueError(f"{name} must have at least {first + 2} axes, got shape {shape}")
    scale, blocks = positive("scale", scale), integer("blocks", blocks, 1)
    axis = first if dim is None else _axis(dim, weight, name)
    if axis not in (first, first + 1):
        raise ValueError(
            f"dim must be {first} or {first + 1}, where the rows and the columns of {name} start, "
            f"got {dim}"
        )
    if shape[axis] % blocks:
        raise ValueError(
            f"blocks must divide axis {axis} of {name}, which has shape {shape}, got {blocks}"
        )
    block = [size // blocks if i == axis else size for i, size in enumerate(shape)]
    rows, columns = block[first], math.prod(block[first + 1 :])
    manifold = Stiefel(max(rows, columns), min(rows, columns), field=_field(weight))
    chosen = _chosen(which, blocks)
    if rows >= columns and weight.ndim == first + 2 and blocks == 1:
        return Constraint(manifold, weight.ndim, "plain", scale)
    layout: Literal["rows", "columns"] = "rows" if rows < columns else "columns"
    side_by_side = blocks > 1 and axis > first
    return Constraint(manifold, weight.ndim, layout, scale, first, blocks, chosen, side_by_side)


def as_unit_norm(weight: Tensor, name: str, *, dim: int = -1) -> Constraint:
    axis = _axis(dim, weight, name) - weight.ndim
    sphere = Sphere(weight.shape[axis], field=_field(weight))
    return Constraint(sphere, weight.ndim, "plain" if axis == -1 else axis)


def adopt_curvature(layer: torch.nn.Module, name: str, constraint: Constraint) -> None:
    c = constraint.curvature
    if isinstance(c, Curvature) and not any(c is module for module in layer.modules()):
        layer.add_module(f"{name}_curvature", c)


def parameter(layer: torch.nn.Module, name: str) -> Tensor:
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


def _axis(dim: int, weight: Tensor, name: str) -> int:
    if integer("dim", dim, -weight.ndim) >= weight.ndim:
        raise ValueError(f"dim must be an axis of {name}, which has {weight.ndim}, got {dim}")
    return int(dim) % weight.ndim


def _chosen(which: Sequence[int] | None, blocks: int) -> tuple[int, ...] | None:
    """The constrained blocks in order; None for all."""
    if which is None:
        return None
    if not isinstance(which, (tuple, list, range)):
        raise TypeError(f"which must be a list of block numbers such as [0, 1], got {which!r}")
    chosen = sorted({integer("each entry of which", block, 0) for block in which})
    if not chosen or len(chosen) < len(which) or chosen[-1] >= blocks:
        raise ValueError(
            f"which must list one or more different blocks below blocks={blocks}, got {which!r}"
        )
    return tuple(chosen) if len(chosen) < blocks else None


def _field(weight: Tensor) -> Field:
    return "complex" if weight.is_complex() else "real"


def _bind(layer: Layer, name: str, constraint: Constraint) -> Layer:
    weight = layer.get_parameter(name)
    constraint.check(weight, name)
    tied = None if recorded(layer, name) else find([weight]).get(id(weight))
    if tied and not tied.by_group:
        require_agreement(tied.constraint, constraint, name)
    if (value := starting_value(weight, constraint, name, 4)) is not None:
        assign(weight, value)
    record(layer, name, constraint)
    return layer
