"""Orthogonal Procrustes: minimise |AQ − B| over orthogonal Q, and compare with SciPy.

A and B are two views of scikit-learn's digits: the leading principal components of the left and of
the right half of each image. Mirroring one axis of B turns the answer from a rotation into a
reflection, or back.
"""

import torch
from common import arguments, descend, save_plot
from scipy.linalg import orthogonal_procrustes
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import manopt

N, STEPS = 6, 1000
args = arguments(__doc__, "procrustes").parse_args()
images = load_digits().images
a, b = (
    torch.tensor(PCA(N, svd_solver="full").fit_transform(half.reshape(-1, 32)), device=args.device)
    for half in (images[:, :, :4], images[:, :, 4:])
)
identity = torch.eye(N, dtype=torch.float64, device=args.device)
mirror = identity.clone()
mirror[0, 0] = -1


def solve(manifold, starts, target, exact):
    """Descend from a batch of starts at once, and keep the best end."""

    def cost(q):
        return (a @ q - target).square().sum((-2, -1)) / target.square().sum()

    def gap(q):
        return cost(q).min() / cost(exact) - 1

    ends, gaps = descend(manopt.Momentum(manifold), 4.0, STEPS, manopt.gradient(cost), starts, gap)
    q = ends[cost(ends).argmin()]
    print(
        f"  {type(manifold).__name__:<17}  det {q.det():+.0f}  relative gap: {gaps[-1]:.1e}"
        f"  largest error in Q: {(q - exact).abs().max():.1e}"
    )
    return gaps


panels = {}
for target in (b, b @ mirror):
    exact = torch.from_numpy(orthogonal_procrustes(a.cpu(), target.cpu())[0]).to(args.device)
    title = f"the answer is a {'rotation' if exact.det() > 0 else 'reflection'}"
    print(f"Procrustes, where {title}")

    # No path leads from a rotation to a reflection, so start once in each component.
    both = solve(manopt.Orthogonal(N), torch.stack([identity, mirror]), target, exact)

    # Kabsch: the best rotation gives up the direction in which A and B agree least.
    u, _, vh = torch.linalg.svd(a.T @ target)
    u[:, -1] *= (u @ vh).det().sign()
    rotations = solve(manopt.SpecialOrthogonal(N), identity[None], target, u @ vh)
    panels[title] = {"orthogonal, against SciPy": both, "rotations only, against Kabsch": rotations}
save_plot(args.plot, panels, "relative gap in squared error")
