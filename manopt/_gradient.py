"""Gradient functions from costs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .manifolds import FixedRank, Manifold
from .manifolds._inputs import as_tensor, holds_complex
from .manifolds.base import Point
from .manifolds.product import map_parts


def gradient(cost: Callable[[Point], Tensor]) -> Callable[[Point], Point]:
    """The function that gives the Euclidean gradient of `cost`, by autograd.

    A cost with several values is a batch of independent problems, and is summed. A factor of a
    `Product` that the cost does not use gets a zero gradient.
    """
    if not callable(cost):
        raise TypeError(f"cost must be callable, got {type(cost).__name__}")
    return Gradient(cost)


class Gradient:
    """A class and not a closure, so that it pickles whenever the cost does."""

    def __init__(self, cost: Callable[[Point], Tensor]) -> None:
        self.__wrapped__ = cost

    def __call__(self, x: Point) -> Point:
        if torch.compiler.is_compiling():
            return torch.func.grad(self._total)(x)
        leaves: list[Tensor] = []

        def track(part: Any) -> Tensor:
            leaves.append(fresh_leaf(as_tensor("x", part, complex=holds_complex(part))))
            return leaves[-1]

        with torch.enable_grad():
            total = self._total(map_parts(track, x))
        grads: list[Tensor | None] = [None]
        if total.requires_grad:
            grads = list(torch.autograd.grad(total, leaves, allow_unused=True))
        if all(grad is None for grad in grads):
            raise ValueError(
                "cost does not depend on x through torch operations, so autograd finds no "
                "gradient; look for .detach(), .item(), NumPy or torch.inference_mode"
            )
        whole = iter(filled(grads, leaves))
        return map_parts(lambda _: next(whole), x)

    def _total(self, x: Point) -> Tensor:
        value = self.__wrapped__(x)
        if not isinstance(value, Tensor) or not value.is_floating_point():
            got = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"cost must return a real floating-point tensor, got {got}")
        return value.sum() if value.ndim else value


def filled(grads: Any, leaves: list[Tensor]) -> list[Tensor]:
    """Autograd's gradients, with zeros for the leaves that it found unused."""
    return [torch.zeros_like(a) if g is None else g for g, a in zip(grads, leaves, strict=True)]


def fresh_leaf(x: Tensor) -> Tensor:
    """`x` as a new leaf that requires grad."""
    return (x.clone() if x.is_inference() else x).detach().requires_grad_()


def as_point_gradient(manifold: Manifold, x: Tensor, given: Any) -> Any:
    """A user's Euclidean gradient, converted if it is that of the matrix which `x` stands for."""
    return manifold._read_gradient(x, given) if isinstance(manifold, FixedRank) else given
