"""Keeping a large step on the CPU in memory that is already at hand."""

from torch import Tensor

# The entries in a block of a large batch: a few such tensors fit in a processor's cache.
BLOCK = 2**18


def blocks(a: Tensor) -> list[slice]:
    """Slices of the first axis that keep a step's temporaries in the processor's cache."""
    if a.numel() < 2 * BLOCK or not a.is_cpu:
        return [slice(None)]
    rows = max(1, BLOCK * len(a) // a.numel())
    return [slice(start, start + rows) for start in range(0, len(a), rows)]
