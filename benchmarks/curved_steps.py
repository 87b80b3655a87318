"""One Adam step on the manifolds with a metric of their own, beside geoopt."""

import torch

import manopt
from manopt.optim import RiemannianAdam

from . import peers, timing

LR, STEPS = 1e-3, 10
WORKLOADS = {
    "C1": ("1,000 SPD matrices of 16 × 16", manopt.SPD(16), "SymmetricPositiveDefinite", 1000),
    "S7-ball": (
        "10,000 points of the ball in R³²",
        manopt.PoincareBall(32),
        "PoincareBall",
        10_000,
    ),
    "S7-hyperboloid": (
        "10,000 points of the hyperboloid in R³³",
        manopt.Lorentz(32),
        "Lorentz",
        10_000,
    ),
}


def run(key, device, rounds):
    title, manifold, theirs, count = WORKLOADS[key]
    for mode, batch in (("optimizer", count), ("optimizer, 10 points", 10)):
        timings = _race(manifold, theirs, batch, mode, device, rounds)
        yield from timing.rows(f"{key[:2]} {title}", timings, STEPS, [mode])


def _race(manifold, theirs, batch, mode, device, rounds):
    generator = torch.Generator().manual_seed(0)
    start = manifold.random_point(batch, generator=generator, device=device)
    grad = torch.randn(start.shape, generator=generator).to(device)
    ours = torch.nn.Parameter(start.clone())
    optimizer = RiemannianAdam(
        [{"params": [ours], "manifold": manifold}], LR, second_moment="point"
    )
    if peers.geoopt:
        variant = getattr(peers.geoopt, theirs)().to(device)
        (peer,), peer_optimizer = peers.geoopt_adam([start], variant, LR)

    def steps(weight, stepping):
        for _ in range(STEPS):
            weight.grad = grad.clone()  # geoopt overwrites a part of it on the hyperboloid.
            stepping.step()

    contenders = {"geoopt": lambda: steps(peer, peer_optimizer)} if peers.geoopt else {}
    contenders[mode] = lambda: steps(ours, optimizer)
    timings = timing.race(contenders, rounds, device)
    timing.require(manifold.contains(ours).all(), "the optimizer left the manifold")
    if peers.geoopt:
        share = timing.progress(start, ours, grad) / timing.progress(start, peer, grad)
        timing.require(abs(share - 1) < 0.01, "its progress differs from the peer's")
    return timings
