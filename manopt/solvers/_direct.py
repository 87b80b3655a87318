"""What the methods that use no gradient share."""

import numpy as np
from torch import Tensor

from ._method import RUNNING, Method
from ._objective import Sample
from ._space import Numbers, to_host
from .result import Status


class DirectSearch(Method):
    """Keeps a cloud of points. A subclass gives `scatter`, `advance` and `collapsed`.

    A cloud can collapse short of a minimum. So it is scattered again around its best point, and a
    problem has converged only when that leads to no better one.
    """

    uses_gradient = False

    def begin(self, first: Sample) -> None:
        count = self.space.count
        #: The spread of costs in the cloud when it was last scattered.
        self.spread = np.zeros(count)
        self._anchor, self._started = first, False
        self._due = np.ones(count, bool)

    def default_tol(self) -> float:
        return float(self.space.eps**0.5)

    def scatter(self, mask: Numbers) -> None:
        """Spread the cloud around the best point, and set `spread`."""
        raise NotImplementedError

    def advance(self, active: Numbers) -> None:
        raise NotImplementedError

    def collapsed(self) -> Numbers:
        raise NotImplementedError

    def step(self, active: Numbers) -> None:
        if (due := active & self._due).any():
            self._anchor = self._anchor.replace(self.space, due, self.now)
            self.scatter(due)
        self._started, self._due = True, self._due & ~due
        self.advance(active)

    def verdict(self, active: Numbers) -> Numbers:
        if not self._started:
            return np.full(self.space.count, RUNNING)
        self._due = self.collapsed()
        settled = self._anchor.cost - self.now.cost <= 100 * self.resolution()
        if self._due.any():
            settled |= self.distance(self._anchor.x) <= 10 * self.tol
        return np.where(self._due & settled, Status.CONVERGED, RUNNING)

    def distance(self, x: Tensor) -> Numbers:
        """How far `x` is from the best point, relative to that point's entries."""
        return to_host(((x - self.now.x) / self.space.magnitudes(self.now.x)).abs().amax(-1))

    def resolution(self) -> Numbers:
        """The difference of costs that counts as none."""
        # Near a smooth minimum, a relative distance of tol costs about tol² times the spread.
        none: Numbers = 4 * self.space.eps * np.abs(self.now.cost) + self.tol**2 * self.spread
        return none

    def try_points(self, x: Tensor, mask: Numbers) -> Numbers:
        """The costs at `x`, with inf for those that are not finite. Keeps a new best point."""
        cost = self.objective.cost(self.space.where(mask, x, self.now.x))
        cost = np.where(np.isfinite(cost), cost, np.inf)
        better = mask & (cost < self.now.cost)
        if better.any():
            self.now = self.now.replace(self.space, better, Sample(x, cost, x, x))
        return cost

    def note_spread(self, mask: Numbers, costs: Numbers) -> None:
        """Set `spread` from a fresh cloud, whose points lie along the first axis of `costs`."""
        gaps = np.sort(np.where(np.isfinite(costs), costs - self.now.cost, 0), 0)
        self.spread = np.where(mask, gaps[len(gaps) // 2], self.spread)
