"""The functions of a hyperbolic network, with their checks of range.

Features are orthonormal coordinates of a tangent vector at the origin, so their length is a
distance. Each function works in the precision of its arguments, and rounds points to `dtype`.
"""

import math

import torch
from torch import Tensor

from .._host import can_look
from .._inputs import HALF
from .._linalg.products import widen
from .._motion import Scalar
from ._base import Hyperbolic
from ._eager import evaluate, wide_length, wide_square
from ._logits import Logits, row_scales
from ._radial import FAR, Radial, scaled_down, shortening
from ._range import in_range, limit, radius, refuse, seen_below


def exp_at_origin(
    manifold: Hyperbolic, features: Tensor, max_norm: float | None, dtype: torch.dtype
) -> Tensor:
    root, length = manifold._root(features), wide_length(features)
    rule = Radial(manifold._outward, max_norm, root, length)
    if max_norm is not None and not seen_below(length, FAR * max_norm):
        features = scaled_down(features, max_norm)
        rule = rule._replace(length=wide_length(features))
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
    rule = Logits(manifold, root, size * size)
    if (scales := row_scales(weight)) is None:
        return evaluate(rule, manifold, space, weight, bias)
    if can_look(weight):  # It is rare there, and gradients times a tiny scale may underflow.
        space, weight, bias = widen(space), widen(weight), widen(bias)
    y = evaluate(rule, manifold, space, weight / scales.unsqueeze(1), bias)
    return (y * scales).to(x.dtype)


def from_distances(
    manifold: Hyperbolic, distances: Tensor, max_norm: float | None, dtype: torch.dtype
) -> Tensor:
    """The point with these signed distances from the coordinate hyperplanes."""
    root = scale = manifold._curvature_beside(distances) ** 0.5
    if max_norm is not None:
        square = wide_square(distances)
        if not seen_below(square, FAR * FAR * max_norm * max_norm):
            distances = scaled_down(distances, max_norm)
            square = wide_square(distances)
        scale = (shortening(square, max_norm) * root).to(distances.dtype)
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
