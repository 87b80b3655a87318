"""The search for a local minimum of a weighted sum of squared distances.

Its rule compares only lengths on one manifold: the gradient, the spread (the root mean square
distance to the data) and the rounding of the point. So it has no unit and no origin of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from ._inputs import per_point, real_dtype
from ._linalg.lanczos import least_eigenpair
from ._linalg.products import largest
from ._operations import Unchecked

NAME = "frechet_mean"
# A gradient below this many roundings of the point may be an error of its formula.
ROUNDINGS = 1e3
# The iterations in which a gradient that small must shrink, for the search to go on.
PATIENCE = 8
# The Hessian is 1 in flat space. Differences cannot tell an eigenvalue below this from zero.
_LEAST_CURVATURE = 1e-6


class Metric(Protocol):
    """What a search asks of the space that it runs in."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dim(self) -> int: ...
    @property
    def _unchecked(self) -> Unchecked: ...

    def _limit(self, dtype: torch.dtype) -> str: ...
    def _stride(self, x: Tensor, noise: Tensor) -> Tensor | None: ...


class Geometry(Metric, Protocol):
    """What a mean asks of a `Manifold`, whose own module imports this one."""

    @property
    def _complex(self) -> bool: ...

    _quotient: ClassVar[bool]

    def _defect(self, x: Tensor) -> Tensor: ...
    def _components(self, x: Tensor) -> list[Tensor]: ...
    def _is_learned(self) -> bool: ...
    def _flat_entries(self, x: Tensor) -> Tensor | bool: ...
    def _pulls(self, points: Tensor, weights: Tensor) -> "Pull": ...


class Pulled(NamedTuple):
    """At a point: the weighted sum of the data's logarithms, and that of their squared lengths."""

    total: Tensor
    cost: Tensor
    #: Gives Newton's step, on a manifold where that is cheap.
    newton: Callable[[], Tensor] | None = None
    #: Whether the mean is the only stationary point, whatever the data.
    unique: bool = False
    #: Whether the metric is Euclidean in some chart, so that `total` leads straight to the mean.
    flat: bool = False


Pull: TypeAlias = Callable[[Tensor], Pulled]


def search(manifold: Geometry, pull: Pull, x: Tensor, tol: float, most: int) -> Tensor:
    """A local minimum for each mean alone, from `x` and in `most` iterations; or an error.

    A point is returned only if its gradient is below `tol` times the spread, or has stopped
    shrinking within the rounding of the point or of the cost; and if the cost does not fall along
    the direction of least curvature.
    """
    here = pull(x)
    if here.flat:
        return _flat_mean(manifold, pull, x, here)
    while True:
        x, cost, size, most = _descend(manifold, pull, x, here, tol, most)
        if here.unique or not manifold.dim:
            return x
        y = leave_saddle(NAME, manifold, pull, x, cost, size)
        if torch.equal(x, y):
            return x
        if not most:
            raise failure(
                NAME, manifold, x, "it has reached a saddle or maximum. Raise max_iterations"
            )
        x, here, most = y, pull(y), most - 1


def _flat_mean(manifold: Geometry, pull: Pull, x: Tensor, here: Pulled) -> Tensor:
    """In a flat chart the mean is the average, which one step reaches in every variable at once."""
    # Half the way first, since the exponential of the whole may underflow; last, the rounding.
    x = manifold._unchecked.exp(x, here.total / 2)
    for _ in range(2):
        x = manifold._unchecked.exp(x, pull(x).total)
    if not x.isfinite().all():
        raise failure(NAME, manifold, x, "the mean is out of range")
    return x


class _Stationary(NamedTuple):
    x: Tensor
    cost: Tensor
    #: The length of the pull that remains.
    size: Tensor
    iterations_left: int


def _descend(
    manifold: Geometry, pull: Pull, x: Tensor, here: Pulled, tol: float, most: int
) -> _Stationary:
    """Newton's method, or gradient descent with Barzilai–Borwein steps."""
    each, inner, eps = (
        partial(per_point, manifold),
        manifold._unchecked.inner,
        torch.finfo(real_dtype(x)).eps,
    )
    g, cost = here.total, here.cost
    direction = here.newton() if here.newton else g
    size = best = manifold._unchecked.norm(x, g)
    rate, idle = torch.ones_like(cost), torch.zeros_like(cost)
    for left in range(most, -1, -1):
        if not (size + cost).isfinite().all():
            raise failure(NAME, manifold, x, "the squared distances are not finite")
        spread = cost.sqrt()
        noise = ROUNDINGS * rounding_of(manifold, x, spread)
        done = (size <= tol * spread) | ((size <= noise) & ((idle >= PATIENCE) | (left == 0)))
        # A step lowers the cost by about size², which is rounding where a formula stalls here.
        done = done | ((size <= eps**0.5 * spread) & (idle >= PATIENCE**2))
        if done.all():
            return _Stationary(x, cost, size, left)
        if not left:
            break
        y = manifold._unchecked.exp(x, each(torch.where(done, 0, rate)) * direction)
        moved = largest(y, len(manifold.shape)).isfinite() & ~done
        y = torch.where(each(moved), y, x)
        new, old = pull(y), manifold._unchecked.transport(x, y, g)
        # Where the costs are too close to compare, the trapezoid rule on the slopes decides.
        level = new.cost <= cost * (1 + 1e-6) + noise * spread
        along = manifold._unchecked.transport(x, y, direction) if new.newton else old
        lower = (new.cost < cost) | (level & (inner(y, along, old + new.total) > 0))
        new_size = manifold._unchecked.norm(y, new.total)
        # Within rounding neither can be trusted, and the least pull is kept.
        good = moved & torch.where(size > noise, lower, level & (new_size < size))
        better = 1 / rate if new.newton else _secant(manifold, y, old, new.total)
        rate = rate * torch.where(good, better, 0.25)
        direction = torch.where(each(good), new.newton() if new.newton else new.total, direction)
        x, g = torch.where(each(good), y, x), torch.where(each(good), new.total, g)
        cost, size = torch.where(good, new.cost, cost), torch.where(good, new_size, size)
        idle = torch.where(size < 0.9 * best, 0, idle + 1)
        best = torch.where(idle == 0, size, best)
    worst = (size / spread)[~done].max().item()
    why = f"the gradient is still {worst:.1e} of the points' spread. Raise max_iterations or tol"
    raise failure(NAME, manifold, x, why)


def _secant(manifold: Geometry, y: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """The factor on the last step size that would have left the least pull."""
    change = old - new
    factor = manifold._unchecked.inner(y, old, change) / manifold._unchecked.inner(
        y, change, change
    )
    return torch.where(factor > 0, factor.clamp_max(4), 2)


def leave_saddle(
    name: str, manifold: Metric, pull: Pull, x: Tensor, cost: Tensor, size: Tensor
) -> Tensor:
    """`x` where it is a local minimum, and elsewhere a point of lower cost."""
    each, spread = partial(per_point, manifold), cost.sqrt()
    rounding = rounding_of(manifold, x, spread)
    apart = spread > ROUNDINGS * rounding
    h = each(torch.where(apart, spread * (rounding / spread) ** (1 / 3), 1))

    def hessian(v: Tensor) -> Tensor:
        # Unlike autograd, a central difference sees the ridge of the cost on a point's cut locus.
        behind, ahead = (pull(manifold._unchecked.retract(x, t * v)).total for t in (-h, h))
        return manifold._unchecked.to_tangent(x, behind - ahead) / (2 * h)

    noise = fixed_noise(manifold, x, 1)[0].expand_as(x)
    stride = manifold._stride(x, noise)
    start = each(apart) * manifold._unchecked.to_tangent(x, noise if stride is None else stride)
    curvature, v = least_eigenpair(
        hessian,
        start,
        lambda a, b: manifold._unchecked.inner(x, a, b),
        manifold.dim,
        _LEAST_CURVATURE,
    )
    if curvature.isnan().any():
        raise failure(name, manifold, x, "the distances are not finite beside the point it reached")
    best, doubt, t = x, apart & (curvature < _LEAST_CURVATURE), spread / 2
    while (doubt := doubt & (t > h.reshape(t.shape) / 16)).any():
        # No convex cost falls below its tangent, so neither `tol` nor rounding explains this.
        bound = cost - 2 * size * t - ROUNDINGS * rounding * spread
        for sign in (1, -1):
            y = manifold._unchecked.exp(x, each(sign * doubt * t) * v)
            lower = doubt & (pull(torch.where(y.isfinite(), y, x)).cost < bound)
            best, doubt = torch.where(each(lower), y, best), doubt & ~lower
        t = t / 4
    return best


def rounding_of(manifold: Metric, x: Tensor, spread: Tensor | float) -> Tensor:
    """How far `x` moves if each entry is rounded at its own size, plus the rounding of a log."""
    moves = manifold._unchecked.norm(x, x * fixed_noise(manifold, x, 4))
    return torch.finfo(real_dtype(x)).eps * (moves.amax(0) + spread)


def fixed_noise(manifold: Metric, x: Tensor, count: int) -> Tensor:
    """Gaussian draws along a new first axis: the same in every call, and for every mean."""
    shape = (count, *[1] * (x.ndim - len(manifold.shape)), *manifold.shape)
    generator = torch.Generator().manual_seed(7_304_519_863)  # Not one that drew the data.
    return torch.randn(shape, generator=generator, dtype=x.dtype, device="cpu").to(x.device)


def failure(name: str, manifold: Metric, x: Tensor, why: str) -> RuntimeError:
    limit = manifold._limit(real_dtype(x))
    return RuntimeError(
        f"{name} on {manifold!r} did not converge: {why}{limit and f'; also, {limit}'}."
    )
