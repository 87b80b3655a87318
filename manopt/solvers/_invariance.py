"""On a quotient manifold, a cost must have one value for all the tensors that stand for a point."""

import warnings

from torch import Tensor

from ..manifolds import Manifold
from ._objective import Sample
from ._space import dot, fixed_generator
from .problem import Problem

_STEP = 1e-5


def warn_unless_invariant(problem: Problem, here: Sample) -> None:
    """Warn if the cost has a slope along those tensors, which no step can follow.

    The gradient tells where to look and two more costs decide, since it may be only rounding.
    """
    space, x = problem._space, here.x
    names = [repr(leaf) for leaf in space.leaves if leaf._quotient]
    if not (names and space.plain and space.count):
        return
    v = space.join(space.each(_vertical, x, x * space.noise(fixed_generator()), wide=True))
    slope = dot(here.egrad, v)
    suspect = slope.abs() > 1e-4 * dot(here.egrad.abs(), v.abs())
    if not (suspect := suspect & (slope.abs() > 100 * problem.noise(here))).any():
        return
    ahead, behind = (
        problem.cost(space.join(space.each("project", x + t * v))) for t in (0.01, -0.01)
    )
    if (suspect & (((ahead - behind) / 0.02 - slope).abs() < slope.abs() / 10)).any():
        warnings.warn(
            f"cost must have one value for all the tensors that stand for a point of "
            f"{' and '.join(names)}, but it changes when their columns are rotated, so the result "
            "is no minimum. Remove that from the cost, or use a manifold in which every column "
            "counts, such as Stiefel.",
            stacklevel=3,
        )


def _vertical(leaf: Manifold, x: Tensor, a: Tensor) -> Tensor:
    """The part of `a` that changes the tensor `x`, and not the point that it stands for."""
    if not leaf._quotient:
        return 0 * a
    raw = leaf._unchecked
    along = (raw.project(x + _STEP * a) - raw.project(x - _STEP * a)) / (2 * _STEP)
    return along - raw.to_tangent(x, along)
