"""Which geodesic flow serves a manifold, or why none does."""

import torch
from torch import Tensor

from ..manifolds import SPD, FixedRank, Manifold, Simplex, SpecialEuclidean, Sphere, Tucker, _flow
from ..manifolds._framed import Framed
from ..manifolds._image import Image
from ..manifolds._linalg.products import length, widen
from ..manifolds.base import _noise
from ..manifolds.cones._bures import BuresWasserstein
from ..manifolds.euclidean import Linear
from ..manifolds.frames._base import Frames
from ..manifolds.frames._weighted import Weighted
from ..manifolds.geoopt import Geoopt
from ..manifolds.groups.special_unitary import SpecialUnitary
from ..manifolds.hyperbolic._base import Hyperbolic
from ..manifolds.low_rank.psd import _Factors
from ..manifolds.spheres.kendall import KendallShape
from ..manifolds.spheres.oblique import _Spheres

# A subclass that replaces one of these has another geometry than its base.
_GEOMETRY = frozenset(("project", "to_tangent", "inner", "riemannian_gradient", "exp"))
_FLOWS = (
    (Linear, _flow.LinearFlow),
    (Sphere, _flow.SphereFlow),
    (_Spheres, _flow.SpheresFlow),
    (Simplex, _flow.SimplexFlow),
    (KendallShape, _flow.ShapeFlow),
    (SpecialUnitary, _flow.SpecialUnitaryFlow),
    (Frames, _flow.FrameFlow),
    (SpecialEuclidean, _flow.RigidFlow),
    (SPD, _flow.AffineFlow),
    (Hyperbolic, _flow.FramedFlow),
)
_REFUSED = (
    (
        BuresWasserstein,
        "its geodesics end at singular matrices. Use another metric, with its own volume",
    ),
    (
        (FixedRank, Tucker, _Factors),
        "its geodesics end where the rank falls. Sample the factors on a Product",
    ),
    (Weighted, "drawing a velocity takes a factor of B. Give B as a dense matrix"),
)


def flow_of(manifold: Manifold, x: Tensor) -> _flow.Flow:
    """The flow of a manifold that is no product. One that is not built in is tested at `x`."""
    if isinstance(manifold, Geoopt):
        raise _refusal(manifold, "geoopt's expmap may be clamped or a retraction. Use manopt's own")
    replaced = manifold._replaced & _GEOMETRY
    if not replaced and (built_in := _built_in(manifold, manifold)):
        return built_in if manifold.dim else _flow.StillFlow(manifold)
    try:
        manifold.exp(x, torch.zeros_like(x))
    except NotImplementedError:
        raise _refusal(manifold, "it has no exp, and a retraction would bias the draws") from None
    if not manifold._ambient_metric:
        reason = "no Gaussian velocity is known for a metric other than the surrounding space's"
        raise _refusal(manifold, reason)
    if replaced and "exp" not in replaced:
        own = " and ".join(sorted(replaced))
        raise _refusal(manifold, f"it has its own {own}, so it needs its own exp")
    flow = _flow.Flow(manifold)
    if not _is_geodesic(flow, manifold.project(widen(x))):
        raise _refusal(manifold, "its exp does not follow geodesics at a constant speed")
    return flow


def _built_in(manifold: Manifold, named: Manifold) -> _flow.Flow | None:
    manifold = manifold._variant or manifold
    for kinds, reason in _REFUSED:
        if isinstance(manifold, kinds):
            raise _refusal(named, reason)
    if isinstance(manifold, Image):
        core = _built_in(manifold.core, named)
        return core and _flow.ImageFlow(manifold, core)
    if isinstance(manifold, Framed) and manifold._flat_chart:
        return _flow.FramedFlow(manifold)
    return next((flow(manifold) for kind, flow in _FLOWS if isinstance(manifold, kind)), None)


def _is_geodesic(flow: _flow.Flow, z: Tensor) -> bool:
    """Whether a step keeps its speed, ends where two half steps do, and bends along the normal.

    One of the lengths suffices, since a long step may meet a wall.
    """
    # Several directions, since the same noise may have made the point, and then be normal there.
    z = z.expand(4, *z.shape)
    noise = _noise(z.shape, torch.Generator().manual_seed(0), z.dtype, z.device)
    direction = flow.tangent(z, noise)
    size = length(z, flow.rank, keepdim=True)
    direction = direction / length(direction, flow.rank, keepdim=True).clamp_min(1e-30)
    for share in (0.5, 0.05):
        w = share * size.where(size > 0, 1) * direction
        end, twice = flow.advance(z, w)[0], flow.advance(*flow.advance(z, w / 2))[0]
        ahead, behind = (flow.advance(z, w * t)[0] for t in (1e-3, -1e-3))
        bending = flow.tangent(z, ahead + behind - 2 * z) / 1e-6
        error = length(end - twice, flow.rank) + length(bending, flow.rank) / 1000
        if (error <= 1e-6 * length(w, flow.rank)).all(0).any():
            return True
    return False


def _refusal(manifold: Manifold, reason: str) -> NotImplementedError:
    return NotImplementedError(f"sample cannot be exact on {manifold!r}: {reason}")
