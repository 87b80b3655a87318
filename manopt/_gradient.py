"""Gradient functions from costs."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ._graphs import LOST, Notes, differentiable_gradients, uses_others
from .manifolds import FixedRank, Manifold
from .manifolds._inputs import as_tensor, flag, holds_complex
from .manifolds._torch import transforms_active
from .manifolds.base import Point
from .manifolds.product import map_parts

_thread = threading.local()
# For a gradient whose graph was not kept: its function, and which parts of the point required grad.
_MAKERS: "Notes[tuple[weakref.ref[Gradient], list[bool]]]" = Notes()
# Only the latest gradient keeps its function alive, since a cost may hold much data.
_LATEST: "Notes[Gradient]" = Notes()


def gradient(
    cost: Callable[[Point], Tensor], *, differentiable: bool = False
) -> Callable[[Point], Point]:
    """The function that gives the Euclidean gradient of `cost`, by autograd.

    A cost with several values is a batch of independent problems, and is summed. A factor of a
    `Product` that the cost does not use gets a zero gradient.

    With `differentiable`, and always within a differentiable `many_steps`, the gradient keeps its
    graph, which leads to the point and to the tensors that `cost` uses.
    """
    if not callable(cost):
        raise TypeError(f"cost must be callable, got {type(cost).__name__}")
    return Gradient(cost, flag("differentiable", differentiable))


class Gradient:
    """A class and not a closure, so that it pickles whenever the cost does."""

    differentiable = False  # Older pickles do not say.
    #: False if the results go straight into ordinary steps.
    noted = True

    def __init__(self, cost: Callable[[Point], Tensor], differentiable: bool = False) -> None:
        self.__wrapped__, self.differentiable = cost, differentiable

    def __call__(self, x: Point) -> Point:
        if torch.compiler.is_compiling() or transforms_active():
            return torch.func.grad(self._total)(x)
        wanted = self.differentiable or getattr(_thread, "keeps_graphs", False)
        recording = torch.is_grad_enabled()
        parts: list[Tensor] = []
        leaves: list[Tensor] = []

        def track(part: Any) -> Tensor:
            parts.append(a := as_tensor("x", part, complex=holds_complex(part)))
            # A copy, so that the derivative is partial where `cost` also holds the point as data.
            copied = wanted or unpack_dual(a).tangent is not None  # Forward mode needs no graph.
            leaves.append(a.clone().requires_grad_() if copied else fresh_leaf(a))
            return leaves[-1]

        with torch.enable_grad():
            total = self._total(map_parts(track, x))
        grads: list[Tensor | None] = [None]
        if total.requires_grad and wanted and recording:
            grads = list(differentiable_gradients(total, leaves))
        elif total.requires_grad:
            grads = list(torch.autograd.grad(total, leaves, allow_unused=True))
        if all(grad is None for grad in grads):
            raise ValueError(
                "cost does not depend on x through torch operations, so autograd finds no "
                "gradient; look for .detach(), .item(), NumPy or torch.inference_mode"
            )
        results = filled(grads, leaves)
        if wanted:
            for g in results:
                LOST.kept(g)
        elif recording and self.noted:
            self._note(
                parts, results, any(a.requires_grad for a in parts) or uses_others(total, leaves)
            )
        whole = iter(results)
        return map_parts(lambda _: next(whole), x)

    def _note(self, parts: list[Tensor], results: list[Tensor], has_graph: bool) -> None:
        """So that a differentiable step does not take these results for constants."""
        maker = weakref.ref(self), [a.requires_grad for a in parts]
        _LATEST.clear()
        for a, g in zip(parts, results, strict=True):
            _MAKERS[g], _LATEST[g] = maker, self
            if has_graph and a.layout == g.layout == torch.strided:
                LOST.add(a, g)

    def _total(self, x: Point) -> Tensor:
        value = self.__wrapped__(x)
        if not isinstance(value, Tensor) or not value.is_floating_point():
            got = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"cost must return a real floating-point tensor, got {got}")
        return value.sum() if value.ndim else value


@contextlib.contextmanager
def keeping_graphs() -> Iterator[None]:
    """Within this, every `Gradient` that this thread calls is differentiable."""
    if torch.compiler.is_compiling():  # Where it always is.
        yield
        return
    before, _thread.keeps_graphs = getattr(_thread, "keeps_graphs", False), True
    try:
        yield
    finally:
        _thread.keeps_graphs = before


def maker_of(g: Tensor) -> tuple[Gradient | None, list[bool]] | None:
    """The function that gave `g` no graph, if it still exists; and which parts required grad."""
    maker = _MAKERS.get(g)
    return maker and (maker[0](), maker[1])


def unnoted(function: Callable[[Point], Point]) -> Callable[[Point], Point]:
    """`function`, for a loop that differentiates none of its results."""
    if type(function) is Gradient:
        function = Gradient(function.__wrapped__, function.differentiable)
        function.noted = False
    return function


def filled(grads: Any, leaves: list[Tensor]) -> list[Tensor]:
    """Autograd's gradients, with zeros for the leaves that it found unused."""
    return [torch.zeros_like(a) if g is None else g for g, a in zip(grads, leaves, strict=True)]


def fresh_leaf(x: Tensor) -> Tensor:
    """`x` as a new leaf that requires grad."""
    return (x.clone() if x.is_inference() else x).detach().requires_grad_()


def as_point_gradient(manifold: Manifold, x: Tensor, given: Any) -> Any:
    """A user's Euclidean gradient, converted if it is that of the matrix which `x` stands for."""
    return manifold._read_gradient(x, given) if isinstance(manifold, FixedRank) else given
