"""Limited-memory BFGS, in the compact form of Byrd, Nocedal and Schnabel (1994).

With steps S and gradient changes Y, scaled so that each sᵀy is 1, and with R = triu(SᵀY), the
inverse Hessian gives Hg = r + SR⁻ᵀ(α − Yᵀr), where α = R⁻¹Sᵀg and r = γP(g − Yα). That holds for
any preconditioner P, which is therefore free to change.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from ..._kernels import select_pairs
from ..._kernels._pairs import Pairs
from ...manifolds._inputs import integer
from .._objective import Sample
from ..line_search import LineSearch
from ..problem import Problem
from ..solver import Solver
from ..stopping import State

# The usual number of pairs, and the most. A small point gets as many as hold this many entries.
_USUAL, _MOST, _ENTRIES = 20, 64, 2**14
# Pairs that must be transported are dear: points of over so many entries get few.
_LARGE, _FEW = 10_000, 4
# More pairs than this multiple of the dimension add nothing.
_SPANNING = 3


@dataclass
class _State(State):
    #: S and Y, as (problems, pairs, entries). Each problem's pairs are a ring.
    steps: Tensor
    changes: Tensor
    #: R⁻¹. A pair whose row and column are zero takes no part, which is how one is dropped.
    inverse: Tensor
    #: The place of the next pair, and the y of the last one that was kept, or zeros.
    slot: Tensor
    newest: Tensor
    kernel: Pairs | None


@dataclass(frozen=True)
class LBFGS(Solver):
    """`memory` pairs of a step and the gradient's change; by default 20, and up to 64 for small points.

    Under a metric of the manifold's own every pair is transported at every step, so points of over
    10,000 entries get 4.
    """

    hybrid: ClassVar[bool] = True

    memory: int | None = None
    line_search: LineSearch = field(default=LineSearch(), kw_only=True)

    def __post_init__(self) -> None:
        if self.memory is not None:
            integer("memory", self.memory, 1)

    def start(self, problem: Problem, here: Sample) -> _State:
        count, width = here.x.shape
        if problem.ambient_metric:
            m = min(max(_USUAL, _ENTRIES // width), _MOST)
        else:
            m = _USUAL if width <= _LARGE else _FEW
        m = min(self.memory or m, _SPANNING * problem.space.most_dim)
        steps, changes = here.grad.new_zeros(2, count, m, width)
        slot, newest = problem.column(0).long(), here.grad.new_zeros(count, width)
        inverse = steps.new_zeros(count, m, m)
        kernel = select_pairs(problem.manifold, steps, changes, inverse, newest, slot)
        return _State(here, steps, changes, inverse, slot, newest, kernel)

    def step(self, problem: Problem, state: _State, active: Tensor) -> _State:
        here, kernel = state.here, state.kernel
        d = -self._inverse_hessian(problem, state, here.grad, kernel)
        slope = problem.inner(here.x, here.grad, d)
        new, t = self.line_search(problem, here, d, slope, problem.ones, active)
        if problem.ambient_metric:
            # Nothing is transported: H stays positive definite in the surrounding space, so its
            # projected direction still descends.
            s, y = new.x.double() - here.x, new.grad - here.grad
        else:
            m = state.steps.shape[1]
            own = torch.stack([t * d, here.grad, state.newest], 1).nan_to_num(0, 0, 0)
            vectors = torch.cat([state.steps, state.changes, own], 1).transpose(0, 1)
            vectors = problem.transport(here.x, new.x, vectors).transpose(0, 1)
            state.steps, state.changes = vectors[:, :m], vectors[:, m : 2 * m]
            s, y, state.newest = vectors[:, -3], new.grad - vectors[:, -2], vectors[:, -1]
        state.here = new
        if kernel:
            kernel.learn(s, y, active)
        else:
            self._learn(problem, state, s, y, active)
        return state

    def _inverse_hessian(
        self, problem: Problem, state: _State, g: Tensor, kernel: Pairs | None
    ) -> Tensor:
        x, y = state.here.x, state.newest
        square = problem.inner(x, y, problem.precondition(x, y))
        gamma = square.reciprocal_().nan_to_num_(1, 1, 1)
        if kernel:
            r = gamma * problem.precondition(x, kernel.reduce(g))
            return problem.to_tangent(x, kernel.expand(r))
        alpha = _against(problem, x, g, state.steps) @ state.inverse.mT
        r = gamma * problem.precondition(x, g - (alpha @ state.changes)[:, 0])
        weights = (alpha - _against(problem, x, r, state.changes)) @ state.inverse
        return problem.to_tangent(x, r + (weights @ state.steps)[:, 0])

    def _learn(self, problem: Problem, state: _State, s: Tensor, y: Tensor, mask: Tensor) -> None:
        x, m = state.here.x, state.steps.shape[1]
        product = problem.inner(x, s, y)
        # A pair without positive curvature would make H indefinite.
        good = mask & (product > 0) & product.isfinite()
        s, y = ((a / product.sqrt()).where(good, 0) for a in (s, y))
        place = (torch.arange(m, device=x.device) == state.slot) & good
        index = state.slot.unsqueeze(-1).expand(-1, 1, x.shape[-1])
        for ring, vector in ((state.steps, s), (state.changes, y)):
            ring.scatter_(1, index, vector.where(good, ring.gather(1, index)[:, 0]).unsqueeze(1))
        inverse = state.inverse * (~place.unsqueeze(-1) & ~place.unsqueeze(-2))
        column = place.unsqueeze(-1) * 1.0 - inverse @ _against(problem, x, y, state.steps).mT
        state.inverse = inverse + column * place.unsqueeze(-2)
        state.slot, state.newest = (state.slot + good) % m, y.where(good, state.newest)


def _against(problem: Problem, x: Tensor, v: Tensor, ring: Tensor) -> Tensor:
    """The inner products of `v` with a ring, as (problems, 1, pairs)."""
    return problem.inner(x, v, ring.transpose(0, 1)).permute(1, 2, 0)
