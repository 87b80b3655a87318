"""A few updates of L-BFGS on top of Gauss–Newton, for the curvature that JᵀJ leaves out."""

from typing import NamedTuple

from torch import Tensor

from .._objective import Sample
from ..problem import Problem

MOST_PAIRS = 4


class Pair(NamedTuple):
    """A step s, the change y of the gradient, and y times the damped inverse of JᵀJ.

    That inverse takes the gradient to the planned step, so the last needs no further solve.
    """

    s: Tensor
    y: Tensor
    image: Tensor


def without(pairs: list[Pair], mask: Tensor) -> list[Pair]:
    return [Pair(*(a.where(~mask, 0) for a in pair)) for pair in pairs]


def improved(
    problem: Problem, here: Sample, pairs: list[Pair], planned: Tensor
) -> tuple[Tensor, Tensor]:
    """The step of the two-loop recursion, and the problems in which it is not the `planned` one."""
    x, g, r, used = here.x, here.grad, -planned, problem.column(False)
    if not pairs:
        return planned, used
    kept = []
    for s, y, image in reversed(pairs):
        product = problem.inner(x, s, y)
        rho = (1 / product).where(product > 0, 0).nan_to_num(0, 0, 0)
        alpha = rho * problem.inner(x, s, g)
        g, r, used = g - alpha * y, r - alpha * image, used | (rho > 0)
        kept.append((s, y, rho, alpha))
    for s, y, rho, alpha in reversed(kept):
        r = r + (alpha - rho * problem.inner(x, y, r)) * s
    used = used & (problem.inner(x, here.grad, r) > 0)
    return -problem.to_tangent(x, r).where(used, -planned), used
