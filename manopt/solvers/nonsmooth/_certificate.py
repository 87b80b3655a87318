"""Goldstein's test: whether a convex combination of the gradients near a point is negligible."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import Problem
from ..sample import Sample
from ._hull import gram, shortest_combination
from ._neighbourhood import NEAR, Neighbourhood, precision

# The new gradients that one test may take.
_MOST_SAMPLES = 60
# A step whose end keeps this share of the combination's slope shows that the cost still falls.
_FALLING = 0.9
# The two distances, in roundings, at which the slope toward a pole is measured.
_NEARER, _FARTHER = 16, 256


class Certificate(NamedTuple):
    holds: Tensor
    #: The shortest combination, and a step against it to the edge of the neighbourhood.
    combination: Tensor
    step: Tensor


def certify(
    problem: Problem,
    here: Sample,
    seen: tuple[Tensor, Tensor],
    near: Neighbourhood,
    slopes: Tensor,
    mask: Tensor,
) -> Certificate:
    """The test at `here`, from the stacks of points and gradients `seen`, and from new samples.

    Each variable counts in units of its greatest slope, of which `slopes` is what is known. While
    the combination is not negligible, a step against it finds either a gradient that shortens it,
    or that the cost is still falling (Wolfe, 1975).
    """
    x, lengths, radius = here.x, problem.variables.lengths, near.radius(NEAR)
    points, grads = seen
    present = (lengths(x, problem.toward(x, points)) <= radius).all(-1, keepdim=True)
    grads = problem.transport(points, x.expand_as(points), grads)
    present = torch.cat([present, mask[None]])
    grads = torch.cat([grads, here.grad[None]])
    present = present & grads.isfinite().all(-1, keepdim=True)
    grads, going = grads.where(present, 0), mask
    found = Certificate(problem.column(False), here.grad, torch.zeros_like(here.grad))
    for i in range(_MOST_SAMPLES):
        slopes = slopes.maximum(lengths(x, grads).amax(0))
        weights = (1 / slopes).where((slopes > 0) & (radius > 0), 0).nan_to_num(0, 0)
        products = gram(problem, x, weights * grads)
        longest = products.amax((1, 2), keepdim=True).clamp_min(1)
        shares = shortest_combination(products / longest, present[..., 0].T)
        combination = (shares.T.unsqueeze(-1) * grads).sum(0)
        residual = lengths(x, weights * combination)
        holds = residual.amax(-1, keepdim=True) <= precision(problem) ** NEAR
        step = _step(problem, x, weights * combination, weights, radius)
        found = Certificate(
            *(a.where(going, b) for a, b in zip((holds, combination, step), found, strict=True))
        )
        going = going & ~holds
        if not going.any() or problem.out_of_time():
            break
        # Off the line, along which the gradient may not exist.
        aside = near.rounding * problem.variables.uneven_directions(x, i)
        trial = problem.sample(problem.retract(x, (step + aside).where(going, 0)))
        grad = problem.transport(trial.x, x, trial.grad)
        finite = going & (trial.cost + grad).isfinite().all(-1, keepdim=True)
        falling = problem.inner(x, grad, step) < _FALLING * problem.inner(x, combination, step)
        going = finite & ~falling
        grads, present = (
            torch.cat([grads, grad.where(going, 0)[None]]),
            torch.cat([present, going[None]]),
        )
    return found


def at_pole(problem: Problem, x: Tensor, near: Neighbourhood) -> Tensor:
    """Whether the slope towards `x` grows like 1/distance, as where a logarithm has no bottom.

    The gradients around a pole cancel as those around a kink do, and only rounding ends the fall.
    Slope times distance is what the cost loses each time the distance shrinks by e. At a minimum,
    even a cusp, that dwindles.
    """
    v = problem.to_tangent(x, near.rounding * problem.variables.uneven_directions(x, 0))

    def loss(roundings: int) -> Tensor:
        there = problem.sample(problem.retract(x, roundings * v))
        value = roundings * problem.inner(there.x, there.grad, problem.transport(x, there.x, v))
        return value.where(value > problem.eps * there.cost.abs(), torch.nan)

    return 2 * loss(_NEARER) > loss(_FARTHER)


def _step(problem: Problem, x: Tensor, scaled: Tensor, weights: Tensor, radius: Tensor) -> Tensor:
    """Steepest descent in the scaled variables, as far as the radius of any allows."""
    scaled = scaled.nan_to_num(0)
    d = problem.to_tangent(x, -weights * scaled / scaled.abs().amax(-1, keepdim=True))
    reach = (problem.variables.lengths(x, d) / radius).where(radius > 0, 0).amax(-1, keepdim=True)
    return (d / reach).nan_to_num(0, 0, 0)
