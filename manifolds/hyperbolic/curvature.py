"""A curvature that is learned with a model."""

import math
from typing import Any

import torch
from torch import Tensor

from .._inputs import positive
from .._linalg.products import widen
from .._shared_module import SharedModule


class Curvature(SharedModule):
    """The `c` of a hyperbolic manifold as a module, whose parameter `log_c` keeps it positive.

    It is trained and saved with a model of which it is a part. `manopt.nn.constrain` and the
    hyperbolic layers see to that; a module of your own keeps it as an attribute. Any number of
    modules may share one. Calling it gives `c`, in double precision.
    """

    def __init__(
        self,
        c: float = 1.0,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self._start = math.log(positive("c", c))
        self.log_c = torch.nn.Parameter(torch.tensor(self._start, dtype=dtype, device=device))

    def reset_parameters(self) -> None:
        """Go back to the `c` that was given."""
        torch.nn.init.constant_(self.log_c, self._start)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # c outlives `to_empty`, which comes once for each layer that shares it. For such a layer
        # may draw its points before this module is reset.
        before = self.log_c.data
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before.is_meta:
            self.reset_parameters()
        else:
            self.log_c.data.copy_(before)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_start" not in state:  # Older pickles say only where it has got to.
            self._start = 0.0 if self.log_c.is_meta else self.log_c.item()

    def forward(self) -> Tensor:
        return widen(self.log_c).exp()
