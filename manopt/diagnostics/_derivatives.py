"""Checks of a cost's derivatives against its Taylor series."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._start import as_manifold
from ..manifolds import Manifold
from ..manifolds.base import Point
from ..solvers._hessian import Hessian
from ..solvers._objective import Functions, Objective
from ..solvers._random import seeded_from
from ..solvers._setup import given_start, random_start, space_of
from .report import Report, Slope, measure_slope


def check_gradient(
    cost: Callable[[Point], Any],
    manifold: Manifold,
    x: Point = None,
    *,
    grad: Callable[[Point], Point] | bool | str | None = None,
    generator: torch.Generator | None = None,
) -> Report:
    """Test the Euclidean gradient `grad`, or autograd's, at `x` (by default a random point).

    Along a random direction, a first-order model must err by O(t²): a slope of 2.
    """
    with torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
        line = Line(Functions(cost, grad), manifold, x, generator)
        return Report({"gradient": line.slope(None)}, {}, line.tolerance)


def check_hessian(
    cost: Callable[[Point], Any],
    manifold: Manifold,
    x: Point = None,
    *,
    grad: Callable[[Point], Point] | bool | str | None = None,
    hessp: Callable[[Point, Point], Point] | None = None,
    generator: torch.Generator | None = None,
) -> Report:
    """Test the Euclidean Hessian product `hessp`, or the one that `minimize` would use.

    A second-order model must err by O(t³), a slope of 3, and the Hessian must be symmetric.
    """
    with torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
        line = Line(Functions(cost, grad, hessp), manifold, x, generator)
        space, x, u, v = line.space, line.now.x, line.other, line.v
        source = Hessian(line.objective, central=True)
        if hessp is not None and not source.by_formula:
            raise NotImplementedError(
                f"hessp cannot be checked: {manifold!r} has no riemannian_hessian"
            )
        hessian = source.at(line.now)
        hu, hv = hessian(u), hessian(v)
        skew = (space.inner(x, u, hv) - space.inner(x, hu, v)).abs().sum()
        size = (
            space.norm(x, u) * space.norm(x, hv) + line.now.egrad.norm(dim=-1, keepdim=True)
        ).sum()
        slopes = {"Hessian": line.slope(hv), "gradient": line.slope(None)}
        return Report(
            slopes, {"Hessian is symmetric": float(skew / size) if size else 0.0}, line.tolerance
        )


class Line:
    """A cost, summed over its batch, along a random geodesic (or retraction, without `exp`)."""

    def __init__(
        self, functions: Functions, manifold: Manifold, x: Point, generator: torch.Generator | None
    ) -> None:
        manifold = as_manifold(manifold)
        tensors = (
            _precise_start(functions, manifold, generator)
            if x is None
            else [part.clone() for part in given_start(manifold, x, None, None, "x")]
        )
        self.space = space = space_of(functions, manifold, tensors, "x")
        self.objective = Objective(functions, space)
        self.now = self.objective.sample(space.join(tensors))
        if not self.now.cost.isfinite().all():
            raise ValueError("cost must be finite at x to be checked; give another x")
        self.v, self.other = space.long_tangent(self.now.x, space.noise(seeded_from(generator), 2))
        self.tolerance = 10 * space.eps**0.5

    def slope(self, hv: Tensor | None) -> Slope:
        """That of the first-order model or, given the Hessian applied to `v`, the second-order."""
        space, now, v = self.space, self.now, self.v
        first = space.inner(now.x, now.grad, v)
        second = 0 * first if hv is None else space.inner(now.x, hv, v) / 2

        def error(t: float) -> float:
            y = space.join(space.each(_straightest, now.x, t * v))
            return float((self.objective.cost(y) - now.cost - t * (first + t * second)).sum())

        noise = space.eps * float(now.cost.abs().sum() + (now.egrad * now.x).abs().sum())
        signal = float(first.sum().abs() + second.sum().abs())
        return measure_slope(error, 2 if hv is None else 3, noise, space.eps, signal)


def _straightest(manifold: Manifold, x: Tensor, v: Tensor) -> Tensor:
    try:
        return manifold._unchecked.exp(x, v)
    except NotImplementedError:
        return manifold._unchecked.retract(x, v)


def _precise_start(
    functions: Functions, manifold: Manifold, generator: torch.Generator | None
) -> list[Tensor]:
    try:
        return random_start(functions, manifold, torch.float64, None, generator)
    except (RuntimeError, TypeError):
        return random_start(functions, manifold, None, None, generator)
