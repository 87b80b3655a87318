"""The triangles R of a batch of small QR factorisations, and solves with them."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from ._library import Library, TrianglesJob

#: A matrix with more entries than this leaves the cache, and LAPACK is quicker.
MOST_NUMBERS = 2**15


class Triangles:
    """The functions of `solvers/squares/_triangles.py`, for float64 tensors on the CPU."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def triangle(self, columns: Sequence[Tensor]) -> Tensor:
        (count, rows), k = columns[0].shape, len(columns)
        return self._run(0, columns[0].new_empty(count, k, k), k, rows, *columns)

    def damped(self, upper: Tensor, damping: Tensor) -> Tensor:
        count, k, _ = upper.shape
        squares = damping.to(upper).expand(count, k - 1)
        return self._run(1, upper.new_empty(upper.shape), k, 2 * k - 2, upper, squares)

    def solve(self, upper: Tensor, b: Tensor, twice: bool) -> Tensor:
        count, k, _ = upper.shape
        return self._run(2 + twice, upper.new_empty(count, k - 1).copy_(b), k, 0, upper)

    def _run(self, task: int, result: Tensor, k: int, rows: int, *operands: Tensor) -> Tensor:
        job = TrianglesJob(len(result), k, rows, task, torch.get_num_threads(), result.data_ptr())
        kept = [a.contiguous() for a in operands]
        job.operands[: len(kept)] = [*map(Tensor.data_ptr, kept)]
        self.library.triangles(ctypes.addressof(job))
        return result
