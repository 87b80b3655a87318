"""The functions of a hyperbolic network: Shimizu, Mukuta and Harada's, for either model.

Features are orthonormal coordinates of a tangent vector at the origin, so their length is a
distance. Each function works in the precision of its arguments, and returns `dtype`.
"""

import math

import torch
from torch import Tensor

from .._inputs import HALF
from .._linalg.products import length
from .._motion import Scalar
from ._base import Hyperbolic
from ._radial import radial, shortening, wide_square
from ._range import in_range, limit, radius, seen_below

# Weights shorter than this count as zero, and have no direction.
_SHORTEST = 1e-15


def exp_at_origin(
    manifold: Hyperbolic, features: Tensor, max_norm: float | None, dtype: torch.dtype
) -> Tensor:
    c = manifold._curvature_beside(features)
    space, distance = radial(features, c, manifold._outward, max_norm)
    x = manifold._completed(space, c).to(dtype)
    if dtype not in HALF and _seen_within(distance, c, radius(dtype) - 1):
        return x
    message = (
        "ToHyperbolic got features of length {}, after any clipping, which lead out of range: "
        f"{limit(dtype)}. Give it a smaller max_norm"
    )
    return in_range(manifold, x, c, [features], message, distance)


def log_at_origin(manifold: Hyperbolic, x: Tensor, dtype: torch.dtype) -> Tensor:
    c = manifold._curvature_beside(x)
    features, size = radial(manifold._space(x), c, manifold._inward)
    if not _seen_within(size, c, manifold._extent(radius(x.dtype))):
        features = features * _validity(manifold, x, c)
    return features.to(dtype)


def logits(manifold: Hyperbolic, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For each row w of `weight`, |w| times the signed distance of `x` from a hyperplane.

    That crosses the geodesic from the origin along w at a right angle, at the distance −`bias`.
    On the hyperboloid with c = 1, the sinh of the distance is ⟨x, w/|w|⟩ cosh b + x₀ sinh b.
    """
    c, space = manifold._curvature_beside(x), manifold._space(x)
    square, root = wide_square(space) * c, c**0.5
    if not seen_below(square, manifold._extent(radius(x.dtype)) ** 2):
        square = square * _validity(manifold, x, c)
    factor, time = manifold._lift(square)
    size = length(weight, 1).clamp_min(_SHORTEST) / root
    sinh = torch.nn.functional.linear(space, weight)
    if factor is not None:
        sinh = sinh * factor.to(x.dtype)
    if bias is None:
        # On the hyperboloid only the time tells of a point that is out of range.
        return (sinh / size).asinh() * (size if factor is not None else size + 0 * time.to(x.dtype))
    offset = bias * root
    return (
        torch.addcmul(sinh * (offset.cosh() / size), time.to(x.dtype), offset.sinh()).asinh() * size
    )


def from_distances(
    manifold: Hyperbolic, distances: Tensor, max_norm: float | None, dtype: torch.dtype
) -> Tensor:
    """The point with these signed distances from the coordinate hyperplanes."""
    c = manifold._curvature_beside(distances)
    scale = c**0.5
    if max_norm is not None:
        scale = (shortening(wide_square(distances), max_norm) * scale).to(distances.dtype)
    sinh = (distances * scale).sinh()
    square = wide_square(sinh)
    x = manifold._lowered(sinh, square, c).to(dtype)
    if dtype not in HALF and seen_below(square, math.sinh(radius(dtype) - 1) ** 2):
        return x
    message = (
        "HyperbolicLinear gave a point {} from the origin, which is out of range: "
        f"{limit(dtype)}. Give it a max_norm, or a smaller one"
    )
    distance = square.detach().sqrt().asinh() / c**0.5
    return in_range(manifold, x, c, [distances], message, distance)


def _seen_within(size: Tensor, c: Scalar, bound: float) -> bool:
    """Whether √c times `size` is seen to be at most `bound`."""
    if isinstance(c, float):
        return seen_below(size, bound / c**0.5)
    return seen_below(size * c.detach().sqrt(), bound)


def _validity(manifold: Hyperbolic, x: Tensor, c: Scalar) -> Tensor:
    """One for each point in range. The others are refused."""
    message = (
        f"x holds a point that is off the {type(manifold).__name__} or out of range: "
        f"{limit(x.dtype)}. manopt.nn.ToHyperbolic turns features into points"
    )
    return 1 + 0 * in_range(manifold, x.detach(), c, [x], message)[..., :1]
