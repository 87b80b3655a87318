"""Nelder–Mead in a tangent space, with the coefficients of Gao and Han (2012)."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from .._objective import Sample
from ..problem import Problem
from ..solver import Solver
from ..stopping import State, Stopping
from ._search import coincide, level, try_points
from .quadratic_test import MOST_ENTRIES, QuadraticTest

# In the chart's coordinates, a length of 1 is a long way.
_FIRST_SIZE, _CHART_RADIUS = 0.25, 1.0


@dataclass
class _State(State):
    """The coordinates u stand for the point retract(center, u · basis)."""

    center: Tensor
    #: (problems, dim, entries)
    basis: Tensor
    #: The coordinates and the costs of the vertices, which lie along the first axis, best first.
    simplex: Tensor
    costs: Tensor
    #: The problems that need a new chart and simplex, if any do.
    astray: Tensor | None


@dataclass(frozen=True)
class NelderMead(Solver):
    """A simplex that reflects, expands and contracts."""

    uses_gradient: ClassVar[bool] = False
    max_iterations: ClassVar[int] = 50_000

    stopping: Stopping = field(default=QuadraticTest(), kw_only=True)

    def start(self, problem: Problem, here: Sample) -> _State:
        (count, width), n = here.x.shape, problem.dim
        if width > MOST_ENTRIES:
            raise ValueError(
                f'method="nelder-mead" takes points of up to {MOST_ENTRIES} entries, '
                f"got {width}; use a method with gradients"
            )
        shapes = ((count, n, width), (n + 1, count, n), (n + 1, count, 1))
        basis, simplex, costs = map(here.cost.new_zeros, shapes)
        return _State(here, here.x, basis, simplex, costs, problem.column(True))

    def step(self, problem: Problem, state: _State, active: Tensor) -> _State:
        if state.astray is not None:
            _scatter(problem, state, state.astray)
        n, costs = max(problem.dim, 2), state.costs
        centroid = state.simplex[:-1].mean(0)
        away = centroid - state.simplex[-1]
        cost = reflected = _try(problem, state, centroid + away, active)
        vertex, expand, contract = centroid + away, reflected < costs[0], ~(reflected < costs[-2])
        again, shrink = active & (expand | contract), problem.column(False)
        # Far from its center a retraction flattens out, so the chart moves on.
        astray = active & (state.simplex[0].norm(dim=-1, keepdim=True) > _CHART_RADIUS)
        tries_again, strayed = torch.stack([again.any(), astray.any()]).tolist()
        if tries_again:
            inside = torch.where(reflected < costs[-1], 1, -1) * (0.75 - 0.5 / n)
            other = centroid + torch.where(expand, 1 + 2 / n, inside) * away
            second = _try(problem, state, other, again)
            better = again & (second < reflected.minimum(costs[-1]))
            vertex, cost = other.where(better, vertex), second.where(better, cost)
            shrink = again & contract & ~better
        moved = active & ~shrink
        state.simplex[-1], costs[-1] = (
            vertex.where(moved, state.simplex[-1]),
            cost.where(moved, costs[-1]),
        )
        if tries_again and shrink.any():
            shrunk = state.simplex[0].lerp(state.simplex, 1 - 1 / n)
            state.simplex = shrunk.where(shrink, state.simplex)
            _evaluate_rest(problem, state, shrink)
        _sort(state)
        state.astray, state.exhausted = astray if strayed else None, _collapsed(problem, state)
        return state


def _scatter(problem: Problem, state: _State, mask: Tensor) -> None:
    x, n = state.here.x, problem.dim
    basis = problem.basis(x)
    basis = (basis / problem.extent(x, basis)).transpose(0, 1)
    corners = torch.nn.functional.pad(torch.eye(n).to(basis), (0, 0, 1, 0)).unsqueeze(1)
    state.center, state.basis = (
        x.where(mask, state.center),
        basis.where(mask[..., None], state.basis),
    )
    state.simplex = (_FIRST_SIZE * corners).where(mask, state.simplex)
    state.costs[0] = state.here.cost.where(mask, state.costs[0])
    _evaluate_rest(problem, state, mask)
    _sort(state)


def _try(problem: Problem, state: _State, u: Tensor, mask: Tensor) -> Tensor:
    x = problem.retract(state.center, (u.unsqueeze(1) @ state.basis)[:, 0].where(mask, 0))
    state.here, cost = try_points(problem, state.here, x, mask)
    return cost


def _evaluate_rest(problem: Problem, state: _State, mask: Tensor) -> None:
    for vertex, cost in zip(state.simplex[1:], state.costs[1:], strict=True):
        cost.copy_(_try(problem, state, vertex, mask).where(mask, cost))


def _sort(state: _State) -> None:
    state.costs, order = state.costs.sort(dim=0, stable=True)
    state.simplex = state.simplex.take_along_dim(order, 0)


def _collapsed(problem: Problem, state: _State) -> Tensor:
    sizes, x = (state.simplex - state.simplex[0]).abs().amax(0), state.here.x
    spread = (sizes.unsqueeze(1) @ state.basis.abs())[:, 0]
    tight = coincide(problem, x, x + spread) | (sizes.amax(-1, keepdim=True) <= 4 * problem.eps)
    return tight | level(problem, state.here, state.costs[-1])
