"""The user's side of a loop: the gradient function and the schedule."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._gradient import Gradient
from ..manifolds._motion import Scalar
from ..manifolds.base import Point
from ._state import read_gradient, read_rate

if TYPE_CHECKING:
    from .base import Stepper


def _traits(a: Tensor) -> tuple[Any, ...]:
    return a.shape, a.dtype, a.device, a.layout, a.requires_grad


class Problem:
    """Calls the user's functions and checks what they return."""

    def __init__(
        self,
        stepper: "Stepper",
        lr_function: Any,
        grad_function: Callable[[Point], Point],
        tracked: list[bool],
        like: Tensor,
    ) -> None:
        self.stepper, self.grad_function, self.like = stepper, grad_function, like
        self.lr = (
            lr_function if callable(lr_function) else read_rate(lr_function, like, "lr_function")
        )
        # Which tensors of the point to hand over as leaves; `Gradient` makes its own.
        self.tracked = tracked if any(tracked) and not isinstance(grad_function, Gradient) else None

    def rate(self, i: int) -> Scalar:
        if callable(self.lr):
            lr = self.lr(i)
            if type(lr) is float and 0 <= lr < math.inf:
                return lr
            return read_rate(lr, self.like, f"lr_function({i})")
        return self.lr

    def gradients(self, xs: list[Tensor]) -> list[Any]:
        """The gradient at `xs`. The function gets a copy, into which it is free to write."""
        # Watching torch's version counter instead would miss writes through `.data` and NumPy.
        manifold = self.stepper.manifold
        if self.tracked is None and not manifold._composite:
            x = xs[0]
            grad = self.grad_function(x.clone())
            # The usual case, let through without the calls that would explain a mismatch.
            if type(grad) is Tensor and _traits(grad) == _traits(x):
                return [grad]
        elif self.tracked is None:
            grad = self.grad_function(manifold._unflatten(iter([x.clone() for x in xs])))
        else:
            leaves = [x.clone().requires_grad_(t) for x, t in zip(xs, self.tracked, strict=True)]
            with torch.enable_grad():
                grad = self.grad_function(manifold._unflatten(iter(leaves)))
        return read_gradient(self.stepper, xs, grad, "grad_function(x)")
