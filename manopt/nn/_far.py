"""The warning that constraining a weight has moved it far.

Distance cannot tell: the default start of any layer is far from orthogonal. What matters is whether
the weight has one nearest point, which keeps its direction. Without one, the result is arbitrary.
"""

import warnings

import torch
from torch import Tensor

from .._constraint import Constraint
from .._shards import whole
from ..manifolds import SPD, DoublyStochastic, Manifold, PoincareBall, Positive, Simplex
from ..manifolds._inputs import tolerance, working_dtype
from ..manifolds._linalg.factorisations import svdvals
from ..manifolds._linalg.products import dot, largest, safe_length, sym
from ..manifolds.frames._base import Frames


def warn_if_far(
    weight: Tensor, value: Tensor, constraint: Constraint, name: str, stacklevel: int
) -> None:
    """Warn if `value`, the projection of `weight`, owes little to it."""
    manifold, dtype = constraint.manifold, working_dtype(weight.dtype)
    x, y = (constraint.to_points(a.to(dtype)) for a in (whole(weight), value))
    if cause := _cause(manifold, x, y, weight.dtype):
        distance = constraint.scale * safe_length(x - y, len(manifold.shape)).max().item()
        warnings.warn(
            f"{name} moved far, by {distance:.3g}, to get onto {manifold!r}: {cause}",
            stacklevel=stacklevel,
        )


def _cause(manifold: Manifold, x: Tensor, y: Tensor, stored: torch.dtype) -> str:
    if (outside := _beyond_edge(manifold, x, y)).any():
        return (
            f"{int(outside.sum())} of its {outside.numel()} points lay outside, and are now at the "
            "edge, where they hardly train. Initialise it first: with M.random_point, or on a ball "
            "near the origin, as manopt.nn.HyperbolicEmbedding does."
        )
    if manifold.constant_norm and _degenerate(manifold, x, y, stored):
        return (
            "it was zero or of low rank, so the result is arbitrary and the layer's output has "
            "changed. Initialise it first; of LoRA's factors, constrain the one that is not zero."
        )
    return ""


def _beyond_edge(manifold: Manifold, x: Tensor, y: Tensor) -> Tensor:
    """Which points are nearest to the boundary of an open manifold, which does not belong to it."""
    rank = len(manifold.shape)
    if isinstance(manifold, PoincareBall):
        return ~manifold.contains(x)
    if isinstance(manifold, SPD):
        outside = ~manifold.contains(sym(x))
    elif isinstance(manifold, (Positive, DoublyStochastic)):
        outside = largest((x <= 0).to(x.dtype), rank) > 0
    elif isinstance(manifold, Simplex):
        outside = (y.amin(-1) <= 2 * tolerance(y.dtype)) & ~manifold.contains(x)
    else:
        return x.new_zeros((), dtype=torch.bool)
    return outside & (largest(x, rank) > 0)  # Zero goes to the centre.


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
