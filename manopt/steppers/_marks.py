"""Telling which geometry a state was made for."""

from typing import Any

import torch
from torch import Tensor

from ..manifolds import Manifold
from ..manifolds.geoopt import Geoopt


def geometry_of(manifold: Manifold, coordinates: str) -> str:
    """A name that subclasses share, and that the options which keep a state's meaning leave out."""
    kind: type = manifold._reference_class
    if kind is Manifold:
        kind = next(base for base in type(manifold).__mro__ if Manifold in base.__bases__)
    name = repr(manifold) if isinstance(manifold, Geoopt) else kind.__name__
    metric = getattr(manifold, "metric", "") if kind is manifold._reference_class else ""
    details = [metric and f"{metric} metric", coordinates and f"{coordinates} coordinates"]
    return ", ".join(filter(None, [name, *details]))


def mark(count: Tensor, geometry: str) -> None:
    """Note on a state's count what the state is for. Unlike a key, this changes no format."""
    if not torch.compiler.is_compiling():
        count.geometry = geometry  # type: ignore[attr-defined]


def mark_of(count: Any) -> str | None:
    """That note, which saving and deep copies keep, and which arithmetic drops."""
    return None if torch.compiler.is_compiling() else getattr(count, "geometry", None)
