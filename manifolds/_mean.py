"""The weighted Fréchet mean: the point that minimises the sum of squared distances."""

import math
from typing import Any

import torch
from torch import Tensor

from ._host import has_values
from ._inputs import (
    as_tensors,
    as_weights,
    has_double,
    no_autocast,
    per_point,
    tolerance,
    working_dtype,
)
from ._linalg.autograd import first_order_only
from ._linalg.krylov import conjugate_gradients
from ._linalg.products import dot, widen
from ._mean_search import NAME, Geometry, Metric, Pull, search


def frechet_mean(
    manifold: Geometry, given: Any, weights: Any, tol: float | None, most: int
) -> Tensor:
    """The mean of the points along the first axis of `given`, found in double precision."""
    original, points, batch = read_points(NAME, manifold, given)
    if tol is None:
        tol = max(torch.finfo(working_dtype(original.dtype)).eps, 1e-12)
    with no_autocast(points):
        weights = read_weights(weights, batch, points.real)
        points = points.expand(*weights.shape, *manifold.shape)
        # A flat entry is a problem of its own, whose unit and origin the search must not see.
        flat = manifold._flat_entries(points)
        if flat is True:
            x = manifold._unchecked.project(_average(manifold, points, weights))
        elif flat is False:
            x = _curved_mean(manifold, points, weights, tol, most)
        else:
            x = _curved_mean(manifold, torch.where(flat, 0, points), weights, tol, most)
            x = torch.where(flat, _average(manifold, points, weights), x)
    return x.to(original.dtype).to(original.device)


def read_points(name: str, manifold: Geometry, given: Any) -> tuple[Tensor, Tensor, torch.Size]:
    """The points as a checked tensor, the same in double precision, and their batch."""
    (original,) = as_tensors(manifold, ["points"], [given])
    batch = original.shape[: original.ndim - len(manifold.shape)]
    if not batch or not batch[0]:
        raise ValueError(
            f"points must hold one or more points of {manifold!r} along its first axis, "
            f"got shape {tuple(original.shape)}"
        )
    if not has_values(original):
        raise RuntimeError(f"{name} reads values to stop, so it cannot be traced or vmapped")
    points = original if has_double(original) else original.cpu()
    with no_autocast(points):
        _require_points(manifold, points)
    return original, widen(points), batch


def _average(manifold: Geometry, points: Tensor, weights: Tensor) -> Tensor:
    """The weighted average of the entries, with a second pass for the rounding of the first."""
    shares = per_point(manifold, weights)
    rough = (shares * points).sum(0).detach()
    return rough + (shares * (points - rough)).sum(0)


def _curved_mean(
    manifold: Geometry, points: Tensor, weights: Tensor, tol: float, most: int
) -> Tensor:
    with torch.no_grad():
        fixed = manifold._pulls(points.detach(), weights.detach())
        x = search(
            manifold, fixed, start_of(manifold, points.detach(), weights.detach()), tol, most
        )
    learned = manifold._is_learned()
    if torch.is_grad_enabled() and (points.requires_grad or weights.requires_grad or learned):
        pull = manifold._pulls(points, weights)(x).total
        x = x + Shift.apply(pull, manifold, fixed, x, NAME)  # type: ignore[no-untyped-call]
        x = manifold._unchecked.project(x) if learned else x  # The manifold itself moves too.
    return x


def _require_points(manifold: Geometry, points: Tensor) -> None:
    allowed = max(tolerance(points.dtype), tolerance(torch.float32))
    off = ~(manifold._defect(points.detach().to(working_dtype(points.dtype))) <= allowed)
    if off.any():
        limit = manifold._limit(working_dtype(points.dtype))
        raise ValueError(
            f"points{off.nonzero()[0].tolist()} is not on {manifold!r}: "
            + (limit or "M.project moves it there")
        )


def read_weights(given: Any, batch: torch.Size, like: Tensor) -> Tensor:
    """Weights that sum to 1 along the first axis, broadcast against the batch."""
    if given is None:
        return like.new_full(batch, 1 / batch[0])
    moved = isinstance(given, Tensor) and not has_double(given)  # As the points are.
    weights = as_weights(given.cpu() if moved else given, batch, like)
    heaviest = weights.detach().amax(0)
    if not ((weights >= 0).all() and (heaviest > 0).all() and heaviest.isfinite().all()):
        raise ValueError("weights must be finite and not negative, with a positive sum")
    weights = weights / heaviest  # So that their sum cannot overflow.
    return (weights / weights.sum(0)).expand(torch.broadcast_shapes(weights.shape, batch))


def start_of(manifold: Geometry, points: Tensor, weights: Tensor) -> Tensor:
    if not manifold._quotient and len(manifold._components(points[0])) == 1:
        return manifold._unchecked.project((per_point(manifold, weights) * points).sum(0))
    # The plain average would depend on the choice of bases, or could change the component.
    heaviest = per_point(manifold, weights.argmax(0, keepdim=True))
    return manifold._unchecked.project(points.take_along_dim(heaviest, 0)[0])


class Shift(torch.autograd.Function):
    """Zero, with the derivative of a minimum: the inverse Hessian times the change of the pull."""

    @staticmethod
    def forward(
        ctx: Any, pull: Tensor, manifold: Metric, fixed: Pull, x: Tensor, name: str
    ) -> Tensor:
        ctx.save_for_backward(pull)
        ctx.problem = manifold, fixed, x, name
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None, None, None]:
        manifold, fixed, x, name = ctx.problem
        with torch.enable_grad():
            move = torch.zeros_like(x, requires_grad=True)
            nearby = manifold._unchecked.retract(x, manifold._unchecked.to_tangent(x, move))
            pull = manifold._unchecked.to_tangent(x, fixed(nearby)[0])

        def hessian(covector: Tensor) -> Tensor:
            return -torch.autograd.grad(pull, move, covector, retain_graph=True)[0]

        def dual(a: Tensor, b: Tensor) -> Tensor:
            return dot(a, manifold._unchecked.riemannian_gradient(x, b), len(manifold.shape), True)

        with torch.enable_grad():  # Only the part that acts on tangent vectors counts.
            b = torch.autograd.grad(
                manifold._unchecked.to_tangent(x, move), move, cotangent.detach()
            )[0]
        with torch.no_grad():
            z, solved = conjugate_gradients(hessian, b, dual, 1e-10, 100 + 2 * manifold.dim)
        if not (solved | ~dual(b, b).isfinite()).all():
            raise RuntimeError(f"{name} has no gradient here: the minimum is not isolated")
        z = torch.where(solved, z, math.nan)
        why = f"{name} has no second derivative"
        return first_order_only(z, ctx.saved_tensors[0] + cotangent, why), None, None, None, None
