"""On a quotient manifold, a cost must have one value for all the tensors that stand for a point."""

import numpy as np
import torch
from torch import Tensor

from ..manifolds import Manifold
from ..manifolds._linalg.products import widen
from ._arrays import Array, read, some
from ._space import dot
from .problem import Problem
from .sample import Sample

# The lengths of the move that finds the direction of those tensors, and of the one that tests it.
_STEP, _FAR = 1e-5, 0.01
# A slope is suspect beyond this share of the slopes across, and this multiple of the noise.
_SHARE, _CLEAR = 1e-4, 100
# The second slope confirms the first if it is within this share of it.
_AGREEMENT = 0.1
# The moves, in roundings, that show the noise of a cost without a gradient.
_NUDGES = (-7, 5, 11)


def is_invariant(problem: Problem, here: Sample, *, differenced: bool = False) -> Array:
    """False where the cost has a slope along those tensors, which no step can follow.

    A first estimate of that slope may be only rounding, so two more costs further out decide. It
    comes from the gradient, unless there is none, or it is `differenced` along the tangents alone.
    """
    space, x, passed = problem.space, here.x, np.ones((problem.count, 1), np.bool_)
    if not (space.count and any(map(_is_quotient, space.leaves))):
        return passed
    a = x * space.fixed_noise(0)
    v = space.join(space.each(_vertical, x, a, wide=True))

    def rise(direction: Tensor, t: float) -> Array:
        return read(problem.cost(space.join(space.each(_moved, x, t * direction))) - here.cost)[0]

    def slope_over(t: float) -> Array:
        slope: Array = (rise(v, t) - rise(v, -t)) / (2 * t)
        return slope

    if differenced:
        slope = slope_over(_FAR * _AGREEMENT)
        across = np.abs(rise(space.join(space.each(_horizontal, x, a, wide=True)), _FAR)) / _FAR
        jumps = [np.abs(rise(v, n * problem.eps)) for n in _NUDGES]
        noise = np.fmax.reduce([problem.eps * np.abs(problem.read(here).cost), *jumps])
        noise = noise / _AGREEMENT
    else:
        slope, across = read(dot(here.egrad, v), dot(here.egrad.abs(), v.abs()))
        noise = problem.host_noise(here)
    if not some(suspect := np.abs(slope) > np.maximum(_SHARE * across, _CLEAR * noise)):
        return passed
    flags: Array = ~(suspect & (np.abs(slope_over(_FAR) - slope) < _AGREEMENT * np.abs(slope)))
    return flags


def _is_quotient(leaf: Manifold) -> bool:
    """A subclass that changes these two operations may have other points."""
    return leaf._quotient and leaf._replaced.isdisjoint({"project", "to_tangent"})


def _moved(leaf: Manifold, x: Tensor, v: Tensor) -> Tensor:
    return leaf._unchecked.project(x + v) if _is_quotient(leaf) else x


def _horizontal(leaf: Manifold, x: Tensor, a: Tensor) -> Tensor:
    """The part of `a` that changes the point."""
    return leaf._unchecked.to_tangent(widen(x), widen(a)) if _is_quotient(leaf) else widen(0 * a)


def _vertical(leaf: Manifold, x: Tensor, a: Tensor) -> Tensor:
    """The part of `a` that changes the tensor `x`, and not the point that it stands for."""
    x, a = widen(x), widen(a)
    if not _is_quotient(leaf):
        return torch.zeros_like(a)
    step = _STEP * a
    ends = _moved(leaf, x, torch.stack([step, -step]))
    along = (ends[0] - ends[1]) / (2 * _STEP)
    return along - _horizontal(leaf, x, along)
