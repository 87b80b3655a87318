"""`minimize` with its defaults, beside pymanopt, in float64."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import pymanopt
import torch
from sklearn.datasets import load_digits

import manopt

from . import timing

INSTANCES = 5  # Of the data, where that is random, and of the start.
SAMPLE = 20  # The problems of a batch on which the peer is timed.
SOLVERS = {"CG": pymanopt.optimizers.ConjugateGradient, "TR": pymanopt.optimizers.TrustRegions}


@dataclass
class Problem:
    title: str
    ours: manopt.Manifold
    theirs: object
    data: torch.Tensor  # With a leading axis for a batch.
    best: torch.Tensor
    # Each of data and point (and vector), for tensors and arrays alike.
    cost: Callable
    grad: Callable
    hessp: Callable


def subspace(title, matrix, p):
    n = len(matrix)
    return Problem(
        *(title, manopt.Grassmann(n, p), pymanopt.manifolds.Grassmann(n, p), matrix),
        best=-torch.linalg.eigvalsh(matrix)[-p:].sum(),
        cost=lambda a, x: -(x * (a @ x)).sum(),
        grad=lambda a, x: -2 * (a @ x),
        hessp=lambda a, x, v: -2 * (a @ v),
    )


def digits():
    return subspace(
        "T1 digits PCA, Grassmann 64 × 8", torch.cov(torch.tensor(load_digits().data).T), 8
    )


def dense():
    a = torch.randn(1000, 1000, dtype=torch.float64)
    return subspace("T2 top 10 eigenvectors of 1000 × 1000", (a + a.T) / 2, 10)


def rotations():
    manifold, a = manopt.SpecialOrthogonal(3), torch.randn(10_000, 3, 3, dtype=torch.float64)
    return Problem(
        *("T3 10,000 SO(3) fits", manifold, pymanopt.manifolds.SpecialOrthogonalGroup(3), a),
        best=(manifold.project(a) - a).square().sum((-2, -1)),
        cost=lambda a, x: ((x - a) ** 2).sum((-2, -1)),
        grad=lambda a, x: 2 * (x - a),
        hessp=lambda a, x, v: 2 * v,
    )


PROBLEMS = {"T1": digits, "T2": dense, "T3": rotations}


def peer_problem(problem, data, by_hand):
    manifold = problem.theirs
    if not by_hand:
        return pymanopt.Problem(
            manifold, pymanopt.function.pytorch(manifold)(lambda x: problem.cost(data, x))
        )
    wrap, a = pymanopt.function.numpy(manifold), data.numpy()
    return pymanopt.Problem(
        manifold,
        wrap(lambda x: problem.cost(a, x)),
        euclidean_gradient=wrap(lambda x: problem.grad(a, x)),
        euclidean_hessian=wrap(lambda x, v: problem.hessp(a, x, v)),
    )


def run(key, device, rounds):
    """Each row is that of the instance whose ratio is the median."""
    instances = [list(_instance(key, seed, device, rounds)) for seed in range(INSTANCES)]
    for rows in zip(*instances, strict=True):
        yield sorted(rows, key=lambda row: row[0])[INSTANCES // 2][1]


def _instance(key, seed, device, rounds):
    torch.manual_seed(seed)
    problem = PROBLEMS[key]()
    batch = problem.best.shape
    start = problem.ours.random_point(*batch, dtype=torch.float64)
    picks = range(SAMPLE) if batch else [...]
    data, x0 = problem.data.to(device), start.to(device)

    def ours(tol=None):
        result = manopt.minimize(functools.partial(problem.cost, data), problem.ours, x0, tol=tol)
        timing.require(result.success.all(), result.message)
        return (result.cost.cpu() / problem.best - 1).abs().max()

    def theirs(solver, by_hand, tol=1e-6):
        gaps = []
        for i in picks:
            end = solver(verbosity=0, min_gradient_norm=tol).run(
                peer_problem(problem, problem.data[i], by_hand), initial_point=start[i].numpy()
            )
            gaps.append(abs(end.cost / problem.best[i] - 1))
        return max(gaps)

    timing.require(ours() <= timing.GAP, "minimize misses the gap")
    tolerances = [10.0**-k for k in range(1, 11)]
    contenders = {
        "defaults": ours,
        "tuned": functools.partial(ours, timing.loosest(ours, tolerances, "")),
    }
    for name, solver in SOLVERS.items():
        for mode, by_hand in (("defaults", False), ("tuned", False), ("by hand", True)):
            solve = functools.partial(theirs, solver, by_hand)
            if mode == "tuned":
                solve = functools.partial(
                    solve, timing.loosest(solve, tolerances, f"{name} misses the gap")
                )
            contenders[mode, f"pymanopt {name}"] = solve
    calls = []
    manopt.minimize(lambda x: calls.append(0) or problem.cost(data, x), problem.ours, x0)
    gradient = manopt.gradient(functools.partial(problem.cost, data))
    contenders["floor"] = lambda: all(gradient(x0) is not None for _ in calls)
    # A quick solve needs more rounds to even out the machine's noise.
    timings = timing.race(contenders, rounds if key == "T1" else (rounds + 8) // 9, device)

    for mode, own, label in [
        ("defaults", "defaults", "defaults"),
        ("tuned", "tuned", "both stopped at the gap"),
        ("by hand", "defaults", "peer with NumPy derivatives"),
    ]:
        row = {name[1]: t for name, t in timings.items() if name[0] == mode}
        for peer in row.values():
            peer.rounds = [t * batch.numel() / len(picks) for t in peer.rounds]
        floor = "evaluations" if mode == "defaults" else None
        ratio = min(timings[own].speedup_over(peer) for peer in row.values())
        row |= {label: timings[own]} | ({floor: timings["floor"]} if floor else {})
        yield ratio, next(timing.rows(problem.title, row, 1, [label], floor))
