"""One Adam step on large points and large batches."""

import math
from dataclasses import dataclass

import torch

import manopt
from manopt.optim import RiemannianAdam

from . import floors, peers, timing

LR = 1e-3


@dataclass
class Workload:
    title: str
    manifold: manopt.Manifold
    steps: int  # In one timed round.
    batch: tuple = ()
    parameters: int = 1
    compiled: bool = False


WORKLOADS = {
    "S2": Workload("one 4096 × 64", manopt.Stiefel(4096, 64), 20),
    "S3": Workload("one 512 × 512", manopt.Stiefel(512, 512), 10),
    "S4": Workload("256 parameters of 64 × 16", manopt.Stiefel(64, 16), 5, parameters=256),
    "S5": Workload("100,000 × 3 × 3", manopt.Stiefel(3, 3), 5, (100_000,), compiled=True),
    "S6": Workload("100,000 unit vectors in R⁶⁴", manopt.Sphere(64), 3, (100_000,), compiled=True),
}
SHAPES = {
    f"S5-{n}x{p}": Workload(f"100,000 × {n} × {p}", manopt.Stiefel(n, p), 5, (100_000,))
    for n, p in ((2, 2), (4, 2), (4, 4))
}


def ours(manifold, starts, lr, compile, second_moment="point"):
    parameters = [
        torch.nn.Parameter(x.clone(memory_format=torch.contiguous_format)) for x in starts
    ]
    group = {"params": parameters, "manifold": manifold}
    return parameters, RiemannianAdam([group], lr, second_moment=second_moment, compile=compile)


def optimizers(work, device):
    """For each contender, a function from the starts and rate to its parameters and optimizer."""
    looped = 0 if device.type == "cpu" else math.prod(work.batch)
    builders = {
        name: lambda starts, lr, variant=variant: peers.geoopt_adam(starts, variant, lr)
        for name, variant in peers.geoopt_manifolds(work.manifold, looped).items()
    }
    if peers.pogo and isinstance(work.manifold, manopt.Stiefel):
        builders["POGO"] = peers.pogo_adam
    builders["eager"] = lambda starts, lr: ours(work.manifold, starts, lr, False)
    if work.compiled:
        builders["compiled"] = lambda starts, lr: ours(work.manifold, starts, lr, True)
    return builders


def run(key, device, rounds):
    """Every contender descends the same linear cost from the same start."""
    work = (WORKLOADS | SHAPES)[key]
    manifold, generator = work.manifold, torch.Generator().manual_seed(0)
    starts = manifold.random_point(work.parameters, *work.batch, generator=generator, device=device)
    grads = torch.randn(starts.shape, generator=generator).to(device)
    contenders, points = {}, {}

    def enter(parameters, optimizer):
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad.view_as(parameter).to(parameter.device, copy=True)
        return parameters, lambda: [optimizer.step() for _ in range(work.steps)]

    for name, build in optimizers(work, device).items():
        points[name], contenders[name] = enter(*build(starts, LR))
    modes = ["eager", "compiled"][: 1 + work.compiled]
    # The default rule moves each entry by the rate; at this one a point moves as far as the others.
    rate = LR / math.prod(manifold.shape) ** 0.5
    by_element, contenders["element"] = enter(*ours(manifold, starts, rate, False, None))
    floor, bare = floors.of_step(starts)
    contenders[floor] = lambda: [bare() for _ in range(work.steps)]
    timings = timing.race(contenders, rounds, device)
    reference = peers.SAME_METRIC
    if reference not in points:
        reference = "the CPU"
        points[reference], one_round = enter(*ours(manifold, starts.cpu(), LR, False))
        for _ in range(1 + rounds):
            one_round()

    def gain(name):
        return timing.progress(starts, torch.stack(points[name]), grads)

    for name in modes:
        timing.require(
            manifold.contains(torch.stack(points[name])).all(), f"{name} left the manifold"
        )
        share = gain(name) / gain(reference)
        timing.require(abs(share - 1) < 0.01, f"{name} made {share:.3f} of {reference}'s progress")
    moved = torch.stack(by_element)
    share = timing.progress(starts, moved, grads) / gain(reference)
    fine = manifold.contains(moved).all() and 0.4 < share < 1.05
    timing.require(fine, f"element made {share:.3f} of {reference}'s progress")
    return timing.rows(f"{key[:2]} {work.title}", timings, work.steps, [*modes, "element"], floor)
