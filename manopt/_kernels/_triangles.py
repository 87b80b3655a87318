"""The triangles R of a batch of small QR factorisations, and solves with them."""

import ctypes

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._library import Library, TrianglesJob

Array = NDArray[np.float64]

#: A matrix with more entries than this leaves the cache, and LAPACK is quicker.
MOST_NUMBERS = 2**15


class Triangles:
    """The functions of `solvers/squares/_triangles.py`, for float64 numbers on the CPU."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def triangle(self, columns: Tensor) -> Array:
        columns, (k, count, rows) = columns.contiguous(), columns.shape
        first, size = columns.data_ptr(), 8 * count * rows
        return self._run(0, np.empty((count, k, k)), k, rows, *range(first, first + k * size, size))

    def damped(self, upper: Array, damping: Array) -> Array:
        k, upper, damping = upper.shape[-1], _packed(upper), _packed(damping)
        return self._run(1, np.empty(upper.shape), k, 2 * k - 2, _address(upper), _address(damping))

    def solve(self, upper: Array, b: Array, twice: bool) -> Array:
        upper = _packed(upper)
        return self._run(
            2 + twice, np.array(b, float, order="C"), upper.shape[-1], 0, _address(upper)
        )

    def _run(self, task: int, result: Array, k: int, rows: int, *operands: int) -> Array:
        threads = torch.get_num_threads()
        job = TrianglesJob(len(result), k, rows, task, threads, _address(result), operands)
        self.library.triangles(ctypes.addressof(job))
        return result


def _packed(a: Array) -> Array:
    return np.ascontiguousarray(a, float)


def _address(a: Array) -> int:
    """`a.ctypes.data`, at a third of the cost."""
    return ctypes.addressof(ctypes.c_char.from_buffer(a.data))
