"""Nonlinear conjugate gradients."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..manifolds._inputs import choice, integer
from ._line_search import line_search
from ._space import Numbers
from ._stopping import GradientMethod


class _Products(NamedTuple):
    """Inner products of the new gradient g, the last direction d and the gradient's change y."""

    gg: Numbers
    gy: Numbers
    gd: Numbers
    dy: Numbers
    yy: Numbers
    #: The last gradient with itself, and with d.
    old_gg: Numbers
    old_gd: Numbers


_BETAS: dict[str, Callable[[_Products], Numbers]] = {
    "hager-zhang": lambda p: (p.gy - 2 * p.yy * p.gd / p.dy) / p.dy,
    "polak-ribiere": lambda p: p.gy / p.old_gg,
    "hestenes-stiefel": lambda p: p.gy / p.dy,
    "liu-storey": lambda p: -p.gy / p.old_gd,
    "fletcher-reeves": lambda p: p.gg / p.old_gg,
    "dai-yuan": lambda p: p.gg / p.dy,
}


class ConjugateGradient(GradientMethod):
    def configure(self, *, beta: str = "hager-zhang", restart: int | str | None = "powell") -> None:
        choice("beta", beta, _BETAS)
        if isinstance(restart, str):
            choice("restart", restart, ("powell",))
        self.beta, self.powell = _BETAS[beta], restart == "powell"
        self.period = None if restart is None or self.powell else integer("restart", restart, 1)
        self.d, self.t, self.count = -self.now.grad, self.first_length(), 0

    def restart(self, mask: Numbers) -> None:
        self.d = self.space.where(mask, -self.now.grad, self.d)
        self.t = np.where(mask, self.first_length(), self.t)

    def advance(self, active: Numbers) -> Numbers:
        space, now = self.space, self.now
        slope = space.inner(now.x, now.grad, self.d)
        new, t = line_search(self.objective, now, self.d, slope, self.t, active, self.progress, 0.1)
        self.now, self.count, g = new, self.count + 1, new.grad
        d = space.transport(now.x, new.x, self.d)
        y = g - space.transport(now.x, new.x, now.grad)
        pairs = ((g, g), (g, y), (g, d), (d, y), (y, y))
        gg, gy, gd, dy, yy = (space.inner(new.x, u, v) for u, v in pairs)
        beta = self.beta(_Products(gg, gy, gd, dy, yy, self.grad_norm**2, slope))
        keep = (beta > 0) & (beta * gd < 0.99 * gg) & np.isfinite(beta)
        if self.powell:  # Successive gradients that are far from orthogonal have lost conjugacy.
            keep &= np.abs(gg - gy) < 0.2 * gg
        if self.period and self.count % self.period == 0:
            keep &= False
        beta = np.where(keep, beta, 0)
        self.d = space.scale(beta, d) - g
        # Expect the new direction to lower the cost as much as the last one did.
        self.t = t * np.fmin(slope / (beta * gd - gg), 10)
        return np.where(t == 0, active, False)
