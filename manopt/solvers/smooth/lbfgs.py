"""Limited-memory BFGS, in the compact form of Byrd, Nocedal and Schnabel (1994).

With steps S and gradient changes Y, scaled so that each sᵀy is 1, and with R = triu(SᵀY), the
inverse Hessian gives Hg = r + SR⁻ᵀ(α − Yᵀr), where α = R⁻¹Sᵀg and r = γP(g − Yα). That holds for
any preconditioner P, which is therefore free to change.
"""

from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class LBFGS(Solver):
    """`memory` pairs of a step and the gradient's change; by default 20.

    Under a metric of the manifold's own every pair is transported at every step, so points of over
    10,000 entries get 4.
    """

    memory: int | None = None
    line_search: LineSearch = field(default=LineSearch(), kw_only=True)

    def __post_init__(self) -> None:
        if self.memory is not None:
            integer("memory", self.memory, 1)

    def start(self, problem: Problem, here: Sample) -> _State:
        count, width = here.x.shape
        m = self.memory or (20 if problem.ambient_metric or width <= 10_000 else 4)
        m = min(m, width)
        steps, changes = here.grad.new_zeros(2, count, m, width)
        slot, newest = problem.column(0).long(), here.grad.new_zeros(count, width)
        return _State(here, steps, changes, steps.new_zeros(count, m, m), slot, newest)

    def step(self, problem: Problem, state: _State, active: Tensor) -> _State:
        here = state.here
        memory = state.steps, state.changes, state.inverse, state.newest, state.slot
        kernel = select_pairs(problem.manifold, *memory)
        d = -self._inverse_hessian(problem, state, here.grad, kernel)
        slope = problem.inner(here.x, here.grad, d)
        new, t = self.line_search(problem, here, d, slope, problem.column(1), active)
        if problem.ambient_metric:
            # Nothing is transported: H stays positive definite in the surrounding space, so its
            # projected direction still descends.
            s, y = new.x.to(d.dtype) - here.x, new.grad - here.grad
        else:
            m = state.steps.shape[1]
            own = torch.stack([t * d, here.grad, state.newest], 1).nan_to_num(0, 0, 0)
            vectors = torch.cat([state.steps, state.changes, own], 1).transpose(0, 1)
            vectors = problem.transport(here.x, new.x, vectors).transpose(0, 1)
            state.steps, state.changes = vectors[:, :m], vectors[:, m : 2 * m]
            s, y, state.newest = vectors[:, -3], new.grad - vectors[:, -2], vectors[:, -1]
        state.here, state.exhausted = new, t == 0
        if kernel:
            kernel.learn(s, y, active & (t > 0))
        else:
            self._learn(problem, state, s, y, active & (t > 0))
        return state

    def _inverse_hessian(
        self, problem: Problem, state: _State, g: Tensor, kernel: Pairs | None
    ) -> Tensor:
        x, y = state.here.x, state.newest
        square = problem.inner(x, y, problem.precondition(x, y))
        gamma = (1 / square).where(square > 0, 1)
        if kernel:
            alpha, rest = kernel.reduce(g)
            r = gamma * problem.precondition(x, rest)
            return problem.to_tangent(x, kernel.expand(r, alpha))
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
