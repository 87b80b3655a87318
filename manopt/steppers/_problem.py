"""The user's side of a loop: the gradient function and the schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._gradient import Gradient
from ..manifolds._motion import Scalar
from ..manifolds.base import Point
from ..manifolds.product import unflatten
from ._commit import Verdict
from ._point import Iterate, PointStep
from ._state import read_gradient, read_rate


class Problem:
    """Calls the user's functions and checks what they return."""

    differentiable = False

    def __init__(
        self,
        whole: PointStep,
        lr_function: Any,
        grad_function: Callable[[Point], Point],
        tracked: list[bool],
        like: Tensor,
    ) -> None:
        self.whole, self.grad_function, self.like = whole, grad_function, like
        self.lr = (
            lr_function
            if callable(lr_function)
            else read_rate(lr_function, like, "lr_function", self.differentiable)
        )
        # Which tensors of the point to hand over as leaves; `Gradient` makes its own.
        self.tracked = tracked if any(tracked) and not isinstance(grad_function, Gradient) else None

    def rate(self, i: int) -> Scalar:
        if callable(self.lr):
            lr = self.lr(i)
            if type(lr) is float and 0 <= lr < math.inf:
                return lr
            return read_rate(lr, self.like, f"lr_function({i})", self.differentiable)
        return self.lr

    def gradients(self, xs: list[Tensor]) -> list[Any]:
        """The gradient at `xs`. The function gets a copy, into which it is free to write."""
        # Watching torch's version counter instead would miss writes through `.data` and NumPy.
        return self.read(xs, self.call([x.clone() for x in xs]))

    def call(self, xs: list[Tensor]) -> Point:
        if self.tracked is None:
            return self.grad_function(unflatten(self.whole.manifold, xs))
        leaves = [x.requires_grad_(t) for x, t in zip(xs, self.tracked, strict=True)]
        with torch.enable_grad():
            return self.grad_function(unflatten(self.whole.manifold, leaves))

    def read(self, xs: list[Tensor], grad: Point) -> list[Any]:
        return read_gradient(self.whole, xs, grad, "grad_function(x)")

    def take(self, lr: Scalar, old: Iterate, grads: list[Any], good: Verdict) -> Iterate:
        return self.whole.take(lr, old, grads, good)
