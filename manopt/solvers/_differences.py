"""Gradients from costs alone."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ._variables import Variables

# The powers of 32 by which the usual step is multiplied, in the order of trial.
_LADDER = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5)


def gradient_by_differences(
    cost: Callable[[Tensor], Tensor],
    variables: Variables,
    x: Tensor,
    here: Tensor,
    entries: Iterable[int] | None = None,
    unknown: float = 0,
) -> Tensor:
    """A Euclidean gradient, by differences of fourth order along the tangent part of each axis.

    So the cost, which is `here` at `x`, is only called on the manifold. Five costs lie near a
    parabola unless the step is too long for the cost's features or too short for its rounding.
    Steps are tried until they do, which suits any unit or origin of a variable. Where no step
    changes the cost by a finite amount, the slope is `unknown`.
    """
    space, eps = variables.space, variables.space.eps
    slopes = torch.zeros_like(x, dtype=space.wide)
    for i in range(space.width) if entries is None else entries:
        axis = torch.zeros_like(slopes)
        axis[:, i] = 1
        v, flat = space.tangent(x, axis), variables.flat[:, i, None]
        # The tangent part of an axis can be mere rounding.
        pending = v.abs().amax(-1, keepdim=True) > 4 * eps
        size = (1 / variables.extent(x, v)).where(pending, 0)
        least = 8 * eps * torch.where(flat, x[:, i, None].abs(), size)
        most, usual = torch.where(flat, 32 * size.clamp_min(1), size / 4), eps ** (1 / 3) * size
        # An entry that happens to be near zero says nothing of its scale, so 1 is tried next.
        steps = [usual, usual.where(~flat, eps ** (1 / 3)), *(usual * 32.0**k for k in _LADDER)]
        best, slope = space.column(torch.inf), space.column(unknown)
        for step in steps:
            if not pending.any():
                break
            h = step.clamp(least, most).log2().round().exp2()  # So that x ± h is exact.
            a, b, c, d = (cost(space.retract(x, t * h * v)) - here for t in (1, -1, 0.5, -0.5))
            misfit = (a - b - 2 * (c - d)).abs() + (a + b - 4 * (c + d)).abs() + eps * here.abs()
            misfit = misfit / (a.abs() + b.abs())
            better = pending & (misfit < best)
            slope = ((8 * (c - d) - (a - b)) / (6 * h)).where(better, slope)
            best = misfit.where(better, best)
            pending = pending & ~(best <= 0.3 * eps ** (1 / 6))
        slopes[:, i, None] = slope
    return slopes
