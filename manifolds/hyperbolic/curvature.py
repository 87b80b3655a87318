"""A curvature that is learned with a model."""

import functools
import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._inputs import positive
from .._linalg.products import widen
from .._shared_module import SharedModule
from .._torch import members, never_compiled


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
        self.log_c = Parameter(torch.tensor(self._start, dtype=dtype, device=device))

    def reset_parameters(self) -> None:
        """Go back to the `c` that was given."""
        torch.nn.init.constant_(self.log_c, self._start)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        super().register_parameter(name, param)
        _remember(self)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # c outlives `to_empty`, which comes once for each layer that shares it. For such a layer
        # may draw its points before this module is reset.
        before = self.log_c.data
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before.is_meta:
            self.reset_parameters()
        else:
            self.log_c.data.copy_(before)
        _remember(self)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_start" not in state:  # Older pickles say only where it has got to.
            self._start = 0.0 if self.log_c.is_meta else self.log_c.item()
        _remember(self)

    def forward(self) -> Tensor:
        return widen(self.log_c).exp()


# `torch.func.functional_call` swaps tensors in and back name by name, so a module that it reaches
# by several names keeps one of the given tensors. To the module that looks like a call that is
# still running. An optimizer's step is the first moment at which it cannot be.
_OWN: "weakref.WeakKeyDictionary[Curvature, Parameter]" = weakref.WeakKeyDictionary()


def _remember(curvature: Curvature) -> None:
    if isinstance(log_c := members(curvature)[0].get("log_c"), Parameter):
        _OWN[curvature] = log_c
        _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_require_in_place)


@never_compiled
def _require_in_place(optimizer: Optimizer, *_: Any) -> None:
    """Raise if the optimizer is to train a curvature whose parameter has been displaced."""
    for curvature, own in list(_OWN.items()):
        held = members(curvature)[0].get("log_c", own)
        if held is own or held is None or not own.requires_grad:
            continue
        # An optimizer that was built afterwards has the other tensor.
        idle = own if isinstance(held, Parameter) or held.requires_grad else held
        if any(a is own or a is idle for group in optimizer.param_groups for a in group["params"]):
            curvature.log_c = own
            raise ValueError(
                "a Curvature held another tensor in place of its parameter, and so was not being "
                "trained. torch.func.functional_call leaves one behind if it gets a shared module "
                "under several names, as from a state_dict; give it those of named_parameters(). "
                "The parameter is back in place; build anew an optimizer that was built without it"
            )
