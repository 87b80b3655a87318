"""Classify handwritten digits by the nearest mean of their region covariances.

The images are the UCI optical digits that come with scikit-learn. Each becomes the covariance of
features of its pixels, after Tuzel, Porikli and Meer (2006).
"""

import numpy as np
import scipy.linalg
import torch
from common import arguments
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import manopt

args = arguments(__doc__, "covariance_mean").parse_args()


def region_covariance(image):
    down, across = np.gradient(image)
    second = [*np.gradient(down), np.gradient(across, axis=1)]
    features = [*np.indices(image.shape), image, down, across, abs(down), abs(across), *second]
    return np.cov(np.reshape(features, (len(features), -1)))


def gradient_norm(mean, points):
    """At the mean, the logarithms of the points that it whitens average to zero."""
    pairs = (scipy.linalg.eigh(point, mean) for point in points)
    logarithms = [(v * np.log(values)) @ v.T @ mean for values, v in pairs]
    average = np.mean(logarithms, axis=0)
    return np.sqrt(abs(np.trace(average @ average)))


digits = load_digits()
points = torch.tensor(np.stack([region_covariance(a) for a in digits.images]), device=args.device)
labels = torch.tensor(digits.target, device=args.device)
train, test = points[::2], points[1::2]
classes = [train[labels[::2] == digit] for digit in range(10)]

spd = manopt.SPD(points.shape[-1])
arithmetic = torch.stack([members.mean(0) for members in classes])
geometric = torch.stack([spd.frechet_mean(members) for members in classes])
for name, means in {"arithmetic": arithmetic, "affine-invariant": geometric}.items():
    pairs = zip(means, classes, strict=True)
    worst = max(gradient_norm(mean.cpu().numpy(), members.cpu().numpy()) for mean, members in pairs)
    print(f"{name + ' means':<23} largest gradient norm by SciPy: {worst:.1e}")

distances = {
    "arithmetic mean, Euclidean distance": torch.linalg.matrix_norm(test[:, None] - arithmetic),
    "arithmetic mean, invariant distance": spd.dist(test[:, None], arithmetic),
    "invariant mean, invariant distance": spd.dist(test[:, None], geometric),
}
figure = Figure(figsize=(8, 4), layout="constrained")
axes = figure.subplots()
for place, (name, table) in enumerate(distances.items()):
    wrong = (table.argmin(1) != labels[1::2]).double()
    print(f"{name:<36} test accuracy: {1 - wrong.mean():.3f}")
    rates = [wrong[labels[1::2] == digit].mean().item() for digit in range(10)]
    axes.bar(np.arange(10) + (place - 1) / 4, rates, 1 / 4, label=name)
axes.set(title="nearest mean", xlabel="digit", xticks=range(10), ylabel="test error")
figure.legend(loc="outside lower center", ncols=2)
args.plot.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(args.plot, dpi=120)
print(f"Saved {args.plot}")
