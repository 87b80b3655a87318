"""The search for a local minimum of a weighted sum of distances.

The cost has a kink at each data point. Between them Newton's method is run on the flat problem that
the logarithms pose, and the nearest data point is tried as well: a descent that closes in on a kink
then lands on it, and either is done or leaves it for good.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._joined import Joined
from ._linalg.krylov import conjugate_gradients
from ._linalg.products import largest
from ._mean_search import (
    PATIENCE,
    ROUNDINGS,
    Pulled,
    failure,
    fixed_noise,
    leave_saddle,
    rounding_of,
)

NAME = "geometric_median"
# Points that are this many roundings apart are the same.
_SAME = 8
# Directions with less than this sine between them are parallel: their cosine rounds to about 1.
_PARALLEL = 1e-7
_EPS = torch.finfo(torch.float64).eps


class View(NamedTuple):
    """The data as seen from `x`. The first four have a row for each data point."""

    x: Tensor
    #: Unit vectors to the data points, and their distances; zero for those at `x`.
    units: Tensor
    distances: Tensor
    #: Each weight over its distance, which is the curvature of its term across that direction.
    curvatures: Tensor
    #: The weighted sum of the unit vectors, the weight that lies at `x`, and by how much the length
    #: of that sum exceeds it: the length of the shortest subgradient.
    pull: Tensor
    held: Tensor
    size: Tensor
    cost: Tensor
    rounding: Tensor

    def where(self, mask: Tensor, other: "View") -> "View":
        rows = ("x", "units", "pull")
        triples = zip(self._fields, self, other, strict=True)
        return View(*(a.where(mask[..., None] if n in rows else mask, b) for n, a, b in triples))


class Data(NamedTuple):
    space: Joined
    points: Tensor
    weights: Tensor

    def view(self, x: Tensor) -> View:
        space, weights = self.space, self.weights
        logs, rounding = space.log(x, self.points), rounding_of(space, x.detach(), 0)
        distances = space.norm(x, logs)
        at = (distances <= _SAME * rounding) | (x == self.points).all(-1)
        divisors = distances.where(~at, 1)
        units, distances = (logs / divisors[..., None]).where(~at[..., None], 0), distances * ~at
        pull, held = (weights[..., None] * units).sum(0), (weights * at).sum(0)
        size, cost = (space.norm(x, pull) - held).relu(), (weights * distances).sum(0)
        return View(x, units, distances, weights * ~at / divisors, pull, held, size, cost, rounding)

    def nearest(self, here: View) -> Tensor:
        """The index of the nearest point that has a weight."""
        return here.distances.where(self.weights > 0, torch.inf).argmin(0)


def pick(rows: Tensor, index: Tensor) -> Tensor:
    return rows.take_along_dim(index[None, ..., None], 0)[0]


def search(data: Data, x: Tensor, convex: bool, tol: float, most: int) -> View:
    """A local minimum for each median alone, from `x` and in `most` iterations; or an error.

    A point is returned only if its shortest subgradient is below `tol` of the total weight, or has
    stopped shrinking within its rounding. Unless the cost is `convex`, it must not fall along the
    direction of least curvature either.
    """
    while True:
        here, most = _descend(data, data.view(x), tol, most)
        here = _centre(data, here)
        if convex or not data.space.dim:
            return here
        x = torch.where(
            here.held[..., None] > 0, _leave_ridge(data, here), _leave_saddle(data, here)
        )
        if torch.equal(x, here.x):
            return here
        if not most:
            why = "it has reached a saddle or maximum. Raise max_iterations"
            raise failure(NAME, data.space, x, why)
        most -= 1


def stretch(data: Data, here: View) -> tuple[Tensor, Tensor, Tensor]:
    """Where data on one geodesic leave a whole stretch of medians, and the indices of its ends."""
    space, x, counts = data.space, here.x, data.weights > 0
    axis = pick(here.units, (here.distances * counts).argmax(0))
    axis = axis.where((space.inner(x, here.pull, axis) >= 0)[..., None], -axis)
    cosines = space.inner(x, here.units, axis)
    sines = space.norm(x, here.units - cosines[..., None] * axis)
    ahead = cosines > 0
    balanced = data.weights.where(ahead, -data.weights).sum(0).abs() <= 64 * _EPS
    a, b = (here.distances.where(counts & side, torch.inf).argmin(0) for side in (ahead, ~ahead))
    return balanced & ((sines <= _PARALLEL) | ~counts).all(0), a.minimum(b), a.maximum(b)


def midpoint(data: Data, x: Tensor, tied: Tensor, *ends: Tensor) -> Tensor:
    """Halfway between the data points of these indices, and `x` where not `tied`."""
    a, b = (pick(data.points, end).where(tied[..., None], x) for end in ends)
    return data.space.exp(a, data.space.log(a, b) / 2).where(tied[..., None], x)


def _centre(data: Data, here: View) -> View:
    """The middle of a stretch of medians, which the order of the points does not change."""
    tied, *ends = stretch(data, here)
    if not tied.any():
        return here
    new = data.view(midpoint(data, here.x, tied, *ends))
    # Past the cut locus of a point, the cost is no longer level.
    level = new.cost <= here.cost + ROUNDINGS * (here.rounding + _EPS * here.cost)
    return new.where(tied & level & stretch(data, new)[0], here)


def _descend(data: Data, here: View, tol: float, most: int) -> tuple[View, int]:
    space, best = data.space, here.size
    rate, idle = torch.ones_like(best), torch.zeros_like(best)
    tried, done = torch.full_like(best, -1, dtype=torch.int64), (here.size <= tol)
    for left in range(most, -1, -1):
        if not (here.size + here.cost).isfinite().all():
            raise failure(NAME, space, here.x, "the distances are not finite")
        nearest = data.nearest(here)
        # A start between two equally good data points stays there.
        if (fresh := (nearest != tried) & ~done).any():
            new = data.view(pick(data.points, nearest))
            rise, margin = _rise(data, here, new), _SAME * here.rounding
            lands = fresh & torch.where(new.size <= tol, rise <= ROUNDINGS * margin, rise < -margin)
            here, rate, tried = new.where(lands, here), rate.where(~lands, 1), nearest
            best, idle = here.size.where(lands, best), idle * ~lands
        blurred = here.size <= ROUNDINGS * (_EPS + here.rounding * here.curvatures.sum(0))
        done = done | (here.size <= tol) | (blurred & (idle >= PATIENCE))
        # A formula for the logarithm may stall above its rounding.
        done = done | ((here.size <= _EPS**0.5) & (idle >= PATIENCE**2))
        if done.all():
            return here, left
        if not left:
            break
        direction = _newton_direction(space, here)
        y = space.exp(
            here.x, (rate * _length(data, here, direction)).where(~done, 0)[..., None] * direction
        )
        moved = largest(y, 1).isfinite() & ~done
        new = data.view(y.where(moved[..., None], here.x))
        rise = _rise(data, here, new)
        # Beside a data point, the gain of a step is lost in the rounding of the distance to it.
        level = (rise <= _SAME * here.rounding) & (
            (new.size < here.size) | (here.held > 0) | blurred
        )
        good = moved & ((rise < 0) | level)
        # The secant makes up for the curvature of the manifold, which the flat problem lacks.
        before = space.inner(here.x, here.pull, direction) - here.held
        after = space.inner(new.x, new.pull, space.transport(here.x, new.x, direction))
        secant = torch.where(after < before, (before / (before - after)).clamp(0.25, 4), 2)
        rate, here = rate * secant.where(good, 0.25), new.where(good, here)
        idle = torch.where(here.size < 0.9 * best, 0, idle + 1)
        best = torch.where(idle == 0, here.size, best)
    worst = here.size[~done].max().item()
    why = f"the gradient is still {worst:.1e} of the total weight. Raise max_iterations or tol"
    raise failure(NAME, space, here.x, why)


def _newton_direction(space: Joined, here: View) -> Tensor:
    """A unit vector: by the Hessian Σ w(I − uuᵀ)/d of flat space, or on a data point the pull."""
    x, shares = here.x, here.curvatures / here.curvatures.sum(0)
    pull = _unit(space, x, here.pull)

    def hessian(v: Tensor) -> Tensor:
        along = ((shares * space.inner(x, here.units, v))[..., None] * here.units).sum(0)
        return (1 + 64 * _EPS) * v - along  # Data on a line have no curvature along it.

    # The Hessian is the identity less a positive matrix of trace 1, so few steps solve it.
    z, _ = conjugate_gradients(
        hessian, pull, lambda u, v: space.inner(x, u, v)[..., None], 1e-8, 12
    )
    z = _unit(space, x, z)
    return z.where(((space.inner(x, z, pull) > 0) & (here.held == 0))[..., None], pull)


def _unit(space: Joined, x: Tensor, v: Tensor) -> Tensor:
    v = space.to_tangent(x, v.nan_to_num(0, 0, 0))
    return (v / space.norm(x, v)[..., None]).nan_to_num(0, 0, 0)


def _length(data: Data, here: View, direction: Tensor) -> Tensor:
    """The minimum of the flat problem along a unit vector, by bisection of the logarithm."""
    space, x = data.space, here.x
    cosines = space.inner(x, here.units, direction)
    along = here.distances * cosines
    across = here.distances * space.norm(x, here.units - cosines[..., None] * direction)
    # Weiszfeld's step falls short of it, and the farthest point lies beyond.
    high = along.where(data.weights > 0, 0).amax(0)
    low = ((data.weights * cosines).sum(0) - here.held).relu() / here.curvatures.sum(0)
    for _ in range(20):
        t = low.sqrt() * high.sqrt()
        gaps = along - t
        falls = (data.weights * (gaps / gaps.hypot(across)).nan_to_num(0)).sum(0) > 0
        low, high = t.where(falls, low), high.where(falls, t)
    return low


def _rise(data: Data, old: View, new: View) -> Tensor:
    """The change of the cost; where that is near rounding, by the trapezoid rule on each d²."""
    space, sums = (
        data.space,
        (old.distances + new.distances).clamp_min(torch.finfo(old.x.dtype).tiny),
    )
    forth, back = (
        a.distances / sums * space.inner(a.x, a.units, space.log(a.x, b.x))
        for a, b in ((old, new), (new, old))
    )
    rise = new.cost - old.cost
    clear = rise.abs() > ROUNDINGS * (old.rounding + _EPS * old.cost)
    return rise.where(clear, (data.weights * (back - forth)).sum(0))


def _leave_saddle(data: Data, here: View) -> Tensor:
    """The square of the cost has the same minima, and the units of a mean's."""

    def pull(x: Tensor) -> Pulled:
        seen = data.view(x)
        return Pulled(seen.cost[..., None] * seen.pull, seen.cost**2)

    cost = here.cost * (here.held == 0)
    return leave_saddle(NAME, data.space, pull, here.x, cost**2, cost * here.size)


def _leave_ridge(data: Data, here: View) -> Tensor:
    """A lower point beside a data point, if another on its cut locus pulls several ways."""
    space, x, best = data.space, here.x, here.x
    if not (here.held > 0).any():
        return x
    others = data._replace(weights=data.weights * (here.distances > 0))
    rounding = here.rounding + _EPS * here.cost
    h = (rounding * here.cost).sqrt()[..., None] * ROUNDINGS**0.5
    noise = space._stride(x, fixed_noise(space, x, 1)[0].expand_as(x))
    for v in (noise, -noise):
        for _ in range(3):
            seen = others.view(space.exp(x, h * _unit(space, x, v)))
            v = space.transport(seen.x, x, seen.pull)
            lower = seen.cost + here.held * h[..., 0] < here.cost - ROUNDINGS * rounding
            best = seen.x.where(lower[..., None], best)
    return best
