"""The tangent vector v of spectral norm at most 1 that has the greatest inner product with g."""

import torch
from torch import Tensor

from ..manifolds import Grassmann, Manifold, SkewSymmetric, SpecialUnitary, Symmetric
from ..manifolds._linalg.products import across, dot, gram, matmul, skew
from ..manifolds.frames.stiefel import StiefelGeometry
from ._matrix_sign import over, sign, softly_clipped, spectral_bound

# Their tangent spaces hold the sign of each of their vectors.
_CLOSED_UNDER_SIGN = (Grassmann, Symmetric, SkewSymmetric)
# The inverse penalties of the iterations. Raising them settles ever smaller singular values.
_WEIGHTS = [12 ** (i / 19) for i in range(20)]
_RELAXATION = 1.6


def steepest(manifold: Manifold, x: Tensor, g: Tensor, shape: tuple[int, int]) -> Tensor:
    """For tangent vectors `g` with entries of order 1, each read as a matrix of this `shape`."""
    if len(manifold.shape) == 2 and manifold._replaced.isdisjoint(("project", "to_tangent")):
        if isinstance(manifold, _CLOSED_UNDER_SIGN):
            return sign(g)
        # The sign of a matrix whose trace is zero may have a trace.
        if isinstance(manifold, StiefelGeometry) and not isinstance(manifold, SpecialUnitary):
            return _on_frames(x, g)
    return _by_splitting(manifold, x, g, shape)


def _on_frames(x: Tensor, g: Tensor) -> Tensor:
    """sign(skew(gxᴴ)) x.

    A tangent vector of norm 1 is Wx for a skew W of norm 1, by Krein's theorem on extending a
    Hermitian contraction. And ⟨g, Wx⟩ = ⟨skew(gxᴴ), W⟩, which the sign makes greatest.
    """
    n, p = x.shape[-2:]
    if n <= 2 * p:
        return matmul(sign(skew(matmul(g, x.mH))), x)
    # The same in the basis [x, q] of the columns of x and g, where the matrix is 2p × 2p.
    outside = across(x, across(x, g))
    q = sign(outside)
    turn, r = skew(gram(x, g)), gram(q, outside) / 2
    rows = torch.cat([turn, -r.mH], -1), torch.cat([r, torch.zeros_like(r)], -1)
    return matmul(torch.cat([x, q], -1), sign(torch.cat(rows, -2))[..., :p])


def _by_splitting(manifold: Manifold, x: Tensor, g: Tensor, shape: tuple[int, int]) -> Tensor:
    """ADMM between the tangent space and the unit ball, for any manifold.

    `dual` is g plus a normal vector, so its nuclear norm bounds the value, and tends to it.
    """

    def tangent(a: Tensor) -> Tensor:
        return manifold._unchecked.to_tangent(x, a.reshape(x.shape)).reshape(a.shape)

    g = g.reshape(*g.shape[: g.ndim - len(manifold.shape)], *shape)
    g = over(g, spectral_bound(g, 8))
    v, dual = tangent(sign(g)), g
    for weight in _WEIGHTS:
        inside = softly_clipped(v + weight * dual, 2 + 2 * weight)
        found = tangent(inside)
        v, dual = v.lerp(found, _RELAXATION), dual - (inside - found) * (_RELAXATION / weight)
    found = over(found, spectral_bound(found, 8))
    # So that the direction goes downhill on any manifold.
    better = dot(g, found, 2, keepdim=True) > dot(g, g, 2, keepdim=True)
    return torch.where(better, found, g).reshape(x.shape)
