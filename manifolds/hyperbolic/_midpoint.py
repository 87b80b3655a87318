"""The weighted midpoint: the sum of points on the hyperboloid, scaled back onto it.

In the ball let m and V be the mean and c times the variance of the points under the weights w/gap,
and g the harmonic mean of their gaps under w. The Minkowski length of the sum, which cancels far
from the origin, is then proportional to D = √(g² + 4V), and the midpoint is 2m / (2 − g + D).
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._host import can_look
from .._inputs import as_tensor, as_tensors, no_autocast, working_dtype
from .._linalg.products import row_dot
from .._motion import Scalar
from ._range import in_range, limit, refuse


def midpoint(manifold: Any, given: Any, weights: Any) -> Tensor:
    """The midpoint of the points along the first axis of `given`, found in double precision."""
    (points,) = as_tensors(manifold, ["points"], [given])
    if points.ndim < 2 or not points.shape[0]:
        raise ValueError(
            f"points must hold one or more points of {manifold!r} along its first axis, "
            f"got shape {tuple(points.shape)}"
        )
    with no_autocast(points):
        at = manifold._place(points.to(working_dtype(points.dtype)))
        weights = _read_weights(weights, points.shape[:-1], at.gap)
        spare_digits = at.gap.dtype != working_dtype(points.dtype)
        ball, gap = _in_the_ball(at.ball, at.gap, at.c, weights, spare_digits)
        y = manifold._point(ball, gap, at.c).to(points.dtype)
        message = f"midpoint met a point that is out of range: {limit(points.dtype)}"
        return in_range(manifold, y, at.c, [points, weights], message)


def _in_the_ball(
    ball: Tensor, gap: Tensor, c: Scalar, weights: Tensor, spare_digits: bool
) -> tuple[Tensor, Tensor]:
    """The midpoint and its gap.

    With `spare_digits` the variance may cancel. Then attention is one matrix product, and no tensor
    has an entry for each coordinate of each pair.
    """
    shares = weights / gap.squeeze(-1)
    total = shares.sum(0).unsqueeze(-1)
    mean = torch.einsum("k...,k...n->...n", shares, ball) / total
    g = weights.sum(0).unsqueeze(-1) / total
    if spare_digits:
        variance = 1 - g - c * row_dot(mean, mean)
    else:
        offsets = ball - mean
        variance = c * (shares.unsqueeze(-1) * row_dot(offsets, offsets)).sum(0) / total
    size = torch.add(g * g, variance, alpha=4).sqrt()
    factor = 2 / (2 - g + size)
    return mean * factor, size * factor


def _read_weights(given: Any, batch: torch.Size, like: Tensor) -> Tensor:
    """The weights, with as many axes as the batch, and a largest of 1 in each midpoint."""
    if given is None:
        return like.new_ones(batch[0], *[1] * (len(batch) - 1))
    weights = as_weights(given, batch, like)
    least, most = weights.detach().aminmax(dim=0)
    bad = (least < 0) | (most == 0) | (most == math.inf)  # NaN passes on.
    if not can_look(bad) or bad.any():
        message = "weights must be finite and not negative, with a positive sum"
        most = refuse(most, ~bad, torch.zeros_like(most), [bad], message)
    return weights / most


def as_weights(given: Any, batch: torch.Size, like: Tensor) -> Tensor:
    """The argument `weights` as a tensor that broadcasts against the batch. No value is read."""
    if isinstance(given, Tensor) and not given.is_complex():
        given = given.to(like.dtype)
    elif not isinstance(given, Tensor) and np.asarray(given).dtype == bool:
        given = np.asanyarray(given).astype(float)
    weights = as_tensor("weights", given, like)
    fits = all(a == 1 or b == 1 or a == b for a, b in zip(weights.shape, batch, strict=False))
    if weights.shape[:1] != batch[:1] or weights.ndim not in (1, len(batch)) or not fits:
        raise ValueError(
            f"weights must have shape {tuple(batch[:1])}, or as many axes as the batch "
            f"{tuple(batch)} and broadcast against it, got {tuple(weights.shape)}; "
            "for several weightings of the same points, pass points[:, None]"
        )
    return weights.reshape(*weights.shape, *[1] * (len(batch) - weights.ndim))
