"""Seeded products of costs whose units, origins and weights differ by many orders."""

from typing import Any, NamedTuple

import numpy as np
import torch

import manopt

F64 = torch.float64
DIRECT = ("nelder-mead", "particle-swarm")


class Part(NamedTuple):
    """A cost whose least curvature, in its natural units, is about 1. It has no batch axis."""

    manifold: Any
    cost: Any
    optimum: torch.Tensor
    start: torch.Tensor


def spectrum(rng, n, condition):
    shapes = (np.linspace(0, 1, n), np.arange(n) == n - 1, np.arange(n) > 0)
    return torch.tensor(condition ** shapes[rng.integers(3)].astype(float) * (1 + np.arange(n) / n))


def rotation(rng, n):
    return torch.tensor(np.linalg.qr(rng.normal(size=(n, n)))[0] if rng.integers(2) else np.eye(n))


def normal(rng, *shape):
    return torch.tensor(rng.normal(size=shape))


def bowl(rng, n, condition, dtype, awkward):
    """Convex, in variables with units and origins of their own."""
    d, q = spectrum(rng, n, condition), rotation(rng, n)
    decades = awkward * (8 if dtype == F64 else 3)
    unit = torch.tensor(10 ** rng.uniform(-decades, decades, n))
    origin = unit * normal(rng, n) * torch.tensor(10 ** rng.uniform(0, decades, n))
    origin = (origin * rng.integers(2)).to(dtype).double()
    shape = (torch.square, lambda u: u**2 + u**4, lambda u: u**2 / (1 + (1 + u**2).sqrt()))
    shape = shape[rng.integers(3)]

    def cost(x):
        return shape((x - origin.to(x)) / unit.to(x) @ q.to(x)) @ d.to(x)

    return Part(manopt.Euclidean(n), cost, origin, origin + unit * normal(rng, n))


def subspace(rng, n, condition, dtype, awkward):
    """The span of the least eigenvectors."""
    n, p = n + 1, int(rng.integers(1, min(n, 2) + 1))
    d = torch.cat([torch.ones(p, dtype=F64), 1 + spectrum(rng, n - p + 1, condition)[1:]])
    q, start = rotation(rng, n), torch.linalg.qr(normal(rng, n, p)).Q
    if p == 1:
        return Part(manopt.Sphere(n), lambda x: (x @ q.to(x)) ** 2 @ d.to(x), q[:, 0], start[:, 0])

    def cost(x):
        return (x.mT @ q.to(x)).square().sum(-2) @ d.to(x)

    return Part(manopt.Grassmann(n, p), cost, q[:, :p], start)


def motion(rng, n, condition, dtype, awkward):
    """A rigid motion whose translation may be far away, and much stiffer than its rotation."""
    manifold = manopt.SpecialEuclidean(3)
    generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
    optimum, start = manifold.random_point(2, generator=generator, dtype=F64)
    away = normal(rng, 3) * 10 ** rng.uniform(0, awkward * (9 if dtype == F64 else 5))
    optimum[:3, 3] += away
    start[:3, 3] += away
    optimum, weights = optimum.to(dtype).double(), torch.ones(4, dtype=F64)
    weights[3] = condition

    def cost(x):
        return (x - optimum.to(x)).square().sum(-2) @ weights.to(x)

    return Part(manifold, cost, optimum, start)


def variances(rng, n, condition, dtype, awkward):
    """Positive numbers of very different sizes."""
    d = spectrum(rng, n, condition)
    optimum = torch.tensor(10 ** (rng.uniform(-6, 6, n) * awkward))

    def cost(x):
        return (x / optimum.to(x)).log().square() @ d.to(x)

    return Part(manopt.Positive(n), cost, optimum, normal(rng, n).exp())


def precision(rng, n, condition, dtype, awkward):
    """A Gaussian's likelihood; the metric makes it well conditioned at the optimum."""
    n = min(n, 3)
    d, q = spectrum(rng, n, min(condition, 1e6 if dtype == F64 else 30)), rotation(rng, n)
    covariance = q * d @ q.T

    def cost(x):
        return (
            (covariance.to(x) * x).sum((-2, -1)) - torch.linalg.slogdet(x)[1] - d.log().sum().to(x)
        )

    return Part(manopt.SPD(n), cost, q / d @ q.T, torch.eye(n, dtype=F64))


def midpoint(rng, n, condition, dtype, awkward):
    manifold = manopt.PoincareBall(n)
    a, b, start = (v / (1 + v.norm()) for v in normal(rng, 3, n))

    def cost(x):
        return manifold.dist(x, a.to(x)) ** 2 + manifold.dist(x, b.to(x)) ** 2

    return Part(manifold, cost, manifold.exp(a, manifold.log(a, b) / 2), start)


KINDS = (bowl, bowl, bowl, subspace, subspace, motion, variances, precision, midpoint)


class Case:
    """One or two parts with weights, a constant, and perhaps a batch with factors of its own."""

    def __init__(self, seed, largest=40):
        rng = np.random.default_rng(seed)
        self.dtype = dtype = (torch.float32, F64)[rng.integers(2)]
        self.easy = rng.integers(3) == 0
        awkward = int(not self.easy or rng.integers(2))
        self.condition = 10 ** rng.uniform(0, 2 if self.easy else 14)
        sizes = [n for n in (2, 3, 5, 12, 40) if n <= largest]
        self.parts = [
            KINDS[rng.integers(len(KINDS))](
                rng, int(rng.choice(sizes)), self.condition, dtype, awkward
            )
            for _ in range(rng.integers(1, 3))
        ]
        self.weights = [1, 10 ** (rng.uniform(-6, 6) * (not self.easy))][: len(self.parts)]
        self.batch = (3,) if rng.integers(4) == 0 else ()
        self.scale = torch.tensor(10 ** rng.uniform(-8, 8, self.batch)).to(dtype)
        self.offset = rng.integers(2) * rng.normal() * 10 ** rng.uniform(0, 1 if self.easy else 12)

    def cost(self, x):
        values = (w * part.cost(a) for w, part, a in zip(self.weights, self.parts, x, strict=True))
        return self.scale * (sum(values) + self.offset)

    def solve(self, method, **options):
        manifold = manopt.Product([part.manifold for part in self.parts])
        start = [p.start.to(self.dtype).expand(self.batch + p.start.shape) for p in self.parts]
        generator = torch.Generator().manual_seed(0)
        return manopt.minimize(
            self.cost, manifold, tuple(start), method=method, generator=generator, **options
        )

    def excess(self, result, method):
        """The greatest gap of a part to its least cost, over what rounding can account for.

        That is the rounding of the part's own cost and of its point. The constant and the other
        part count only where the gradient cannot make up for them: if there is none, or if a stiff
        direction rounds it.
        """
        eps, worst = torch.finfo(self.dtype).eps, torch.zeros(self.batch, dtype=F64)
        for weight, part, x in zip(self.weights, self.parts, result.x, strict=True):
            manifold, least = part.manifold, part.cost(part.optimum)
            noise = normal(np.random.default_rng(0), 8, *part.optimum.shape)
            size = part.optimum.abs()
            if isinstance(manifold, manopt.Euclidean):
                size = size.maximum(0.1 * x.abs().reshape(-1, *size.shape).amin(0))
            if isinstance(manifold, (manopt.Sphere, manopt.Grassmann)):
                size = size.max()
            moves = manifold.to_tangent(part.optimum, 30 * eps * size * noise)
            rounding = (part.cost(manifold.retract(part.optimum, moves)) - least).abs().max()
            allowed = 4 * rounding + 1000 * eps * (1 + least.abs())
            roundings = 100 if method in DIRECT or self.condition > 1e4 else 1e-3
            allowed = allowed + roundings * eps * (result.cost / self.scale).abs() / weight
            worst = worst.maximum((part.cost(manifold.project(x.double())) - least) / allowed)
        return worst


def faults(seed, method):
    """What is wrong with the verdicts on this seed's problems, and their statuses."""
    case = Case(seed, largest=3 if method in DIRECT else 40)
    # Steepest descent crawls on the hard ones, and so proves nothing after a while.
    result = case.solve(
        method, max_iterations=None if case.easy else 1500 if method in DIRECT else 300
    )
    found = []
    if (result.success & ~(case.excess(result, method) <= 1)).any():
        found.append("false success")
    if case.easy and not result.success.all():
        found.append("false failure")
    return found, [manopt.Status(code).name for code in np.ravel(result.status)]
