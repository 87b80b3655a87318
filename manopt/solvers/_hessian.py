"""Products with the Riemannian Hessian."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._gradient import filled, fresh_leaf
from ._objective import Objective, Sample
from ._space import Numbers, Space, fixed_generator

Operator: TypeAlias = Callable[[Tensor], Tensor]


class Hessian:
    """By `hessp`, else by autograd, else by finite differences of the gradient."""

    def __init__(self, objective: Objective, first: Sample) -> None:
        self.objective, self.space = objective, objective.space
        space, functions = self.space, objective.functions
        self._pattern = space.noise(fixed_generator())
        v = space.stride(first.x, self._pattern)
        #: The relative step of finite differences, and the relative error that they seem to have.
        self._step = self.error = np.zeros(space.count)
        #: Whether autograd gives a right derivative of the gradient.
        self.twice_differentiable = self._autograd_agrees(first, v, self._choose_step(first, v))
        self.exact = functions.hessp is not None or self.twice_differentiable
        # Under a metric of its own, a transport need not be parallel even to first order.
        self._by_formula = self.exact or not space.ambient
        try:
            space.each("riemannian_hessian", first.x, v, v, v)
        except (NotImplementedError, RuntimeError):
            self.exact = self._by_formula = False

    def at(self, now: Sample) -> Operator:
        """The Hessian at `now`, as a function of tangent vectors."""
        space = self.space
        if not self._by_formula:
            return self._differences(
                now, lambda y: space.transport(y, now.x, self.objective.sample(y).grad)
            )
        euclidean = self._euclidean(now)
        return lambda v: space.join(
            space.each("riemannian_hessian", now.x, now.egrad, euclidean(v), v)
        )

    def _euclidean(self, now: Sample) -> Operator:
        objective, space = self.objective, self.space
        if not self.exact:
            return self._differences(now, lambda y: objective.sample(y).egrad)
        if (hessp := objective.functions.hessp) is None:
            return self._by_autograd(now)
        return lambda v: space.scale(
            objective.scale,
            objective.rows("hessp(x, v)", hessp(space.point(now.x), space.point(v))),
        )

    def _by_autograd(self, now: Sample) -> Operator:
        # One graph of the gradient serves every product at this point.
        if (grad := self.objective.functions.grad) is None:
            leaves, _, egrads = self.objective.differentiate(now.x, keep_graph=True)
        else:
            leaves = [fresh_leaf(part) for part in self.space.split(now.x)]
            with torch.enable_grad():
                egrad = grad(self.space.manifold._unflatten(iter(leaves)))
                egrads = self.space.split(self.objective.rows("grad(x)", egrad))
        curved = [i for i, egrad in enumerate(egrads) if egrad.requires_grad]
        if not curved:  # The cost is linear.
            return torch.zeros_like

        def product(v: Tensor) -> Tensor:
            parts = self.space.split(v)
            outputs, weights = [egrads[i] for i in curved], [parts[i] for i in curved]
            grads = torch.autograd.grad(
                outputs, leaves, weights, retain_graph=True, allow_unused=True
            )
            return self.space.scale(self.objective.scale, self.space.join(filled(grads, leaves)))

        return product

    def _differences(self, now: Sample, field: Operator) -> Operator:
        """The derivative of `field`, by central differences."""
        space = self.space
        reach = self._step * space.norm(now.x, space.stride(now.x, self._pattern))

        def product(v: Tensor) -> Tensor:
            length = space.norm(now.x, v)
            moving = length > 0
            h = np.where(moving, reach / length, 1)
            step = space.only(moving, space.scale(h, v))
            return space.scale(
                0.5 / h, field(space.retract(now.x, step)) - field(space.retract(now.x, -step))
            )

        return product

    def _choose_step(self, first: Sample, v: Tensor) -> Tensor:
        """Shorten the step until two differences agree; returns the Euclidean one along `v`.

        The usual step is too long where the cost has features much smaller than the point.
        """
        space = self.space

        def difference(step: float) -> Tensor:
            self._step = np.full(space.count, step)
            return self._differences(first, lambda y: self.objective.sample(y).egrad)(v)

        step = space.eps ** (1 / 3)
        best = longer = difference(step)
        chosen, error = self._step, np.full(space.count, np.inf)
        noise = space.eps ** (2 / 3) * _length(space, first.egrad)
        while step > 500 * space.eps and (pending := ~(error <= 3 * space.eps ** (1 / 3))).any():
            shorter = difference(step / 4)
            gap = (_length(space, longer - shorter) - 100 * noise).clip(0)
            gap = np.where(gap == 0, 0, gap / _length(space, shorter))
            better = pending & (gap < error)
            best, chosen = space.where(better, longer, best), np.where(better, step, chosen)
            longer, step, error = shorter, step / 4, np.where(better, gap, error)
        self._step, self.error = chosen, error
        return best

    def _autograd_agrees(self, first: Sample, v: Tensor, measured: Tensor) -> bool:
        # Checked, since autograd silently leaves out the part of a `once_differentiable` function.
        space = self.space
        try:
            claimed = self._by_autograd(first)(v)
        except (NotImplementedError, RuntimeError, TypeError):
            return False
        size, noise = _length(space, measured), space.eps ** (2 / 3) * _length(space, first.egrad)
        allowed = (0.02 + 3 * self.error) * size + 100 * noise
        known = np.isfinite(allowed)
        wrong = known & ~(_length(space, claimed - measured) <= allowed)
        # A kink within reach of the probe may mislead it for a few problems, but not for most.
        return bool(2 * wrong.sum() <= known.sum())


def _length(space: Space, v: Tensor) -> Numbers:
    return np.sqrt(space.dot(v, v))
