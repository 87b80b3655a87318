"""What all groups offer."""

import torch
from torch import Tensor

from ._inputs import batch_sizes, point_dtype
from ._operations import operation
from .base import Device, Manifold


class Group(Manifold):
    """A manifold whose points can be composed. A subclass gives the three private formulas."""

    def identity(
        self, *batch: int, dtype: torch.dtype | None = None, device: Device = None
    ) -> Tensor:
        """The neutral element, or a batch of them."""
        shape = (*batch_sizes(batch), *self.shape)
        zeros = torch.zeros(shape, dtype=point_dtype(dtype, self._complex), device=device)
        return self._neutral(zeros)

    @operation(2)
    def compose(self, x: Tensor, y: Tensor) -> Tensor:
        """The product `x y`, with its rounding repaired so that long chains do not drift."""
        return self._compose(x, y)

    @operation(1)
    def inverse(self, x: Tensor) -> Tensor:
        """The point that composes with `x` to the identity."""
        return self._inverse(x)

    def _neutral(self, zeros: Tensor) -> Tensor:
        raise NotImplementedError

    def _compose(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _inverse(self, x: Tensor) -> Tensor:
        raise NotImplementedError
