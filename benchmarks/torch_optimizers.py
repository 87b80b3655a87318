"""Constrained weights under torch's AdamW, beside `RiemannianAdamW`."""

import copy
import functools

import torch
from torch import nn

import manopt

from . import timing

STEPS, ROUNDS = 3, 9
MAKERS = {
    "torch's": functools.partial(torch.optim.AdamW, fused=True),
    "ours": manopt.optim.RiemannianAdamW,
}
WORKLOADS = {
    "one 64 × 8 frame": (1, (64, 8), manopt.nn.orthogonal),
    "24 LoRA factors of 8 × 768": (24, (8, 768), manopt.nn.orthogonal),
    "one 4096 × 64 frame": (1, (4096, 64), manopt.nn.orthogonal),
    "one 768 × 768 orthogonal matrix": (1, (768, 768), manopt.nn.orthogonal),
    "50,000 unit rows of 64": (1, (50_000, 64), manopt.nn.unit_norm),
}


def layers(count, shape, bind, device):
    torch.manual_seed(0)
    weights = (torch.randn(shape, device=device) for _ in range(count))
    return nn.ModuleList(bind(nn.ParameterDict({"weight": weight})) for weight in weights)


def speed(title, start, device):
    def contender(make):
        model = copy.deepcopy(start)
        for weight, grad in zip(model.parameters(), grads, strict=True):
            weight.grad = grad
        step = make(model.parameters(), 1e-4).step
        return model, lambda: [step() for _ in range(STEPS)]

    grads = [torch.randn_like(weight) for weight in start.parameters()]
    runs = {name: contender(make) for name, make in MAKERS.items()}
    theirs, ours = timing.race({k: run for k, (_, run) in runs.items()}, ROUNDS, device).values()
    falls = [
        sum(map(timing.progress, start.parameters(), model.parameters(), grads)).item()
        for model, _ in runs.values()
    ]
    furthest = max(max(manopt.nn.check(model).values()) for model, _ in runs.values())
    timing.require(abs(falls[0] / falls[1] - 1) < 0.05 and furthest < 1e-3, f"{title} differs")
    cells = [timing.duration(own.median / STEPS) for own in (theirs, ours)]
    return f"| {title} | {' | '.join(cells)} | {ours.speedup_over(theirs):.1f} |"


def distance_left(make, dtype, device):
    """The share of the way to a Procrustes problem's optimum that 1,000 steps leave."""
    model = layers(1, (256, 16), manopt.nn.orthogonal, device)
    start = model[0].weight.detach().clone()
    a = start + 0.02 * torch.randn_like(start)
    u, _, vh = torch.linalg.svd(a, full_matrices=False)
    (weight,) = model.to(dtype).parameters()
    optimizer = make([weight], 1e-4)
    for _ in range(1000):
        weight.grad = (weight.detach() - a).to(dtype)
        optimizer.step()
    return ((weight - u @ vh).norm() / (start - u @ vh).norm()).item()


def run(device):
    yield "| Weights | Torch's fused AdamW | Ours | Ratio |\n| --- | ---: | ---: | ---: |"
    for title, workload in WORKLOADS.items():
        yield speed(title, layers(*workload, device), device)
    yield "\n| Distance left | Torch's fused AdamW | Ours |\n| --- | ---: | ---: |"
    for dtype in (torch.float32, torch.bfloat16):
        cells = [f"{distance_left(make, dtype, device):.2%}" for make in MAKERS.values()]
        yield f"| {str(dtype).removeprefix('torch.')} | {' | '.join(cells)} |"
