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
        self.job = PairsJob(*memory[0].shape, *map(Tensor.data_ptr, memory[:3]))

    def reduce(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """α = R⁻¹Sᵀg, and g − Yα."""
        alpha, rest = self.tensors[0].new_empty(self.job.problems, self.job.pairs), self._own(g)
        self._run(0, rest, alpha)
        return alpha, rest

    def expand(self, r: Tensor, alpha: Tensor) -> Tensor:
        """r + SR⁻ᵀ(α − Yᵀr), for the α that `reduce` gave."""
        self._run(1, r := self._own(r), alpha)
        return r

    def learn(self, s: Tensor, y: Tensor, mask: Tensor) -> None:
        """Keep the pairs in `mask` that have positive curvature."""
        newest, slot = self.tensors[3:]
        mask = mask.expand_as(slot).to(torch.bool).contiguous()
        self._run(2, self._own(s), self._own(y), mask, newest, slot)

    def _own(self, rows: Tensor) -> Tensor:
        return self.tensors[0].new_empty(self.job.problems, self.job.width).copy_(rows)

    def _run(self, task: int, *operands: Tensor) -> None:
        job = self.job
        job.task, job.threads = task, torch.get_num_threads()
        job.operands[: len(operands)] = [*map(Tensor.data_ptr, operands)]
        self.library.pairs(ctypes.addressof(job))
