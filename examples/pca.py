"""PCA on the Stiefel manifold: maximise trace(XᵀCX) over orthonormal X, and compare with eigh."""

import numpy as np
import torch
from common import arguments, descend, save_plot
from sklearn.datasets import load_digits

import manopt


def read_samples(path):
    with open(path, "rb") as file:
        samples = np.lib.format.read_array(file)
    if samples.ndim != 2 or samples.dtype.kind not in "fiub" or len(samples) < 2:
        raise ValueError(f"expected rows of real numbers, got {samples.dtype} {samples.shape}")
    if not np.isfinite(samples).all():
        raise ValueError("it holds NaN or inf")
    if (samples == samples[0]).all():
        raise ValueError("all its rows are the same")
    return samples.astype(np.float64)


parser = arguments(__doc__, "pca")
parser.add_argument("data", nargs="?", help="a .npy file, one sample a row (default: digits)")
parser.add_argument("--components", type=int, help="how many (default: up to 8)")
parser.add_argument("--steps", type=int, default=1500)
args = parser.parse_args()
try:
    data = torch.tensor(read_samples(args.data) if args.data else load_digits().data)
except (OSError, ValueError) as error:
    parser.error(f"cannot use {args.data} as a .npy file of samples: {error}")
count, features = data.shape
components = min(8, features) if args.components is None else args.components
if not 1 <= components <= features or args.steps < 1:
    parser.error(f"--components must be from 1 to {features}, and --steps at least 1")

data = (data - data.mean(0)).to(args.device)
data /= data.norm() / count**0.5  # Total variance 1, so that the same rates suit any units.
covariance = data.T @ data / count
best = torch.linalg.eigh(covariance).eigenvalues[-components:].sum()


def gap(x):
    return 1 - (x.T @ covariance @ x).trace() / best


def full_gradient(x):
    return -2 * covariance @ x


def minibatch_gradient(x):
    batch = data[torch.randint(count, (128,), device=args.device)]
    return -2 * batch.T @ (batch @ x) / len(batch)


manifold = manopt.Stiefel(features, components)
start = manifold.random_point(dtype=torch.float64, device=args.device)
runs = [
    (manopt.Momentum(manifold), 1.0),
    (manopt.RMSProp(manifold), 0.05),
    (manopt.Adam(manifold), 0.1),
]

print(f"PCA: {components} components of {count} samples with {features} features")
panels = {"full batch": {}, "minibatch": {}}
for title, gradient in zip(panels, (full_gradient, minibatch_gradient), strict=True):
    for stepper, lr in runs:
        name = type(stepper).__name__
        schedule = manopt.schedules.cosine(lr, args.steps)
        x, panels[title][name] = descend(stepper, schedule, args.steps, gradient, start, gap)
        print(f"  {title:<10}  {name:<8}  relative gap to eigh: {abs(gap(x)):.1e}")
save_plot(args.plot, panels, "relative gap in explained variance")
