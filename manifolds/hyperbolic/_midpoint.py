"""The weighted midpoint: the sum of points on the hyperboloid, scaled back onto it.

The Minkowski length of that sum cancels far from the origin. Points in single precision leave
digits to spare in double, and then attention is one matrix product. Others take `_in_the_ball`.
"""

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._host import can_look
from .._inputs import HALF, as_tensors, as_weights, has_double, no_autocast, working_dtype
from .._linalg.products import row_dot, widen
from .._motion import Scalar
from ._eager import Gradients, evaluate, wide_length
from ._range import in_range, limit, radius, refuse, seen_below

# Up to this product of two tensors' sizes, `einsum` costs more than it saves.
_SMALL = 2**20


def midpoint(manifold: Any, given: Any, weights: Any) -> Tensor:
    """The midpoint of the points along the first axis of `given`, found in double precision."""
    (points,) = as_tensors(manifold, ["points"], [given])
    if points.ndim < 2 or not points.shape[0]:
        raise ValueError(
            f"points must hold one or more points of {manifold!r} along its first axis, "
            f"got shape {tuple(points.shape)}"
        )
    dtype, space, root = points.dtype, manifold._space(points), manifold._root(points)
    length = wide_length(space)
    with no_autocast(points):
        single = isinstance(weights, Tensor) and weights.dtype == dtype == torch.float32
        weights = _read_weights(weights, points.shape[:-1], points if single else length)
        # No midpoint is further out than all its points, nor moved by 1/√c when it is rounded.
        safe = dtype not in HALF and seen_below(length, manifold._extent(radius(dtype) - 1) / root)
        if dtype == torch.float64 or not has_double(points):
            y = _in_the_ball(manifold, points.to(working_dtype(dtype)), weights)
        else:
            if not safe:
                inside = length <= manifold._extent(radius(dtype)) / root
                space = space * torch.where(inside, 1, math.nan).to(working_dtype(dtype))
            rule = Centroid(manifold, root**2, length)
            y = manifold._completed(evaluate(rule, manifold, space, weights))
    if safe:
        return y
    # The exact midpoint is in range, and only rounding can have taken this one past the end.
    share = wide_length(manifold._space(y.detach())) * (root / manifold._extent(radius(dtype)))
    y = y * torch.where(share > 1, (1 - 4 * torch.finfo(y.dtype).eps) / share, 1).to(y.dtype)
    message = f"midpoint met a point that is out of range: {limit(dtype)}"
    return in_range(manifold, y.to(dtype), root**2, [points, weights], message)


class Centroid(NamedTuple):
    """A `Rule` for the midpoint of the points with the entries `space`, in single precision."""

    manifold: Any
    #: The values of c and of |space|.
    c: Scalar
    length: Tensor

    def formula(self, c: Scalar, space: Tensor, weights: Tensor) -> Tensor:
        wide = space.double()
        return self._steps(c, c * row_dot(wide, wide), wide, weights)[0]

    def forward(self, space: Tensor, weights: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        square = (self.length * self.length).mul_(self.c)
        return self._steps(self.c, square, space.double(), weights)

    def _steps(
        self, c: Scalar, square: Tensor, space: Tensor, weights: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        factor, time = self.manifold._lift(square, space.dtype)
        lifted, shares = torch.cat([time, space * factor], -1), weights.double().unsqueeze(-1)
        sizes = [b if a == 1 else a for a, b in zip(shares.shape, lifted.shape, strict=True)]
        total = _summed(shares, lifted, [1, *sizes[1:]])
        first, rest = total.split_with_sizes([1, space.shape[-1]], -1)
        outer = (rest * rest).sum(-1, True) * c
        size = (first * first - outer).sqrt()
        divisor = size + first if self.manifold._pole else size
        y = rest / divisor
        of_sum = first, rest, outer, size, divisor, y
        return y[0].float(), (shares, square, space, factor, time, lifted, *of_sum)

    def backward(self, grad: Tensor, needs: Sequence[bool], *saved: Tensor) -> Gradients:
        _, _, shares, square, space, factor, time, lifted, *of_sum = saved
        first, rest, outer, size, divisor, y = of_sum
        by_log_c = by_space = by_weights = None
        grad = grad / divisor
        inward = (grad * y).sum(-1, True) / size  # Minus twice the gradient of size².
        by_first = (inward * (divisor if self.manifold._pole else first)).neg_()
        by_total = torch.cat([by_first, torch.addcmul(grad, inward * self.c, rest)], -1)
        if needs[2]:
            by_weights = _summed(lifted, by_total, shares.shape).squeeze(-1)
        if needs[0] or needs[1]:
            by_lifted = _summed(shares, by_total, lifted.shape)
            by_time, by_space = by_lifted.split_with_sizes([1, space.shape[-1]], -1)
            by_space = by_space * factor
            along = (by_space * space).sum(-1, True)
            outward = self.manifold._unlift(factor, time, along, by_time)
            if needs[0]:
                by_log_c = ((inward * outer).sum() + (outward * square).sum()) / 2
            by_space = torch.addcmul(by_space, space, outward * self.c)
        return by_log_c, by_space, by_weights


def _summed(a: Tensor, b: Tensor, shape: Sequence[int]) -> Tensor:
    """`(a * b).sum_to_size(shape)` for tensors with as many axes; if large, as a matrix product."""
    if not torch.compiler.is_compiling() and a.numel() * b.numel() <= _SMALL:
        return (a * b).sum_to_size(shape)
    axes = string.ascii_letters[: a.ndim]
    kept = "".join(axis for axis, size in zip(axes, shape, strict=True) if size != 1)
    return torch.einsum(f"{axes},{axes}->{kept}", a, b).reshape(shape)


def _in_the_ball(manifold: Any, points: Tensor, weights: Tensor) -> Tensor:
    """The midpoint with no cancellation, from the difference of each point and each result.

    Let m and V be the mean and c times the variance of the points under the weights w/gap, and g
    the harmonic mean of their gaps under w. The Minkowski length of the sum is then proportional to
    D = √(g² + 4V), and the midpoint is 2m / (2 − g + D).
    """
    at, weights = manifold._place(points), weights.unsqueeze(-1)
    shares = weights / at.gap
    total = shares.sum(0)
    mean, g = (shares * at.ball).sum(0) / total, weights.sum(0) / total
    offsets = at.ball - mean
    variance = at.c * (shares * row_dot(offsets, offsets)).sum(0) / total
    size = torch.add(g * g, variance, alpha=4).sqrt()
    factor = 2 / (2 - g + size)
    return manifold._point(mean * factor, size * factor, at.c)  # type: ignore[no-any-return]


def _read_weights(given: Any, batch: torch.Size, like: Tensor) -> Tensor:
    """The weights, with as many axes as the batch, and of a size whose square is in range."""
    if given is None:
        return like.new_ones(batch[0], *[1] * (len(batch) - 1))
    weights = as_weights(given, batch, like)
    values = weights.detach()
    most = values.amax(0)
    seen = can_look(most) and most.numel() and values.min().item() >= 0
    if seen and 1e-9 < most.min().item() <= most.max().item() < 1e9:
        return weights
    bad = (values.amin(0) < 0) | (most == 0) | (most == math.inf)  # NaN passes on.
    message = "weights must be finite and not negative, with a positive sum"
    return widen(weights) / refuse(most, ~bad, torch.zeros_like(most), [bad], message)
