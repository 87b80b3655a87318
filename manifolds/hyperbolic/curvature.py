"""A curvature that is learned with a model."""

import math

import torch
from torch import Tensor

from .._inputs import positive
from .._linalg.products import widen


class Curvature(torch.nn.Module):
    """The `c` of a hyperbolic manifold as a module, whose parameter `log_c` keeps it positive.

    `manopt.nn.constrain` adds it to the layer, so that it is trained and saved with the model.
    Calling it gives `c`, in double precision.
    """

    def __init__(
        self,
        c: float = 1.0,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        start = math.log(positive("c", c))
        self.log_c = torch.nn.Parameter(torch.tensor(start, dtype=dtype, device=device))

    def forward(self) -> Tensor:
        return widen(self.log_c).exp()
