"""The sizes of the constraints and of the cost, which make the method blind to their units."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._objective import Objective, Sample
from .._space import Space, dot, fixed_generator
from .._variables import Variables
from ._constraints import Constraints

_PROBES = 16


class Scales(NamedTuple):
    """Each is a change as all variables move by their ranges, in random directions."""

    #: The points at which they were measured, and the range of each entry there.
    x: Tensor
    ranges: Tensor
    constraints: Tensor
    #: What the rounding of the point may do to each constraint.
    rounding: Tensor
    #: The cost's slope or curvature in one variable.
    cost: Tensor

    def where(self, mask: Tensor, other: "Scales") -> "Scales":
        return Scales(*(torch.where(mask, a, b) for a, b in zip(self, other, strict=True)))


def measure(base: Objective, constraints: Constraints, variables: Variables, x: Tensor) -> Scales:
    """Secants take the place of gradients, which may vanish."""
    space, flat = base.space, variables.flat
    values, here = constraints(x), base.sample(x)
    signs = _signs(space.width).to(here.grad).unsqueeze(1).expand(-1, space.count, -1)
    own = _flat_ranges(base, variables, here, signs[:4])
    probes = torch.stack([(a * own).where(flat, space.long_tangent(x, a)) for a in signs])
    t = _short(space, flat, x, own)

    def change(moves: Tensor) -> Tensor:
        return _mean_size(torch.stack([constraints(space.retract(x, v)) - values for v in moves]))

    # A constraint that is broken by far more than its slope explains is on a plateau.
    units = (change(t * probes) / t).fmax(constraints.excess(values).abs() / 10 / space.width**0.5)
    units = units.where(units > 0, values.abs()).where((units > 0) | (values != 0), 1)
    root = space.eps**0.5
    rounding = (
        8 * space.width**0.25 * root * change(root * (signs * x.abs()).where(flat, probes)[:4])
    )
    pulls = dot(here.egrad, probes), space.inner(x, _bend(base, here, t, probes[0]), probes)
    cost = torch.fmax(*map(_mean_size, pulls)) / space.width**0.5
    return Scales(x, _mean_size(probes), units, rounding, cost)


def _flat_ranges(base: Objective, variables: Variables, here: Sample, signs: Tensor) -> Tensor:
    """For an entry in flat space, the way that it has come, or its size up to 1.

    Among n entries the least is about 1/n of the median by chance. So such a one takes the median,
    unless the cost's curvature shows that it has a smaller unit.
    """
    space, flat, x = base.space, variables.flat, here.x
    sizes = variables.sizes(x) / variables.lengths(x, flat.to(space.wide))
    own = sizes.minimum(variables.travel(x).clamp_min(1)).where(flat, torch.nan)
    if not variables.any_flat:
        return own
    parts = [a for a in space.parts(own) if a.shape[-1]]
    usual = [a.nanmedian(-1, keepdim=True).values.minimum(30 * a.shape[-1] * a) for a in parts]
    raised = torch.cat(usual, -1).maximum(own)
    t = _short(space, flat, x, raised)
    bends = torch.stack([_bend(base, here, t, (a * raised).where(flat, 0)) for a in signs])
    stiffness = raised * _mean_size(bends)
    share = 10 * stiffness.nanmedian(-1, keepdim=True).values / stiffness
    return (raised * share.nan_to_num(1).clamp_max(1).sqrt()).maximum(own)


def _short(space: Space, flat: Tensor, x: Tensor, ranges: Tensor) -> Tensor:
    """A share of the ranges that is far from both them and the rounding of `x`."""
    coarseness = (x.abs() / ranges).where(flat, 1).amax(-1, keepdim=True).clamp_min(1)
    return (space.eps * coarseness) ** 0.25


def _bend(base: Objective, here: Sample, t: Tensor, v: Tensor) -> Tensor:
    """About the cost's Hessian times `v`."""
    near = base.sample(base.space.retract(here.x, t * v))
    return (base.space.transport(near.x, here.x, near.grad) - here.grad) / t


def _signs(width: int) -> Tensor:
    """Rows of about ±1. For few entries the columns are orthogonal, so that means are exact."""
    generator = fixed_generator()
    if width <= _PROBES:
        rows, columns = torch.arange(_PROBES, device="cpu"), torch.arange(width, device="cpu")
        angles = 2 * torch.pi * rows.outer(columns) / _PROBES
        return angles.cos() + angles.sin()  # Hartley's transform.
    noise = torch.rand(_PROBES, width, generator=generator, device="cpu") - 0.5
    return 0.9 * noise.sign() + 0.4 * noise


def _mean_size(stack: Tensor) -> Tensor:
    """The root mean square along the first axis, of the values that are finite."""
    stack = stack.abs().where(stack.isfinite(), torch.nan)
    top = stack.nan_to_num(0).amax(0).clamp_min(1e-300)
    return top * (stack / top).square().nanmean(0).sqrt().nan_to_num(0)
