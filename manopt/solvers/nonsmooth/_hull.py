"""The shortest vector in a convex hull, for a batch of hulls."""

import torch
from torch import Tensor

from ...manifolds._host import can_look
from ..problem import Problem

# Just above the rounding of a Gram matrix, which repeated vectors make singular.
_RIDGE = 1e-14
_MOST_ITERATIONS = 40
# A step goes this share of the way to the boundary, and aims at a share of the gap in this range.
_TO_BOUNDARY, _CENTRING = 0.995, (0.02, 0.5)


def gram(problem: Problem, x: Tensor, stack: Tensor) -> Tensor:
    """The inner products of a stack of tangent vectors, as (problems, vectors, vectors)."""
    return stack.transpose(0, 1) @ problem.space.lower(x, stack).permute(1, 2, 0)


def shortest_combination(products: Tensor, present: Tensor) -> Tensor:
    """The weights λ ≥ 0, of sum 1 over the vectors that are `present`, with the least λᵀQλ.

    Q holds the `products` of vectors no longer than about 1. The weights are proportional to the
    μ ≥ 0 with the least μᵀQμ + (1 − Σμ)². A primal-dual interior point method finds those, since
    unlike an active set it takes the same few steps for every problem.
    """
    eye = torch.eye(present.shape[-1], dtype=products.dtype, device=products.device)
    a = (products + 1 + _RIDGE * eye).where(present.unsqueeze(-1) & present.unsqueeze(-2), eye)
    mu = (1 / present.sum(-1, keepdim=True).clamp_min(1).to(a)).where(present, 1)
    slack, centring = torch.ones_like(mu), torch.full_like(mu[:, :1], 0.1)
    for _ in range(_MOST_ITERATIONS):
        gap = (mu * slack).mean(-1, keepdim=True)
        going = gap * present.shape[-1] > _RIDGE / 10
        if can_look(going) and not going.any():
            break
        target = centring * gap / mu
        factor, failed = torch.linalg.cholesky_ex(a + torch.diag_embed(slack / mu))
        right = (1 + target).unsqueeze(-1) - a @ mu.unsqueeze(-1)
        half = torch.linalg.solve_triangular(factor, right, upper=False)
        move = torch.linalg.solve_triangular(factor.mT, half, upper=True)[..., 0]
        slack_move = target - slack - slack * move / mu
        closing = torch.minimum(move / mu, slack_move / slack).amin(-1, keepdim=True)
        t = _TO_BOUNDARY / (-closing).clamp_min(_TO_BOUNDARY)
        going = going & (failed == 0).unsqueeze(-1) & t.isfinite()
        mu, slack = (mu + t * move).where(going, mu), (slack + t * slack_move).where(going, slack)
        centring = (1 - t).square().clamp(*_CENTRING)
    mu = mu * present
    return mu / mu.sum(-1, keepdim=True)
