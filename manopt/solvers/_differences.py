"""Gradients from costs alone."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._arrays import Array, read, some
from ._space import Space
from ._variables import Variables

# What the usual step is multiplied by, in the order of trial.
_RUNG = 32.0
_LADDER = [_RUNG**k for k in (1, -1, 2, -2, 3, -3, 4, -4, 5, -5, -6, -7, -8, -9, -10)]
# Five costs lie on a parabola if they miss it by this multiple of eps^(1/6) of their changes.
_PARABOLA = 0.3
# A step is at least so many roundings long.
_ROUNDINGS = 8


class _Difference(NamedTuple):
    slope: Array
    #: The share of the costs' changes that a parabola misses, and whether that is small.
    misfit: Array
    fits: Array
    #: The step, and the greater of the ways to that parabola's vertex and to twice the cost.
    step: Array
    width: Array

    def where(self, mask: Array, other: "_Difference") -> "_Difference":
        return _Difference(*(np.where(mask, a, b) for a, b in zip(self, other, strict=True)))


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
    space, slopes = variables.space, np.zeros(x.shape)
    level, magnitudes, flat = read(here, x.abs(), variables.flat)
    for i in range(space.width) if entries is None else entries:
        axis = torch.zeros_like(x, dtype=space.wide)
        axis[:, i] = 1
        v = space.tangent(x, axis)
        largest, extent = read(v.abs().amax(-1, keepdim=True), variables.extent(x, v))
        search = functools.partial(_search, cost, space, x, v, level)
        with np.errstate(all="ignore"):
            # The tangent part of an axis can be mere rounding.
            size = np.where(2 * largest > _ROUNDINGS * space.eps, 1 / extent, 0)
            found = _along(search, space.eps, size, magnitudes[:, i, None], flat[:, i, None] > 0)
        slopes[:, i, None] = np.where(found.misfit < np.inf, found.slope, unknown)
    return space.column(slopes)


def _along(
    search: Callable[..., _Difference], eps: float, size: Array, entry: Array, flat: Array
) -> _Difference:
    """For a variable of that `size`, whose `entry` ranges over a line where it is `flat`."""
    least = _ROUNDINGS * eps * np.where(flat, entry, size)
    most, usual = np.where(flat, _RUNG * np.maximum(size, 1), size / 4), eps ** (1 / 3) * size
    # An entry that happens to be near zero says nothing of its scale, so 1 is tried next.
    steps = [usual, np.where(flat, eps ** (1 / 3), usual), *(usual * k for k in _LADDER)]
    found = search((h.clip(least, most) for h in steps), size > 0)
    # From far enough away, a narrow valley may look like a parabola with another vertex.
    unit = np.fmax(entry, found.width)
    if not some(narrow := flat & (unit > 0) & (unit < found.step)):
        return found
    near = search(((eps**0.25 * unit * k).clip(least, most) for k in (1, *_LADDER[:2])), narrow)
    return near.where(near.fits, found)


def _search(
    cost: Callable[[Tensor], Tensor],
    space: Space,
    x: Tensor,
    v: Tensor,
    level: Array,
    steps: Iterable[Array],
    pending: Array,
) -> _Difference:
    """By the first of the `steps` along `v` that fits a parabola, or else by the best."""
    zeros, tried = np.zeros(level.shape), set()
    best = _Difference(zeros, zeros + np.inf, zeros > 0, zeros, zeros)
    for step in steps:
        if not some(pending):
            break
        h = np.exp2(np.log2(step).round())  # So that x ± h is exact.
        if h.tobytes() in tried:
            continue
        tried.add(h.tobytes())
        move = space.column(np.where(pending, h, 0)) * v
        costs = read(*(cost(space.retract(x, t * move)) for t in (1, -1, 0.5, -0.5)))
        a, b, c, d = (value - level for value in costs)
        misfit = abs(a - b - 2 * (c - d)) + abs(a + b - 4 * (c + d)) + space.eps * abs(level)
        misfit = misfit / (abs(a) + abs(b))
        width = h * np.maximum(abs((a - b) / (a + b)) / 2, np.sqrt(abs(2 * level / (a + b))))
        fits = misfit <= _PARABOLA * space.eps ** (1 / 6)
        new = _Difference((8 * (c - d) - (a - b)) / (6 * h), misfit, fits, h, width)
        best = new.where(pending & (misfit < best.misfit), best)
        pending = pending & ~best.fits
    return best
