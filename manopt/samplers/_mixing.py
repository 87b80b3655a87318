"""Whether the halves of all chains agree, by Gelman and Rubin's R-hat."""

import math

import torch
from torch import Tensor

from ..manifolds import Flag, KendallShape, Manifold

#: Above this R-hat, chains disagree.
DISAGREEMENT = 1.2
# The test for chance allows for chains that need this many draws for each independent one.
_CORRELATION = 5


def r_hat(values: Tensor, floor: Tensor | float) -> Tensor:
    """The spread of all draws over that within halves of chains, whose variance gains `floor`.

    `values` has the shape (chains, draws, *entries), and the result that of the entries.
    """
    half = values.shape[1] // 2
    parts = (torch.var_mean(part, 1) for part in (values[:, :half], values[:, -half:]))
    within, means = map(torch.cat, zip(*parts, strict=True))
    return (1 - 1 / half + means.var(0) / (within.mean(0) + floor)).sqrt()


def disagreement(leaf: Manifold, draws: Tensor, disconnected: bool) -> float:
    """The largest R-hat in the draws of a factor, or 0 if it is small or chance explains it."""
    worst, count, eps = 0.0, 0, torch.finfo(draws.dtype).eps
    for values in _statistics(leaf, draws, disconnected):
        if values.numel():
            ratios = r_hat(values, (16 * eps * values[0, 0].abs()).square())
            worst, count = max(worst, ratios.nan_to_num(0).max().item()), count + ratios.numel()
    # Laurent and Massart's bound on χ² over its degrees of freedom, for a chance of 1% in all.
    tail = math.log(100 * max(count, 1)) / (2 * len(draws) - 1)
    chance = (1 + 2 * math.sqrt(tail) + 2 * tail) * _CORRELATION / (draws.shape[1] // 2)
    return worst if worst > max(DISAGREEMENT, math.sqrt(1 + chance)) else 0.0


def _statistics(leaf: Manifold, x: Tensor, disconnected: bool) -> list[Tensor]:
    """Functions of the point: on a quotient, the same for each matrix that stands for it."""
    if leaf._quotient:  # Two diagonals of xxᴴ.
        blocks = x.split(leaf._sizes, -1) if isinstance(leaf, Flag) else [x]
        products = [torch.linalg.vecdot(a, a.roll(shift, -2)) for a in blocks for shift in (0, 1)]
        if isinstance(leaf, KendallShape):  # Signed volumes tell a shape from its mirror image.
            products.append(x.unfold(-2, x.shape[-1], 1).det())
        return products
    if disconnected and len(leaf.shape) == 2 and x.shape[-2] == x.shape[-1]:
        return [x, torch.linalg.slogdet(x).sign]
    return [x]
