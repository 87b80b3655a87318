"""The weighted geometric median: the point that minimises the sum of distances."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._inputs import no_autocast
from ._joined import Joined
from ._linalg.autograd import with_value
from ._mean import Shift, read_points, read_weights, start_of
from ._mean_search import Geometry, Pulled
from ._median_search import NAME, Data, View, midpoint, pick, search, stretch


def geometric_median(
    space: Joined, given: Sequence[Any], weights: Any, tol: float | None, most: int
) -> list[Tensor]:
    """Each factor's part of the median of the points along the first axis, in double precision."""
    pairs = list(zip(space.factors, given, strict=True))
    originals, parts, batches = zip(*(read_points(NAME, m, a) for m, a in pairs), strict=True)
    _require_agreement(batches, originals)
    with no_autocast(parts[0]):
        points = space.join(parts)
        weights = read_weights(weights, points.shape[:-1], points)
        points = points.expand(*weights.shape, -1)
        with torch.no_grad():
            # Points rounded to float32 are off the manifold by more than the search resolves.
            data = Data(space, space.project(points.detach()), weights.detach())
            x = _start(data)
            factors = zip(space.factors, space.split(x), strict=True)
            convex = all(_is_convex(m, a) for m, a in factors)
            tol = 1e-12 if tol is None else tol
            here = search(data, x, convex, tol, most)
            # Far from the origin, the rounding of one entry hides the differences in all of them.
            x = _snap(data, here, data.points, here.x)
            origin = _flat_part(space, x)
            if origin.any():
                data = data._replace(points=data.points - origin)
                here = search(data, x - origin, convex, tol, most)
        x, learned = here.x, any(m._is_learned() for m in space.factors)
        if torch.is_grad_enabled() and (points.requires_grad or weights.requires_grad or learned):
            x = _attach(Data(space, with_value(points, data.points), weights), here)
            x = space.project(x) if learned else x  # The manifold itself moves too.
        x = _snap(data, here, points, x + origin)
    ends = zip(space.split(x), originals, strict=True)
    return [a.to(like.dtype).to(like.device).contiguous() for a, like in ends]


def _require_agreement(batches: Sequence[torch.Size], parts: Sequence[Tensor]) -> None:
    alike = len({(len(b), b[0], a.device) for b, a in zip(batches, parts, strict=True)}) == 1
    if not (alike and all(len(set(sizes) - {1}) <= 1 for sizes in zip(*batches, strict=True))):
        got = ", ".join(f"{tuple(b)} on {a.device}" for b, a in zip(batches, parts, strict=True))
        raise ValueError(
            "the factors of points must share a device, and have as many points and batch axes, "
            f"which broadcast; got {got}"
        )


def _start(data: Data) -> Tensor:
    """About the mean, and for two points just that, since the geodesic holds a global minimum."""
    space, points, weights = data
    if len(points) == 2:
        return space.exp(points[0], weights[1, ..., None] * space.log(points[0], points[1]))
    parts = zip(space.factors, space.split(points), strict=True)
    return space.join([start_of(m, a, weights) for m, a in parts])


def _is_convex(manifold: Geometry, x: Tensor) -> bool:
    """Distances are convex if the curvature is nowhere positive, which makes means unique."""
    if manifold._flat_entries(x) is True:
        return True
    batch = x.shape[: x.ndim - len(manifold.shape)]
    pulled = manifold._pulls(x[None], x.real.new_ones(1, *batch))(x)
    return pulled.unique or pulled.flat


def _flat_part(space: Joined, x: Tensor) -> Tensor:
    """The entries that can be translated without changing any distance, and zero for the others."""
    parts = zip(space.factors, space.split(x), strict=True)
    return space.join([a * m._flat_entries(a) for m, a in parts])


def _snap(data: Data, here: View, points: Tensor, x: Tensor) -> Tensor:
    """`x`, or the very row of `points` where the median is a data point."""
    return pick(points, data.nearest(here)).where(here.held[..., None] > 0, x)


def _attach(data: Data, here: View) -> Tensor:
    """The medians, with the derivative of each that lies between the data points."""
    space, x = data.space, here.x
    with torch.no_grad():
        tied, *ends = stretch(data, here)
    middle = with_value(midpoint(data, x, tied, *ends), x) if tied.any() else x
    # For the others no logarithm is needed, and some have no derivative.
    data = data._replace(points=data.points.where(((here.held == 0) & ~tied)[..., None], x))
    fixed = Data(space, data.points.detach(), data.weights.detach())

    def pull(y: Tensor) -> Pulled:
        seen = fixed.view(y)
        return Pulled(seen.pull, seen.cost)

    shift: Tensor = Shift.apply(data.view(x).pull, space, pull, x, NAME)  # type: ignore[no-untyped-call]
    return middle + shift.where(~tied[..., None], 0)
