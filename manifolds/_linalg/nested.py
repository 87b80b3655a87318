"""Forward-mode rules that can themselves be differentiated in forward mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._torch import transforms_active


class _Primals:
    """A function's context, with its saved tensors freed of the tangents that a rule is given."""

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx
        self.saved_tensors = [a if a is None else unpack_dual(a).primal for a in ctx.saved_tensors]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def nested(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The `tangent` rule, as `autograd.apply` hands it to torch.

    torch runs one with forward mode off at every level, so that `jacfwd` of `jacfwd` would take
    the rule's own operations for constants, and say nothing.
    """

    def tangent(ctx: Any, *changes: Any) -> Tensor:
        if not transforms_active():
            return rule(ctx, *changes)
        recording = torch.is_grad_enabled()
        # Leaving inference mode is the public way to switch forward mode on.
        with torch.inference_mode(False), torch.set_grad_enabled(recording):
            return rule(_Primals(ctx), *changes)

    return tangent
