"""One Adam step on large points and large batches."""

import functools
from dataclasses import dataclass

import torch

import manopt

from . import peers, timing

LR = 1e-3


@dataclass
class Workload:
    title: str
    manifold: manopt.Manifold
    batch: tuple
    steps: int  # In one timed round.
    compiled: bool = False


WORKLOADS = {
    "S2": Workload("one 4096 × 64", manopt.Stiefel(4096, 64), (), 20),
    "S3": Workload("one 512 × 512", manopt.Stiefel(512, 512), (), 10),
    "S5": Workload("100,000 × 3 × 3", manopt.Stiefel(3, 3), (100_000,), 3, True),
    "S6": Workload("100,000 unit vectors in R⁶⁴", manopt.Sphere(64), (100_000,), 3, True),
}


def run(key, device, rounds):
    """Every contender descends the same linear cost from the same start."""
    work = WORKLOADS[key]
    manifold, generator = work.manifold, torch.Generator().manual_seed(0)
    start = manifold.random_point(*work.batch, generator=generator, device=device)
    grad = torch.randn(start.shape, generator=generator).to(device)
    stepper = manopt.Adam(manifold)
    contenders, ends, states = {}, {}, {}

    def theirs(x, optimizer):
        for _ in range(work.steps):
            x.grad = grad
            optimizer.step()

    for name, variant in peers.geoopt_manifolds(manifold).items():
        (ends[name],), optimizer = peers.geoopt_adam([start], variant, LR)
        contenders[name] = functools.partial(theirs, ends[name], optimizer)

    def functional(name, step):
        for _ in range(work.steps):
            # The first step makes the state, and compiling it too would double the wait.
            state = states.get(name)
            ends[name], states[name] = (step if state else stepper.step)(
                LR, ends.get(name, start), grad, state
            )

    targets = {"`step`": None}
    contenders["`step`"] = functools.partial(functional, "`step`", stepper.step)
    if work.compiled:
        name = "`step`, compiled"
        targets[name] = None
        compiled = torch.compile(stepper.step, fullgraph=True, dynamic=False)
        contenders[name] = functools.partial(functional, name, compiled)
    timings = timing.race(contenders, rounds, device)

    def gain(name):
        return ((start - ends[name].detach()).double() * grad).sum()

    for name in targets:
        timing.require(manifold.contains(ends[name]).all(), f"{name} left the manifold")
        share = gain(name) / gain(peers.SAME_METRIC)
        timing.require(abs(share - 1) < 0.01, f"{name} made {share:.3f} of the peer's progress")
    return timing.rows(f"{key} {work.title}", timings, work.steps, targets)
