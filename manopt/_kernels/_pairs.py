"""The products of L-BFGS with its pairs."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._library import Library, PairsJob

#: As in `job.h`. For more entries than this in all of a problem's pairs, BLAS is quicker.
MOST_PAIRS, MOST_ENTRIES = 64, 2**16
_REDUCE, _EXPAND, _LEARN = range(3)


class Pairs:
    """Works on the tensors of `select_pairs` where they lie.

    Rows come and go as `view` gives them, as tensors or as arrays. The next call overwrites them.
    """

    def __init__(self, library: Library, view: Callable[[Tensor], Any], *memory: Tensor) -> None:
        steps, _, _, newest, slot = memory
        first, second = newest.new_empty(2, *newest.shape)
        alpha, mask = steps.new_empty(steps.shape[:2]), torch.empty_like(slot, dtype=torch.bool)
        self.first, self.second, self.flags, self.newest = map(view, (first, second, mask, newest))
        self.run, self.tensors = library.pairs, (*memory, alpha)
        self.jobs = [PairsJob(*steps.shape, *map(Tensor.data_ptr, memory[:3])) for _ in range(3)]
        for task, job in enumerate(self.jobs):
            operands = first, second if task == _LEARN else alpha, mask, newest, slot
            job.task, job.threads = task, torch.get_num_threads()
            job.operands[:] = [*map(Tensor.data_ptr, operands)]
        self.addresses = [*map(ctypes.addressof, self.jobs)]

    def reduce(self, g: Any) -> Any:
        """g − Yα for α = R⁻¹Sᵀg."""
        self.first[...] = g
        self.run(self.addresses[_REDUCE])
        return self.first

    def expand(self, r: Any) -> Any:
        """r + SR⁻ᵀ(α − Yᵀr), for the α of the last `reduce`."""
        self.first[...] = r
        self.run(self.addresses[_EXPAND])
        return self.first

    def learn(self, s: Any, y: Any, mask: Any) -> None:
        """Keep the pairs in `mask` that have positive curvature."""
        self.first[...], self.second[...], self.flags[...] = s, y, mask
        self.run(self.addresses[_LEARN])
