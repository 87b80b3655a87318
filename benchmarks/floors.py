"""The least that a step could cost: its bare matrix products, or its memory traffic."""

import torch

from manopt.manifolds._linalg.products import gram, matmul


def of_step(x):
    """What bounds an Adam step on the stack of points `x`, and a callable that does only that."""
    if x.shape[-1] < 8 or x.shape[-2] > 10_000:
        x, grad, momentum = x.clone(), torch.zeros_like(x), torch.zeros_like(x)
        return "memory", lambda: x.add_(momentum.lerp_(grad, 0.1))
    x = x.squeeze(0)
    pairs = 2 if x.shape[-1] == x.shape[-2] else 3

    def products():
        for _ in range(pairs):
            matmul(x, gram(x, x))

    return f"{2 * pairs} products", products
