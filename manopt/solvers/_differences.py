"""Gradients from costs alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._variables import Variables


def gradient_by_differences(
    cost: Callable[[Tensor], Tensor], variables: Variables, x: Tensor, here: Tensor
) -> Tensor:
    """A Euclidean gradient, by central differences along the tangent part of each axis.

    So the cost, which is `here` at `x`, is only called on the manifold. Truncation and rounding
    balance where the second difference is eps^(2/3) of the cost. A step that misses that by far is
    taken again, which makes the result independent of each variable's unit and origin.
    """
    space, eps = variables.space, variables.space.eps
    aim, slopes = eps ** (2 / 3) * here.abs(), torch.zeros_like(x, dtype=space.wide)
    for i in range(space.width):
        axis = torch.zeros_like(slopes)
        axis[:, i] = 1
        v, flat = space.tangent(x, axis), variables.flat[:, i, None]
        # The tangent part of an axis can be mere rounding.
        pending = v.abs().amax(-1, keepdim=True) > 4 * eps
        size = (1 / variables.extent(x, v)).where(pending, 0)
        least = 16 * eps * torch.where(flat, x[:, i, None].abs().clamp_min(eps * size), size)
        most, h = torch.where(flat, 1e4, 0.01) * size, eps ** (1 / 3) * size
        for _ in range(4):
            if not pending.any():
                break
            h = h.log2().round().exp2()  # So that x ± h is exact.
            ahead, behind = (cost(space.retract(x, sign * h * v)) - here for sign in (1, -1))
            slopes[:, i, None] = torch.where(
                pending, (ahead - behind) / (2 * h), slopes[:, i, None]
            )
            factor = (aim / (ahead + behind).abs()).sqrt().nan_to_num(0.01, 1e3).clamp(1e-4, 1e3)
            faint = torch.maximum(ahead.abs(), behind.abs()) < aim
            better = (h * factor).clamp(least, most)
            pending = pending & ((better < h / 30) | (faint & (better > 4 * h)))
            h = better
    return slopes
