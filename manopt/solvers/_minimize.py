"""The entry point."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._start import as_manifold
from ..manifolds import Manifold
from ..manifolds._inputs import no_autocast
from ..manifolds.base import Device, Point
from ._driver import Limits, Run, descend
from ._ending import Ending
from ._implicit import FULL_ACCURACY, attach_gradients
from ._invariance import is_invariant
from ._methods import choose_solver
from ._objective import Functions, Objective, Sample
from ._setup import (
    given_start,
    one_in_each_component,
    random_start,
    read_tolerances,
    require_independence,
    space_of,
    survey,
)
from ._space import Space
from .constrained._constraints import Constraints, Given, require_functions
from .constrained._problem import Constrained
from .constrained._sensitivity import attach_kkt_gradients
from .nonsmooth._penalised import Penalised
from .problem import Problem
from .result import Cause, Entry, Result, Status
from .solver import Solver


def minimize(
    cost: Callable[[Point], Any],
    manifold: Manifold,
    x0: Point = None,
    *,
    method: str | Solver = "lbfgs",
    grad: Callable[[Point], Point] | bool | str | None = None,
    hessp: Callable[[Point, Point], Point] | None = None,
    preconditioner: Callable[[Point, Point], Point] | None = None,
    equality: Given = None,
    inequality: Given = None,
    penalty: Any = None,
    tol: float | None = None,
    gtol: float | None = None,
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

    `method` is a `Solver`, or "lbfgs", "cg", "gradient-descent", "trust-regions", "nelder-mead" or
    "particle-swarm" with its `options`; or "nonsmooth", for a cost with kinks.

    `grad(x)` and `hessp(x, v)` are Euclidean derivatives, to use in place of autograd's. With
    `grad=True` the cost returns `(cost, gradient)`, and `grad="finite-differences"` asks for those.
    `preconditioner(x, v)` stands for the inverse Hessian.

    `equality(x)` is to be zero and `inequality(x)` at most zero, in every entry. By default a
    small problem then takes SQP steps. Otherwise `method` minimises an augmented Lagrangian, and an
    iteration is one such round.

    `penalty` adds a convex term whose zeros come out exact: one of `manopt.penalties`, an object
    with `value(x)` and `prox(x, t)`, or a pair of those functions. On a `Product`, give a tuple or
    dict like the points, with None for no penalty. The default `method` is then
    "proximal-gradient", and the result's `cost` includes the penalty.

    `result.error` estimates the distance to the minimiser, and `tol` bounds it relative to each
    variable's scale. `gtol` ends a problem
    once its gradient's norm is that small, in place of the default `tol`. `max_time` is in seconds.
    `callback(i, x, entry)` runs after iteration `i`, and stops the solve by returning True. With
    `differentiable`, gradients flow from the result's `x` and `cost` to the tensors that the cost
    depends on.

    An exception that ends the solve, Ctrl-C too, carries the last iterate as `x` and `result`.
    """
    began, manifold = time.perf_counter(), as_manifold(manifold)
    functions = Functions(cost, grad, hessp)
    for name, function in (("callback", callback), ("preconditioner", preconditioner)):
        if not callable(function) and function is not None:
            raise TypeError(f"{name} must be callable, got {type(function).__name__}")
    require_functions("equality", equality)
    require_functions("inequality", inequality)
    solver = choose_solver(
        method,
        options,
        grad=grad,
        preconditioner=preconditioner,
        gtol=gtol,
        equality=equality,
        inequality=inequality,
        penalty=penalty,
        differentiable=differentiable or None,
    )
    tol, gtol = read_tolerances(tol, gtol)
    limits = Limits.read(solver.max_iterations, max_iterations, max_time, began)
    differentiable = differentiable and torch.is_grad_enabled()

    with torch.inference_mode(False), torch.no_grad(), np.errstate(all="ignore"):
        if x0 is None:
            tensors = random_start(functions, manifold, dtype, device, generator)
        else:
            tensors = [x.clone() for x in given_start(manifold, x0, dtype, device, "x0")]
        with no_autocast(tensors[0]):
            given_space = space_of(functions, manifold, tensors, "x0")
            kind: Callable[..., Problem] = Problem
            if penalty is not None:
                kind = functools.partial(Penalised, penalty=penalty)
            elif equality is not None or inequality is not None:
                constraints = Constraints(equality, inequality, given_space)
                kind = functools.partial(Constrained, constraints=constraints)
                if constraints.single:
                    given_space = Space(manifold, tensors, given_space.batch, single=True)
            best: Ending | None = None
            for space in (
                one_in_each_component(given_space, tensors) if x0 is None else [given_space]
            ):
                objective = Objective(functions, space)
                first = _first_sample(objective, solver)
                if differentiable and tol is None and gtol is None:
                    tol = FULL_ACCURACY * space.eps
                problem = kind(
                    objective,
                    tol=tol,
                    gtol=gtol,
                    preconditioner=preconditioner,
                    generator=generator,
                    deadline=limits.deadline,
                )
                run = Run(solver, problem, problem.first(first), limits)
                best = descend(run, best, callback, progress)
                if (best.status == Status.STOPPED).any():
                    break
            assert best is not None
            differenced = functions.differenced or not solver.uses_gradient
            invariant = is_invariant(problem, run.here, differenced=differenced)
            best = best.failed(~invariant, Status.STALLED, Cause.ROTATED)
            if differentiable and isinstance(problem, Constrained):
                return attach_kkt_gradients(problem, best.x, best.notes, run.result(best))
            if differentiable:
                return attach_gradients(problem, best.x, run.result(best))
            return run.result(best)


def _first_sample(objective: Objective, solver: Solver) -> Sample:
    x = objective.space.start
    if not solver.uses_gradient:
        return Sample.without_gradient(x, objective.cost(x))
    first = survey(objective)
    require_independence(objective, first)
    return first
