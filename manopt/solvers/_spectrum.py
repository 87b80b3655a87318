"""Eigenvalues of the Riemannian Hessian."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._start import as_manifold
from ..manifolds import Manifold
from ..manifolds._inputs import integer, no_autocast
from ..manifolds._linalg.factorisations import eigh
from ..manifolds.base import Point
from ._hessian import Hessian, Operator
from ._objective import Functions, Objective, Sample
from ._random import fixed_generator
from ._setup import given_start, require_independence, space_of
from ._space import Space
from ._variables import Variables

# The numbers that the basis may hold.
_MOST_NUMBERS = 2**28
_ROUGH = "finite differences do not give a Hessian at x; give hessp=, or a cost written in torch"


def hessian_spectrum(
    cost: Callable[[Point], Any],
    manifold: Manifold,
    x: Point,
    k: int | None = None,
    *,
    grad: Callable[[Point], Point] | bool | str | None = None,
    hessp: Callable[[Point, Point], Point] | None = None,
) -> Tensor:
    """The eigenvalues of the Riemannian Hessian of `cost` at `x`, ascending along the last axis.

    With `k`, only the `k` least and the `k` greatest, which takes no dense Hessian; if those would
    overlap, all. `grad` and `hessp`, and batches, are as in `minimize`.
    """
    manifold, functions = as_manifold(manifold), Functions(cost, grad, hessp)
    k = None if k is None else integer("k", k, 1)
    with torch.inference_mode(False), torch.no_grad():
        tensors = [part.clone() for part in given_start(manifold, x, None, None, "x")]
        with no_autocast(tensors[0]):
            space = space_of(functions, manifold, tensors, "x")
            objective = Objective(functions, space)
            here = objective.sample(space.start)
            if not (here.cost.isfinite().all() and here.grad.isfinite().all()):
                raise ValueError("cost and its gradient must be finite at x")
            require_independence(objective, here)
            k = None if k is None or 2 * k >= space.dim else k
            if space.count == 0 or space.dim == 0:
                return here.x.new_zeros(*space.batch, 2 * k if k else space.dim)
            source, hessian = _checked_hessian(objective, here)
            values = _ritz_values(space, hessian, k, source.accuracy)
    return values.to(space.dtype).view(*space.batch, -1)


def _checked_hessian(objective: Objective, here: Sample) -> tuple[Hessian, Operator]:
    """Differences first suppose that a small entry is so by chance, and then by its unit."""
    for least in (1.0, 0.0):
        objective.variables = Variables(objective.space)
        objective.variables.least = objective.space.column(least)
        source = Hessian(objective, central=True)
        usual, hessian = source.accuracy, source.at(here)
        steady = ~source.rough & ((source.accuracy <= usual) | (least == 0))
        if (source.exact | steady).all():
            return source, hessian
    raise ValueError(_ROUGH)


def _ritz_values(space: Space, hessian: Operator, k: int | None, accuracy: Tensor) -> Tensor:
    """By block Lanczos with thick restarts; a block of `k` finds a value that repeats `k` times."""
    x, generator = space.start, fixed_generator()
    room = space.dim if k is None else min(space.dim, max(12 * k, 100))
    if room * space.width * space.count > _MOST_NUMBERS:
        raise ValueError(
            f"a basis of {room} tangent vectors of {space.count * space.width} entries would take "
            "over 2 GiB; give a small k, or fewer problems"
        )
    basis, images = torch.zeros(2, room, *x.shape, dtype=space.wide, device=space.device)
    block, size = [space.long_tangent(x, a) for a in space.noise(generator, k or 1)], 0
    for _ in range(10_000):
        while size < room:
            spare = space.long_tangent(x, space.noise(generator))
            basis[size] = _orthonormal(space, basis[:size], block.pop(0), spare)
            images[size] = hessian(basis[size])
            block.append(images[size].clone())
            size += 1
        projected = torch.stack([space.inner(x, v, images)[..., 0].T for v in basis], 1)
        if not projected.isfinite().all():
            raise ValueError("the Hessian is not finite at x")
        skew, scale = (a.abs().amax((-2, -1)) for a in (projected - projected.mT, projected))
        if ((skew > 0.05 * scale) & (accuracy[:, 0] > space.eps)).any():
            raise ValueError(_ROUGH)
        values, vectors = eigh((projected + projected.mT) / 2)
        if k is None or room == space.dim:
            return values if k is None else _ends(values, k)
        block = [_remainder(space, basis, v) for v in block]
        size, kept = 2 * (room // 4), _ends(vectors, room // 4)
        basis[:size], images[:size] = (
            torch.einsum("cij,icw->jcw", kept, a) for a in (basis, images)
        )
        wanted = [*range(k), *range(size - k, size)]
        errors = images[wanted] - _ends(values, k).T.unsqueeze(-1) * basis[wanted]
        allowed = (10 * accuracy).clamp_min(space.eps**0.6) * values.abs().amax(-1, keepdim=True)
        if all((space.norm(x, error) <= allowed).all() for error in errors):
            return _ends(values, k)
    raise RuntimeError("the extreme eigenvalues did not converge; a larger k may separate them")


def _ends(a: Tensor, k: int) -> Tensor:
    return torch.cat([a[..., :k], a[..., -k:]], -1)


def _remainder(space: Space, basis: Tensor, v: Tensor) -> Tensor:
    """The tangent part of `v` that is orthogonal to `basis`; twice is enough."""
    for _ in range(2):
        weights = space.inner(space.start, v, basis).permute(1, 2, 0)
        v = space.tangent(space.start, v - (weights @ basis.transpose(0, 1))[:, 0])
    return v


def _orthonormal(space: Space, basis: Tensor, v: Tensor, spare: Tensor) -> Tensor:
    """A unit vector orthogonal to `basis`: from `v`, or from `spare` if `basis` spans `v`."""
    x, rest = space.start, _remainder(space, basis, v)
    v = rest.where(space.norm(x, rest) > 100 * space.eps * space.norm(x, v), spare)
    v = _remainder(space, basis, v / space.norm(x, v))
    return v / space.norm(x, v)
