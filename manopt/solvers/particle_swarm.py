"""Particle swarms, with the constriction coefficients of Clerc and Kennedy (2002)."""

import numpy as np
import torch
from torch import Tensor

from ..manifolds._inputs import integer
from ._direct import DirectSearch
from ._space import Numbers, seeded_from

_INERTIA, _PULL = 0.7298, 1.49618


class ParticleSwarm(DirectSearch):
    """Particles lie along the first axis. Each remembers the best point that it has seen."""

    default_iterations = 5000

    def configure(self, *, particles: int = 24) -> None:
        self.size = integer("particles", particles, 2)
        self.random = seeded_from(self.generator)
        self.x = self.own_best = self.now.x.expand(self.size, -1, -1)
        self.velocity = torch.zeros_like(self.x)
        self.own_cost = np.full((self.size, self.space.count), np.inf)
        # Drawn once, so that a problem's draws do not depend on when its neighbours restart.
        self.patterns = self.space.noise(self.random, 3, self.size)
        self.wide = np.ones(self.space.count, bool)

    def scatter(self, mask: Numbers) -> None:
        # The first swarm roams the whole manifold; later ones only test the neighbourhood.
        space, x = self.space, self.now.x.expand(self.size, -1, -1)
        for pattern in self.patterns:
            v = space.scale(np.where(self.wide, 1, 0.01), space.stride(x, pattern))
            x = space.retract(x, self._tamed(x, v))
        self.wide = self.wide & ~mask
        self.x, self.velocity = space.where(mask, x, self.x), space.only(~mask, self.velocity)
        self.own_best = space.where(mask, x, self.own_best)
        self.own_cost[:, mask] = np.inf
        self._evaluate(mask)
        self.note_spread(mask, self.own_cost)

    def advance(self, active: Numbers) -> None:
        space, x = self.space, self.x
        pull = _INERTIA * self.velocity
        for target in (self.own_best, self.now.x):
            shares = torch.rand(self.size, 1, space.width, generator=self.random, device="cpu").to(
                x
            )
            if not space.ambient:  # Scaling single entries can lengthen a vector many times here.
                shares = shares[..., :1].lerp(shares, 0.25)
            pull = pull + _PULL * shares * space.join(
                space.each(lambda m, *a: m._toward(*a), x, target)
            )
        v = self._tamed(x, space.only(active, space.tangent(x, pull)))
        y = space.retract(x, v)
        # A particle that the geometry cannot follow stays where it is.
        lost = ~y.isfinite().all(-1, keepdim=True)
        self.x = torch.where(lost, x, y)
        self.velocity = torch.where(lost, 0, space.transport(x, self.x, v))
        self._evaluate(active)

    def collapsed(self) -> Numbers:
        tight = np.median(self.distance(self.own_best), 0) <= self.tol
        done: Numbers = tight | (np.median(self.own_cost, 0) - self.now.cost <= self.resolution())
        return done

    def _tamed(self, x: Tensor, v: Tensor) -> Tensor:
        """`v`, shortened to a stride under a metric of its own, where long steps can overflow."""
        space = self.space
        if space.ambient:
            return v
        longest = space.norm(x, space.stride(x, self.patterns[0])) if space.plain else 1
        return space.scale(np.fmin(1, longest / space.norm(x, v)), v)

    def _evaluate(self, mask: Numbers) -> None:
        costs = np.stack([self.try_points(x, mask) for x in self.x])
        better = mask & (costs < self.own_cost)
        self.own_best = self.space.where(better, self.x, self.own_best)
        self.own_cost = np.where(better, costs, self.own_cost)
