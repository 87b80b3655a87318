"""Limited-memory BFGS, in the compact form of Byrd, Nocedal and Schnabel (1994).

With steps S and gradient changes Y, scaled so that each sᵀy is 1, and with R = triu(SᵀY), the
inverse Hessian gives Hg = r + SR⁻ᵀ(α − Yᵀr), where α = R⁻¹Sᵀg and r = γP(g − Yα). That holds for
any preconditioner P, which is therefore free to change. In a small problem it becomes the inverse
of the true Hessian.

Where the metric has orthonormal coordinates, the pairs are kept in those. Under the metric of the
surrounding space they are not even transported: H stays positive definite on all rows, so the
tangent part of its direction still descends.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from ..._kernels import select_pairs
from ..._kernels._pairs import Pairs
from ...manifolds._inputs import integer
from ..line_search import LineSearch
from ..problem import Problem
from ..sample import Sample
from ..solver import Solver
from ..stopping import State

#: Rows as the space's `algebra` has them, or tensors.
_Rows: TypeAlias = Any
_Inner = Callable[[_Rows, _Rows], _Rows]
_Operator = Callable[[_Rows], _Rows]
# The usual number of pairs, and the most. A small point gets as many as hold this many entries.
_USUAL, _MOST, _ENTRIES = 20, 64, 2**14
# Pairs that must be transported are dear: points of over so many entries get few.
_LARGE, _FEW = 10_000, 4
# More pairs than this multiple of the dimension add nothing.
_SPANNING = 3
# Where the cost is nearly linear, a pair suggests a leap that may leave the cost's domain. So a
# first trial is at most this multiple of the longest step so far.
_GROWTH = 4


@dataclass
class _State(State):
    #: S and Y, as (problems, pairs, entries). Each problem's pairs are a ring.
    steps: Tensor
    changes: Tensor
    #: R⁻¹. A pair whose row and column are zero takes no part, which is how one is dropped.
    inverse: Tensor
    #: The place of the next pair, and the y of the last one that was kept.
    slot: Tensor
    newest: Tensor
    kernel: Pairs | None
    #: The length of the longest step so far, on a manifold that is not compact.
    longest: _Rows = None


@dataclass(frozen=True)
class LBFGS(Solver):
    """`memory` pairs of a step and the gradient's change: 20, or up to 64 for small points.

    Under a curved metric of the manifold's own, every pair is transported at every step, so
    points of over 10,000 entries get 4.
    """

    hybrid: ClassVar[bool] = True

    memory: int | None = None
    line_search: LineSearch = field(default=LineSearch(), kw_only=True)

    def __post_init__(self) -> None:
        if self.memory is not None:
            integer("memory", self.memory, 1)

    def start(self, problem: Problem, here: Sample) -> _State:
        (count, width), x, space = here.x.shape, here.x, problem.space
        transported = not space.orthonormal
        if transported or space.turns:
            m = _USUAL if width <= _LARGE else _FEW
        else:
            m = min(max(_USUAL, _ENTRIES // width), _MOST)
        m = min(self.memory or m, _SPANNING * space.most_dim)
        steps, changes = here.grad.new_zeros(2, count, m, width)
        inverse, slot = steps.new_zeros(count, m, m), steps.new_zeros(count, 1, dtype=torch.int64)
        # Until there is a pair, this y makes γ equal to 1.
        y = here.grad / problem.inner(x, here.grad, problem.precondition(x, here.grad)).sqrt()
        if transported:
            return _State(here, steps, changes, inverse, slot, y, None)
        y = space.coordinates(x, y).contiguous()
        kernel = select_pairs(space.algebra.view, steps, changes, inverse, y, slot)
        return _State(here, steps, changes, inverse, slot, y, kernel)

    def step(self, problem: Problem, state: _State, active: Tensor) -> _State:
        here, x, space = state.here, state.here.x, problem.space
        if not space.orthonormal:
            return self._step_and_transport(problem, state, active)
        algebra, (_, g) = space.algebra, problem.plain(here)
        renewed = problem.scaling.inverse.renew(here, problem.progress)
        view, tensor, scaling = algebra.view, algebra.tensor, _scaling(problem, x)
        if renewed is not None:  # It knows more than the pairs do.
            state.inverse.masked_fill_(renewed.unsqueeze(-1), 0)
            y = tensor(g / algebra.dot(g, scaling(g)) ** 0.5)
            state.newest.copy_(y.where(renewed, state.newest))
        if state.kernel:
            ahead = tensor(_direction(state, g, algebra.dot, scaling))
        else:
            dot = space.inner_of_coordinates
            ahead = _direction(state, tensor(g), dot, lambda w: tensor(scaling(view(w))))
        d = space.from_coordinates(x, ahead)
        w = view(space.coordinates(x, d))
        t, length = problem.ones, None if problem.variables.compact else algebra.length(w)
        if state.longest is not None:
            t = tensor(algebra.fmin(view(t), _GROWTH * state.longest / length))
        new, t = self.line_search(problem, here, d, tensor(algebra.dot(g, w)), t, active)
        if length is not None:
            taken = view(t) * length
            taken = algebra.where(taken > 0, taken, torch.nan)
            state.longest = taken if state.longest is None else algebra.fmax(taken, state.longest)
        s = _chord(problem, here, new) if space.ambient else view(t) * w
        if space.turns:
            s, g = map(view, _turn(problem, state, new.x, tensor(s), tensor(g)))
        y, state.here = problem.plain(new)[1] - g, new
        if state.kernel:
            state.kernel.learn(s, y, view(active))
        else:
            _learn(state, tensor(s), tensor(y), active, space.inner_of_coordinates)
        return state

    def _step_and_transport(self, problem: Problem, state: _State, active: Tensor) -> _State:
        here, x, m = state.here, state.here.x, state.steps.shape[1]
        inner, scaling = (functools.partial(f, x) for f in (problem.inner, problem.precondition))
        d = problem.to_tangent(x, _direction(state, here.grad, inner, scaling))
        new, t = self.line_search(problem, here, d, inner(here.grad, d), problem.ones, active)
        own = torch.stack([t * d, here.grad, state.newest], 1).nan_to_num(0, 0, 0)
        vectors = torch.cat([state.steps, state.changes, own], 1).transpose(0, 1)
        vectors = problem.transport(x, new.x, vectors).transpose(0, 1)
        state.here, state.steps, state.changes = new, vectors[:, :m], vectors[:, m : 2 * m]
        s, y, state.newest = vectors[:, -3], new.grad - vectors[:, -2], vectors[:, -1]
        _learn(state, s, y, active, functools.partial(problem.inner, new.x))
        return state


def _scaling(problem: Problem, x: Tensor) -> _Operator:
    """P in coordinates, but for a factor, which γ undoes."""
    space, algebra, divisors = problem.space, problem.space.algebra, problem.scaling.divisors
    if divisors is not None:
        rows = None if divisors.shape[-1] == 1 else algebra.view(divisors)
        return lambda w: w if rows is None else w / rows

    def precondition(w: _Rows) -> _Rows:
        v = problem.precondition(x, space.from_coordinates(x, algebra.tensor(w)))
        return algebra.view(space.coordinates(x, v))

    return precondition


def _chord(problem: Problem, here: Sample, new: Sample) -> _Rows:
    """The coordinates of the way from one point to the other, through the surrounding space."""
    space, chord = problem.space, problem.plain(new)[0] - problem.plain(here)[0]
    if space.weights is None:
        return chord
    return space.algebra.view(space.coordinates(here.x, space.algebra.tensor(chord)))


def _turn(problem: Problem, state: _State, y: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """Carry the coordinates of the pairs to `y`; returns those of the `vectors` there."""
    rings = state.steps, state.changes, state.newest.unsqueeze(1)
    own = torch.stack(vectors, 1).nan_to_num_(0, 0, 0)
    rows = problem.space.carry(state.here.x, y, torch.cat([*rings, own], 1).transpose(0, 1))
    m = state.steps.shape[1]
    parts = rows.transpose(0, 1).split_with_sizes([m, m, 1, len(vectors)], 1)
    for ring, part in zip(rings, parts[:-1], strict=True):
        ring.copy_(part)
    return parts[-1].unbind(1)


def _direction(state: _State, g: _Rows, inner: _Inner, precondition: _Operator) -> _Rows:
    """−Hg."""
    kernel = state.kernel
    newest = kernel.newest if kernel else state.newest
    square = inner(newest, precondition(newest))
    if kernel:
        return -kernel.expand(precondition(kernel.reduce(g)) / square)
    alpha = _against(inner, g, state.steps) @ state.inverse.mT
    r = precondition(g - (alpha @ state.changes)[:, 0]) / square
    weights = (alpha - _against(inner, r, state.changes)) @ state.inverse
    return -r - (weights @ state.steps)[:, 0]


def _learn(state: _State, s: Tensor, y: Tensor, mask: Tensor, inner: _Inner) -> None:
    m, product = state.steps.shape[1], inner(s, y)
    # A pair without positive curvature would make H indefinite.
    good = mask & (product > 0) & product.isfinite()
    s, y = ((a / product.sqrt()).where(good, 0) for a in (s, y))
    place = (torch.arange(m, device=s.device) == state.slot) & good
    index = state.slot.unsqueeze(-1).expand(-1, 1, s.shape[-1])
    for ring, vector in ((state.steps, s), (state.changes, y)):
        ring.scatter_(1, index, vector.where(good, ring.gather(1, index)[:, 0]).unsqueeze(1))
    inverse = state.inverse * (~place.unsqueeze(-1) & ~place.unsqueeze(-2))
    column = place.unsqueeze(-1) * 1.0 - inverse @ _against(inner, y, state.steps).mT
    state.inverse = inverse + column * place.unsqueeze(-2)
    state.slot, state.newest = (state.slot + good) % m, y.where(good, state.newest)


def _against(inner: _Inner, v: Tensor, ring: Tensor) -> Tensor:
    """The inner products of `v` with a ring, as (problems, 1, pairs)."""
    products: Tensor = inner(v, ring.transpose(0, 1))
    return products.permute(1, 2, 0)
