"""Limited-memory BFGS."""

from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from ..manifolds._inputs import integer
from ._line_search import line_search, quick_search
from ._objective import Sample, rounding
from ._pairs import Products
from ._space import Numbers, to_host
from ._stopping import GradientMethod

_FLATNESS = 0.9


class LBFGS(GradientMethod):
    def configure(self, *, memory: int | None = None) -> None:
        space = self.space
        if memory is None:  # Under a metric of its own, every pair is transported at every step.
            memory = 20 if space.ambient or space.width <= 10_000 else 4
        self.memory = m = max(1, min(integer("memory", memory, 1), space.width))
        # A ring of steps, then one of gradient changes.
        self.pairs = self.now.x.new_zeros(space.count, 2 * m, space.width)
        squares, gamma = np.zeros((2, space.count, m, m)), self.first_length()[:, None]
        self.products = Products(*squares, np.zeros((space.count, m)), gamma)  # type: ignore[call-arg]
        self.slot, self._must_search = 0, False

    def restart(self, mask: Numbers) -> None:
        self.products.inverse[mask] = 0
        self.products.gamma[mask, 0] = self.first_length()[mask]

    def advance(self, active: Numbers) -> Numbers:
        space, now, gamma = self.space, self.now, self.products.gamma[:, 0]
        weights = space.column(self.products.weights(self._against_pairs(now.grad))).mT
        d = space.tangent(
            now.x, torch.bmm(weights, self.pairs)[:, 0] - space.scale(gamma, now.grad)
        )
        slope = space.inner(now.x, now.grad, d)
        uphill = active & ~(slope < 0)
        if uphill.any():
            self.restart(uphill)
            d = space.where(uphill, space.scale(-gamma, now.grad), d)
            slope = space.inner(now.x, now.grad, d)
        new, t = line_search(
            self.objective, now, d, slope, np.ones(space.count), active, self.progress, _FLATNESS
        )
        # With the ambient metric nothing is transported: H stays positive definite in the
        # surrounding space, so its projected direction still descends.
        if not space.ambient:
            self.pairs = space.transport(now.x, new.x, self.pairs.transpose(0, 1)).transpose(0, 1)
        s = new.x - now.x if space.ambient else space.transport(now.x, new.x, space.scale(t, d))
        y = new.grad - space.carry(now.x, new.x, now.grad)
        self.now, self._must_search, j = new, False, self._next_slot()
        self.pairs[:, j], self.pairs[:, self.memory + j] = s, y
        self.products.learn(j, self._against_pairs(y), space.inner(new.x, s, s), space.eps)
        return np.where(t == 0, active, False)

    def cruise(self) -> Generator[tuple[float, float], None, None]:
        """The iterations that `quick_search` can serve, on arrays and plain numbers."""
        space = self.space
        if not (space.small and space.ambient) or self._must_search:
            return
        pairs, products = self.pairs.numpy()[0], self.products.single()
        x, grad, egrad = (self.now[i].numpy(force=True)[0] for i in (0, 2, 3))  # type: ignore[union-attr]
        progress, bound = self.progress.single(), space.least_bounded_square(self.now.x)
        try:
            while True:
                d = products.weights(pairs.dot(grad)).astype(x.dtype, copy=False).dot(pairs)
                d = space.tangent_array(x, d - products.gamma.item() * grad)
                found = quick_search(self.objective, x, grad, d, progress, bound, _FLATNESS)
                self._must_search = found is None
                if found is None:
                    return
                y, cost, new_grad, egrad, norm = found
                j = self._next_slot()
                s, change = pairs[j], pairs[self.memory + j]
                s[:], change[:], x, grad = y - x, new_grad - grad, y, new_grad
                against = pairs.dot(change).astype(float, copy=False)
                products.learn(j, against, float(s.dot(s)), space.eps)
                progress.note(
                    cost, norm, rounding(cost, float(abs(egrad).dot(abs(x))), space), False
                )
                yield cost, norm
                if progress.doubtful() or progress.settled():
                    return
        finally:
            rows = [torch.from_numpy(a[None]) for a in (x, grad, egrad)]
            self.progress = progress.batched()
            self.now = Sample(rows[0], self.progress.cost, *rows[1:])

    def _next_slot(self) -> int:
        j, self.slot = self.slot, (self.slot + 1) % self.memory
        return j

    def _against_pairs(self, v: Tensor) -> Numbers:
        """Sᵀv and Yᵀv, side by side."""
        if self.space.ambient and self.space.small:
            return self.space.dot(self.pairs, v)
        if self.space.ambient:
            return to_host(torch.bmm(v.unsqueeze(1), self.pairs.mT))[:, 0]
        return self.space.inner(self.now.x, v, self.pairs.transpose(0, 1)).T
