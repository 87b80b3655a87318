"""How each problem of a batch has fared so far."""

import numpy as np

from ._arrays import Array, every, largest
from .sample import Reading

# A method has stalled after so many iterations without a lower cost or a smaller gradient.
_IDLE = 20
# A problem is stuck at this much patience spent. A futile Newton step spends 1, and one that
# cannot even be taken spends half of all, so that the method gets one more turn.
_PATIENCE = 8.0
# Newton steps that together take less than this share off the cost are only crawling.
_CRAWL = 1e-9
# The share of the whole decrease below which a tenfold growth of the point has been for nothing.
_SETTLED = 0.01
# A decrease of so many times the cost's noise is known well enough to give a curvature.
_CLEAR = 10


class Progress:
    """The driver writes it, and stopping rules read it. All are columns on the host."""

    def __init__(self, count: int) -> None:
        self.iterations: Array = np.zeros((count, 1), np.int64)
        #: Whether the method hands an ill-conditioned problem over to Newton steps.
        self.hybrid = False
        self.running: Array = np.ones((count, 1), np.bool_)
        #: A reading for the start, and one after each step of any problem.
        self.readings: list[Reading] = []
        #: Whether the method found no step in its last turn, or has long gained nothing.
        self.stalled: Array = np.zeros((count, 1), np.bool_)
        #: Whether Newton steps do not help either. Unless a rule ends it now, the driver does.
        self.stuck = self.stalled
        #: The multiple of the last Newton step that was taken.
        self.taken: Array = np.zeros((count, 1))
        self._idle = self._never = self.iterations
        self._futile = self.taken
        self._cost = self._norm = self._gain = self._mark = np.full((count, 1), np.inf)

    def begin(self, first: Reading) -> None:
        self.readings, self._cost, self._norm = [first], first.cost, first.norm

    def moved(self, reading: Reading, mask: Array) -> None:
        self.readings.append(reading)
        self.iterations = self.iterations + mask

    def stepped(self, mask: Array, exhausted: Array, steady: bool) -> None:
        """After a step of the method. One that is not `steady` may long search in vain."""
        now = self.readings[-1]
        lower = (now.cost < self._cost) | (now.norm < self._norm)
        self._cost, self._norm = np.fmin(self._cost, now.cost), np.fmin(self._norm, now.norm)
        if every(lower):
            self._idle, self.stalled = self._never, exhausted
            return
        self._idle = (self._idle + mask * (_IDLE * exhausted + steady)) * ~(lower & mask)
        periodic = steady & ~lower & (self._idle % _IDLE == 0) & (self._idle > 0)
        self.stalled = np.where(mask, exhausted | periodic, self.stalled)
        self.stuck = self.stuck | (self._idle >= 2 * _PATIENCE * _IDLE)

    def polished(self, mask: Array, taken: Array, gain: Array, noise: Array, real: Array) -> None:
        """After Newton steps that predicted `gain`, and that are `real` unless noise explains them.

        Below the cost's `noise`, progress shows in predictions that shrink.
        """
        now, moved = self.readings[-1], mask & (taken > 0)
        least = np.fmax(noise, _CRAWL * np.fmin(np.abs(now.cost), self.decrease))
        fell = moved & (now.cost < self._mark - least)
        helped = fell | (moved & (gain < self._gain / 2))
        # A valley, or the way out of a saddle, may long be too gentle for the cost to show.
        spent = np.where(moved, np.where(real, 1 / _PATIENCE, 1), _PATIENCE / 2)
        self._futile, self._idle = (self._futile + mask * spent) * ~helped, self._idle * ~helped
        self._gain, self._mark = (
            np.where(helped, gain, self._gain),
            np.where(fell, now.cost, self._mark),
        )
        self._cost = np.fmin(self._cost, now.cost)
        self.taken, self.stalled = np.where(mask, taken, self.taken), self.stalled & ~mask
        self.stuck = self.stuck | (self._futile >= _PATIENCE)

    def restarted(self, mask: Array) -> None:
        """After a stopping rule has offered better points, to which those in `mask` have moved."""
        lower = mask & (self.readings[-1].cost < self._cost)
        self._futile, self._idle = self._futile * ~lower, self._idle * ~lower
        self._cost = np.fmin(self._cost, self.readings[-1].cost)
        self.stuck, self.stalled = self.stuck & ~lower, np.zeros_like(mask)

    @property
    def decrease(self) -> Array:
        """How far the cost has fallen since the start."""
        fall: Array = self.readings[0].cost - self.readings[-1].cost
        return fall

    def condition(self, noise: Array) -> Array:
        """The condition number that the descent has shown, by ‖g‖² over the decrease that followed.

        That is a mean of the curvatures along the error. Early iterates give only the greatest,
        since they may have passed a saddle.
        """
        costs, norms = (np.hstack([reading[i] for reading in self.readings]) for i in (0, 1))
        gaps = costs - costs[:, -1:]
        curvatures, clear = norms * (norms / gaps), gaps > _CLEAR * noise
        late = clear & (gaps <= _SETTLED * self.decrease)
        ratio = largest(np.where(clear, curvatures, 0)) * largest(np.where(late, 1 / curvatures, 0))
        condition: Array = np.fmax(ratio, 1)
        return condition

    def settled(self) -> Array:
        """Whether the point has grown tenfold while the cost has hardly fallen."""
        now, then = self.readings[-1], self.readings[0].cost
        for reading in self.readings:
            then = np.where(10 * reading.size <= now.size, reading.cost, then)
        flags: Array = (then - now.cost <= _SETTLED * self.decrease) & (self.decrease > 0)
        return flags
