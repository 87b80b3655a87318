"""A whole loop on a small problem, where the cost of calls decides."""

import functools

import torch
from sklearn.datasets import load_digits

import manopt

from . import peers, timing

STEPS, LR = 1000, 0.03


def problem(device):
    covariance = torch.cov(torch.tensor(load_digits().data, dtype=torch.float32, device=device).T)
    manifold = manopt.Stiefel(64, 8)
    start = manifold.random_point(generator=torch.Generator().manual_seed(0), device=device)
    hessian = -2 * covariance
    return covariance, manifold, start, lambda x: hessian @ x


def theirs(variant, start, gradient, lr, steps):
    (x,), optimizer = peers.geoopt_adam([start], variant, lr)
    for _ in range(steps):
        x.grad = gradient(x.detach())
        optimizer.step()
    return x.detach()


def run(device, rounds):
    covariance, manifold, start, gradient = problem(device)
    stepper, ends = manopt.Adam(manifold), {}

    def ours(name, compile):
        ends[name] = stepper.many_steps(LR, STEPS, gradient, start, compile=compile)[0]

    def peer(name, variant):
        ends[name] = theirs(variant, start, gradient, LR, STEPS)

    contenders = {
        name: functools.partial(peer, name, variant)
        for name, variant in peers.geoopt_manifolds(manifold).items()
    }
    contenders["eager"] = functools.partial(ours, "eager", False)
    contenders["compiled"] = functools.partial(ours, "compiled", True)
    contenders["gradients"] = lambda: all(gradient(start) is not None for _ in range(STEPS))
    timings = timing.race(contenders, rounds, device)

    best = torch.linalg.eigvalsh(covariance.double())[-8:].sum()
    for name, x in ends.items():
        gap = 1 - (x * (covariance @ x)).sum() / best
        timing.require(abs(gap) < 1e-3, f"{name} ends {gap:.1e} from the optimum")
    timing.require(manifold.contains(ends["eager"]), "eager left the manifold")
    timing.require(manifold.contains(ends["compiled"]), "compiled left the manifold")
    title = "S1 `many_steps`, digits PCA, 64 × 8"
    return timing.rows(title, timings, STEPS, ["eager", "compiled"], "gradients")
