"""The affine-invariant mean of real covariances, to the same gradient norm as pyRiemann's."""

import numpy as np
import torch
from pyriemann.geometry.mean import mean_riemann
from sklearn.datasets import load_sample_images

import manopt

from . import timing

TILE, PATCH, TOL = 32, 3, 1e-8


def covariances():
    """For each tile of scikit-learn's two photographs, the covariance of its patches of pixels."""
    images = torch.tensor(np.stack(load_sample_images().images), dtype=torch.float64)
    tiles = images.unfold(1, TILE, TILE).unfold(2, TILE, TILE).flatten(0, 2)
    patches = torch.nn.functional.unfold(tiles, PATCH)
    centred = patches - patches.mean(-1, keepdim=True)
    rounding = torch.eye(patches.shape[1], dtype=torch.float64) / 12  # Of pixels to integers.
    return centred @ centred.mT / (patches.shape[-1] - 1) + rounding


def gradient_and_spread(mean, points):
    """The norm of the mean logarithm, and the root mean square distance, by NumPy alone."""
    whiten = np.linalg.inv(np.linalg.cholesky(mean))
    values, vectors = np.linalg.eigh(whiten @ points @ whiten.T)
    logarithms = (vectors * np.log(values)[:, None]) @ vectors.swapaxes(1, 2)
    return np.linalg.norm(logarithms.mean(0)), np.sqrt(np.sum(np.log(values) ** 2) / len(points))


def run(device, rounds):
    points = covariances().to(device)
    arrays, (count, n, _) = points.cpu().numpy(), points.shape
    manifold, ends = manopt.SPD(n), {}
    # Our tolerance is relative to the points' spread, and pyRiemann's is absolute.
    spread = gradient_and_spread(manifold.frechet_mean(points).cpu().numpy(), arrays)[1]

    def ours():
        ends["eager"] = manifold.frechet_mean(points, tol=TOL / spread)

    def theirs(name, data):
        ends[name] = mean_riemann(data, tol=TOL, maxiter=1000)

    contenders = {
        "pyRiemann, NumPy": lambda: theirs("pyRiemann, NumPy", arrays),
        "pyRiemann, torch": lambda: theirs("pyRiemann, torch", points),
        "eager": ours,
    }
    timings = timing.race(contenders, rounds, device)

    for name, mean in ends.items():
        norm = gradient_and_spread(torch.as_tensor(mean).cpu().numpy(), arrays)[0]
        timing.require(norm <= TOL, f"{name} ends with a gradient norm of {norm:.1e}")
    title = f"M1 `frechet_mean`, {count} covariances, {n} × {n}"
    return timing.rows(title, timings, 1, ["eager"])
