"""The SPD layers, forward and backward, beside the same ones on geoopt's matrix functions."""

import geoopt.linalg as peer
import torch

import manopt

from . import timing

BATCH, N_IN, N_OUT, FLOOR, CALLS = 128, 64, 32, 1e-4, 3


def covariances(n, samples, device):
    """Of signals with one mixing matrix, and a gain for each source and trial."""
    mixing = torch.linalg.qr(torch.randn(n, n))[0] * torch.logspace(0, -1, n)
    signals = mixing @ (torch.randn(BATCH, n, 1).div(2).exp() * torch.randn(BATCH, n, samples))
    return (signals @ signals.mT / samples).to(device)


def reeig(x):
    return peer.sym_funcm(x, lambda values: values.clamp_min(FLOOR))


def batch_norm(x, bias, running, steps):
    """With this many steps of the Karcher flow, from the arithmetic mean."""
    mean = x.mean(0)
    for _ in range(steps):
        inverse, root = peer.sym_inv_sqrtm2(mean)
        mean = root @ peer.sym_expm(peer.sym_logm(inverse @ x @ inverse).mean(0)) @ root
    with torch.no_grad():
        inverse, root = peer.sym_inv_sqrtm2(running)
        moved = peer.sym_funcm(inverse @ mean @ inverse, lambda values: values**0.1)
        running.copy_(root @ moved @ root)
    change = peer.sym_sqrtm(bias) @ peer.sym_inv_sqrtm1(mean)
    return change @ x @ change.mT


def error(a, b):
    return ((a - b).norm() / b.norm()).item()


def workloads(device):
    """The title, input, our layer and its peer; and whether they compute the same."""
    large, small = covariances(N_IN, 4 * N_IN, device), covariances(N_OUT, 4 * N_OUT, device)
    bimap, norm = manopt.nn.BiMap(N_IN, N_OUT).to(device), manopt.nn.SPDBatchNorm(N_OUT).to(device)
    with torch.no_grad():  # At the identity, where the bias starts, the peer's gradient is NaN.
        norm.bias.copy_(manopt.SPD(N_OUT).random_point())
    running = torch.eye(N_OUT, device=device)
    rectify, log = manopt.nn.ReEig(FLOOR), manopt.nn.LogEig()

    def project(x):
        return bimap.weight.mT @ x @ bimap.weight

    def normalise(steps):
        return lambda x: batch_norm(x, norm.bias, running, steps)

    steps = next(k for k in range(1, 50) if error(normalise(k)(small), norm(small)) < 1e-4)
    return [
        (f"`BiMap`, {N_IN} to {N_OUT}", large, bimap, project, True),
        ("`ReEig`, none clamped", small, rectify, reeig, True),
        ("`ReEig`, half clamped", covariances(N_OUT, N_OUT // 2, device), rectify, reeig, True),
        ("`LogEig`", small, log, peer.sym_logm, True),
        (
            "`BiMap`, `ReEig`, `LogEig`",
            large,
            torch.nn.Sequential(bimap, rectify, log),
            lambda x: peer.sym_logm(reeig(project(x))),
            True,
        ),
        (
            f"`SPDBatchNorm`, peer's mean to 1e-4 ({steps} steps)",
            small,
            norm,
            normalise(steps),
            True,
        ),
        ("`SPDBatchNorm`, peer's mean after 1 step", small, norm, normalise(1), False),
    ]


def passes(layer, x):
    x = x.clone().requires_grad_()
    seed = torch.randn_like(layer(x))

    def run():
        for _ in range(CALLS):
            x.grad = None
            layer(x).backward(seed)

    return run


def run(device, rounds):
    """In float32. geoopt's functions are torch's `eigh`, with autograd's derivative of it."""
    torch.manual_seed(0)
    for title, x, ours, theirs, same in workloads(device):
        gap = error(theirs(x), ours(x))
        timing.require(gap < 1e-3 or not same, f"{title} differs from its peer by {gap:.1e}")
        timings = timing.race(
            {"geoopt": passes(theirs, x), "eager": passes(ours, x)}, rounds, device
        )
        yield from timing.rows(f"N2 {title}, {BATCH} matrices", timings, CALLS, ["eager"])
