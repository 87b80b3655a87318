"""The functions of a hyperbolic network, with their checks of range.

Features are orthonormal coordinates of a tangent vector at the origin, so their length is a
distance. Each function works in the precision of its arguments, and rounds points to `dtype`.
"""

import math

import torch
from torch import Tensor

from .._inputs import HALF
from .._motion import Scalar
from ._base import Hyperbolic
from ._eager import evaluate, wide_length, wide_square
from ._logits import Logits
from ._radial import Radial, shortening
from ._range import in_range, limit, radius, refuse, seen_below


def exp_at_origin(
    manifold: Hyperbolic, features: Tensor, max_norm: float | None, dtype: torch.dtype
) -> Tensor:
    root, length = manifold._root(features), wide_length(features)
    rule = Radial(manifold._outward, max_norm, root, length)
    x = manifold._completed(evaluate(rule, manifold, features)).to(dtype)
    if dtype not in HALF:
        safe = (radius(dtype) - 1) / root  # No rounding moves a point by as much as 1/√c.
        if max_norm is not None and isinstance(safe, float) and max_norm <= safe:
            if length.dtype != features.dtype or seen_below(length, torch.finfo(dtype).max):
                return x
        elif seen_below(length, safe):
            return x
    message = (
        "ToHyperbolic got features of length {}, which lead out of range: "
        f"{limit(dtype)}. Give it a smaller max_norm"
    )
    return in_range(manifold, x, root**2, [features], message, length)


def log_at_origin(manifold: Hyperbolic, x: Tensor) -> Tensor:
    space, root, length = _read_points(manifold, x)
    return evaluate(Radial(manifold._inward, None, root, length), manifold, space)


def logits(manifold: Hyperbolic, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    space, root, length = _read_points(manifold, x)
    size = length * root
    return evaluate(Logits(manifold, root, size * size), manifold, space, weight, bias)


def from_distances(
    manifold: Hyperbolic, distances: Tensor, max_norm: float | None, dtype: torch.dtype
) -> Tensor:
    """The point with these signed distances from the coordinate hyperplanes."""
    root = scale = manifold._curvature_beside(distances) ** 0.5
    if max_norm is not None:
        scale = (shortening(wide_square(distances), max_norm) * root).to(distances.dtype)
    sinh = (distances * scale).sinh()
    square = wide_square(sinh)
    x = manifold._lowered(sinh, square, root).to(dtype)
    if dtype not in HALF and seen_below(square, math.sinh(radius(dtype) - 1) ** 2):
        return x
    message = (
        "HyperbolicLinear gave a point {} from the origin, which is out of range: "
        f"{limit(dtype)}. Give it a max_norm, or a smaller one"
    )
    distance = square.detach().sqrt().asinh() / root
    return in_range(manifold, x, root**2, [distances], message, distance)


def _read_points(manifold: Hyperbolic, x: Tensor) -> tuple[Tensor, Scalar, Tensor]:
    """The entries that determine `x`, √c, and the length of those. Far points are refused."""
    space, root = manifold._space(x), manifold._root(x)
    length, bound = wide_length(space), manifold._extent(radius(x.dtype)) / root
    if not seen_below(length, bound):
        message = (
            f"x holds a point that is off the {type(manifold).__name__} or out of range: "
            f"{limit(x.dtype)}. manopt.nn.ToHyperbolic turns features into points"
        )
        space = refuse(space, length <= bound, length, [x], message)
    return space, root, length
