"""The user's cost and derivatives, on rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._gradient import filled, fresh_leaf
from .._start import label
from ..manifolds._inputs import as_tensor, in_field
from ..manifolds.base import Point
from ._space import Numbers, Space, to_host

NO_AUTOGRAD = (
    "cost does not depend on x through torch operations, so autograd finds no gradient; "
    'give grad=, or use method="nelder-mead"'
)


class Functions(NamedTuple):
    cost: Callable[[Point], Any]
    grad: Callable[[Point], Point] | None = None
    hessp: Callable[[Point, Point], Point] | None = None

    def value(self, x: Point) -> Tensor:
        value = self.cost(x)
        if not isinstance(value, Tensor):
            return as_tensor("cost(x)", value)
        if value.is_complex():
            raise TypeError(f"cost(x) must be real, got {value.dtype}")
        return value if value.dtype in (torch.float32, torch.float64) else value.float()


class Sample(NamedTuple):
    """A point of each problem, with its cost and, for the methods that use them, gradients."""

    x: Tensor
    cost: Numbers
    grad: Tensor
    egrad: Tensor

    def rounding(self, space: Space) -> Numbers:
        """What rounding the cost and the point does to the cost."""
        change: Numbers = rounding(self.cost, space.dot(self.egrad.abs(), self.x.abs()), space)
        return change

    def replace(self, space: Space, mask: Numbers, other: "Sample") -> "Sample":
        """This, with the problems in `mask` taken from `other`."""
        if mask.all():
            return other
        x, grad, egrad = (space.where(mask, other[i], self[i]) for i in (0, 2, 3))  # type: ignore[arg-type]
        return Sample(x, np.where(mask, other.cost, self.cost), grad, egrad)


def rounding(cost: Any, sensitivity: Any, space: Space) -> Any:
    """What rounding does to a cost, given Σ|x||egrad|, as arrays or as plain numbers."""
    return space.eps * (abs(cost) + sensitivity)


class Objective:
    """Each cost is multiplied by its `scale`, a power of two that keeps squares in range."""

    def __init__(self, functions: Functions, space: Space) -> None:
        self.functions, self.space = functions, space
        self.scale = np.ones(space.count)

    def normalize(self, first: Sample) -> Sample:
        """Choose the scale from the first sample, and return that sample under it."""
        space = self.space
        size = to_host(first.egrad.abs().amax(-1)) if space.width else self.scale
        most = 120 if space.dtype == torch.float32 else 1000
        usable = np.isfinite(size) & (size > 0)
        self.scale = np.ldexp(1.0, np.clip(-np.frexp(np.where(usable, size, 1))[1], -most, most))
        egrad = space.scale(self.scale, first.egrad)
        return Sample(first.x, first.cost * self.scale, space.gradient(first.x, egrad), egrad)

    def cost(self, x: Tensor) -> Numbers:
        x, penalty = self._in_range(x)
        return self._read(self.functions.value(self.space.point(x))) + penalty

    def _in_range(self, x: Tensor) -> tuple[Tensor, Numbers | float]:
        """The start in place of each point that is lost, and NaN to add to the cost there.

        A cost that factorises its argument would raise on NaN.
        """
        if not self.space.limited:
            return x, 0.0
        kept = x.isfinite().all(-1).numpy(force=True)
        return self.space.where(kept, x, self.space.start), np.where(kept, 0, np.nan)

    def sample(self, x: Tensor, wanted: Numbers | None = None) -> Sample:
        """Cost and gradient together; the Riemannian gradient perhaps only where it is `wanted`."""
        space = self.space
        x, penalty = self._in_range(x)
        if self.functions.grad is None:
            _, value, egrads = self.differentiate(x, keep_graph=False)
            cost, egrad = self._read(value), space.join(egrads)
        else:
            cost, egrad = self.cost(x), self.rows("grad(x)", self.functions.grad(space.point(x)))
        egrad = space.scale(self.scale, egrad)
        grad = (
            space.gradient(x, egrad)
            if wanted is None
            else space.among(wanted, "gradient", x, egrad)
        )
        return Sample(x, cost + penalty, grad, egrad)

    def sample_array(self, x: Numbers) -> tuple[float, Numbers]:
        """The cost and Euclidean gradient of a single problem, whose row is the array `x`."""
        space, row = self.space, torch.from_numpy(x[None])
        if self.functions.grad is not None or space.limited or not space.simple:
            sample = self.sample(row)
            return sample.cost.item(), sample.egrad.numpy(force=True)[0]
        point = torch.from_numpy(x.reshape(space.shapes[0])).requires_grad_()
        value, (egrad,) = self._differentiated([point], False, None)
        scale = self.scale.item()
        return value.item() * scale, egrad.numpy(force=True).reshape(-1) * scale

    def differentiate(
        self, x: Tensor, keep_graph: bool, weights: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Fresh leaves for `x`, with the unscaled cost and autograd's Euclidean gradient."""
        leaves = [fresh_leaf(part) for part in self.space.split(x)]
        return leaves, *self._differentiated(leaves, keep_graph, weights)

    def _differentiated(
        self, leaves: list[Tensor], keep_graph: bool, weights: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        with torch.enable_grad():
            value = self.functions.value(self.space.manifold._unflatten(iter(leaves)))
            if not value.requires_grad:
                # A cost may answer a point outside its domain with a bare inf or NaN.
                if value.isfinite().all():
                    raise ValueError(NO_AUTOGRAD)
                return value, [torch.zeros_like(leaf) for leaf in leaves]
            self._check_shape(value)
            seed = torch.ones_like(value) if weights is None else weights.to(value).expand_as(value)
        # What `torch.autograd.grad` calls, after checks that take as long as a small cost does.
        # The graph is retained, since the cost may close over tensors that have one of their own.
        grads = torch.autograd.graph._engine_run_backward(
            (value,), (seed,), True, keep_graph, tuple(leaves), True, accumulate_grad=False
        )
        if all(grad is None for grad in grads):
            raise ValueError(NO_AUTOGRAD)
        return value, filled(grads, leaves)

    def rows(self, name: str, vector: Point) -> Tensor:
        """What a function of the user returned, checked to be shaped like the point."""
        space, parts = self.space, []
        given = space.manifold._flatten(vector, name)
        for (path, leaf), part, shape in zip(
            space.manifold._leaves(), given, space.shapes, strict=True
        ):
            where = label(name, path)
            like = torch.empty(0, dtype=in_field(space.dtype, leaf._complex), device=space.device)
            parts.append(as_tensor(where, part, like))
            if parts[-1].shape != shape:
                raise ValueError(
                    f"{where} must have the point's shape {shape}, got {tuple(parts[-1].shape)}"
                )
        return space.join(parts)

    def _read(self, value: Tensor) -> Numbers:
        self._check_shape(value)
        return to_host(value).reshape(-1) * self.scale

    def _check_shape(self, value: Tensor) -> None:
        if value.shape != self.space.batch and (value.ndim or value.isfinite()):
            raise ValueError(
                f"cost(x) must keep its shape {self.space.batch}, got {tuple(value.shape)}"
            )
