"""Where rounding has swallowed the evidence, so that a negligible Newton step proves nothing."""

import torch
from torch import Tensor

from ._probe import Probe
from ._truncated_cg import truncated_cg


def is_blind(probe: Probe, mask: Tensor, total: Tensor) -> Tensor:
    """Which problems in `mask` cannot be judged; `total` is their decrease since the start."""
    problem, eps, cost = probe.problem, probe.problem.eps, probe.here.cost.abs()
    if not mask.any():
        return mask
    # The point has run away if the gradient's rounding, over the way come, rivals the whole cost.
    swallowed = eps * probe.total(probe.curvature * probe.way.minimum(probe.sizes) ** 2)
    blind = (10 * swallowed > total + cost) & (cost > eps * total)
    # So it has if it is so near the edge of a curved manifold that one rounding is a long way.
    coarse = probe.resolution > 0.05 * probe.sizes
    blind |= (coarse & ~problem.flat_entries & (probe.sizes > 0)).any(-1, keepdim=True)
    if problem._objective.functions.differenced:
        long = probe.sizes.where(~problem.flat_entries, probe.sizes.clamp_min(1)) * probe.units
        blind |= (
            1000 * probe.rounding > problem.inner(probe.here.x, probe.hessian(long), long).abs()
        )
    doubtful = eps * probe.total(probe.curvature * probe.ranges**2) > 1e-3 * cost
    return mask & (
        blind | _falls_unseen(probe, mask & ~blind & doubtful & (cost > 4 * probe.whole))
    )


def _falls_unseen(probe: Probe, mask: Tensor) -> Tensor:
    """Whether the cost falls along a direction so flat that the gradient's rounding hides it.

    One step of inverse iteration finds such a direction, if there is any.
    """
    problem, here, curvature = probe.problem, probe.here, probe.curvature
    if not mask.any():
        return mask
    found = truncated_cg(
        problem,
        here.x,
        lambda v: probe.hessian(v) + 2 * problem.eps * curvature * v,
        curvature.sqrt() * probe.units,
        mask,
        goal=problem.eps,
        max_products=min(2 * problem._space.most_dim, 200),
    )
    v = probe.stretched(found.direction.where(found.flat, found.step), probe.ranges) * mask

    def changes(*multiples: float) -> Tensor:
        costs = [problem.cost(problem.retract(here.x, t * v)) for t in multiples]
        return (torch.stack(costs) - here.cost).nan_to_num(0, 0, 0)

    noise = changes(1e-4, -1e-4, 2e-4).abs().amax(0)
    fall = -changes(0.5, -0.5, 0.1, -0.1, 0.02, -0.02).amin(0)
    return mask & (fall > 8 * noise + 2 * probe.whole + 32 * probe.rounding)
