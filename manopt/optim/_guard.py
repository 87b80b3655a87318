"""Keeping gradients that are not finite out of a step, and accounting for the steps dropped."""

import math
from typing import Any

import torch
from torch import Tensor

from .._errors import NonFiniteError
from .._shards import local
from .._sparse import touched_rows
from ..manifolds._host import has_values
from ..manifolds._inputs import working_dtype
from ..steppers._step import MASKED_CAUSES, SKIP_HINT
from ..steppers._watch import Watch
from ._member import Member


def usable(grad: Tensor) -> bool:
    """Whether the gradient and its square are finite. This waits for the device."""
    flat = (grad if grad.is_contiguous() else _in_memory_order(grad)).reshape(-1)
    return math.isfinite(torch.vdot(flat, flat).item().real)


def usable_flag(grads: list[Tensor]) -> Tensor:
    """Whether all gradients are `usable`, as a tensor on their device."""
    return torch.stack(torch._foreach_norm(grads)).isfinite().all()


def _in_memory_order(a: Tensor) -> Tensor:
    return a.permute(sorted(range(a.ndim), key=a.stride, reverse=True))


class Dropped:
    """Counts dropped steps, or raises for them."""

    def __init__(self, nonfinite: str) -> None:
        self.skip = nonfinite == "skip"
        self.count: Any = 0  # A tensor, once a step on a device has been masked.
        self.watch = Watch()

    def seen(self, cause: str) -> None:
        """A step that the host found to be bad."""
        if not self.skip:
            raise NonFiniteError(f"{cause} {SKIP_HINT}")
        self.count = self.count + 1

    def masked(self, bad: Tensor) -> None:
        """A step that only the device knows about."""
        earlier = self.count.to(bad.device) if isinstance(self.count, Tensor) else self.count
        self.count = earlier + bad.long()
        if not self.skip and self.watch.saw(self.count):
            self.raise_pending()

    def raise_pending(self) -> None:
        readable = not isinstance(self.count, Tensor) or has_values(self.count)
        if not self.skip and readable and self.count:
            self.count = 0
            raise NonFiniteError(f"An earlier step was dropped: {MASKED_CAUSES} {SKIP_HINT}")


def culprit(members: list[Member]) -> str:
    """Which gradient is not `usable`, and why."""
    for member in members:
        grad = local(member.weight.grad)
        values = grad if grad.layout == torch.strided else touched_rows(grad)[1]
        if not values.isfinite().all():
            return f"The gradient of {member.name} holds NaN or inf."
        if not usable(values.to(working_dtype(grad.dtype))):
            return f"The gradient of {member.name} is so large that its square overflows."
    return "A gradient holds NaN or inf in another process, or its square overflows."
