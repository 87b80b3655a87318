"""The entry point."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._start import as_manifold
from ..manifolds import Manifold
from ..manifolds._inputs import choice, integer, no_autocast, number
from ..manifolds.base import Device, Point
from ._driver import Limits, Run
from ._implicit import attach_gradients
from ._method import Method
from ._objective import Functions, Objective, Sample
from ._setup import given_start, one_in_each_component, random_start, require_independence, space_of
from .conjugate_gradient import ConjugateGradient
from .gradient_descent import GradientDescent
from .lbfgs import LBFGS
from .nelder_mead import NelderMead
from .particle_swarm import ParticleSwarm
from .result import Entry, Result, Status
from .trust_regions import TrustRegions

_METHODS: dict[str, type[Method]] = {
    "lbfgs": LBFGS,
    "cg": ConjugateGradient,
    "gradient-descent": GradientDescent,
    "trust-regions": TrustRegions,
    "nelder-mead": NelderMead,
    "particle-swarm": ParticleSwarm,
}


def minimize(
    cost: Callable[[Point], Any],
    manifold: Manifold,
    x0: Point = None,
    *,
    method: str = "lbfgs",
    grad: Callable[[Point], Point] | None = None,
    hessp: Callable[[Point, Point], Point] | None = None,
    tol: float | None = None,
    max_iterations: int | None = None,
    max_time: float | None = None,
    callback: Callable[[int, Point, Entry], Any] | None = None,
    progress: bool = False,
    differentiable: bool = False,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    **options: Any,
) -> Result:
    """Find a local minimum of `cost` on `manifold`. A numerical failure is a status, not an error.

    The shape of the cost's value is a batch of independent problems, and `x0` begins with those
    axes. Without `x0`, the start is random, in each connected component of the manifold.

    `method` is "lbfgs", "cg", "gradient-descent", "trust-regions", "nelder-mead" or
    "particle-swarm", and `options` are its own. `grad(x)` and `hessp(x, v)` are Euclidean
    derivatives, to use in place of autograd's. `tol` is a relative distance, which does not depend
    on the cost's scale. `max_time` is in seconds. `callback(i, x, entry)` runs after iteration `i`,
    and stops the solve by returning True. With `differentiable`, gradients flow from the result's
    `x` and `cost` to the tensors that the cost depends on.

    An exception that ends the solve, Ctrl-C too, carries the last iterate as `x` and `result`.
    """
    began, manifold, functions = (
        time.perf_counter(),
        as_manifold(manifold),
        Functions(cost, grad, hessp),
    )
    kind = _read_method(method, functions, differentiable, options)
    for name, function in (*functions._asdict().items(), ("callback", callback)):
        if not callable(function) and (function is not None or name == "cost"):
            raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    tol = None if tol is None else number("tol", tol, below=1)
    most = (
        kind.default_iterations
        if max_iterations is None
        else integer("max_iterations", max_iterations, 0)
    )
    limits = Limits(
        most, began, math.inf if max_time is None else began + number("max_time", max_time)
    )
    differentiable = differentiable and torch.is_grad_enabled()

    with torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
        if x0 is None:
            tensors = random_start(functions, manifold, dtype, device, generator)
        else:
            tensors = [x.clone() for x in given_start(manifold, x0, dtype, device, "x0")]
        with no_autocast(tensors[0]):
            space = space_of(functions, manifold, tensors, "x0")
            if differentiable and tol is None:
                tol = 16 * space.eps  # An error in the point is one in its derivative too.
            best: Run | None = None
            for x in one_in_each_component(space, tensors) if x0 is None else [space.join(tensors)]:
                objective = Objective(functions, space)
                solver = kind(objective, _first_sample(objective, x, kind), tol, generator)
                solver.configure(**options)
                best = _descend(Run(solver, began), best, limits, callback, progress)
                if (best.status == Status.STOPPED).any():
                    break
            assert best is not None
            if differentiable:
                return attach_gradients(objective, best.x, best.result(), solver.tol)
            return best.result()


def _read_method(
    method: str, functions: Functions, differentiable: bool, options: dict[str, Any]
) -> type[Method]:
    choice("method", method, _METHODS)
    kind = _METHODS[method]
    known = list(inspect.signature(kind.configure).parameters)[1:]
    for name in options:
        if name not in known:
            raise TypeError(f"method={method!r} has no option {name!r}; it has {known or 'none'}")
    if not kind.uses_gradient and (functions.grad or differentiable):
        raise ValueError(
            f"method={method!r} uses no gradient, so it takes no grad= or differentiable="
        )
    return kind


def _first_sample(objective: Objective, x: Tensor, kind: type[Method]) -> Sample:
    if not kind.uses_gradient:
        return Sample(x, objective.cost(x), x, x)
    first = objective.normalize(objective.sample(x))
    if objective.space.count > 1 and objective.functions.grad is None:
        require_independence(objective, first)
    return first


def _descend(run: Run, best: Run | None, limits: Limits, callback: Any, progress: bool) -> Run:
    """Solve `run`, and merge it into the best so far."""

    def merged() -> Run:
        if best is not None:
            best.adopt_better(run)
        return best or run

    try:
        run.solve(limits, callback, progress)
    except BaseException as error:
        result = merged().result()
        with contextlib.suppress(AttributeError):
            error.x, error.result = result.x, result  # type: ignore[attr-defined]
        raise
    return merged()
