"""The curvature of the cost in each variable, which undoes their units."""

import torch
from torch import Tensor

from ._hessian import Operator
from ._objective import Sample
from ._space import fixed_generator
from ._variables import Variables

# Variables whose rows of the Hessian are within this ratio of each other share one curvature.
_BALANCED = 100


def equilibrate(
    variables: Variables, here: Sample, hessian: Operator, curvature: Tensor, mask: Tensor
) -> Tensor:
    """`curvature`, changed in `mask` until C^(-1/2) H C^(-1/2) has rows of about unit length.

    This is the scaling of Ruiz (2001), with the rows' lengths estimated from products with random
    vectors. A variable in which the cost is linear counts as curved by its slope over its size.
    """
    space, x = variables.space, here.x
    signs = space.noise(fixed_generator()).sign()
    # With the normal part of the Euclidean gradient, whose rounding the tangent part inherits.
    slopes = (here.grad, space.gradient(x, signs * here.egrad))
    steepness = torch.maximum(*(variables.lengths(x, slope) for slope in slopes))
    # Among many variables, a few draws would leave some estimate tiny by chance.
    draws, aim = (3, 5) if space.most_dim <= 30 else (8, 20)
    curvature, tiny = curvature.expand_as(x), torch.finfo(space.wide).tiny
    for sweep in range(6):
        sizes, sweeping = variables.sizes(x), mask
        root, squares = curvature.sqrt(), torch.zeros_like(curvature)
        ratio = torch.where((curvature == curvature[:, :1]).all(-1, keepdim=True), _BALANCED, aim)
        for k in range(1, draws + 1):
            v = variables.directions(x, sweep * draws + k) / root
            squares = squares + (variables.lengths(x, hessian(v * mask)) / root).square()
            logs = torch.fmax((squares / k).sqrt(), steepness / sizes / curvature).log()
            known = logs.isfinite() & (sizes > 0)
            mean = (logs.where(known, 0).sum(-1, True) / known.sum(-1, True)).nan_to_num(0)
            logs = logs.where(known, mean)
            balanced = mask & ((logs.amax(-1, True) - logs.amin(-1, True)).exp() <= ratio)
            curvature, mask = curvature.where(~balanced, curvature * mean.exp()), mask & ~balanced
            if not (unbalanced := bool(mask.any())):
                break
        curvature = curvature.where(~mask, curvature * logs.exp()).clamp_min(tiny)
        variables.bound_sizes(x, here.cost, curvature, sweeping)
        if not unbalanced:
            break
    return curvature
