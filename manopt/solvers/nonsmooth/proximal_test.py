"""The stopping rule of the proximal gradient method."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._objective import Sample
from ..newton_test import _looser, tolerance
from ..result import Status
from ..stopping import State, Stopping, Verdict
from ._penalised import Penalised
from ._proximal_newton import ProximalNewton

# A test is due once the gradient has shrunk by this share, or after so many iterations at first.
_SHRINKAGE, _FIRST_TEST = 1e-4, 50
# The tests in a row without progress, after which a point at the rounding floor, or any, has ended.
_FLOOR_TESTS, _IDLE_TESTS = 2, 6
# The share of a variable's size that is a clear move, and the steps of a search at that distance.
_CLEAR, _EDGE_STEPS = 1e-2, 20


@dataclass
class _Record:
    """The gradient's norm and the iteration at which a test is due, and the best of past tests."""

    norm: Tensor
    iteration: Tensor
    #: The iterations between two tests, which are few while Newton's steps gain the more.
    interval: Tensor
    cost: Tensor
    extent: Tensor
    residual: Tensor
    idle: Tensor


@dataclass(frozen=True)
class ProximalTest(Stopping):
    """A problem has converged when the Newton step to a fixed point of the method is negligible.

    The fixed points are the stationary points. A short proximal step proves little, since it may be
    shorter than the error by the condition number; the Newton step is the error. The cost must also
    not fall along a direction of negative curvature. Either step is taken if it does no harm.
    """

    def start(self, problem: Any, here: Sample) -> _Record:
        norm, endless = problem.norm(here.x, here.grad), problem.column(math.inf)
        near = problem.norm(here.x, here.x.to(norm)) * math.sqrt(problem.eps) / problem.t
        due = (_SHRINKAGE * norm).maximum(near)
        first = problem.column(_FIRST_TEST)
        return _Record(due, first, first, here.cost, endless, endless, problem.column(0))

    def judge(self, problem: Any, state: State, running: Tensor) -> Verdict:
        record, here = state.record, state.here
        norm = problem.norm(here.x, here.grad)
        met = problem.column(False) if problem.gtol is None else norm <= problem.gtol
        # The driver counts a point that has run out of numbers as stalled.
        met = met | here.x.square().sum(-1, keepdim=True).isinf()
        due = (norm <= record.norm) | (problem.iterations >= record.iteration)
        due = due if state.exhausted is None else due | state.exhausted
        # A batch is tested in one go, since every evaluation is one of all its problems.
        if (running & ~due & ~met).any():
            record.iteration = record.iteration.where(~due, problem.iterations)
            return Verdict(waiting=due | met)
        if not (due := running & ~met).any():
            return Verdict(met)
        ended, status, better = _test(problem, record, here, due)
        return Verdict(ended | met, status.where(due, Status.CONVERGED), better=better)


def _test(
    problem: Penalised, record: _Record, here: Sample, due: Tensor
) -> tuple[Tensor, Tensor, Sample]:
    model, tol, noise = ProximalNewton(problem, here, due), tolerance(problem), problem.noise(here)
    small, eps = max(_looser(tol), tol), problem.second_order._noise
    residual = (problem.stiff_norm(model.x, model.v) / model.size).nan_to_num(0)
    # What may be the last step is solved for below rounding, lest a flat direction hide an error.
    deep = (1e-3 * eps / residual).clamp(math.sqrt(eps), 1e-3)
    products = 100 + problem.iterations / 2
    found = model.step(due, deep.where(residual <= small, 1e-3), products)
    left = problem.stiff_norm(model.x, found.residual / problem.stiffness) / model.size
    d, extent = found.step, model.extent(found.step)
    converged = due & (extent <= small) & (found.solved | (left <= eps)) & (residual <= small)
    converged = converged & model.v.isfinite().all(-1, keepdim=True)
    # A whole Newton step need not lower the cost, and a tiny one is no leap over any hill.
    bar = problem.ceiling(here, 0.5).where(extent <= 100 * small, problem.ceiling(here))
    bar = bar.where(~found.on_boundary, -math.inf)
    way = d
    if (long := due & (extent > small) & problem.flat_entries.any(-1, keepdim=True)).any():
        way = model.across_kinks(d, long, products).where(long, d)
    better, taken = _descend(problem, here, way, due, bar, converged)

    fell = better.cost < record.cost - noise
    progress = fell | (extent < record.extent / 2) | (residual < record.residual / 2)
    record.idle = ((record.idle + 1) * ~progress).where(due, record.idle)
    promised = problem.inner(model.x, model.v, problem.stiffness * d).abs() / model.t
    rounded = due & (residual <= 100 * eps)
    # Only where the cost is level may a long step remain.
    spent = rounded & (promised <= noise * torch.where(extent <= _CLEAR, 100, 1))
    floor = spent & (record.idle >= _FLOOR_TESTS)
    # Where a step has landed exactly, only the next one brings the subgradient that shows it.
    before = problem.norm(here.x, here.grad)
    stale = (better.x == here.x).all(-1, keepdim=True) & (model.t * before > 100 * eps * model.size)
    ended = (converged | floor) & ~(stale & taken & (record.idle == 0))
    if ended.any():
        ended = ended & ~model.on_plateau(ended, small / 10)
        d, saddle = model.way_out(ended, products)
        for sign in (1, -1):
            if saddle.any():
                none, low = problem.column(False), problem.column(-math.inf)
                better, left_it = _descend(problem, better, sign * d, saddle, low, none)
                ended, saddle = ended & ~left_it, saddle & ~left_it
        if (edge := ended & model.on_edge(small)).any():
            better, left_it = _leave_edge(model, better, edge)
            ended = ended & ~left_it
    status = torch.where(rounded, Status.NO_DIGITS_LEFT, Status.STALLED)
    status = torch.where(converged, Status.CONVERGED, Status.ROUNDING_FLOOR).where(ended, status)

    # While Newton's steps succeed, or nothing else can, one follows the other.
    norm = problem.norm(better.x, better.grad)
    again = spent | (taken & progress & ~found.on_boundary & (norm < before / 2))
    record.norm = (norm / 100).where(due, record.norm)
    pays = here.cost - better.cost > (record.cost - here.cost).clamp_min(0) / 4 + noise
    interval = (record.interval * torch.where(pays, 0.25, 3)).clamp(5, 1000)
    record.interval, later = interval.where(due, record.interval), problem.iterations + interval
    record.iteration = later.where(~again, problem.iterations).where(due, record.iteration)
    record.cost = record.cost.minimum(better.cost.where(due, math.inf))
    record.extent = record.extent.fmin(extent.where(due, math.inf))
    record.residual = record.residual.fmin(residual.where(due, math.inf))
    return ended | (due & (record.idle >= _IDLE_TESTS)), status, better


def _leave_edge(model: ProximalNewton, here: Sample, mask: Tensor) -> tuple[Sample, Tensor]:
    """Seek negative curvature in the cone of free moves; returns where the cost has fallen.

    This is the power method on the proximal gradient step, from a random move and its opposite.
    """
    problem, x = model.problem, here.x
    problem.t = model.t.where(mask, problem.t)
    best, taken, lower = here, problem.column(False), here.cost - 4 * problem.noise(here)
    radius = model.visible.maximum(_CLEAR * model.size)
    for d in (model.random, -model.random):
        going = mask & ~taken
        for _ in range(_EDGE_STEPS):
            d = d * (radius / problem.stiff_norm(x, d))
            if not (going := going & d.isfinite().all(-1, keepdim=True)).any():
                break
            base = problem.sample(problem.retract(x, d.where(going, 0)))
            trial = problem.advance(base, going & base.cost.isfinite())
            good = going & (trial.sample.cost < lower)
            best, taken, going = problem.take(trial, best, good), taken | good, going & ~good
            d = problem.to_tangent(x, trial.sample.x.to(d) - x)
    return best, taken


def _descend(
    problem: Penalised, here: Sample, d: Tensor, mask: Tensor, bar: Tensor, short: Tensor
) -> tuple[Sample, Tensor]:
    """Backtrack along `d`, with a proximal step from each trial; returns where one was taken.

    A step must lower the cost, or if whole stay under the `bar`. A `short` one has no second try.
    """
    best, searching, taken = here, mask, problem.column(False)
    lower = here.cost - problem.noise(here)
    d = d.nan_to_num(0, 0, 0)
    for _ in range(10):
        base = problem.sample(problem.retract(here.x, d.where(searching, 0)))
        trial = problem.advance(base, searching & base.cost.isfinite())
        good = searching & ((trial.sample.cost <= bar) | (trial.sample.cost < lower))
        best, taken = problem.take(trial, best, good), taken | good
        if not (searching := searching & ~good & ~short).any():
            break
        d, bar = d / 4, lower
    return best, taken
