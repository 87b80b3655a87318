"""Time to a given accuracy, so that a cheaper step that converges worse cannot win."""

import math
import time

import torch

import manopt

from . import pca_loop, peers, single_steps, timing

GAP, RATES, MOST_STEPS = 1e-3, (0.01, 0.03, 0.1), 300
# Momentum may swing through the gap by luck, so a run must stay within it for this many steps.
STAY = 15
HEADER = (
    "| Workload | Mode | Our steps | Our time | geoopt's steps | Ratio | POGO's steps | Ratio |\n"
    "| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |"
)


def run(key, device):
    if not peers.geoopt:
        raise ModuleNotFoundError(name="geoopt")
    results = _pca(device) if key == "S1" else _nearest_point(single_steps.WORKLOADS[key], device)
    geoopt = min(result for name, result in results.items() if name.startswith("geoopt"))
    for mode, (seconds, steps) in results.items():
        if not mode.startswith(("geoopt", "POGO")):
            timing.require(seconds < math.inf, f"{mode} never reaches the gap")
            cells = [key, mode, str(steps), timing.duration(seconds)]
            for peer in (geoopt, results.get("POGO")):
                reached = peer and peer[0] < math.inf
                cells += [str(peer[1]), f"{peer[0] / seconds:.1f}"] if reached else ["", ""]
                cells[-2] = "over 300" if peer and not reached else cells[-2]
            yield f"| {' | '.join(cells)} |"


def _descend(build, rates, gradient, gap, device):
    """The least time in `step`, over the rates, that brings `gap` to `GAP`; and its steps."""
    best = (math.inf, 0)
    for lr in rates:
        parameters, optimizer = build(lr)
        seconds, arrival = 0, None
        for count in range(MOST_STEPS):
            x = torch.stack([parameter.detach() for parameter in parameters])
            arrival = (arrival or (seconds, count)) if gap(x) <= GAP else None
            if arrival and count == arrival[1] + STAY:
                best = min(best, arrival)
                break
            if not arrival and seconds > best[0]:
                break
            for parameter, grad in zip(parameters, gradient(x), strict=True):
                parameter.grad = grad
            timing.wait(device)
            began = time.perf_counter()
            optimizer.step()
            timing.wait(device)
            seconds += time.perf_counter() - began
    return best


def _nearest_point(work, device):
    """Half the squared distance to a target, of which each column starts about 45° away."""
    manifold, generator = work.manifold, torch.Generator().manual_seed(0)
    target = manifold.random_point(work.parameters, *work.batch, generator=generator, device=device)
    size = math.sqrt(getattr(manifold, "p", 1))
    starts = manifold.retract(target, size * manifold.random_tangent(target, generator))
    first = (starts - target).square().sum()

    def gradient(x):
        return x - target.view_as(x)

    results = {}
    for name, build in single_steps.optimizers(work, device).items():
        parameters, optimizer = build(starts, 0.0)
        for parameter in parameters:  # A step to warm up, and to compile.
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        results[name] = _descend(
            lambda lr, build=build: build(starts, lr),
            [size * lr for lr in reversed(RATES)],
            gradient,
            lambda x: gradient(x).square().sum() / first,
            device,
        )
    return results


def _pca(device):
    """Here the time is that of the whole loop, gradients included."""
    covariance, manifold, start, gradient = pca_loop.problem(device)
    best, stepper = torch.linalg.eigvalsh(covariance)[-8:].sum(), manopt.Adam(manifold)

    def gap(x):
        return 1 - (x * (covariance @ x)).sum() / best

    def fewest(build):
        return min((_descend(build, [lr], gradient, gap, device), lr) for lr in (0.03, 0.1, 0.3))

    contenders, steps = {}, {}
    for name, variant in peers.geoopt_manifolds(manifold).items():
        (_, n), lr = fewest(lambda lr, variant=variant: peers.geoopt_adam([start], variant, lr))
        contenders[name] = lambda v=variant, n=n, lr=lr: pca_loop.theirs(v, start, gradient, lr, n)
        steps[name] = n
    (_, n), lr = fewest(lambda lr: single_steps.ours(manifold, [start], lr, False))
    for name, compile in (("eager", False), ("compiled", True)):
        contenders[name] = lambda c=compile: stepper.many_steps(lr, n, gradient, start, compile=c)
        steps[name] = n
        timing.require(gap(contenders[name]()[0]) <= 1.1 * GAP, f"{name} misses the gap")
    timings = timing.race(contenders, 9, device)
    return {name: (timings[name].median, steps[name]) for name in contenders}
