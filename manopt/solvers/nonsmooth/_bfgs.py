"""BFGS with a full matrix, which learns the directions across a kink as ones of great curvature.

The inverse Hessian is kept as H = BBᵀ, with tangent vectors as the columns of B. So it is
transported like any vectors, and stays positive however ill-conditioned a kink makes it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..line_search import LineSearch
from ..problem import Problem
from ..sample import Sample
from ..stopping import State

# A first step this many times too short is mended at once, and not left to the updates.
_SLACK = 10


@dataclass
class Factored(State):
    #: The columns of B, as a stack.
    factor: Tensor
    #: Whether B is still the first guess.
    guessed: bool = False


def start(problem: Problem, here: Sample, lengths: Tensor) -> Factored:
    """A diagonal H whose first step moves each variable by no more than its length."""
    x, basis = here.x, problem.basis(here.x)
    factor = basis * lengths
    size = problem.inner(x, here.grad, factor).abs().amax(0)
    return Factored(here, factor * size.rsqrt().nan_to_num(1, 1), guessed=True)


def step(problem: Problem, state: Factored, active: Tensor, line_search: LineSearch) -> Factored:
    """B becomes (I − syᵀ/sᵀy)B + saᵀ/√(sᵀy), where a is the unit vector with s along Ba."""
    here, factor = state.here, state.factor
    a = -problem.inner(here.x, here.grad, factor)
    slope = -a.square().sum(0)
    new, t = line_search(problem, here, _combine(a, factor), slope, problem.ones, active)
    factor = problem.transport(here.x, new.x, factor)
    if state.guessed:
        # The updates soon shrink an H that is too large, but take long to grow one.
        growth = (t / _SLACK).clamp_min(1).sqrt()
        factor, a, slope, t = factor * growth, a * growth, slope * growth**2, t / growth**2
    # Bᵀy, with the old gradient carried along by keeping its coordinates.
    change = problem.inner(new.x, new.grad, factor) + a
    s, product = t * _combine(a, factor), t * (a * change).sum(0)
    row = a / ((-slope).sqrt() * product.sqrt()) - change / product
    good = (product > 0) & row.isfinite().all(0)
    factor = torch.addcmul(factor, row.where(good, 0), s.where(good, 0))
    return Factored(new, factor)


def _combine(weights: Tensor, stack: Tensor) -> Tensor:
    return (weights.permute(1, 2, 0) @ stack.transpose(0, 1))[:, 0]
