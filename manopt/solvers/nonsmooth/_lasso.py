"""The proximal Newton step of a small problem in flat space with an L1 penalty.

Its subproblem is a lasso in the dense Hessian. On the host, an iteration of that costs a fiftieth
of one that evaluates the cost.
"""

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, every, finite, largest, length, on_host
from ..sample import Sample
from ._penalised import Penalised

# The most numbers in the Hessians of the batch, and in the backward pass that finds them.
_MOST_NUMBERS = 2**19
# The rounds of accelerated thresholding, and the iterations of each.
_ROUNDS, _ITERATIONS = 10, 20
# After so many steps of the power method, this share of its step length is stable.
_POWERS, _SAFETY = 6, 0.8


def is_small_lasso(problem: Penalised) -> bool:
    size = problem.objective.functions.graph_size
    if not (size and problem.space.euclidean and problem.penalty.entrywise):
        return False
    return problem.space.width * max(size, problem.start.numel()) <= _MOST_NUMBERS


def proximal_newton(problem: Penalised, here: Sample, mask: Array) -> tuple[Tensor, Tensor, Array]:
    """The minimum of the model and its gradient there, for the problems whose model is convex."""
    x, n = here.x, problem.space.width
    axes = torch.eye(n, dtype=torch.float64, device=x.device).unsqueeze(1).expand(n, *x.shape)
    images = problem.second_order.at(here, trust=True)(axes)
    rows = torch.stack([x.double(), here.egrad, problem.penalty.weights])
    table = finite(on_host(torch.cat([images, rows]))).swapaxes(0, 1)
    hessian, (start, slope, weights) = table[:, :n], table[:, n:].swapaxes(0, 1)
    # In these units the Hessian has a diagonal of ones.
    units = np.sqrt(np.abs(hessian.diagonal(0, 1, 2)))
    units = np.where(units > 0, units, 1)
    matrix = hessian / units[:, None] / units[..., None]
    ridged = torch.from_numpy(matrix + problem.eps**0.5 * np.eye(n))
    convex = mask & (torch.linalg.cholesky_ex(ridged).info.numpy()[:, None] == 0)
    end = _solve(matrix, start * units, slope / units, weights / units, convex) / units
    end = np.where(convex, finite(end), start)
    egrad = slope + _times(hessian, end - start)
    return problem.column(end).to(x.dtype), problem.column(egrad), convex


def _solve(matrix: Array, start: Array, slope: Array, weights: Array, mask: Array) -> Array:
    """Minimise the quadratic plus Σ weights |z|: find the signs, then solve for the values."""
    u, eye = np.cos(np.arange(start.shape[-1]) + 0 * start), np.eye(start.shape[-1])
    for _ in range(_POWERS):
        u = _times(matrix, u / length(u))
    t = _SAFETY / np.fmax(length(u), 1)
    linear, bound = slope - _times(matrix, start), t * weights
    damping, offset = eye - t[..., None] * matrix, t * linear
    best = z = start
    for _ in range(_ROUNDS):
        if every(~mask):
            break
        y = z
        for k in range(_ITERATIONS):
            w, last = _times(damping, y) - offset, z
            z = w - np.minimum(np.maximum(w, -bound), bound)
            y = z + k / (k + 3) * (z - last)
        signs = np.sign(z)
        exact = _on_support(matrix, -linear - signs * weights, (z != 0) & mask)
        pull = np.abs(_times(matrix, exact) + linear)
        wrong = np.where(z != 0, (np.sign(exact) != signs) & (weights > 0), ~(pull <= weights))
        wrong = largest(wrong | ~np.isfinite(exact))
        best, mask = np.where(mask, np.where(wrong, z, exact), best), mask & wrong
    return best


def _on_support(matrix: Array, b: Array, support: Array) -> Array:
    """The solution in those entries, with zeros in the others."""
    kept = np.flatnonzero(support.any(0))
    own = support[:, kept]
    block = np.where(own[:, None] & own[..., None], matrix[:, kept][..., kept], np.eye(len(kept)))
    solution, pair = np.zeros_like(b), map(torch.from_numpy, (block, (b * support)[:, kept, None]))
    solution[:, kept] = torch.linalg.solve_ex(*pair).result.numpy()[..., 0]
    return solution


def _times(matrix: Array, v: Array) -> Array:
    image: Array = (matrix @ v[..., None])[..., 0]
    return image
