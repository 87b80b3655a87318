"""Find a rotation when a third of the matches are wrong: no SVD solves this.

The points are three principal components of the digits. The cost sums smoothed distances instead
of their squares, and the answer is compared with SciPy's on the same cost.
"""

import scipy.optimize
import torch
from common import arguments, save_plot
from scipy.spatial.transform import Rotation
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import manopt

args = arguments(__doc__, "robust_procrustes").parse_args()
rotations = manopt.SpecialOrthogonal(3)
a = torch.tensor(PCA(3, svd_solver="full").fit_transform(load_digits().data), device=args.device)
truth, decoy = rotations.random_point(2, dtype=a.dtype, device=args.device)
b = torch.cat([a[:1200] @ truth, a[1200:] @ decoy]) + 0.1 * torch.randn_like(a)


def cost(q):
    return (0.01 + (a @ q - b).square().sum(-1)).sqrt().mean()


def degrees(p, q):
    return (rotations.dist(p, q) / 2**0.5).rad2deg()


def from_vector(vector):
    return torch.tensor(Rotation.from_rotvec(vector).as_matrix(), device=args.device)


least_squares = rotations.project(a.T @ b)
results = {
    m: manopt.minimize(cost, rotations, least_squares, method=m) for m in ("lbfgs", "trust-regions")
}
robust = results["lbfgs"].x
vector = Rotation.from_matrix(least_squares.cpu().numpy()).as_rotvec()
reference = scipy.optimize.minimize(
    lambda v: cost(from_vector(v)).item(), vector, method="Nelder-Mead", tol=1e-10
)

print(f"least squares  degrees from the truth: {degrees(least_squares, truth):.3f}")
print(f"robust         degrees from the truth: {degrees(robust, truth):.3f}")
print(f"robust         degrees from SciPy's:   {degrees(robust, from_vector(reference.x)):.1e}")
curves = {method: result.history.grad_norm for method, result in results.items()}
save_plot(args.plot, {"robust Procrustes": curves}, "gradient norm")
