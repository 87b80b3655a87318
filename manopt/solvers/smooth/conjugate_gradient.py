"""Nonlinear conjugate gradients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ...manifolds._inputs import choice, integer
from .._objective import Sample
from ..line_search import LineSearch
from ..problem import Problem
from ..solver import Solver
from ..stopping import State

# The last direction may cancel at most this share of the slope, so that the new one descends.
_CANCELLED = 0.99
# Successive gradients that overlap by this share have lost conjugacy (Powell, 1977).
_OVERLAP = 0.2
# A first trial is at most this multiple of the last step.
_GROWTH = 10


class _Products(NamedTuple):
    """Inner products of the new gradient g, the last direction d and the gradient's change y.

    Those between g and y are through the preconditioner.
    """

    gg: Tensor
    gy: Tensor
    gd: Tensor
    dy: Tensor
    yy: Tensor
    #: The last gradient with itself, and with d.
    old_gg: Tensor
    old_gd: Tensor


_BETAS: dict[str, Callable[[_Products], Tensor]] = {
    "hager-zhang": lambda p: (p.gy - 2 * p.yy * (p.gd / p.dy)) / p.dy,
    "polak-ribiere": lambda p: p.gy / p.old_gg,
    "hestenes-stiefel": lambda p: p.gy / p.dy,
    "liu-storey": lambda p: -p.gy / p.old_gd,
    "fletcher-reeves": lambda p: p.gg / p.old_gg,
    "dai-yuan": lambda p: p.gg / p.dy,
}


@dataclass
class _State(State):
    #: The next direction, the multiple of it to try, and the last value of `gg`.
    d: Tensor
    t: Tensor
    gg: Tensor


@dataclass(frozen=True)
class ConjugateGradient(Solver):
    """`beta` names the formula. `restart` is "powell", a period, or None."""

    beta: str = "hager-zhang"
    restart: int | str | None = "powell"
    line_search: LineSearch = field(default=LineSearch(0.1), kw_only=True)

    def __post_init__(self) -> None:
        choice("beta", self.beta, _BETAS)
        if isinstance(self.restart, str):
            choice("restart", self.restart, ("powell",))
        elif self.restart is not None:
            integer("restart", self.restart, 1)

    def start(self, problem: Problem, here: Sample) -> _State:
        z = problem.precondition(here.x, here.grad)
        return _State(here, -z, problem.column(1), problem.inner(here.x, here.grad, z))

    def step(self, problem: Problem, state: _State, active: Tensor) -> _State:
        here = state.here
        slope = problem.inner(here.x, here.grad, state.d)
        new, t = self.line_search(problem, here, state.d, slope, state.t, active)
        x, g = new.x, new.grad
        d, y = problem.transport(here.x, x, state.d), g - problem.transport(here.x, x, here.grad)
        z = problem.precondition(x, g)
        pairs = ((g, z), (y, z), (g, d), (d, y), (y, problem.precondition(x, y)))
        gg, gy, gd, dy, yy = (problem.inner(x, u, v) for u, v in pairs)
        beta = _BETAS[self.beta](_Products(gg, gy, gd, dy, yy, state.gg, slope))
        keep = (beta > 0) & (beta * gd < _CANCELLED * gg) & beta.isfinite()
        if self.restart == "powell":
            keep &= (gg - gy).abs() < _OVERLAP * gg
        elif self.restart is not None:
            keep &= (problem.iterations + 1) % int(self.restart) != 0
        beta = beta.where(keep, 0)
        # Expect the new direction to lower the cost as much as the last one did.
        guess = t * (slope / (beta * gd - gg)).clamp_max(_GROWTH)
        following = zip((beta * d - z, guess, gg), (state.d, state.t, state.gg), strict=True)
        return _State(new, *(a.where(active, b) for a, b in following))
