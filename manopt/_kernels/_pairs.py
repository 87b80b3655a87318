"""The products of L-BFGS with its pairs."""

import ctypes

import torch
from torch import Tensor

from ._library import Library, PairsJob

#: As in `job.h`. For more entries than this in all of a problem's pairs, BLAS is quicker.
MOST_PAIRS, MOST_ENTRIES = 64, 2**16


class Pairs:
    """Works on the tensors of `select_pairs` where they lie."""

    def __init__(self, library: Library, *memory: Tensor) -> None:
        self.library, self.tensors = library, memory
        steps, _, _, newest, slot = memory
        #: Two rows that `reduce` and `learn` work on, and α.
        self.first, self.second = torch.empty_like(newest), torch.empty_like(newest)
        self.alpha, self.mask = (
            steps.new_empty(steps.shape[:2]),
            torch.empty_like(slot, dtype=torch.bool),
        )
        self.job = PairsJob(*steps.shape, *map(Tensor.data_ptr, memory[:3]))
        self.job.threads = torch.get_num_threads()
        self._products = [self.first.data_ptr(), self.alpha.data_ptr()]
        self._pair = [a.data_ptr() for a in (self.first, self.second, self.mask, newest, slot)]

    def reduce(self, g: Tensor) -> Tensor:
        """g − Yα for α = R⁻¹Sᵀg. The next call overwrites it."""
        self.first.copy_(g)
        self._run(0, self._products)
        return self.first

    def expand(self, r: Tensor) -> Tensor:
        """r + SR⁻ᵀ(α − Yᵀr), for the α of the last `reduce`. The next call overwrites it."""
        self.first.copy_(r)
        self._run(1, self._products)
        return self.first

    def learn(self, s: Tensor, y: Tensor, mask: Tensor) -> None:
        """Keep the pairs in `mask` that have positive curvature."""
        self.first.copy_(s)
        self.second.copy_(y)
        self.mask.copy_(mask)
        self._run(2, self._pair)

    def _run(self, task: int, operands: list[int]) -> None:
        job = self.job
        job.task, job.operands[: len(operands)] = task, operands
        self.library.pairs(ctypes.addressof(job))
