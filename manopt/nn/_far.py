"""The point at which `constrain` and `project_` start a weight, however far off it is.

That is the nearest point. Outside an open manifold there is none: the projection lies next to the
boundary, which the metric puts very far from all other points. So a point that is well outside is
reflected in the boundary, and starts as far inside.
"""

import warnings

import torch
from torch import Tensor

from .._constraint import Constraint
from .._shards import whole
from .._weights import projection
from ..manifolds import SPD, DoublyStochastic, Manifold, PoincareBall, Positive, Simplex
from ..manifolds._inputs import tolerance, working_dtype
from ..manifolds._linalg.factorisations import eigh, svdvals
from ..manifolds._linalg.products import dot, largest, safe_length, sym, widen
from ..manifolds._linalg.spectral import from_eigen
from ..manifolds.frames._base import Frames

# A point that is outside by less than this share of its size was rounded, as by half precision.
_ROUNDED = 0.01
_OUTSIDE = (
    "{} of its {} points lay outside or on the boundary, and start about as far inside. If their "
    "values matter, check the manifold's options; otherwise initialise the weight first, as with "
    "M.random_point."
)
_LOW_RANK = (
    "it is zero or of low rank, so the missing directions are chosen for it. If you do not mean "
    "that, initialise it first; of LoRA's factors, constrain the one that is not zero."
)


def starting_value(
    weight: Tensor, constraint: Constraint, name: str, stacklevel: int
) -> Tensor | None:
    """All of `weight`, moved onto its manifold; None if it is to stay."""
    if weight.is_meta:
        return None
    manifold, dtype = constraint.manifold, working_dtype(weight.dtype)
    given, edge = reflected(weight, constraint)
    cause = _OUTSIDE.format(int(edge.sum()), edge.numel()) if edge.any() else ""
    value = projection(given, constraint, name, unless_contained=True)
    if value is not None and manifold.constant_norm and not cause:
        x, y = (constraint.to_points(a.to(dtype)) for a in (given, value))
        cause = _LOW_RANK if _degenerate(manifold, x, y, weight.dtype) else ""
    if cause:
        warnings.warn(f"{name} moved far to get onto {manifold!r}: {cause}", stacklevel=stacklevel)
    return given if value is None and cause else value


def reflected(weight: Tensor, constraint: Constraint) -> tuple[Tensor, Tensor]:
    """All of `weight` with its far points reflected, and which points were `_beyond_edge`."""
    manifold, given = constraint.manifold, whole(weight)
    x = constraint.to_points(given.to(working_dtype(given.dtype)))
    edge = _beyond_edge(manifold, x) if x.isfinite().all() else x.new_zeros((), dtype=torch.bool)
    if edge.any():
        own, rank = sym(x) if isinstance(manifold, SPD) else x, len(manifold.shape)
        excess = safe_length(own - manifold.project(own), rank)
        far, x = edge & (excess > _ROUNDED * safe_length(own, rank)), x.clone()
        x[far] = _reflect(manifold, widen(x[far])).to(x.dtype)
        given = constraint.to_weight(x, given.shape).to(given.dtype)
    return given, edge


def _beyond_edge(manifold: Manifold, x: Tensor) -> Tensor:
    """Which points are nearest to the boundary of an open manifold, which does not belong to it."""
    rank = len(manifold.shape)
    if isinstance(manifold, PoincareBall):
        return ~manifold.contains(x)
    if isinstance(manifold, SPD):
        outside = ~manifold.contains(sym(x))
    elif isinstance(manifold, (Positive, DoublyStochastic)):
        outside = largest((x <= 0).to(x.dtype), rank) > 0
    elif isinstance(manifold, Simplex):
        outside = (manifold.project(x).amin(-1) <= 2 * tolerance(x.dtype)) & ~manifold.contains(x)
    else:
        return x.new_zeros((), dtype=torch.bool)
    return outside & (largest(x, rank) > 0)  # Zero goes to the centre.


@torch.no_grad()
def _reflect(manifold: Manifold, x: Tensor) -> Tensor:
    """The mirror images of points that are `_beyond_edge`."""
    if isinstance(manifold, PoincareBall):  # Inversion in the rim: x / (c|x|²).
        size = safe_length(x, 1).unsqueeze(-1)
        return x / size / (manifold._curvature(x) * size)
    if isinstance(manifold, SPD):
        values, vectors = eigh(sym(x))
        return sym(from_eigen(values.abs(), vectors))
    return x.abs() / x.abs().sum(-1, True) if isinstance(manifold, Simplex) else x.abs()


def _degenerate(manifold: Manifold, x: Tensor, y: Tensor, stored: torch.dtype) -> bool:
    """Whether a matrix has at most half the rank of a point, or most vectors are zero."""
    size = largest(x, len(manifold.shape), keepdim=True)
    if len(manifold.shape) < 2:  # One may be an embedding's padding row.
        return 2 * int((size == 0).sum()) > size.numel()
    if (size == 0).any() or not isinstance(manifold, Frames):
        return bool((size == 0).any())
    # The squared cosine between a matrix and its polar factor is at most its share of full rank.
    x = x / size
    suspects = x[dot(x, y, 2).square() <= 0.51 * dot(x, x, 2) * dot(y, y, 2)]
    # Rounding each entry to half precision moves a singular value by up to eps/2 of this norm.
    rounding = torch.finfo(stored).eps / 2 * safe_length(suspects, 2)
    noise = max(x.shape[-2:]) * torch.finfo(x.dtype).eps
    values = svdvals(suspects)
    rank = (values > torch.maximum(rounding[..., None], noise * values[..., :1])).sum(-1)
    return bool((2 * rank <= manifold.p).any())
