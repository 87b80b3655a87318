"""The optimizers on a network with no constraint, beside torch's own."""

import copy

import torch

from manopt import optim

from . import timing

STEPS = 10
PAIRS = {
    "SGD with momentum": (optim.RiemannianSGD, torch.optim.SGD, {"momentum": 0.9}),
    "RMSprop": (optim.RiemannianRMSprop, torch.optim.RMSprop, {}),
    "Adam": (optim.RiemannianAdam, torch.optim.Adam, {}),
}


def run(device, rounds):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, device=device)
    model = torch.nn.TransformerEncoder(layer, 6)

    def contender(optimizer, options):
        weights = list(copy.deepcopy(model).parameters())
        torch.manual_seed(1)
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        step = optimizer(weights, **options).step
        return weights, lambda: [step() for _ in range(STEPS)]

    for mode, (ours, theirs, options) in PAIRS.items():
        (first, our_run), (second, their_run) = contender(ours, options), contender(theirs, options)
        timings = timing.race({"torch": their_run, mode: our_run}, rounds, device)
        agree = all(torch.allclose(a, b, atol=1e-5) for a, b in zip(first, second, strict=True))
        timing.require(agree, f"{mode} differs from torch's")
        yield from timing.rows("U unconstrained transformer, 4.7M weights", timings, STEPS, [mode])
