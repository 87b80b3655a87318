"""Particle swarms, with the constriction coefficients of Clerc and Kennedy (2002)."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from ...manifolds._inputs import integer
from .._objective import Sample
from ..problem import Problem
from ..solver import Solver
from ..stopping import State, Stopping
from ._search import coincide, level
from .quadratic_test import QuadraticTest

_INERTIA, _PULL = 0.7298, 1.49618


@dataclass
class _State(State):
    """Particles lie along the first axis. Each remembers the best point that it has seen."""

    x: Tensor
    velocity: Tensor
    own_best: Tensor
    own_cost: Tensor
    random: torch.Generator
    #: A long tangent vector at the center of the swarm, in each problem's metric.
    speed_limit: Tensor
    #: Whether the particles have been evaluated.
    flying: bool = False


@dataclass(frozen=True)
class ParticleSwarm(Solver):
    """The first swarm roams the whole manifold; later ones only test the neighbourhood."""

    uses_gradient: ClassVar[bool] = False
    max_iterations: ClassVar[int] = 5000

    particles: int = 24
    stopping: Stopping = field(default=QuadraticTest(), kw_only=True)

    def __post_init__(self) -> None:
        integer("particles", self.particles, 2)

    def start(self, problem: Problem, here: Sample) -> _State:
        random, x = problem.generator(), here.x.expand(self.particles, -1, -1)
        spread = torch.where(problem.iterations == 0, 1, 0.01)
        limit = problem.norm(here.x, problem.random_tangent(here.x, random))
        for _ in range(3):
            x = _fly(problem, x, spread * problem.random_tangent(x, random), limit)[0]
        unknown = problem.column(torch.inf).expand(self.particles, -1, -1)
        return _State(here, x, torch.zeros_like(x, dtype=limit.dtype), x, unknown, random, limit)

    def step(self, problem: Problem, state: _State, active: Tensor) -> _State:
        if not state.flying:
            _evaluate(problem, state, active)
        x, pull = state.x, _INERTIA * state.velocity
        for target in (state.own_best, state.here.x):
            shape = (self.particles, 1, x.shape[-1])
            shares = torch.rand(shape, generator=state.random, device="cpu").to(pull)
            if not problem.ambient_metric:  # Scaling single entries can lengthen a vector greatly.
                shares = shares[..., :1].lerp(shares, 0.25)
            pull = pull + _PULL * shares * problem.toward(x, target)
        v = problem.to_tangent(x, pull).where(active, 0)
        state.x, state.velocity = _fly(problem, x, v, state.speed_limit)
        _evaluate(problem, state, active)
        here = state.here
        gaps = problem.toward(here.x, state.own_best).abs().median(0).values
        tight = coincide(problem, here.x, here.x + gaps)
        tight |= problem.extent(here.x, problem.to_tangent(here.x, gaps)) <= 4 * problem.eps
        state.exhausted = tight | level(problem, here, state.own_cost.median(0).values)
        return state


def _fly(problem: Problem, x: Tensor, v: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    """The new places and velocities. A particle that the geometry cannot follow stays put."""
    if not problem.ambient_metric:  # Here a long step can overflow.
        v = v * (limit / problem.norm(x, v)).nan_to_num(1).clamp_max(1)
    y = problem.retract(x, v)
    kept = y.isfinite().all(-1, keepdim=True)
    y = y.where(kept, x)
    return y, problem.transport(x, y, v).where(kept, 0)


def _evaluate(problem: Problem, state: _State, mask: Tensor) -> None:
    here = state.here
    costs = torch.stack([problem.cost(x) for x in state.x.where(mask, here.x)])
    better = mask & costs.isfinite() & (costs < state.own_cost)
    state.own_best = state.x.where(better, state.own_best)
    state.own_cost, state.flying = costs.where(better, state.own_cost), True
    cost, which = state.own_cost.min(0, keepdim=True)
    best = Sample.without_gradient(state.own_best.take_along_dim(which, 0)[0], cost[0])
    state.here = best.where(mask & (best.cost < here.cost), here)
