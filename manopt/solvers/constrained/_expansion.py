"""The cost and the constraints of a small problem, to second order and on the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...manifolds._torch import batched
from ...manifolds.product import unflatten
from .._arrays import Array
from .._objective import Objective
from .._random import fixed_generator
from .._space import widened
from ..problem import Problem
from ..sample import Sample
from ._constraints import ROUNDINGS, Constraints, as_rows, backward, converted
from ._quadratic import times, top, transposed

# The random moves that show what rounding does as it leaves the manifold.
_DRAWS = 3
# A constraint is constant on the manifold if a long step changes it by fewer roundings than this.
_CONSTANT = 30


class Expansion(NamedTuple):
    """In the coordinates of an orthonormal `basis`. The first axis of an array counts problems."""

    basis: Tensor
    cost: Array
    gradient: Array
    values: Array
    jacobian: Array
    #: The Hessian is that of the Lagrangian with these multipliers.
    multipliers: Array
    hessian: Array
    #: What rounding the point may do to each constraint.
    rounding: Array

    @property
    def residual(self) -> Array:
        """The gradient of the Lagrangian."""
        total: Array = self.gradient + (self.multipliers[:, None] @ self.jacobian)[:, 0]
        return total

    def vectors(self, coordinates: Array) -> Tensor:
        """The stack of tangent vectors with these coordinates of shape (count, vectors, dim)."""
        table = converted(torch.from_numpy(coordinates), self.basis.device, self.basis.dtype)
        return torch.bmm(table, self.basis.transpose(0, 1)).transpose(0, 1)

    def scaled(self, scaling: Array) -> "Expansion":
        """For a basis whose vectors are so many times as long; `basis` stays as it is."""
        return self._replace(
            gradient=self.gradient * scaling,
            jacobian=self.jacobian * scaling[:, None],
            hessian=self.hessian * scaling[:, None] * scaling[..., None],
        )

    def without_constants(self, sizes: Array) -> "Expansion":
        """The tangent gradient of a constraint that the manifold implies is only rounding."""
        varies = times(abs(self.jacobian), sizes) > _CONSTANT * self.rounding
        return self._replace(jacobian=self.jacobian * varies[..., None])


class Trace:
    """One evaluation of the cost and the constraints, with autograd's graph."""

    def __init__(self, objective: Objective, constraints: Constraints, x: Tensor) -> None:
        self.functions, self.sizes = objective.functions, constraints.sizes
        self.space = space = objective.space
        # A function may raise on NaN, so the start stands in for a point that is lost.
        kept = x.isfinite().all(-1, keepdim=True) if space.limited else None
        self.x = x if kept is None else x.where(kept, space.start)
        self.leaves = leaves = [part.requires_grad_() for part in space.split(self.x.clone())]
        with torch.enable_grad():
            cost = self.functions.value(unflatten(space.manifold, leaves))
            parts = constraints.parts(lambda: unflatten(space.manifold, map(torch.clone, leaves)))
            # A cost may answer a point outside its domain with a bare inf or NaN.
            cost = cost if cost.shape == space.batch else cost.expand(space.batch)
        #: They become rows outside the graph, where that costs no backward pass anything.
        self.outputs = [cost, *parts]
        self.cost = as_rows(cost.detach().clone(), space, 1)
        self.values = constraints.joined([a.detach() for a in parts])
        if kept is not None:
            self.cost, self.values = (a.where(kept, torch.nan) for a in (self.cost, self.values))

    def sample(self, multipliers: Tensor, graph: bool = False) -> Sample:
        """The cost, with the gradient of the Lagrangian."""
        space = self.space
        self.functions.calls["grad"] += 1
        weights = space.ones, *multipliers.split_with_sizes(self.sizes, -1)
        pairs = zip(weights, self.outputs, strict=True)
        seeds = [converted(y, a.device, a.dtype).reshape(a.shape) for y, a in pairs]
        self._seeds = [seed.detach().requires_grad_() for seed in seeds] if graph else seeds
        self._egrads = backward(self.outputs, self._seeds, self.leaves, graph)
        egrad = space.join(self._egrads).to(space.wide, copy=True)
        return Sample(self.x, self.cost, space.gradient(self.x, egrad), egrad)

    def expand(
        self, problem: Problem, multipliers: Array, sizes: Tensor
    ) -> tuple[Sample, Expansion, Array, Array]:
        """Also the `sizes` of the variables by coordinate, and where the expansion is sound.

        The Lagrangian's gradient is linear in the multipliers. So one backward pass through it
        gives a column of the Hessian and one of the Jacobian together.
        """
        space, x = self.space, self.x
        here, basis = self.sample(problem.column(multipliers), graph=True), problem.basis(x)
        n, curved = len(basis), not problem.variables.all_flat
        moves = torch.cat([basis, x * space.noise(fixed_generator(), _DRAWS)]) if curved else basis
        images, slopes = self._products(moves)
        images = space.hessian(x, here.egrad, images[:n], basis)
        hessian = space.products(x, basis, torch.cat([images, here.grad[None]]))
        tables = self.values, hessian.flatten(1), slopes.permute(1, 2, 0).flatten(1)
        values, hessian_, slopes_, lengths = problem.measure(here, *tables, sizes.expand_as(x))
        square = hessian_.reshape(space.count, n, n + 1)
        rows = slopes_.reshape(space.count, -1, len(moves))
        lengths = lengths[:, problem.second_order.basis.members]
        changes = abs(rows[:, 1:])
        rounding = changes[..., n:].max(-1) if curved else times(changes, lengths)
        expansion = Expansion(
            *(basis, problem.read(here).cost, rows[:, 0, :n], values, rows[:, 1:, :n]),
            *(multipliers, square[..., :n], ROUNDINGS * space.eps * rounding),
        )
        sizes_ = np.where(lengths > 0, lengths, 1)
        # Autograd silently leaves out what it cannot differentiate twice.
        gap = (expansion.residual - square[..., n]) * sizes_
        terms = abs(rows[:, 0]) + times(transposed(changes), abs(multipliers))
        terms[:, :n] = (terms[:, :n] + times(abs(expansion.hessian), sizes_)) * sizes_
        sound = (top(gap) <= space.eps**0.5 * top(terms)) & np.isfinite(top(hessian_) + top(values))
        return here, expansion.without_constants(sizes_) if curved else expansion, lengths, sound

    def _products(self, moves: Tensor) -> tuple[Tensor, Tensor]:
        """Along each of a stack, the changes of the Euclidean gradient and of the output."""
        space, inputs = self.space, [*self.leaves, *self._seeds]
        self.functions.calls["hessp"] += len(moves)
        stacks = space.split(converted(moves, space.device, space.dtype))

        def product(*parts: Tensor) -> list[Tensor]:
            return backward(self._egrads, parts, inputs)

        try:
            images = batched(product, *stacks)
        except (RuntimeError, TypeError, ValueError):  # Any true fault shows in the loop.
            images = [*map(torch.stack, zip(*map(product, *stacks), strict=True))]
        pairs = zip(images[len(stacks) :], [1, *self.sizes], strict=True)
        slopes = torch.cat([as_rows(a, space, n, len(moves)) for a, n in pairs], -1)
        return widened(space.join(images[: len(stacks)])), slopes
