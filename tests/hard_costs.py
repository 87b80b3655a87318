"""Seeded costs of the kinds that mislead a stopping rule, each with its set of minimisers.

Every cost and residual takes a batch. A builder gets a generator, a size and a dtype.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

import manopt

F32, F64 = torch.float32, torch.float64


class Known(NamedTuple):
    manifold: Any
    #: Draws a start.
    start: Any
    #: For one float64 point, the distance to the nearest minimiser in the metric, and that as a
    #: share of the variables' scale. The first is NaN if the metric puts that boundary at infinity.
    distance: Any
    #: Without a `cost`, the cost is half the sum of their squares.
    residual: Any = None
    cost: Any = None
    #: Of the Hessian, without its flat directions.
    condition: float = 1
    #: In roundings, about how close rounding lets a solver come; inf if it may fail anyway.
    floor: float = 1
    #: The length of the point in the metric, whose rounding no estimate of the error need include.
    size: float = 1
    #: The dtype of the cost's arithmetic, if it is less precise than the point's.
    precision: Any = None
    #: How far the cost rises along its softest direction, as a share of the terms that it rounds.
    depth: float = 1
    #: The condition number at a start, where that may be far greater.
    condition_at: Any = lambda start: 1


def normal(rng, *shape):
    return torch.tensor(rng.normal(size=shape))


def frame(rng, n, p=None):
    return torch.linalg.qr(normal(rng, n, p or n)).Q


def rotation(rng, n):
    return frame(rng, n) if rng.integers(3) else torch.eye(n, dtype=F64)


def grades(rng, n, decades):
    """Falling from 1, by up to so many powers of ten."""
    shapes = np.linspace(0, 1, n), np.linspace(0, 1, n) ** 2, np.arange(n) > 0
    shape = shapes[rng.integers(3)]
    return torch.tensor(10.0 ** (-rng.uniform(0, decades) * shape) / (1 + np.arange(n) / n))


def digits(dtype):
    return -math.log10(torch.finfo(dtype).eps)


def rounded(a, dtype):
    return a.to(dtype).double()


def extended(a):
    return a.numpy().astype(np.longdouble)


def both(distance):
    return lambda x: (float(distance(x)),) * 2


def flat(rng, n, dtype, start, gap=None, residual=None, cost=None, floor=1, **rest):
    """A problem in u, posed in variables that are shifted, rescaled and rotated.

    `gap(u)` leads from the nearest minimiser to u. Without it the minimiser is u = 0, and each
    variable may have a unit of its own.
    """
    q, third = rounded(rotation(rng, n), dtype), digits(dtype) / 3
    spread = 0 if gap else third * (rng.integers(3) == 0)
    unit = torch.tensor(
        2.0 ** np.round(3.3 * (rng.uniform(-3, 3) + rng.uniform(-spread, 0, n)))
        if rng.integers(2)
        else np.ones(n)
    )
    shift = (0, 1, 10 ** rng.uniform(0, third))[rng.integers(3)]
    origin, back = rounded(unit * shift * normal(rng, n), dtype), torch.linalg.inv(q)

    def natural(x):
        return (x - origin.to(x)) / unit.to(x) @ q.to(x)

    def distance(x):
        step = (gap(natural(x)) if gap else natural(x)) @ back
        return float((step * unit).norm()), float((step / extent).abs().max())

    # No solver can tell an origin below 1 from the variable's own scale.
    extent = (origin.abs().clamp_max(1) / unit).clamp_min(max(1, start().abs().max()))
    rest["condition"] = rest.get("condition", 1) * float(unit.max() / unit.min()) ** 2
    return Known(
        *(manopt.Euclidean(n), lambda: origin + unit * (start() @ back), distance),
        residual=residual and (lambda x: residual(natural(x))),
        cost=cost and (lambda x: cost(natural(x))),
        floor=floor + shift,
        size=float(origin.norm() + (unit.norm() if gap else 0)),
        **rest,
    )


def angles(x, basis):
    """The length of the principal angles between two subspaces."""
    x = torch.linalg.qr(x).Q
    return torch.linalg.svdvals(x - basis @ (basis.T @ x)).clamp(max=1).asin().norm()


def eigenvectors(c, p):
    """The leading ones, and all eigenvalues. A Newton step in long double mends the subspace."""
    d, q = (a.flip(-1) for a in torch.linalg.eigh(c))
    top, image = extended(q[:, :p]), extended(c) @ extended(q[:, :p])
    defect = torch.tensor((image - top @ (top.T @ image)).astype(float))
    return q[:, :p] + q[:, p:] @ (q[:, p:].T @ defect / (d[:p] - d[p:, None])), d


def leading_subspace(rng, n, dtype, family, decades, saddle=False):
    p = 1 if family is manopt.Sphere else int(rng.integers(1, min(n - 1, 5) + 1))
    n = max(n // p, p + 1) if n > 50 else n
    d, q = grades(rng, n, decades), rotation(rng, n)
    d[p:] /= 1.5
    c = rounded((q * d @ q.T + (q * d @ q.T).T) / 2, dtype)
    top, d = eigenvectors(c, p)
    condition = float(d[0] / (d[p - 1] - d[p]))
    shape = (n,) if family is manopt.Sphere else (n, p)

    def cost(x):
        x = x[..., None] if family is manopt.Sphere else x
        return -(x * (c.to(x) @ x)).sum((-2, -1))

    def start():
        return (q[:, rng.permutation(n)[:p]] if saddle else frame(rng, n, p)).reshape(shape)

    distance = both(lambda x: angles(x.reshape(n, p), top))
    known = Known(family(*shape), start, distance, None, cost, condition, condition, p**0.5)
    return known._replace(depth=1 / condition)


# Graded spectra.


def pca(rng, n, dtype):
    family = (manopt.Sphere, manopt.Grassmann, manopt.Stiefel)[rng.integers(3)]
    return leading_subspace(rng, n, dtype, family, 1.3 * digits(dtype))


def regression(rng, n, dtype):
    """Linear, with residuals that need not vanish."""
    d, m = grades(rng, n, digits(dtype) / 2), 2 * n + 3
    a = rounded(frame(rng, m, n) * d @ rotation(rng, n), dtype)
    misfit = (0, 1e-3, 0.3)[rng.integers(3)] * float(d[-1])
    b = rounded(a @ normal(rng, n) + misfit * normal(rng, m), dtype)
    best = torch.zeros(n, dtype=F64)
    for _ in range(3):
        defect = torch.tensor((extended(b) - extended(a) @ extended(best)).astype(float))
        best = best + torch.linalg.lstsq(a, defect[:, None], driver="gels").solution[:, 0]
    return Known(
        *(manopt.Euclidean(n), lambda: normal(rng, n)),
        lambda x: (float((x - best).norm()), float((x - best).abs().max() / 2)),
        residual=lambda x: x @ a.to(x).T - b.to(x),
        condition=float(d[-1] ** -2),
        floor=float(n**0.5 / d[-1]),
        size=float(best.norm()),
    )


def valley(rng, n, dtype):
    """Curved like Rosenbrock's, with one stationary point."""
    d, bend = grades(rng, n, digits(dtype) / 2), rng.uniform(0, 1)

    def residual(u):
        return d.to(u) * torch.cat([u[..., :-1] - bend * u[..., -1:] ** 2, u[..., -1:]], -1)

    return flat(
        *(rng, n, dtype, lambda: normal(rng, n), None, residual),
        condition=float(10 * d[-1] ** -2),
        floor=float(1 / d[-1]),
    )


# Directions in which the cost is constant.


def null_space(rng, n, dtype):
    rank = int(rng.integers(1, n))
    d = grades(rng, rank, 2)
    return flat(
        *(rng, n, dtype, lambda: normal(rng, n), lambda u: u * (torch.arange(n) < rank)),
        residual=lambda u: d.to(u) * (u[..., :rank] + u[..., :rank] ** 3 / 10),
        condition=float(d[-1] ** -2),
        floor=float(1 / d[-1]),
    )


def softmax(rng, n, dtype):
    logits = normal(rng, n)
    return flat(
        *(rng, n, dtype, lambda: normal(rng, n), lambda u: u - logits - (u - logits).mean()),
        cost=lambda u: u.logsumexp(-1) - u @ logits.softmax(0).to(u),
        condition=float((logits.max() - logits.min()).exp()),
        floor=float(1 / logits.softmax(0).min()),
    )


def ray(rng, n, dtype):
    """A Rayleigh quotient in flat space. The start sets the scale, which plays no part."""
    q, d, unit = frame(rng, n), grades(rng, n, 2), 10 ** rng.uniform(-2, 2)
    mix = q[:, 1:] * d[1:]

    def distance(x):
        across = float((x @ q[:, 1:]).norm())
        return across, across / float(x.norm())

    return Known(
        *(manopt.Euclidean(n), lambda: unit * normal(rng, n), distance),
        residual=lambda x: x @ mix.to(x) / x.norm(dim=-1, keepdim=True),
        condition=float(d[-1] ** -2),
        floor=float(1 / d[-1]),
        size=unit * n**0.5,
    )


def factorisation(rng, n, dtype, start=normal):
    """Of a matrix as X Xᵀ, where X may turn."""
    p = int(rng.integers(1, min(n, 3) + 1))
    n = n // 4 if n > 50 else n
    d = grades(rng, p, 1)
    factor = frame(rng, n, p) * d

    def distance(x):
        u, _, vh = torch.linalg.svd(factor.T @ x)
        return (x - factor @ u @ vh).norm()

    return Known(
        *(manopt.Euclidean(n, p), lambda: start(rng, n, p) / n**0.5, both(distance)),
        residual=lambda x: (x @ x.mT - (factor @ factor.T).to(x)).flatten(-2),
        condition=float(d[-1] ** -2),
        floor=float(d[-1] ** -2),
    )


def synchronisation(rng, n, dtype):
    """Rotations from their differences around a ring with chords; all may turn together."""
    m, group = max(3, n // 3), manopt.SpecialOrthogonal(3)
    truth = group.project(normal(rng, m, 3, 3))
    i = torch.arange(m).repeat(2)
    j = torch.cat([torch.arange(m).roll(1), torch.tensor(rng.permutation(m))])

    def start():
        return group.project(truth + 0.2 * normal(rng, m, 3, 3))

    def residual(x):
        seen = (truth[i].mT @ truth[j]).to(x)
        return (x[..., i, :, :].mT @ x[..., j, :, :] - seen).flatten(-3)

    distance = both(lambda x: (x - group.project((x @ truth.mT).sum(0)) @ truth).norm())
    return Known(group, start, distance, residual, None, 30, 30, (3 * m) ** 0.5)


def stiefel_trace(rng, n, dtype):
    return leading_subspace(rng, n, dtype, manopt.Stiefel, 2)


# Singular Hessians.


def powers(rng, n, dtype):
    """Some directions, or all, rise with the fourth or the sixth power."""
    k, power = int(rng.integers(1, min(n, 4) + 1)), 2 + (rng.integers(4) == 0)
    d = grades(rng, n, 1)
    return flat(
        *(rng, n, dtype, lambda: normal(rng, n), None),
        residual=lambda u: d.to(u) * torch.cat([u[..., :k] ** int(power), u[..., k:]], -1),
        condition=1e4,
        floor=1 if power == 2 else math.inf,
    )


def quartic_on_a_sphere(rng, n, dtype):
    pole = frame(rng, n, 1)[:, 0]
    return Known(
        *(manopt.Sphere(n), lambda: frame(rng, n, 1)[:, 0]),
        both(lambda x: (x / x.norm() - pole).norm()),
        residual=lambda x: (x - pole.to(x)).square().sum(-1, keepdim=True),
    )


# Boundaries of open manifolds.


def bounded(rng, n, dtype, simplex=False):
    """The data are made to meet the conditions of Karush, Kuhn and Tucker at `best`."""
    m, zero = 2 * n, torch.tensor(rng.uniform(size=n) < rng.choice([0, 0.4]))
    zero[0] = False
    a = torch.tensor(rng.uniform(size=(m, n))) if rng.integers(2) else normal(rng, m, n)
    best = torch.tensor(rng.uniform(0.1, 1, n)) * ~zero
    slope = torch.tensor(rng.uniform(0.05, 1, n)) * zero
    scale = float(1 / best.sum()) if simplex else 1
    best, slope = best * scale, (slope + simplex * rng.normal()) * scale
    b, manifold = a @ (best - torch.linalg.solve(a.T @ a, slope)), manopt.Positive(n)
    manifold = manopt.Simplex(n) if simplex else manifold
    low = rng.choice([0, digits(dtype)])

    def start():
        x = torch.tensor(10 ** (-low * rng.uniform(size=n) * (rng.uniform(size=n) < 0.3)))
        return x / x.sum() if simplex else x

    def distance(x):
        length = math.nan if zero.any() else float(manifold.dist(x, best))
        return length, float((x - best).abs().max() / scale)

    condition = float(torch.linalg.cond(a) ** 2)
    return Known(
        *(manifold, start, distance, lambda x: x @ a.to(x).T - b.to(x)),
        *(None, 100 * condition, condition, 10 * condition**0.5),
    )


def on_a_simplex(rng, n, dtype):
    return bounded(rng, n, dtype, simplex=True)


def nearly_singular_start(rng, n, dtype):
    n = min(n, 4) if n < 50 else 12
    manifold, q = manopt.SPD(n), frame(rng, n)
    best = rounded(manifold.project(q * grades(rng, n, 1) @ q.T), dtype)

    def start():
        q = rotation(rng, n)
        return q * grades(rng, n, digits(dtype) / 2) @ q.T

    return Known(
        *(manifold, start, both(lambda x: manifold.dist(x, best))),
        *(lambda x: (x - best.to(x)).flatten(-2), None, 1e4, 100, 20),
        condition_at=lambda start: float(torch.linalg.cond(start.double()).max() ** 2),
    )


# Starts at which symmetry leaves no slope, in some directions or in all.


def other_eigenvectors(rng, n, dtype):
    family = (manopt.Sphere, manopt.Grassmann, manopt.Stiefel)[rng.integers(3)]
    return leading_subspace(rng, n, dtype, family, 2, saddle=True)


def equal_factors(rng, n, dtype):
    fill = float(rng.integers(2))
    return factorisation(rng, n, dtype, lambda rng, *shape: torch.full(shape, fill, dtype=F64))


def double_wells(rng, n, dtype):
    k, d = int(rng.integers(1, min(n, 3) + 1)), grades(rng, n, 1.5)
    wells = torch.arange(n) < k if rng.integers(2) else torch.arange(n) >= n - k
    return flat(
        *(rng, n, dtype, lambda: normal(rng, n) * ~wells),
        gap=lambda u: u - wells * torch.where(u < 0, -1, 1),
        residual=lambda u: d.to(u) * torch.where(wells, u**2 - 1, u),
        condition=float(4 * d[-1] ** -2),
        floor=float(1 / d[-1]),
    )


def antipode(rng, n, dtype):
    sphere, pole = manopt.Sphere(n), rounded(rotation(rng, n)[0], dtype)
    known = Known(sphere, lambda: -pole, both(lambda x: (x / x.norm() - pole / pole.norm()).norm()))
    if rng.integers(2):
        return known._replace(residual=lambda x: x - pole.to(x))
    return known._replace(cost=lambda x: sphere.dist(x, pole.to(x)) ** 2)


# Plateaus, and costs with no minimum.


def well(rng, n, dtype):
    """A Gaussian one, from up to 40 widths away."""
    far = 40 ** rng.uniform()
    return flat(
        *(rng, n, dtype, lambda: far * frame(rng, n, 1)[:, 0]),
        cost=lambda u: -(-u.square().sum(-1) / 2).exp(),
        floor=1 if far < 3 else math.inf,
    )


def saturated(rng, n, dtype):
    """One variable starts where its residual has all but ceased to depend on it."""
    far, shape = 100 ** rng.uniform(), (torch.tanh, torch.expm1)[rng.integers(2)]
    first = torch.arange(n) == 0
    return flat(
        *(rng, n, dtype, lambda: torch.where(first, -far, 0.3 * normal(rng, n)), None),
        residual=lambda u: torch.where(first, shape(u * first), u),
        condition=100,
        floor=1 if far < 2 else math.inf,
    )


def runaway(rng, n, dtype):
    tails = (lambda t: (-t).exp(), lambda t: (1 + t**2).rsqrt(), lambda t: 1 + (-t).sigmoid())
    tail = tails[rng.integers(3)]
    return flat(
        *(rng, n, dtype, lambda: normal(rng, n)),
        residual=lambda u: torch.cat([tail(u[..., :1]), u[..., 1:]], -1),
        floor=math.inf,
    )._replace(distance=lambda x: (math.nan, math.inf))


# Noise.


def cancelling(rng, n, dtype):
    """The residuals are differences of large numbers."""
    d, large = grades(rng, n, 1), 10 ** rng.uniform(0, digits(dtype))
    mix, level = frame(rng, 2 * n, n) * d, large * normal(rng, 2 * n)
    return flat(
        *(rng, n, dtype, lambda: normal(rng, n), None),
        residual=lambda u: (u @ mix.to(u).T + level.to(u)) - level.to(u),
        condition=float(d[-1] ** -2),
        floor=float(large / d[-1]),
    )


def drawn_anew(rng, n, dtype):
    spread = 10 ** -rng.uniform(0, digits(dtype))
    return flat(
        *(rng, n, dtype, lambda: normal(rng, n), None),
        residual=lambda u: u + spread * normal(rng, *u.shape).to(u),
        floor=math.inf,
    )


# Mixed precision.


def narrowed(rng, n, dtype):
    """A float32 cost of a point of either dtype, whose value may be widened again."""
    known = (null_space, stiefel_trace, factorisation, valley, regression)[rng.integers(5)]
    known, out = known(rng, n, F32), (F32, F64)[rng.integers(2)]

    def wrapped(function):
        return function and (lambda x: function(x.float()).to(out))

    return known._replace(residual=wrapped(known.residual), cost=wrapped(known.cost), precision=F32)


def widened(rng, n, dtype):
    """A float64 cost with one float32 operation inside it."""
    t = torch.linspace(0, 3, 3 * n, dtype=F32)
    mix = frame(rng, 3 * n, n)

    def residual(u):
        return (u.double() @ mix.T) + ((u[..., :1].float() * t / 10).exp().double() - 1) / n**0.5

    return flat(rng, n, F32, lambda: normal(rng, n), None, residual, floor=10, precision=F32)


KINDS = {
    "graded": (pca, pca, regression, valley),
    "invariant": (null_space, softmax, ray, factorisation, synchronisation, stiefel_trace),
    "singular": (powers, powers, powers, quartic_on_a_sphere),
    "boundary": (bounded, bounded, on_a_simplex, nearly_singular_start),
    "symmetric": (other_eigenvectors, equal_factors, double_wells, antipode),
    "plateau": (well, saturated, runaway),
    "noise": (cancelling, cancelling, drawn_anew),
    "mixed": (narrowed, narrowed, widened),
}
