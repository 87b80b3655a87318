"""Small solves with default options in float64, beside pymanopt and beside compiled code.

pymanopt has its defaults and the same torch cost. The compiled peers have derivatives written in
NumPy, and the loosest tolerance at which they reach the gap. To profile one of ours:

    next(p for p in problems() if p.title.startswith("Brockett")).solve()
"""

import functools
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pymanopt
import scipy.optimize
import scipy.special
import torch
from sklearn.linear_model import Lasso
from torch.overrides import TorchFunctionMode

import manopt

from . import timing

HEADER = (
    "| Problem | Peer | Peer's time | Our time | Ratio | Iterations | Torch calls an iteration |\n"
    "| --- | --- | ---: | ---: | ---: | ---: | ---: |"
)
F64 = torch.float64
TOLERANCES = [10.0**-k for k in range(2, 17)]
theirs = pymanopt.manifolds


@dataclass
class Problem:
    title: str
    cost: Callable
    manifold: manopt.Manifold
    start: object
    best: float
    #: By name, functions that solve it and return the cost. Compiled ones take a tolerance.
    peers: dict
    entry: Callable = manopt.minimize
    options: dict = field(default_factory=dict)

    def solve(self, wrap=lambda function: function):
        """Our solve, with `wrap` applied to each of the user's functions."""
        options = {
            name: wrap(value) if name.endswith("equality") else value
            for name, value in self.options.items()
        }
        return self.entry(wrap(self.cost), self.manifold, self.start, **options)

    def gap(self, cost):
        return abs(float(cost) - float(self.best)) / (abs(float(self.best)) or 1)


class TorchCalls(TorchFunctionMode):
    """Counts calls of torch's functions and methods. Reading an attribute is no call."""

    def __init__(self):
        super().__init__()
        self.count, self.counting = 0, True

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += self.counting and function.__name__ != "__get__"
        return function(*args, **(kwargs or {}))

    def uncounted(self, function):
        def call(*args):
            before, self.counting = self.counting, False
            try:
                return function(*args)
            finally:
                self.counting = before

        return call


def calls_and_iterations(problem):
    """The torch calls of a whole solve, without those of the user's functions."""
    with TorchCalls() as calls:
        result = problem.solve(calls.uncounted)
    return calls.count, int(result.iterations)


def symmetric(n):
    a = torch.randn(n, n, dtype=F64)
    return (a + a.T) / 2


def covariance(n):
    return torch.cov(torch.randn(n, 5 * n, dtype=F64) * torch.linspace(1, 3, n)[:, None])


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def on_manifold(title, cost, ours, peer, best, start=None):
    start = ours.random_point(dtype=F64) if start is None else start
    several = isinstance(start, tuple)
    # pymanopt passes the factors of a product as separate arguments.
    function = (lambda u, v: cost((u, v))) if several else cost
    initial = [x.numpy() for x in start] if several else start.numpy()

    def solve(optimizer):
        problem = pymanopt.Problem(peer, pymanopt.function.pytorch(peer)(function))
        return optimizer(verbosity=0).run(problem, initial_point=initial).cost

    peers = {
        "pymanopt CG": functools.partial(solve, pymanopt.optimizers.ConjugateGradient),
        "pymanopt TR": functools.partial(solve, pymanopt.optimizers.TrustRegions),
    }
    return Problem(title, cost, ours, start, best, peers)


def rayleigh(n):
    a = symmetric(n)
    return on_manifold(
        *(f"Rayleigh quotient, Sphere({n})", lambda x: x @ a @ x),
        *(manopt.Sphere(n), theirs.Sphere(n), torch.linalg.eigvalsh(a)[0]),
    )


def pca(family, n, p):
    c = covariance(n)
    return on_manifold(
        *(f"PCA, {family}({n}, {p})", lambda x: -torch.trace(x.T @ c @ x)),
        *(getattr(manopt, family)(n, p), getattr(theirs, family)(n, p)),
        best=-torch.linalg.eigvalsh(c)[-p:].sum(),
    )


def brockett(n, p):
    a, weights = symmetric(n), torch.arange(p, 0, -1, dtype=F64)
    return on_manifold(
        *(f"Brockett, Stiefel({n}, {p})", lambda x: (x * (a @ x) * weights).sum()),
        *(manopt.Stiefel(n, p), theirs.Stiefel(n, p), torch.linalg.eigvalsh(a)[:p] @ weights),
    )


def procrustes(n):
    manifold, a = manopt.SpecialOrthogonal(n), torch.randn(n, 4 * n, dtype=F64)
    b = manifold.random_point(dtype=F64) @ a + 0.1 * torch.randn_like(a)
    u, _, vh = torch.linalg.svd(b @ a.T)

    def cost(x):
        return (x @ a - b).square().sum()

    peer = theirs.SpecialOrthogonalGroup(n)
    return on_manifold(f"Procrustes, SO({n})", cost, manifold, peer, cost(u @ vh))


def gaussian(n):
    c = covariance(n)
    return on_manifold(
        f"Gaussian likelihood, SPD({n})",
        lambda x: torch.logdet(x) + torch.trace(torch.linalg.solve(x, c)),
        *(manopt.SPD(n), theirs.SymmetricPositiveDefinite(n), torch.logdet(c) + n),
        start=torch.eye(n, dtype=F64),
    )


def thomson():
    """Twelve charges, the columns of the point, settle on an icosahedron."""
    i, j = torch.triu_indices(12, 12, 1)
    edge = 1 / np.sin(2 * np.pi / 5)
    return on_manifold(
        *("Thomson, 12 charges", lambda x: (x[:, i] - x[:, j]).square().sum(0).rsqrt().sum()),
        *(manopt.Oblique(3, 12), theirs.Oblique(3, 12)),
        best=30 / edge + 30 / np.sqrt(4 - edge**2) + 3,
    )


def singular_pair(m, n):
    a = torch.randn(m, n, dtype=F64)
    return on_manifold(
        *(f"Singular vectors, Sphere({m}) × Sphere({n})", lambda x: -(x[0] @ a @ x[1])),
        manopt.Product([manopt.Sphere(m), manopt.Sphere(n)]),
        theirs.Product([theirs.Sphere(m), theirs.Sphere(n)]),
        best=-torch.linalg.svdvals(a)[0],
    )


def valley():
    start = torch.tensor([-1.2, 1], dtype=F64)
    return on_manifold("Rosenbrock", rosenbrock, manopt.Euclidean(2), theirs.Euclidean(2), 0, start)


def in_flat_space(title, cost, start, name, peer, best=None, **rest):
    """Where no least cost is given, it is the peer's at its tightest tolerance."""
    best = peer(TOLERANCES[-1]) if best is None else best
    start = torch.tensor(start, dtype=F64)
    return Problem(title, cost, manopt.Euclidean(len(start)), start, best, {name: peer}, **rest)


def by_lbfgsb(title, cost, value_and_gradient, start, best=None):
    def peer(tol):
        options = {"ftol": tol, "gtol": 0}
        return scipy.optimize.minimize(
            value_and_gradient, start, jac=True, method="L-BFGS-B", options=options
        ).fun

    return in_flat_space(title, cost, start, "L-BFGS-B", peer, best)


def chained_valley(n):
    def both(x):
        return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)

    return by_lbfgsb(f"Rosenbrock, {n} variables", rosenbrock, both, np.zeros(n), 0)


def logistic(m, n):
    a = torch.randn(m, n, dtype=F64)
    a *= (a @ torch.randn(n, dtype=F64) + 2 * torch.randn(m)).sign()[:, None]
    array = a.numpy()

    def cost(x):
        return -torch.nn.functional.logsigmoid(a @ x).sum() + x @ x / 2

    def both(x):
        z = array @ x
        return np.logaddexp(0, -z).sum() + x @ x / 2, x - scipy.special.expit(-z) @ array

    return by_lbfgsb(f"Logistic regression, {m} × {n}", cost, both, np.zeros(n))


def by_minpack(title, model, jacobian, truth, start):
    """`model(b, t, exp)` serves for arrays and for tensors."""
    t = np.linspace(0, 10, 50)
    y = model(np.array(truth), t, np.exp) + 0.05 * torch.randn(len(t), dtype=F64).numpy()
    times, values = torch.tensor(t), torch.tensor(y)

    def peer(tol):
        return scipy.optimize.least_squares(
            *(lambda b: model(b, t, np.exp) - y, start, lambda b: jacobian(b, t)),
            **{"method": "lm", "ftol": max(tol, 1e-15), "xtol": 1e-15, "gtol": 1e-15},
        ).cost

    def residual(b):
        return model(b, times, torch.exp) - values

    return in_flat_space(title, residual, start, "MINPACK", peer, entry=manopt.least_squares)


def decay():
    def model(b, t, exp):
        return b[0] * exp(-b[1] * t) + b[2]

    def jacobian(b, t):
        e = np.exp(-b[1] * t)
        return np.stack([e, -b[0] * t * e, np.ones_like(t)], 1)

    return by_minpack("Fit of a decay", model, jacobian, [2.5, 0.6, 0.5], [1.0, 1.0, 0.0])


def peak():
    def model(b, t, exp):
        return b[0] * exp(-(((t - b[1]) / b[2]) ** 2) / 2)

    def jacobian(b, t):
        u = (t - b[1]) / b[2]
        e = np.exp(-(u**2) / 2)
        return np.stack([e, b[0] * e * u / b[2], b[0] * e * u**2 / b[2]], 1)

    return by_minpack("Fit of a peak", model, jacobian, [3.0, 4.0, 1.0], [1.0, 5.0, 2.0])


def by_slsqp(title, cost, gradient, start, equality, inequality, ours):
    """`cost` is a pair, for NumPy and for torch. Each constraint is a function and its Jacobian.

    SciPy's inequality is g ≥ 0.
    """
    constraints = [
        {"type": kind, "fun": function, "jac": jacobian}
        for kind, (function, jacobian) in (("eq", equality), ("ineq", inequality))
    ]

    def peer(tol):
        return scipy.optimize.minimize(
            cost[0], start, jac=gradient, method="SLSQP", constraints=constraints, tol=tol
        ).fun

    return in_flat_space(title, cost[1], start, "SLSQP", peer, options=ours)


def hock_schittkowski_71():
    def cost(x):
        return x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2]

    def gradient(x):
        a, b, c, d = x
        return np.array([d * (2 * a + b + c), a * d, a * d + 1, a * (a + b + c)])

    return by_slsqp(
        *("Hock and Schittkowski 71", (cost, cost), gradient, [1.0, 5.0, 5.0, 1.0]),
        (lambda x: x @ x - 40, lambda x: 2 * x),
        (
            lambda x: np.concatenate([[x.prod() - 25], x - 1, 5 - x]),
            lambda x: np.vstack([x.prod() / x, np.eye(4), -np.eye(4)]),
        ),
        ours={
            "equality": lambda x: x @ x - 40,
            "inequality": lambda x: torch.cat([25 - x.prod()[None], 1 - x, x - 5]),
        },
    )


def portfolio(n):
    risk, gain = covariance(n), 2 * torch.randn(n, dtype=F64)
    c, r = risk.numpy(), gain.numpy()
    return by_slsqp(
        f"Portfolio of {n} assets",
        (lambda x: x @ c @ x - r @ x, lambda x: x @ risk @ x - gain @ x),
        *(lambda x: 2 * c @ x - r, np.full(n, 1 / n)),
        (lambda x: x.sum() - 1, lambda x: np.ones(n)),
        (lambda x: x, lambda x: np.eye(n)),
        ours={"equality": lambda x: x.sum() - 1, "inequality": lambda x: -x},
    )


def lasso(m, n, weight=0.1):
    a = torch.randn(m, n, dtype=F64)
    b = a[:, :5] @ torch.randn(5, dtype=F64) + 0.1 * torch.randn(m, dtype=F64)
    x, y = a.numpy(), b.numpy()

    def peer(tol):
        w = Lasso(weight, fit_intercept=False, tol=tol, max_iter=10_000).fit(x, y).coef_
        return ((x @ w - y) ** 2).mean() / 2 + weight * abs(w).sum()

    return in_flat_space(
        *(f"Lasso, {m} × {n}", lambda w: (a @ w - b).square().mean() / 2, np.zeros(n)),
        *("scikit-learn", peer),
        options={"penalty": manopt.penalties.L1(weight)},
    )


GROUPS = {
    "pymanopt": [
        *((rayleigh, 10), (rayleigh, 100), (pca, "Stiefel", 20, 3), (pca, "Grassmann", 50, 5)),
        *((brockett, 10, 3), (procrustes, 3), (procrustes, 10), (gaussian, 5), (thomson,)),
        *((singular_pair, 20, 10), (valley,)),
    ],
    "compiled code": [
        *((chained_valley, 10), (logistic, 200, 20), (decay,), (peak,)),
        *((hock_schittkowski_71,), (portfolio, 10), (lasso, 100, 20), (lasso, 50, 100)),
    ],
}


def problems(*groups, seed=0):
    """Those of the named groups, or all."""
    for group in groups or GROUPS:
        for build, *arguments in GROUPS[group]:
            torch.manual_seed(seed)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # A peer may not reach its tightest tolerance.
                problem = build(*arguments)
            yield problem


def contenders(problem, compiled):
    """The peers that reach the gap."""
    for name, solve in problem.peers.items():
        if compiled:
            tol = next((t for t in TOLERANCES if problem.gap(solve(t)) <= timing.GAP), None)
            if tol is not None:
                yield name, functools.partial(solve, tol)
        elif problem.gap(solve()) <= timing.GAP:
            yield name, solve


def run(group, rounds):
    ratios, rates = [], []
    for problem in problems(group):
        result = problem.solve()
        timing.require(result.success, f"{problem.title}: {result.message}")
        timing.require(problem.gap(result.cost) <= timing.GAP, f"{problem.title} misses the gap")
        peers = dict(contenders(problem, compiled=group != "pymanopt"))
        timing.require(peers, f"{problem.title}: no peer reaches the gap")
        timings = timing.race({"ours": problem.solve, **peers}, rounds, torch.device("cpu"))
        peer = min(peers, key=lambda name: timings[name].median)
        calls, iterations = calls_and_iterations(problem)
        ratios.append(timings["ours"].speedup_over(timings[peer]))
        rates.append(calls / max(iterations, 1))
        times = " | ".join(timing.duration(timings[name].median) for name in (peer, "ours"))
        yield (
            f"| {problem.title} | {peer} | {times} | {ratios[-1]:.3g} "
            f"| {iterations} | {rates[-1]:.0f} |"
        )
    mean = statistics.geometric_mean
    yield (
        f"| **Geometric mean (worst)** | {group} | | | **{mean(ratios):.3g}** ({min(ratios):.3g}) "
        f"| | {mean(rates):.0f} |"
    )
