"""A curvature that is learned with a model."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from .._inputs import positive
from .._linalg.products import widen
from .._shared_module import SharedModule

#: The live curvatures that no optimizer is yet known to have.
UNCLAIMED: "weakref.WeakSet[Curvature]" = weakref.WeakSet()


class Curvature(SharedModule):
    """The `c` of a hyperbolic manifold as a module, whose parameter `log_c` keeps it positive.

    It is trained and saved with a model of which it is a part. `manopt.nn.constrain` and the
    hyperbolic layers see to that; a module of your own keeps it as an attribute. Any number of
    modules may share one. Calling it gives `c`, in double precision.
    """

    _start = 0.0  # Older pickles do not say.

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
        UNCLAIMED.add(self)

    def reset_parameters(self) -> None:
        """Go back to the `c` that was given."""
        torch.nn.init.constant_(self.log_c, self._start)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        UNCLAIMED.add(self)

    def forward(self) -> Tensor:
        return widen(self.log_c).exp()
