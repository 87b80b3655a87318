"""One Adam step on large points and large batches."""

from dataclasses import dataclass

import torch

import manopt
from manopt.optim import RiemannianAdam

from . import peers, timing

LR = 1e-3


@dataclass
class Workload:
    title: str
    manifold: manopt.Manifold
    steps: int  # In one timed round.
    eager: float  # The optimizer's ratios to reach.
    compiled: float | None = None
    batch: tuple = ()
    parameters: int = 1


WORKLOADS = {
    "S2": Workload("one 4096 × 64", manopt.Stiefel(4096, 64), 20, 2),
    "S3": Workload("one 512 × 512", manopt.Stiefel(512, 512), 10, 1.5),
    "S4": Workload("256 parameters of 64 × 16", manopt.Stiefel(64, 16), 5, 12, parameters=256),
    "S5": Workload("100,000 × 3 × 3", manopt.Stiefel(3, 3), 3, 2, 10, (100_000,)),
    "S6": Workload("100,000 unit vectors in R⁶⁴", manopt.Sphere(64), 3, 3, 8, (100_000,)),
}


def run(key, device, rounds):
    """Every contender descends the same linear cost from the same start."""
    work = WORKLOADS[key]
    manifold, generator = work.manifold, torch.Generator().manual_seed(0)
    starts = manifold.random_point(work.parameters, *work.batch, generator=generator, device=device)
    grads = torch.randn(starts.shape, generator=generator).to(device)
    contenders, points, targets = {}, {}, {}

    def enter(name, parameters, optimizer):
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad.view_as(parameter).clone()
        points[name] = parameters
        contenders[name] = lambda: [optimizer.step() for _ in range(work.steps)]

    for name, variant in peers.geoopt_manifolds(manifold).items():
        enter(name, *peers.geoopt_adam(starts, variant, LR))
    if isinstance(manifold, manopt.Stiefel):
        enter("POGO", *peers.pogo_adam(starts, LR))
    for name, target in {"optimizer": work.eager, "optimizer, compiled": work.compiled}.items():
        if target:
            parameters = [torch.nn.Parameter(x.clone()) for x in starts]
            group = {"params": parameters, "manifold": manifold}
            enter(name, parameters, RiemannianAdam([group], LR, compile="compiled" in name))
            targets[name] = target

    if work.parameters == 1:
        stepper, state = manopt.Adam(manifold), None
        latest = points["`step`"] = [starts[0]]

        def functional():
            nonlocal state
            for _ in range(work.steps):
                latest[0], state = stepper.step(LR, latest[0], grads[0], state)

        contenders["`step`"], targets["`step`"] = functional, None
    timings = timing.race(contenders, rounds, device)

    def gain(name):
        return ((starts - torch.stack(points[name]).detach()).double() * grads).sum()

    for name in targets:
        timing.require(
            manifold.contains(torch.stack(points[name])).all(), f"{name} left the manifold"
        )
        share = gain(name) / gain(peers.SAME_METRIC)
        timing.require(abs(share - 1) < 0.01, f"{name} made {share:.3f} of the peer's progress")
    return timing.rows(f"{key} {work.title}", timings, work.steps, targets)
