"""Steepest descent, with Armijo backtracking from a guessed step."""

import numpy as np

from ..manifolds._inputs import choice
from ._line_search import line_search
from ._space import Numbers
from ._stopping import GradientMethod


class GradientDescent(GradientMethod):
    def configure(self, *, step: str = "barzilai-borwein") -> None:
        choice("step", step, ("barzilai-borwein", "armijo"))
        self.secant, self.t = step == "barzilai-borwein", self.first_length()

    def restart(self, mask: Numbers) -> None:
        self.t = np.where(mask, self.first_length(), self.t)

    def advance(self, active: Numbers) -> Numbers:
        space, now, square = self.space, self.now, self.grad_norm**2
        new, t = line_search(
            self.objective, now, -now.grad, -square, self.t, active, self.progress, None
        )
        self.now, self.t = new, 2 * t
        if self.secant:
            carried = space.transport(now.x, new.x, now.grad)
            y = new.grad - carried
            sy = -t * space.inner(new.x, carried, y)
            long, short = t * t * square / sy, sy / space.inner(new.x, y, y)
            # The short step damps the steep directions, after which the long one is safe to take.
            self.t = np.where(sy > 0, np.where(short < 0.5 * long, short, long), self.t)
        return np.where(t == 0, active, False)
