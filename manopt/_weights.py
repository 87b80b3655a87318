"""Whether a weight complies with its constraint, and the nearest value that does."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ._constraint import Constraint
from ._shards import local, whole
from ._start import admit_tensor, first_iterate
from .manifolds import Manifold
from .manifolds._host import has_values
from .manifolds._inputs import working_dtype
from .manifolds._operations import require_held
from .manifolds.hyperbolic._base import Hyperbolic


def admit(weight: Tensor, constraint: Constraint, name: str, fresh: bool = False) -> Tensor | None:
    """Raise unless `weight` complies up to single precision; gives its points if it needs more."""
    x = constraint.to_points(whole(weight))
    cure = "manopt.nn.project_(model), or M.project for a bare tensor,"
    nearest = admit_tensor(constraint.manifold, x, name, cure)
    nearest = first_iterate(constraint.manifold, nearest) if fresh else nearest
    return None if nearest is x else nearest


def refuse_untied(parameters: Iterable[tuple[Tensor, str, Constraint | None]]) -> None:
    """Raise for two parameters on one memory, which `assign=True` makes of a tied pair."""
    owners: dict[Any, tuple[Tensor, str, Constraint | None]] = {}
    for weight, name, constraint in parameters:
        part = local(weight)
        if part.numel() and has_values(part):
            place = part.device, part.data_ptr()
            other, title, theirs = owners.setdefault(place, (weight, name, constraint))
            if other is not weight and (theirs or constraint):
                raise ValueError(
                    f"{title} and {name} are two parameters that share their memory, "
                    "so steps of one would break the constraint of the other; tie them again"
                )


def nearest_stored(manifold: Manifold, a: Tensor, dtype: torch.dtype) -> Tensor:
    """The projection of points that are to be stored in `dtype`."""
    if isinstance(manifold, Hyperbolic):
        return manifold._project_rounded(a, dtype)
    nearest: Tensor = manifold.project(a)
    return nearest


@torch.no_grad()
def projection(
    weight: Tensor,
    constraint: Constraint,
    name: str,
    unless_contained: bool = False,
    stored: torch.dtype | None = None,
) -> Tensor | None:
    """All of `weight`, projected; None if it is to stay, as on the meta device.

    For a mean of points, `stored` is the dtype that it is kept in.
    """
    if weight.is_meta:
        return None
    value, manifold = whole(weight), constraint.manifold
    points = constraint.to_points(value)
    if not constraint.arrange(value).isfinite().all():
        raise ValueError(f"{name} must be finite to be projected, but holds NaN or inf")
    if unless_contained and manifold.contains(points).all():
        return None

    def nearest(own: Constraint, part: Tensor) -> Tensor:
        a = own.to_points(part.to(working_dtype(part.dtype)))
        x = nearest_stored(manifold, a, stored) if stored else manifold.project(a)
        require_held(manifold, x.to(part.dtype), f"the projection of {name}")
        return own.to_weight(x, part.shape)

    return constraint.rewrite(nearest, value.clone())
