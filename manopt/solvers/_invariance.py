"""On a quotient manifold, a cost must have one value for all the tensors that stand for a point."""

import warnings

from torch import Tensor

from ..manifolds import Manifold
from ..manifolds._linalg.products import widen
from ._objective import Sample
from ._space import dot, fixed_generator
from .problem import Problem

_STEP = 1e-5
_FAR = 0.01


def warn_unless_invariant(problem: Problem, here: Sample, *, differenced: bool = False) -> None:
    """Warn if the cost has a slope along those tensors, which no step can follow.

    A first estimate of that slope may be only rounding, so two more costs further out decide. It
    comes from the gradient, unless there is none, or it is `differenced` along the tangents alone.
    """
    space, x = problem._space, here.x
    names = [repr(leaf) for leaf in space.leaves if _is_quotient(leaf)]
    if not (names and space.count):
        return
    a = x * space.noise(fixed_generator())
    v = space.join(space.each(_vertical, x, a, wide=True))

    def cost_at(direction: Tensor, t: float) -> Tensor:
        return problem.cost(space.join(space.each(_moved, x, t * direction)))

    def slope_over(t: float) -> Tensor:
        return (cost_at(v, t) - cost_at(v, -t)) / (2 * t)

    if differenced:
        slope = slope_over(_FAR / 8)
        across = space.join(space.each(_horizontal, x, a, wide=True))
        suspect = slope.abs() * _FAR > 1e-4 * (cost_at(across, _FAR) - here.cost).abs()
        noise = 4 * problem.eps * here.cost.abs()
        for roundings in (-7, 5, 11):
            noise = noise.fmax((cost_at(v, roundings * problem.eps) - here.cost).abs() * 8)
    else:
        slope, noise = dot(here.egrad, v), problem.noise(here)
        suspect = slope.abs() > 1e-4 * dot(here.egrad.abs(), v.abs())
    if not (suspect := suspect & (slope.abs() > 100 * noise)).any():
        return
    if (suspect & ((slope_over(_FAR) - slope).abs() < slope.abs() / 10)).any():
        warnings.warn(
            f"cost must have one value for all the tensors that stand for a point of "
            f"{' and '.join(names)}, but it changes when their columns are rotated, so the result "
            "is no minimum. Remove that from the cost, or use a manifold in which every column "
            "counts, such as Stiefel.",
            stacklevel=3,
        )


def _is_quotient(leaf: Manifold) -> bool:
    """A subclass that changes these two operations may have other points."""
    return leaf._quotient and leaf._replaced.isdisjoint({"project", "to_tangent"})


def _moved(leaf: Manifold, x: Tensor, v: Tensor) -> Tensor:
    return leaf._unchecked.project(x + v) if _is_quotient(leaf) else x


def _horizontal(leaf: Manifold, x: Tensor, a: Tensor) -> Tensor:
    """The part of `a` that changes the point."""
    return leaf._unchecked.to_tangent(widen(x), widen(a)) if _is_quotient(leaf) else widen(0 * a)


def _vertical(leaf: Manifold, x: Tensor, a: Tensor) -> Tensor:
    """The part of `a` that changes the tensor `x`, and not the point that it stands for."""
    x, a = widen(x), widen(a)
    along = (_moved(leaf, x, _STEP * a) - _moved(leaf, x, -_STEP * a)) / (2 * _STEP)
    return along - _horizontal(leaf, x, along)
