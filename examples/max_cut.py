"""The max-cut relaxation by Burer and Monteiro: maximise trace(YᵀLY) / 4 over unit rows.

The rank of Y is doubled until the dual problem shows that a higher one would gain nothing.
The cost is NumPy with a SciPy sparse Laplacian, so its gradient is written by hand.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
import torch
from common import arguments, save_plot
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import eigsh

import manopt

parser = arguments(__doc__, "max_cut")
parser.add_argument("--nodes", type=int, default=10_000, help="the proof takes 8 × nodes² bytes")
args = parser.parse_args()


def quarter_laplacian(first, second):
    n = max(*first, *second) + 1
    edges = scipy.sparse.coo_matrix((np.ones(len(first)), (first, second)), (n, n))
    return laplacian((edges + edges.T).sign()).tocsr() / 4


def relax(matrix, manifold, start=None, **options):
    def cost(y):
        return -np.sum(y.cpu().numpy() * (matrix @ y.cpu().numpy()))

    if start is None:
        start = manifold.random_point(dtype=torch.float64, device=args.device)
    return manopt.minimize(
        cost, manifold, start, grad=lambda y: -2 * (matrix @ y.cpu().numpy()), **options
    )


def dual_slack(matrix, y):
    """S = diag λ − L/4, for the multipliers λ that are the terms of the value at y.

    Any feasible X has trace(LX)/4 = Σλ − trace(SX) ≤ Σλ − n·(the smallest eigenvalue of S).
    """
    return scipy.sparse.diags(np.sum(y * (matrix @ y), axis=1)) - matrix


def smallest_eigenvalue(slack, tol):
    """An estimate from below, if Lanczos has missed none. The shift makes `tol` absolute."""
    n = slack.shape[0]
    shifted = slack + scipy.sparse.eye(n)
    values, vectors = eigsh(shifted, k=1, which="SA", tol=tol, ncv=min(n, 60), v0=np.ones(n))
    return values[0] - 1 - np.linalg.norm(shifted @ vectors - values * vectors)


ring = np.arange(5)
cycle = quarter_laplacian(ring, (ring + 1) % 5)
petersen = quarter_laplacian(
    np.r_[ring, ring, ring + 5], np.r_[(ring + 1) % 5, ring + 5, (ring + 2) % 5 + 5]
)
for name, matrix, known in [
    ("5-cycle", cycle, (25 + 5 * 5**0.5) / 8),
    ("Petersen", petersen, 12.5),
]:
    value = -relax(matrix, manopt.Elliptope(matrix.shape[0], 5)).cost.item()
    print(f"{name:<9} value {value:.9f}  gap to the known value: {abs(value - known):.1e}")

n = args.nodes
ends = np.random.default_rng(0).integers(n, size=5 * n)
matrix = quarter_laplacian(np.arange(5 * n) % n, ends)
manifold, start, curves = manopt.Elliptope(n, 8), None, {}
while True:
    result = relax(matrix, manifold, start, tol=1e-6, memory=5)
    curves[f"rank {manifold.rank}"] = result.history.grad_norm
    value, slack = -result.cost.item(), dual_slack(matrix, result.x.cpu().numpy())
    least = smallest_eigenvalue(slack, 1e-6)
    print(
        f"{n} nodes  rank {manifold.rank:<3} value {value:.4f}  {result.iterations:>4} iterations  "
        f"smallest eigenvalue of the dual slack: {least:.1e}"
    )
    if -n * least < 2e-6 * value or 2 * manifold.rank > n:
        break
    manifold, start = manifold.raise_rank(result.x, by=manifold.rank)

# The proof: Cholesky's method raises an error unless every eigenvalue is above the one claimed.
# The margin is for its rounding, and for close eigenvalues that Lanczos has not told apart.
least = 2 * least - 1e-9
scipy.linalg.cholesky((slack - least * scipy.sparse.eye(n)).toarray("F"), overwrite_a=True)
print(
    f"No cut exceeds {value - n * least:.4f}. "
    f"Relative gap to the dual bound: {-n * least / value:.1e}"
)
save_plot(args.plot, {f"max-cut, {n} nodes": curves}, "gradient norm")
