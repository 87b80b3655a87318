"""The entry point."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import losses
from ..._start import as_manifold
from ...manifolds import Manifold
from ...manifolds._inputs import choice, no_autocast
from ...manifolds.base import Device, Point
from ...manifolds.product import flatten
from .._arrays import some
from .._driver import Limits, Run, descend
from .._implicit import FULL_ACCURACY, attach_gradients
from .._invariance import is_invariant
from .._setup import given_start, read_tolerances
from ..result import Cause, Entry, Status, is_success
from ._covariance import Covariance
from ._fit import Fit
from ._marquardt import LevenbergMarquardt
from ._matrix_free import MatrixFree
from ._setup import prepare
from .residuals import Residuals
from .result import LeastSquaresResult


def least_squares(
    residual: Callable[[Point], Tensor] | Residuals | Sequence[Residuals],
    manifold: Manifold,
    x0: Point,
    *,
    loss: losses.Loss | str | None = None,
    fixed: Any = None,
    linear_solver: str | None = None,
    tol: float | None = None,
    gtol: float | None = None,
    max_iterations: int | None = None,
    max_time: float | None = None,
    callback: Callable[[int, Point, Entry], Any] | None = None,
    progress: bool = False,
    differentiable: bool = False,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> LeastSquaresResult:
    """Find a local minimum of ½ Σ r² on `manifold`, or of ½ Σ loss(r²), by Levenberg–Marquardt.

    `residual(x)` has the residuals along its last axis. Any axes before are a batch of independent
    problems, with which `x0` begins. For a sparse problem, give `Residuals` or a list of them.

    `loss` is "huber", "cauchy" or "geman-mcclure", one of `manopt.losses` with a scale, or any
    function of squared residuals. `fixed` names variables that stay as they are in `x0`: an index
    or a mask, on a `Product` a key or `(key, index)`, or a list of such. `linear_solver` is
    "direct", which factorises, or "iterative", which takes conjugate gradients; by default size and
    device decide. The other arguments are those of `minimize`.
    """
    began, manifold = time.perf_counter(), as_manifold(manifold)
    choice("linear_solver", linear_solver, (None, "direct", "iterative"))
    if not callable(callback) and callback is not None:
        raise TypeError(f"callback must be callable, got {type(callback).__name__}")
    if x0 is None:
        raise TypeError("x0 must be a starting point, such as manifold.random_point(), got None")
    tol, gtol = read_tolerances(tol, gtol)
    limits = Limits.read(LevenbergMarquardt.max_iterations, max_iterations, max_time, began)
    differentiable = differentiable and torch.is_grad_enabled()

    with torch.inference_mode(False), torch.no_grad():
        tensors = [x.clone() for x in given_start(manifold, x0, dtype, device, "x0")]
        with no_autocast(tensors[0]), np.errstate(all="ignore"):
            fit = prepare(residual, manifold, tensors, losses._read(loss), fixed, linear_solver)
            fit.tol, fit.gtol, fit.deadline = tol, gtol, limits.deadline
            if differentiable and tol is None and gtol is None:
                fit.tol = FULL_ACCURACY * fit.eps
            solver = MatrixFree() if fit.matrix_free else LevenbergMarquardt()
            run = Run(solver, fit, fit.first_sample(), limits)
            ending = descend(run, None, callback, progress)
            ending = ending.failed(~is_invariant(fit, run.here), Status.STALLED, Cause.ROTATED)
            if some(lost := fit.rejects_all(ending.x) & is_success(ending.status)):
                ending = ending.failed(lost, Status.NO_DIGITS_LEFT, Cause.PLATEAU)
            covariance, result = Covariance(fit, ending.x, ending.status), run.result(ending)
            if differentiable:
                precondition = None if fit.matrix_free else fit.inverse
                result = attach_gradients(fit, _attached(fit, ending.x, x0), result, precondition)
            with torch.set_grad_enabled(differentiable):
                values = fit.residuals([a.clone() for a in flatten(manifold, result.x, "x")])
    return LeastSquaresResult(
        **{field.name: getattr(result, field.name) for field in dataclasses.fields(result)},
        residuals=values if isinstance(residual, (list, tuple)) else values[0],
        _covariance=covariance,
    )


def _attached(fit: Fit, x: Tensor, x0: Point) -> Tensor:
    """The variables that are held are data too, so gradients reach their values in `x0`."""
    space = fit.space
    pairs = zip(flatten(fit.manifold, x0, "x0"), space.split(x), strict=True)
    with torch.enable_grad():
        given = [b + (a - a.detach()).to(b) if _is_learned(a) else b for a, b in pairs]
        attached = x.where(fit.free_entries, space.join(given))
    return x if fit.free_entries.all() else attached


def _is_learned(a: Any) -> bool:
    return isinstance(a, Tensor) and a.requires_grad
