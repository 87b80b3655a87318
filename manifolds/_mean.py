"""The weighted Fréchet mean: the point that minimises the sum of squared distances."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ._host import has_values
from ._inputs import as_tensor, as_tensors, no_autocast, real_dtype, tolerance, working_dtype
from ._linalg.autograd import first_order_only
from ._linalg.krylov import conjugate_gradients
from ._linalg.products import dot, largest, widen

if TYPE_CHECKING:
    from .base import Manifold


class Pulled(NamedTuple):
    """At a point: the weighted sum of the data's logarithms, and that of their squared lengths."""

    total: Tensor
    cost: Tensor
    #: Gives Newton's step, on a manifold where that is cheap.
    newton: Callable[[], Tensor] | None = None


Pull: TypeAlias = Callable[[Tensor], Pulled]

# The iterations in which the pull must weaken, before rounding is blamed.
_PATIENCE = 8


def frechet_mean(
    manifold: "Manifold", given: Any, weights: Any, tol: float | None, most: int
) -> Tensor:
    """The mean of the points along the first axis of `given`, found in double precision."""
    (points,) = as_tensors(manifold, ["points"], [given])
    dtype, batch = points.dtype, points.shape[: points.ndim - len(manifold.shape)]
    if not batch or not batch[0]:
        raise ValueError(
            f"points must hold one or more points of {manifold!r} along its first axis, "
            f"got shape {tuple(points.shape)}"
        )
    if not has_values(points):
        raise RuntimeError("frechet_mean reads values to stop, so it cannot be traced or vmapped")
    if tol is None:
        tol = max(torch.finfo(working_dtype(dtype)).eps, 1e-12)
    with no_autocast(points):
        _require_points(manifold, points)
        points = widen(points)
        weights = _read_weights(weights, batch, points.real)
        points = points.expand(*weights.shape, *manifold.shape)
        with torch.no_grad():
            fixed = manifold._pulls(points.detach(), weights.detach())
            start = _start(manifold, points.detach(), weights.detach())
            x = _descend(manifold, fixed, start, tol, most)
        learned = manifold._is_learned()
        if torch.is_grad_enabled() and (points.requires_grad or weights.requires_grad or learned):
            pull = manifold._pulls(points, weights)(x).total
            x = x + _Shift.apply(pull, manifold, fixed, x)  # type: ignore[no-untyped-call]
            x = manifold._raw_project(x) if learned else x  # The manifold itself moves too.
    return x.to(dtype)


def _require_points(manifold: "Manifold", points: Tensor) -> None:
    allowed = max(tolerance(points.dtype), tolerance(torch.float32))
    off = ~(manifold._defect(points.detach().to(working_dtype(points.dtype))) <= allowed)
    if off.any():
        limit = manifold._limit(working_dtype(points.dtype))
        raise ValueError(
            f"points{off.nonzero()[0].tolist()} is not on {manifold!r}: "
            + (limit or "M.project moves it there")
        )


def _read_weights(given: Any, batch: torch.Size, like: Tensor) -> Tensor:
    """Weights that sum to 1 along the first axis, broadcast against the batch."""
    if given is None:
        return like.new_full(batch, 1 / batch[0])
    if isinstance(given, Tensor) and not given.is_complex():
        given = given.to(like.dtype)
    elif not isinstance(given, Tensor) and np.asarray(given).dtype == bool:
        given = np.asanyarray(given).astype(float)
    weights = as_tensor("weights", given, like)
    sizes = zip(weights.shape[1:], batch[1:], strict=False)
    fits = all(1 in pair or pair[0] == pair[1] for pair in sizes)
    if weights.shape[:1] != batch[:1] or weights.ndim not in (1, len(batch)) or not fits:
        raise ValueError(
            f"weights must have shape {tuple(batch[:1])}, or as many axes as the batch "
            f"{tuple(batch)} and broadcast against it, got {tuple(weights.shape)}; "
            "for several means of the same points, pass points[:, None]"
        )
    weights = weights.reshape(*weights.shape, *[1] * (len(batch) - weights.ndim))
    total = weights.sum(0)
    if not ((weights >= 0).all() and (total > 0).all() and total.isfinite().all()):
        raise ValueError("weights must be finite and not negative, with a positive sum")
    return (weights / total).expand(torch.broadcast_shapes(weights.shape, batch))


def _start(manifold: "Manifold", points: Tensor, weights: Tensor) -> Tensor:
    if not manifold._quotient and len(manifold._components(points[0])) == 1:
        return manifold._raw_project((manifold._spread(weights) * points).sum(0))
    # The plain average would depend on the choice of bases, or could change the component.
    heaviest = manifold._spread(weights.argmax(0, keepdim=True))
    return manifold._raw_project(points.take_along_dim(heaviest, 0)[0])


def _descend(manifold: "Manifold", pull: Pull, x: Tensor, tol: float, most: int) -> Tensor:
    """Newton's method, or gradient descent with Barzilai–Borwein steps, for each mean alone."""
    spread, eps = manifold._spread, torch.finfo(real_dtype(x)).eps
    g, cost, newton = pull(x)
    direction = newton() if newton else g
    size = best = manifold._raw_norm(x, g)
    rate, idle = torch.ones_like(cost), torch.zeros_like(cost)
    generator = torch.Generator().manual_seed(0)
    jitter = eps * torch.randn(manifold.shape, generator=generator, dtype=x.dtype, device="cpu")
    for left in range(most, -1, -1):
        scale = largest(x, len(manifold.shape), keepdim=True)
        # How far rounding moves the point; the pull cannot be known much better.
        noise = manifold._raw_norm(x, scale * jitter.to(x.device))
        noise = noise + eps * cost.sqrt()
        done = (size <= tol * cost.sqrt()) | ((idle >= _PATIENCE) & (size <= 1e4 * noise))
        if done.all():
            return x
        if not left or not size.isfinite().all():
            break
        y = manifold._raw_exp(x, spread(torch.where(done, 0, rate)) * direction)
        moved = largest(y, len(manifold.shape)).isfinite() & ~done
        y = torch.where(spread(moved), y, x)
        new, new_cost, newton = pull(y)
        new_size = manifold._raw_norm(y, new)
        level = new_cost <= cost + 1e4 * noise * cost.sqrt()
        good = moved & ((new_cost < cost) | (level & (new_size < size)))
        better = 1 / rate if newton else _secant(manifold, y, manifold._raw_transport(x, y, g), new)
        rate = rate * torch.where(good, better, 0.25)
        direction = torch.where(spread(good), newton() if newton else new, direction)
        x, g = torch.where(spread(good), y, x), torch.where(spread(good), new, g)
        cost, size = torch.where(good, new_cost, cost), torch.where(good, new_size, size)
        idle = torch.where(size < 0.9 * best, 0, idle + 1)
        best = torch.where(idle == 0, size, best)
    worst = (size / cost.sqrt())[~done].max().item()
    limit = manifold._limit(x.dtype)
    raise RuntimeError(
        f"frechet_mean on {manifold!r} did not converge: the gradient is still {worst:.1e} of the "
        f"points' spread. Raise max_iterations or tol{f'; also, {limit}' if limit else ''}."
    )


def _secant(manifold: "Manifold", y: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """The factor on the last step size that would have left the least pull."""
    change = old - new
    factor = manifold._raw_inner(y, old, change) / manifold._raw_inner(y, change, change)
    return torch.where(factor > 0, factor.clamp_max(4), 2)


class _Shift(torch.autograd.Function):
    """Zero, with the derivative of the mean: the inverse Hessian times the change of the pull."""

    @staticmethod
    def forward(ctx: Any, pull: Tensor, manifold: "Manifold", fixed: Pull, x: Tensor) -> Tensor:
        ctx.save_for_backward(pull)
        ctx.problem = manifold, fixed, x
        return torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None, None]:
        manifold, fixed, x = ctx.problem
        with torch.enable_grad():
            move = torch.zeros_like(x, requires_grad=True)
            nearby = manifold._raw_retract(x, manifold._raw_to_tangent(x, move))
            pull = manifold._raw_to_tangent(x, fixed(nearby)[0])

        def hessian(covector: Tensor) -> Tensor:
            return -torch.autograd.grad(pull, move, covector, retain_graph=True)[0]

        def dual(a: Tensor, b: Tensor) -> Tensor:
            return dot(a, manifold._raw_riemannian_gradient(x, b), len(manifold.shape), True)

        with torch.enable_grad():  # Only the part that acts on tangent vectors counts.
            b = torch.autograd.grad(manifold._raw_to_tangent(x, move), move, cotangent.detach())[0]
        with torch.no_grad():
            z, solved = conjugate_gradients(hessian, b, dual, 1e-10, 100 + 2 * manifold.dim)
        if not (solved | ~dual(b, b).isfinite()).all():
            raise RuntimeError("frechet_mean has no gradient here: the mean is not isolated")
        z = torch.where(solved, z, math.nan)
        why = "frechet_mean has no second derivative"
        return first_order_only(z, ctx.saved_tensors[0] + cotangent, why), None, None, None
