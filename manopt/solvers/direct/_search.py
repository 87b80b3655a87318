"""What the methods that use no gradient share."""

import math

import torch
from torch import Tensor

from .._objective import Sample
from ..problem import Problem


def tolerance(problem: Problem) -> float:
    """A relative distance; the root of epsilon is the least that a smooth cost can show."""
    return math.sqrt(problem.eps) if problem.tol is None else problem.tol


def try_points(problem: Problem, best: Sample, x: Tensor, mask: Tensor) -> tuple[Sample, Tensor]:
    """The better of `best` and `x`, and the costs at `x`, with inf for any that is not finite."""
    cost = problem.cost(x.where(mask, best.x)).nan_to_num(math.inf, math.inf, math.inf)
    better = mask & (cost < best.cost)
    return best._replace(x=x.where(better, best.x), cost=cost.where(better, best.cost)), cost


def coincide(problem: Problem, x: Tensor, y: Tensor, margin: float = 1) -> Tensor:
    """Whether `y` is within rounding of `x`, or a vanishing share of the way that `x` has come."""
    way = (x - problem.start).abs().clamp_max(1)
    allowed = 4 * problem.eps * x.abs() + max(tolerance(problem) ** 1.5, problem.eps) * way
    return torch.all((y - x).abs() <= margin * allowed, -1, keepdim=True)


def level(problem: Problem, best: Sample, cost: Tensor) -> Tensor:
    """Whether `cost` cannot be told from the best."""
    return cost - best.cost <= 4 * problem.eps * best.cost.abs()
