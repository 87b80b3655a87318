"""Memory over a million steps."""

import resource
import sys

import torch

import manopt

from . import pca_loop, timing


def peak_megabytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def run(device):
    _, manifold, start, gradient = pca_loop.problem(device)
    stepper = manopt.Adam(manifold)
    for compile in (False, True):
        stepper.many_steps(pca_loop.LR, 10_000, gradient, start, compile=compile)
        before = peak_megabytes(device)
        x, _ = stepper.many_steps(pca_loop.LR, 1_000_000, gradient, start, compile=compile)
        growth = peak_megabytes(device) - before
        timing.require(manifold.contains(x), "a million steps left the manifold")
        error = (x.T @ x - torch.eye(8, device=device)).abs().max()
        yield (
            f"A million steps with compile={compile}: peak memory grew by {growth:.1f} MB, "
            f"and max |XᵀX − I| is {error:.1e}."
        )
