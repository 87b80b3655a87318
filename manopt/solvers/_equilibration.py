"""The curvature of the cost in each variable, which undoes their units."""

import numpy as np
import torch
from torch import Tensor

from ._arrays import Array, finite, largest, read, some
from ._basis import Basis
from ._hessian import Operator
from ._variables import Variables
from .sample import Sample

# Variables whose rows of the Hessian are within this ratio of each other share one curvature.
_BALANCED = 100
# Each sweep halves the logarithm of the imbalance.
_SWEEPS = 6
# The random vectors of a sweep, and the ratio that ends the sweeps once they have begun. Among
# many variables, a few draws would leave some estimate tiny by chance.
_FEW, _MANY, _MOST_FEW = (3, 5), (8, 20), 30


def equilibrate(
    variables: Variables, here: Sample, hessian: Operator, curvature: Tensor, mask: Tensor
) -> Tensor:
    """`curvature`, changed in `mask` until C^(-1/2) H C^(-1/2) has rows of about unit length.

    This is the scaling of Ruiz (2001), with the rows' lengths estimated from products with random
    vectors. A variable in which the cost is linear counts as curved by its slope over its size.
    """
    space, x = variables.space, here.x
    steepness = variables.lengths(x, here.grad).maximum(_normal_slopes(variables, here))
    draws, aim = _FEW if space.most_dim <= _MOST_FEW else _MANY
    curvature, tiny = curvature.expand_as(x), torch.finfo(space.wide).tiny
    for sweep in range(_SWEEPS):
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


def balance(basis: Basis, here: Sample, matrix: Array, slopes: Array) -> tuple[Array, Tensor]:
    """The same from the Hessian and the gradient in `basis`.

    Returns the factor for each of its vectors, and the curvatures as rows.
    """
    variables, space, x = basis.variables, basis.space, here.x
    # An entry that has hardly left zero has no size yet by which its slope could be a curvature.
    long = variables.sizes(x).maximum(variables.flat.to(space.wide))
    sizes, pulls = read(long, _normal_slopes(variables, here))
    owners, members = basis.owners, basis.members
    linear = finite(np.fmax(np.abs(slopes), pulls[:, members]) / sizes[:, members])
    entries = finite(np.abs(matrix))
    curvature = np.fmax(entries.diagonal(0, 1, 2), linear)
    # A variable that has no curvature of its own begins with that of its strongest coupling.
    curvature = np.where(curvature > 0, curvature, entries.max(-1))
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    runs = np.cumsum(np.diff(owners, prepend=-1) != 0) - 1
    for _ in range(_SWEEPS):
        curvature = np.maximum.reduceat(curvature, starts, -1)[:, runs]
        scaling = np.where(curvature > 0, curvature, np.inf) ** -0.5
        rows = (entries * scaling[:, None]).max(-1) * scaling
        rows = np.where(curvature > 0, np.fmax(rows, linear / curvature), 1)
        if not some((rows > 2) | (np.maximum.reduceat(rows, starts, -1)[:, runs] < 0.5)):
            break
        curvature = curvature * rows
    usual = largest(curvature)
    curvature = np.where(scaling > 0, scaling**-2, np.where(usual > 0, usual, 1))
    by_variable = np.repeat(usual, basis.most, -1)
    by_variable[:, owners] = curvature
    by_variable = np.where(by_variable > 0, by_variable, 1)
    return curvature**-0.5, space.column(by_variable[:, basis.labels])


def _normal_slopes(variables: Variables, here: Sample) -> Tensor:
    """The size of the whole Euclidean gradient, whose rounding its tangent part inherits."""
    if variables.all_flat:
        return variables.lengths(here.x, here.grad)
    mixed = variables.space.gradient(here.x, variables.signs * here.egrad)
    return variables.lengths(here.x, mixed).expand_as(mixed)
