"""The products of L-BFGS with its pairs."""

import ctypes

import torch
from torch import Tensor

from ._library import Library, PairsJob

#: As in `job.h`. For more entries than this in all of a problem's pairs, BLAS is quicker.
MOST_PAIRS, MOST_ENTRIES = 64, 2**16
_REDUCE, _EXPAND, _LEARN = range(3)


class Pairs:
    """Works on the tensors of `select_pairs` where they lie. It may overwrite its arguments."""

    def __init__(self, library: Library, *memory: Tensor) -> None:
        self.library, self.tensors = library, memory
        steps, _, _, newest, slot = memory
        self.alpha, self.shape = steps.new_empty(steps.shape[:2]), newest.shape
        self.job = PairsJob(*steps.shape, *map(Tensor.data_ptr, memory[:3]))
        self.job.threads, self.operands = torch.get_num_threads(), self.job.operands
        self.operands[3:] = newest.data_ptr(), slot.data_ptr()

    def reduce(self, g: Tensor) -> Tensor:
        """g − Yα for α = R⁻¹Sᵀg."""
        return self._run(_REDUCE, self._rows(g), self.alpha)

    def expand(self, r: Tensor) -> Tensor:
        """r + SR⁻ᵀ(α − Yᵀr), for the α of the last `reduce`."""
        return self._run(_EXPAND, self._rows(r), self.alpha)

    def learn(self, s: Tensor, y: Tensor, mask: Tensor) -> None:
        """Keep the pairs in `mask` that have positive curvature."""
        mask = _laid_out(mask, (self.shape[0], 1), torch.bool)
        self.operands[2] = mask.data_ptr()
        self._run(_LEARN, self._rows(s), self._rows(y))

    def _rows(self, a: Tensor) -> Tensor:
        return _laid_out(a, self.shape, torch.float64)

    def _run(self, task: int, first: Tensor, second: Tensor) -> Tensor:
        self.job.task, self.operands[0], self.operands[1] = (
            task,
            first.data_ptr(),
            second.data_ptr(),
        )
        self.library.pairs(ctypes.addressof(self.job))
        return first


def _laid_out(a: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if a.dtype is dtype and a.shape == shape and a.is_contiguous() and a.is_cpu:
        return a
    return torch.empty(shape, dtype=dtype, device="cpu").copy_(a)
