"""The evaluations that `minimize` takes on the problems of the examples, which no clock affects.

A call of the cost, a call of a gradient written by hand at a further point, and a Hessian product
by autograd each count as one.
"""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import laplacian
from sklearn.datasets import load_digits

import manopt

HEADER = "| Problem | Evaluations | Iterations | Least cost |\n| --- | ---: | ---: | ---: |"
F64 = torch.float64
SEEDS = 5


def thomson(points):
    first, second = torch.triu_indices(points, points, 1)

    def energy(x):
        return (1 / (x[:, first] - x[:, second]).norm(dim=-1)).sum(-1)

    return energy, manopt.Sphere(3), manopt.Sphere(3).random_point(16, points, dtype=F64), {}


def max_cut(n, rank=32):
    ends = np.random.default_rng(torch.initial_seed()).integers(n, size=5 * n)
    edges = scipy.sparse.coo_matrix((np.ones(5 * n), (np.arange(5 * n) % n, ends)), (n, n))
    matrix = laplacian((edges + edges.T).sign()).tocsr() / 4
    options = {"grad": lambda y: -2 * (matrix @ y.numpy()), "tol": 1e-6, "memory": 5}
    start = manopt.Sphere(rank).random_point(n, dtype=F64)
    return lambda y: -np.sum(y.numpy() * (matrix @ y.numpy())), manopt.Sphere(rank), start, options


def centred_digits():
    digits = torch.tensor(load_digits().data)
    return digits - digits.mean(0)


def pca():
    digits, manifold = centred_digits() / 16, manopt.Grassmann(64, 6)

    def missed(x):
        return (digits - digits @ x @ x.T).square().sum(-1).mean()

    return missed, manifold, manifold.random_point(dtype=F64), {}


def rotations():
    a, manifold = torch.randn(1000, 3, 3, dtype=F64), manopt.SpecialOrthogonal(3)
    return lambda q: -(q * a).sum((-2, -1)), manifold, manifold.random_point(1000, dtype=F64), {}


def registration():
    manifold, shape = manopt.SpecialEuclidean(3), torch.randn(64, 3, dtype=F64)
    truth, start = manifold.random_point(2, dtype=F64)

    def move(motion, points):
        return points @ motion[:3, :3].T + motion[:3, 3]

    seen = move(truth, shape) + 0.05 * torch.randn_like(shape)
    return lambda m: (move(m, seen) - shape).square().sum(), manifold, start, {}


def robust_procrustes(method):
    manifold, digits = manopt.SpecialOrthogonal(3), centred_digits()
    a = digits @ torch.linalg.svd(digits, full_matrices=False).Vh[:3].T
    truth, decoy = manifold.random_point(2, dtype=F64)
    b = torch.cat([a[:1200] @ truth, a[1200:] @ decoy]) + 0.1 * torch.randn_like(a)

    def cost(q):
        return (0.01 + (a @ q - b).square().sum(-1)).sqrt().mean()

    return cost, manifold, manifold.project(a.T @ b), {"method": method}


PROBLEMS = {
    "Thomson, 16 runs of 12 charges": lambda: thomson(12),
    "Thomson, 16 runs of 32 charges": lambda: thomson(32),
    "max-cut, 500 nodes": lambda: max_cut(500),
    "max-cut, 10,000 nodes": lambda: max_cut(10_000),
    "digits PCA": pca,
    "Procrustes, 1,000 rotations": rotations,
    "Procrustes, one rigid motion": registration,
    "robust Procrustes": lambda: robust_procrustes("lbfgs"),
    "robust Procrustes, trust regions": lambda: robust_procrustes("trust-regions"),
}


def count(cost, manifold, start, options):
    result = manopt.minimize(cost, manifold, start, **options)
    if not result.success.all():
        raise RuntimeError(result.message)
    costs, gradients, products = result.evaluations
    return max(costs, gradients) + products, int(result.iterations.max()), result.cost.min().item()


def run():
    """Means over the seeds; the cost is that of the first."""
    yield HEADER
    for name, build in PROBLEMS.items():
        rows = []
        for seed in range(SEEDS):
            torch.manual_seed(seed)
            rows.append(count(*build()))
        evaluations, iterations, _ = np.mean(rows, 0)
        yield f"| {name} | {evaluations:.0f} | {iterations:.0f} | {rows[0][2]:.10g} |"
