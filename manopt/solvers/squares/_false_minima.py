"""Points at which the Jacobian shows a minimum, only because it is wrong or a loss hides all."""

import torch
from torch import Tensor

from .._space import dot, fixed_generator
from ._fit import Fit
from ._model import noise
from ._scales import Linearised


def has_unseen_slope(fit: Fit, state: Linearised, mask: Tensor) -> Tensor:
    """Which problems in `mask` have a cost that falls along a random line, unknown to autograd.

    That is so if a part of the residuals is detached. Rounding does not fall in a straight line.
    """
    if not mask.any():
        return mask
    here, model, scales, share = state.here, state.model, state.scales, fit.eps**0.25
    reach = (model.square / fit.free.sum()).sqrt() / scales.lengths
    reach = reach.where(scales.norms > 0, scales.ranges.where(scales.ranges > 0, 1) * share)
    step = share * reach * noise(reach, reach.shape[1:], fixed_generator())
    step = step.where(mask & fit.free, 0)
    least = share**2 * model.square * (scales.norms > 0).all(-1, keepdim=True)
    least = least + 10 * (scales.noise(here.cost) + dot(model.gradient, step).abs())
    ahead, behind, near_ahead, near_behind = (
        here.cost - fit.evaluate(fit.advance(here.x, model.chart.rows(t * step))).cost
        for t in (1, -1, 0.3, -0.3)
    )
    slope, near_slope = (ahead - behind) / 2, (near_ahead - near_behind) / 0.6
    straight = (slope - near_slope).abs() + (ahead + behind).abs() / 10 < slope.abs() / 20
    falls: Tensor = straight & (slope.abs() > least)
    return mask & falls


def rejects_all(fit: Fit, x: Tensor) -> Tensor:
    """The problems whose every residual is so far out that the loss is flat there, and high."""
    rejected = fit.column(bool(fit.space.dim) and all(a.loss is not None for a in fit.terms))
    if not rejected.any():
        return rejected
    evaluation = fit.evaluate(x)
    for own in (a.roots for a in evaluation.traced if a.roots is not None):
        rejected = rejected & (own.reshape(fit.count, -1).square() <= fit.eps).all(-1, keepdim=True)
    if not rejected.any():
        return rejected
    lowest = torch.stack([a.term.cost(torch.zeros_like(a.value)) for a in evaluation.traced]).sum(0)
    return rejected & (evaluation.square() < fit.eps * (evaluation.cost - lowest.reshape(-1, 1)))
