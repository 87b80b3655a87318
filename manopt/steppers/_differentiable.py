"""What a step does otherwise when autograd records it."""

import math
from typing import Any

import torch
from torch import Tensor

from .._gradient import Gradient, keeping_graphs, maker_of
from .._graphs import LOST, requiring_create_graph
from ..manifolds._host import has_values, is_capturing, is_traced
from ..manifolds._inputs import number, tolerance
from ..manifolds._linalg.products import all_finite
from ..manifolds._motion import Scalar
from ..manifolds.base import Point
from ..manifolds.product import flatten, unflatten
from ._commit import Verdict, commit
from ._point import Iterate, PointStep
from ._problem import Problem
from ._state import read_gradient

_CURE = (
    "Make it with manopt.gradient(cost, differentiable=True); or, if it is meant as a constant "
    "or has no part in grad, compute it under torch.no_grad()."
)


def take(
    whole: PointStep, lr: Scalar, old: Iterate, grads: list[Any], good: Verdict = True
) -> Iterate:
    """`PointStep.take`, with the graph.

    A bad step cannot be masked, since the NaN in it would reach every gradient as 0·NaN. So this
    waits for the verdict; and where none can be read, the point of a bad step is NaN.
    """
    require_placed(good)
    new, good = whole.propose(lr, old, grads, good, differentiable=True)
    known = _read(good)
    if known:
        for x in new.xs if has_values(new.xs[0]) else []:
            LOST.stepped_to(x)
        return new
    if known is False:
        if isinstance(lr, Tensor) and _read(~lr.isfinite() | (lr < 0)):
            number("lr", lr.item())
        return whole.refuse(old, grads)
    if whole.rule.nonfinite == "skip":
        raise ValueError(
            "a differentiable step with nonfinite='skip' must read whether it is finite, which it "
            "cannot under vmap, torch.compile or a CUDA graph; use nonfinite='raise' there"
        )
    assert good is not True
    state = commit(good, new.state, old.state) | {"pending": old.state["pending"] + ~good}
    return Iterate([x * torch.where(good, 1, math.nan) for x in new.xs], state)


def require_placed(placed: Verdict) -> None:
    if _read(placed) is False:
        raise ValueError("x is far from its manifold. Use M.project(x) to move it there.")


def _read(good: Verdict) -> bool | None:
    if good is True:
        return True
    if is_traced(good) or good.is_meta or is_capturing(good):
        return None
    try:
        return bool(good)
    except RuntimeError:  # Of the transforms of `torch.func`, only `vmap` refuses.
        if has_values(good):
            raise
        return None


def with_graph(whole: PointStep, xs: list[Tensor], grad: Point) -> Point:
    """`grad`; or if it is from a `manopt.gradient` that kept no graph, the same with its graph."""
    if grad is None or not (torch.is_grad_enabled() and has_values(xs[0])):
        return grad
    parts = flatten(whole.manifold, grad, "grad")
    again: dict[Gradient, list[Tensor]] = {}
    for i, (x, g) in enumerate(zip(xs, parts, strict=True)):
        lost = g is not None and LOST.may_be_in(x, g)
        if not isinstance(g, Tensor) or g.requires_grad or (maker := maker_of(g)) is None:
            if lost:
                raise ValueError(
                    "manopt.gradient(cost) kept no graph at this x, so its part in grad would be "
                    f"a constant, and the derivatives through this step would lack a term. {_CURE}"
                )
            if g is not None and not getattr(g, "requires_grad", False):
                LOST.require_create_graph(x)
            continue
        function, tracked = maker
        if function and function not in again and len(tracked) == len(xs):
            point = [a if t else a.detach() for a, t in zip(xs, tracked, strict=True)]
            with keeping_graphs():
                found = function(unflatten(whole.manifold, point))
            again[function] = flatten(whole.manifold, found, "grad")
        if function not in again or not _agree(again[function][i].detach(), g):
            raise ValueError(
                "grad is from manopt.gradient(cost), which kept no graph, and cannot be had by "
                f"calling that again at x. {_CURE}"
            )
        parts[i] = again[function][i]
    return unflatten(whole.manifold, parts)


def _agree(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not b.numel() or not all_finite(b):
        return a.shape == b.shape  # The step itself refuses one that is not finite.
    return bool((a - b).abs().max() <= tolerance(b.dtype) * b.abs().max())


class DifferentiableProblem(Problem):
    """Calls the user's functions so that their results keep their graphs."""

    differentiable = True

    def gradients(self, xs: list[Tensor]) -> list[Any]:
        if not torch.is_grad_enabled():
            with keeping_graphs():  # For forward mode.
                grad = self.call([x.clone() for x in xs])
        else:
            copies = [x.clone() for x in xs]
            watched = copies if has_values(xs[0]) else []
            with keeping_graphs(), requiring_create_graph(watched):
                grad = self.grad_function(unflatten(self.whole.manifold, copies))
        grads = read_gradient(self.whole, xs, grad, "grad_function(x)", keep_graph=True)
        for x, g in zip(xs, flatten(self.whole.manifold, grad, "grad"), strict=True):
            if x.requires_grad and not (g is None or isinstance(g, Tensor)):
                raise TypeError(
                    "grad_function(x) must be computed in torch for a differentiable run, "
                    f"got {type(g).__name__}"
                )
        return [g if g is None else g.clone() for g in grads]  # The function may reuse its tensor.

    def take(self, lr: Scalar, old: Iterate, grads: list[Any], good: Verdict) -> Iterate:
        return take(self.whole, lr, old, grads, good)
