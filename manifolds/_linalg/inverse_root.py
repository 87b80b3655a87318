"""The inverse square root of a positive definite matrix, in a fixed, small number of calls.

λ^(−1/2) = (2/π) ∫ dt / (λ + t²) over t > 0. For λ in [1, 1/k²], substitute t = sc(u | 1 − k²): the
midpoint rule in u then converges geometrically, at a rate that only log k enters (Hale, Higham and
Trefethen, 2008). Its nodes are independent Cholesky solves, which go in one batch.
"""

import functools
import math

import torch
from torch import Tensor

from .._host import has_values

#: For eigenvalues in this interval, the relative error is below 4e-6.
LEAST, MOST = 0.25, 1.01e8
_NODES = 16


def _rule() -> tuple[list[float], list[float]]:
    """The shifts sⱼ and weights wⱼ with λ^(−1/2) ≈ Σ wⱼ / (λ + sⱼ)."""
    k = math.sqrt(LEAST / MOST)
    period = math.log(4 / k)  # Both this and the form of sc hold up to terms in k².
    h = period / _NODES
    nodes = [math.sinh(u := (j + 0.5) * h) / -math.expm1(2 * (u - period)) for j in range(_NODES)]
    slopes = [math.hypot(1, t) * math.hypot(1, k * t) for t in nodes]
    return [LEAST * t * t for t in nodes], [2 / math.pi * h * LEAST**0.5 * s for s in slopes]


_RULE = _rule()


def _rule_on(device: torch.device) -> tuple[Tensor, ...]:
    return torch.tensor(_RULE, dtype=torch.float64, device=device)[..., None, None].unbind()


# Copying numbers to a device waits for it. Never evicted, since a CUDA graph may read them.
_kept_rule_on = functools.cache(torch.inference_mode(False)(_rule_on))


def inverse_root(a: Tensor) -> Tensor:
    """For `a` in double precision. The result commutes with `a`, whatever its eigenvalues."""
    shifts, weights = (_kept_rule_on if has_values(a) else _rule_on)(a.device)
    eye = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    root = torch.linalg.cholesky_ex(torch.addcmul(a.unsqueeze(-3), shifts, eye)).L
    half = torch.linalg.solve_triangular(root, weights * eye, upper=False)
    terms: Tensor = torch.linalg.solve_triangular(root.mH, half, upper=True)
    return terms.sum(-3)
