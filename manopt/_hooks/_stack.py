"""The geometry of another optimizer's step, on weights of one constraint, shape and dtype."""

from typing import Any

import torch
from torch import Tensor

from .._constraint import Constraint
from .._shards import cuts, everywhere, is_sharded, local, part_of, placed_like, whole
from ..manifolds._inputs import working_dtype
from ..manifolds._linalg.products import all_finite
from ..manifolds._torch import copy_each


class Stack:
    """Weights along a new first axis. A sharded one is alone, and is gathered if a point is cut."""

    def __init__(self, weights: list[Any], names: list[str], constraint: Constraint) -> None:
        self.weights, self.names, self.constraint = weights, names, constraint
        self.gathered = cuts(weights[0], constraint.axes)
        self.meshes = [weights[0].device_mesh] if is_sharded(weights[0]) else []

    def tangent_gradients(self, decay: float) -> list[Tensor]:
        """New gradients that are tangent, and hold `decay` times the weights where that counts.

        An adaptive rule scales each entry by its own factor. That would turn a part of the gradient
        which points off the manifold into a move along it, and so shift the optimum.
        """
        given = [placed_like(weight.grad, weight) for weight in self.weights]
        x, g = self._read(self.weights), self._read(given)
        constraint, manifold = self.constraint, self.constraint.manifold
        for run, own in constraint.runs() if decay else ():
            if own is None or not manifold.constant_norm:
                constraint.part(g, run).add_(constraint.part(x, run), alpha=decay)

        def tangent(own: Constraint, a: Tensor, b: Tensor) -> Tensor:
            return own.restore(manifold.to_tangent(own.to_points(a), own.arrange(b)), b.shape)

        new = [torch.empty_like(weight, dtype=given[0].dtype) for weight in self.weights]
        self._write(new, constraint.rewrite(tangent, x, g))
        return new

    def project(self) -> None:
        def nearest(own: Constraint, a: Tensor) -> Tensor:
            return own.to_weight(own.manifold.project(own.to_points(a)), a.shape)

        self._write(self.weights, self.constraint.rewrite(nearest, self._read(self.weights)))

    def first_not_finite(self, tensors: list[Tensor]) -> str | None:
        """The name of a weight whose tensor holds NaN or inf. Every process must ask."""
        flags = torch.tensor([bool(all_finite(local(a))) for a in tensors], device="cpu")
        finite = everywhere(flags, self.meshes).tolist()
        return None if all(finite) else self.names[finite.index(False)]

    def _read(self, tensors: list[Tensor]) -> Tensor:
        stack = torch.stack([*map(whole if self.gathered else local, tensors)])
        return stack.to(working_dtype(stack.dtype))

    def _write(self, tensors: list[Tensor], stack: Tensor) -> None:
        values = [part_of(stack[0], tensors[0])] if self.gathered else stack.unbind()
        copy_each([*map(local, tensors)], values)
