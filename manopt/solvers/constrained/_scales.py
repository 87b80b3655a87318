"""The sizes of the constraints and of the cost, which make the method blind to their units."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._objective import Objective
from .._random import fixed_generator
from .._space import Space, dot
from .._variables import Variables
from ..sample import Sample
from ._constraints import ROUNDINGS, Constraints

# The random moves that measure a slope, and those that will do for anything rougher.
_PROBES, _FEW = 16, 4
# Numbers that differ by this factor are taken to be of different orders, and not so by chance.
_FAR = 10


class Scales(NamedTuple):
    """Each is a change as all variables move by their ranges, in random directions."""

    #: The points at which they were measured, and the range of each entry there.
    x: Tensor
    ranges: Tensor
    constraints: Tensor
    #: The cost's slope or curvature in one variable.
    cost: Tensor

    @property
    def weights(self) -> Tensor:
        """Those of a penalty that is about as curved as the cost."""
        return self.cost / self.constraints.square()

    def where(self, mask: Tensor, other: "Scales") -> "Scales":
        return Scales(*(torch.where(mask, a, b) for a, b in zip(self, other, strict=True)))


def measure(base: Objective, constraints: Constraints, variables: Variables, x: Tensor) -> Scales:
    """Secants take the place of gradients, which may vanish."""
    space, flat = base.space, variables.flat
    values, here = constraints(x), base.sample(x)
    signs = _signs(space)
    own = _flat_ranges(base, variables, here, signs[:_FEW])
    probes = torch.stack([(a * own).where(flat, space.long_tangent(x, a)) for a in signs])
    t = _short(space, flat, x, own)
    ahead = _changes(constraints, x, values, t * probes)
    bends = ahead[:_FEW] + _changes(constraints, x, values, -t * probes[:_FEW])
    slopes, bend = _mean_size(ahead) / t, _mean_size(bends) / (2 * t**2)
    # The secant of a tiny feasible set shows its curvature, and a shorter one its slope.
    if (curved := 2 * t * bend > slopes).any():
        shorter = _mean_size(_changes(constraints, x, values, t**2 * probes)) / t**2
        slopes = shorter.minimum(slopes).where(curved & (shorter > 0), slopes)
    # One whose gradient vanishes here may bend toward its boundary.
    slopes = slopes.fmax(bend.minimum(values.abs()))
    # A constraint that is broken by far more than its slope explains is on a plateau.
    units = slopes.fmax(constraints.excess(values).abs() / _FAR / space.width**0.5)
    units = units.where(units > 0, values.abs()).where((units > 0) | (values != 0), 1)
    pulls = dot(here.egrad, probes), space.inner(x, _bend(base, here, t, probes[0]), probes)
    cost = torch.fmax(*map(_mean_size, pulls)) / space.width**0.5
    return Scales(x, _mean_size(probes), units, cost)


def rounding(constraints: Constraints, flat: Tensor, x: Tensor, values: Tensor) -> Tensor:
    """What the rounding of `x` may do to the constraints, which have these `values` there."""
    space, root = constraints.space, math.sqrt(constraints.space.eps)
    signs = _signs(space)[:_FEW]
    moves = [(a * x.abs()).where(flat, space.long_tangent(x, a)) for a in signs]
    change = _mean_size(_changes(constraints, x, values, root * torch.stack(moves)))
    # Rounding also leaves the manifold, across which a constraint may be far steeper than along it.
    rounded = (x * (1 + ROUNDINGS * torch.finfo(space.dtype).eps * signs * ~flat)).to(x)
    across = _mean_size(torch.stack([constraints(a) - values for a in rounded]))
    return across.maximum(2 * ROUNDINGS * math.pow(space.width, 0.25) * root * change)


def noise(constraints: Constraints, scales: Scales, x: Tensor) -> Tensor:
    """What rounding within the constraints does to them, by their third differences near `x`."""
    space, thirds = constraints.space, []
    for signs in _signs(space)[:_FEW]:
        v = space.tangent(x, space.eps ** (1 / 3) * signs * scales.ranges)
        values = [constraints(space.retract(x, k * v)) for k in range(1, 8)]
        thirds.append(torch.stack(values).diff(3, 0))
    return _mean_size(torch.cat(thirds))


def _changes(constraints: Constraints, x: Tensor, values: Tensor, moves: Tensor) -> Tensor:
    return torch.stack([constraints(constraints.space.retract(x, v)) for v in moves]) - values


def _flat_ranges(base: Objective, variables: Variables, here: Sample, signs: Tensor) -> Tensor:
    """For an entry in flat space, the way that it has come, or its size up to 1.

    Among n entries the least is about 1/n of the median by chance. So such a one takes the median,
    unless the cost's curvature shows that it has a smaller unit.
    """
    space, flat, x = base.space, variables.flat, here.x
    units = variables.lengths(x, flat.to(space.wide))
    sizes = variables.sizes(x) / units
    own = sizes.minimum((variables.way(x) / units).clamp_min(1)).where(flat, torch.nan)
    if not variables.any_flat:
        return own
    parts = [a for a in space.parts(own) if a.shape[-1]]
    usual = [
        a.nanmedian(-1, keepdim=True).values.minimum(3 * _FAR * a.shape[-1] * a) for a in parts
    ]
    raised = torch.cat(usual, -1).maximum(own)
    t = _short(space, flat, x, raised)
    bends = torch.stack([_bend(base, here, t, (a * raised).where(flat, 0)) for a in signs])
    stiffness = raised * _mean_size(bends)
    share = _FAR * stiffness.nanmedian(-1, keepdim=True).values / stiffness
    return (raised * share.nan_to_num(1).clamp_max(1).sqrt()).maximum(own)


def _short(space: Space, flat: Tensor, x: Tensor, ranges: Tensor) -> Tensor:
    """A share of the ranges that is far from both them and the rounding of `x`."""
    coarseness = (x.abs() / ranges).where(flat, 1).amax(-1, keepdim=True).clamp_min(1)
    return (space.eps * coarseness) ** 0.25


def _bend(base: Objective, here: Sample, t: Tensor, v: Tensor) -> Tensor:
    """About the cost's Hessian times `v`."""
    near = base.sample(base.space.retract(here.x, t * v))
    return (base.space.transport(near.x, here.x, near.grad) - here.grad) / t


def _signs(space: Space) -> Tensor:
    """A stack of about ±1. For few entries the columns are orthogonal, so that means are exact."""
    if (width := space.width) <= _PROBES:
        rows, columns = torch.arange(_PROBES, device="cpu"), torch.arange(width, device="cpu")
        angles = 2 * torch.pi * rows.outer(columns) / _PROBES
        signs = angles.cos() + angles.sin()  # Hartley's transform.
    else:
        noise = torch.rand(_PROBES, width, generator=fixed_generator(), device="cpu") - 0.5
        signs = 0.9 * noise.sign() + 0.4 * noise
    return signs.to(space.device, space.wide).unsqueeze(1).expand(-1, space.count, -1)


def _mean_size(stack: Tensor) -> Tensor:
    """The root mean square along the first axis, of the values that are finite."""
    stack = stack.abs().where(stack.isfinite(), torch.nan)
    top = stack.nan_to_num(0).amax(0).clamp_min(torch.finfo(stack.dtype).tiny)
    return top * (stack / top).square().nanmean(0).sqrt().nan_to_num(0)
