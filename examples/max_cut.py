"""The max-cut relaxation by Burer and Monteiro: maximise trace(YᵀLY) / 4 over unit rows.

The cost is NumPy with a SciPy sparse Laplacian, so its gradient is written by hand.
"""

import numpy as np
import scipy.sparse
import torch
from common import arguments, save_plot
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import eigsh

import manopt

parser = arguments(__doc__, "max_cut")
parser.add_argument("--nodes", type=int, default=10_000)
args = parser.parse_args()


def quarter_laplacian(first, second):
    n = max(*first, *second) + 1
    edges = scipy.sparse.coo_matrix((np.ones(len(first)), (first, second)), (n, n))
    return laplacian((edges + edges.T).sign()).tocsr() / 4


def relax(matrix, rank, **options):
    def cost(y):
        return -np.sum(y.cpu().numpy() * (matrix @ y.cpu().numpy()))

    sphere = manopt.Sphere(rank)
    start = sphere.random_point(matrix.shape[0], dtype=torch.float64, device=args.device)
    return manopt.minimize(
        cost, sphere, start, grad=lambda y: -2 * (matrix @ y.cpu().numpy()), **options
    )


ring = np.arange(5)
cycle = quarter_laplacian(ring, (ring + 1) % 5)
petersen = quarter_laplacian(
    np.r_[ring, ring, ring + 5], np.r_[(ring + 1) % 5, ring + 5, (ring + 2) % 5 + 5]
)
for name, matrix, known in [
    ("5-cycle", cycle, (25 + 5 * 5**0.5) / 8),
    ("Petersen", petersen, 12.5),
]:
    value = -relax(matrix, 5).cost.item()
    print(f"{name:<9} value {value:.9f}  gap to the known value: {abs(value - known):.1e}")

n = args.nodes
ends = np.random.default_rng(0).integers(n, size=5 * n)
matrix = quarter_laplacian(np.arange(5 * n) % n, ends)
result = relax(matrix, 32, tol=1e-6, memory=5)
y, value = result.x.cpu().numpy(), -result.cost.item()

# Any multipliers λ bound the relaxation by Σλ + n·(the largest eigenvalue of L/4 − diag λ).
# The optimum's are the terms of its value. The shift by 1 makes eigsh's tolerance absolute.
multipliers = np.sum(y * (matrix @ y), axis=1)
shifted = matrix + scipy.sparse.diags(1 - multipliers)
values, vectors = eigsh(shifted, k=1, which="LA", tol=1e-7, ncv=min(n, 60), v0=np.ones(n))
excess = values[0] - 1 + np.linalg.norm(shifted @ vectors - values * vectors)
print(
    f"{n} nodes  value {value:.4f} in {result.iterations} iterations  "
    f"relative gap to the dual bound: {n * excess / value:.1e}"
)
save_plot(args.plot, {f"max-cut, {n} nodes": {"L-BFGS": result.history.grad_norm}}, "gradient norm")
