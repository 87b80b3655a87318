"""The least that a step could cost: its bare matrix products, or its memory traffic."""

import torch


def of_step(x):
    """What bounds an Adam step on the stack of points `x`, and a callable that does only that."""
    if x.shape[-1] < 8 or x.shape[-2] > 10_000:
        x, grad, momentum = x.clone(), torch.zeros_like(x), torch.zeros_like(x)
        return "memory", lambda: x.add_(momentum.lerp_(grad, 0.1))
    x = x.squeeze(0)
    gram, out, pairs = x.mT @ x, torch.empty_like(x), 2 if x.shape[-1] == x.shape[-2] else 3

    def products():
        for _ in range(pairs):
            torch.matmul(x, torch.matmul(x.mT, x, out=gram), out=out)

    return f"{2 * pairs} products", products
