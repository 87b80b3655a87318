"""Limited-memory BFGS, in the compact form of Byrd, Nocedal and Schnabel (1994).

With steps S, gradient changes Y, R = triu(SᵀY) and D = diag(SᵀY), the inverse Hessian gives
Hg = γg + Sp − γYq, where q = R⁻¹Sᵀg and p = R⁻ᵀ((D + γYᵀY)q − γYᵀg).
"""

import numpy as np
import torch
from torch import Tensor

from ..manifolds._inputs import integer
from ._line_search import line_search
from ._space import Numbers, to_host
from ._stopping import GradientMethod


class LBFGS(GradientMethod):
    def configure(self, *, memory: int | None = None) -> None:
        space = self.space
        if memory is None:  # Under a metric of its own, every pair is transported at every step.
            memory = 20 if space.ambient or space.width <= 10_000 else 4
        self.memory = m = max(1, min(integer("memory", memory, 1), space.width))
        # A ring of steps, then one of gradient changes. A pair whose row and column of R⁻¹ are
        # zero takes no part, which is how one is dropped.
        self.pairs = self.now.x.new_zeros(space.count, 2 * m, space.width)
        self.inverse, self.middle = np.zeros((2, space.count, m, m))
        self.products = np.zeros((space.count, m))
        self.gamma, self.slot = self.first_length(), 0

    def restart(self, mask: Numbers) -> None:
        self.inverse[mask] = 0
        self.gamma = np.where(mask, self.first_length(), self.gamma)

    def advance(self, active: Numbers) -> Numbers:
        space, now = self.space, self.now
        d = self._direction()
        slope = space.inner(now.x, now.grad, d)
        uphill = active & ~(slope < 0)
        if uphill.any():
            self.restart(uphill)
            d = space.where(uphill, space.scale(-self.gamma, now.grad), d)
            slope = space.inner(now.x, now.grad, d)
        new, t = line_search(
            self.objective, now, d, slope, np.ones(space.count), active, self.noise, 0.9
        )
        # With the ambient metric nothing is transported: H stays positive definite in the
        # surrounding space, so its projected direction still descends.
        if not space.ambient:
            self.pairs = space.transport(now.x, new.x, self.pairs.transpose(0, 1)).transpose(0, 1)
        s = new.x - now.x if space.ambient else space.transport(now.x, new.x, space.scale(t, d))
        self.now = new
        self._remember(s, new.grad - space.carry(now.x, new.x, now.grad))
        return np.where(t == 0, active, False)

    def _against_pairs(self, v: Tensor) -> tuple[Numbers, Numbers]:
        """Sᵀv and Yᵀv."""
        if self.space.ambient and self.space.small:
            both = self.space.dot(self.pairs, v)
        elif self.space.ambient:
            both = to_host(torch.bmm(v.unsqueeze(1), self.pairs.mT))[:, 0]
        else:
            both = self.space.inner(self.now.x, v, self.pairs.transpose(0, 1)).T
        return both[:, : self.memory], both[:, self.memory :]

    def _direction(self) -> Tensor:
        space, now, gamma = self.space, self.now, self.gamma[:, None]
        sg, yg = self._against_pairs(now.grad)
        q = _times(self.inverse, sg)
        p = _times(
            self.inverse.swapaxes(1, 2), self.products * q + gamma * (_times(self.middle, q) - yg)
        )
        weights = space.column(np.concatenate([-p, gamma * q], 1)).mT
        d = torch.bmm(weights, self.pairs)[:, 0] - space.scale(self.gamma, now.grad)
        return space.tangent(now.x, d)

    def _remember(self, s: Tensor, y: Tensor) -> None:
        m, j = self.memory, self.slot
        self.slot = (j + 1) % m
        self.pairs[:, j], self.pairs[:, m + j] = s, y
        sy, yy = self._against_pairs(y)
        product, square = sy[:, j], yy[:, j]
        # A pair whose curvature is not clearly positive would make H indefinite.
        good = product > self.space.eps * np.sqrt(square * self.space.inner(self.now.x, s, s))
        reciprocal = np.where(good, 1 / product, 0)
        self.inverse[:, j, :] = self.inverse[:, :, j] = 0
        self.inverse[:, :, j] = -_times(self.inverse, sy) * reciprocal[:, None]
        self.inverse[:, j, j], self.products[:, j] = reciprocal, product
        self.middle[:, j, :] = self.middle[:, :, j] = yy
        self.gamma = np.where(good, product / square, self.gamma)


def _times(matrices: Numbers, vectors: Numbers) -> Numbers:
    return (matrices @ vectors[..., None])[..., 0]
