"""When a sum of squares has converged."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...manifolds._linalg.products import length
from .._objective import Sample
from .._space import dot, fixed_generator
from .._truncated_cg import truncated_cg
from ..newton_test import NewtonTest, tolerance
from ..result import Status, succeeded
from ..stopping import Stopping, Verdict
from ._false_minima import has_unseen_slope
from ._fit import Fit
from ._model import noise
from ._scales import Linearised

# The iterations without a new low of the cost or the promise, after which the general test is due.
_IDLE_ITERATIONS = 6
# The iterations in which a variable recedes and the cost hardly falls, after which it diverges.
_RECEDING_ITERATIONS = 4


@dataclass
class _Record:
    first_cost: Tensor
    iterations: Tensor
    lowest: Tensor
    least_promised: Tensor
    idle: Tensor
    receding: Tensor
    ranges: Tensor
    #: That of the general test, once it has run; and the problems that have had it.
    general: Any
    doubted: Tensor
    #: The cost that the last plan could not have gone below, and the problems in which one did.
    bound: Tensor
    surprised: Tensor


@dataclass(frozen=True)
class GaussNewtonTest(Stopping):
    """A problem has converged when the Newton step from its point is negligible, as in `minimize`.

    The Gauss–Newton step says when that is likely, and the Jacobian gives the scales and a
    preconditioner, so that a few products with the true Hessian confirm it, saddles excluded. What
    this cannot confirm, such as a minimum at which J is singular, is left to `NewtonTest`.
    """

    general: NewtonTest = field(default=NewtonTest())

    def start(self, problem: Any, here: Sample) -> _Record:
        zeros, endless = problem.column(0), problem.column(math.inf)
        never = problem.column(False)
        cost = here.cost
        return _Record(
            cost, zeros, cost, endless, zeros, zeros, endless, None, never, -endless, never
        )

    def judge(self, problem: Any, state: Any, running: Tensor) -> Verdict:
        fit: Fit = problem
        record, here, scales, step = state.record, state.here, state.scales, state.plan.step
        stepped, square = fit.iterations > record.iterations, state.model.square
        lower = here.cost < record.lowest - fit.eps**0.75 * square
        lower |= state.promised < 0.5 * record.least_promised
        record.idle = (record.idle + stepped) * ~(stepped & lower)
        # A column fades as its variable runs away, and each step takes that a good deal further.
        away = (scales.norms < 1e-4 * scales.longest) & (step.abs() > 1e-2 * scales.ranges)
        settled = record.lowest - here.cost <= 100 * tolerance(fit) * here.cost.abs()
        further = (away & (scales.ranges > 1.001 * record.ranges)).any(-1, keepdim=True)
        record.ranges = scales.ranges
        if (receding := stepped & further).any():
            settled = settled & _at_rest(state, ~away)
        record.receding = (record.receding + receding) * settled
        diverging = running & (record.receding >= _RECEDING_ITERATIONS)
        record.iterations, record.lowest = fit.iterations, record.lowest.minimum(here.cost)
        record.least_promised = record.least_promised.fmin(state.promised)
        record.surprised = record.surprised | (stepped & (here.cost < record.bound))
        record.bound = here.cost - 10 * (state.promised + scales.noise(here.cost))
        near = scales.negligible(step, state.promised)
        stuck = record.idle >= _IDLE_ITERATIONS
        stuck = stuck if state.exhausted is None else stuck | state.exhausted
        met = fit.column(False) if fit.gtol is None else fit.norm(here.x, here.grad) <= fit.gtol
        # A batch is tested in one go, since every evaluation is one of all its problems.
        waiting = near | stuck | met | diverging
        if (running & ~waiting).any():
            return Verdict(waiting=waiting)
        untested = torch.where(met, Status.CONVERGED, Status.DIVERGING)
        suspect = record.surprised | stuck | ((scales.norms == 0) & fit.free).any(-1, keepdim=True)
        wrong = has_unseen_slope(fit, state, running & suspect & ~met & ~diverging)
        untested = untested.where(~wrong, Status.STALLED)
        if not (due := running & ~(met | diverging | wrong)).any():
            return Verdict(met | diverging | wrong, untested)
        ended, status, better = _confirmed(fit, state, due & ~record.doubted)
        if (doubtful := due & ~ended).any():
            fit.prepare_general_test(here)
            record.general = record.general or self.general.start(fit, here)
            record.general.total, record.doubted = record.first_cost - here.cost, doubtful
            over, how, found = self.general._test(fit, record.general, here, doubtful)
            ended, status = ended | (over & doubtful), how.where(doubtful, status)
            status = status.where(~_on_plateau(fit, state, doubtful & over), Status.DIVERGING)
            better = found.where(doubtful, better)
            record.idle, record.least_promised = fit.column(0), fit.column(math.inf)
        if fit.gtol is not None and fit.tol is None:
            missed = fit.norm(better.x, better.grad) > fit.gtol
            status = status.where(~(missed & succeeded(status)), Status.ROUNDING_FLOOR)
        return Verdict(ended | ~due, status.where(due, untested), better=better)


def _at_rest(state: Linearised, chosen: Tensor) -> Tensor:
    """Whether no chosen coordinate has much to gain alone, as it may if damping holds it back."""
    model, scales = state.model, state.scales
    gains = model.gradient.square() / (scales.norms.square() + scales.damping(0))
    return ~(chosen & (gains > 0.1 * model.square)).any(-1, keepdim=True)


def _on_plateau(fit: Fit, state: Linearised, mask: Tensor) -> Tensor:
    """Whether the solve has lost a variable far out, where going further costs nothing.

    In floating point that is a flat floor, but the residuals have only underflowed or saturated.
    """
    x, model, scales = state.here.x, state.model, state.scales
    faded = model.chart.rows((scales.norms < fit.eps**0.5 * scales.longest).double()) != 0
    lost = faded & fit.flat_entries & (x.abs() > 30 * fit.start.abs()) & (fit.start != 0)
    if not (mask := mask & lost.any(-1, keepdim=True) & (model.square > 2 * scales.decrease)).any():
        return mask
    further = fit.cost(fit.retract(x, x.double().where(lost & mask, 0)))
    return mask & (further <= state.here.cost + fit.noise(state.here))


def _confirmed(fit: Fit, state: Linearised, mask: Tensor) -> tuple[Tensor, Tensor, Sample]:
    """Which problems in `mask` are at a minimum, their statuses, and the points after the step."""
    here, model, scales, eps = state.here, state.model, state.scales, fit.eps
    # The rounding of J gives a free gauge a slope, along which undamped steps go far and gain
    # nothing. Once they have shown that, the damping of the factorisation is kept to judge by.
    idle = fit.algebra is not None and bool(state.record.idle >= _IDLE_ITERATIONS)
    known = not idle and (state.undamped | ~mask).all()
    step, solved = state.plan if known else model.plan(scales.damping(idle * eps**0.75), True)
    promised, blur = model.promised(step), scales.noise(here.cost)
    rounding = eps * model.square + 8 * scales.floor**2
    close = (step.abs() <= 1e-3 * scales.ranges + scales.distance).all(-1, keepdim=True)
    rounded = (close & (promised <= rounding)) | (idle & (promised <= blur))
    near = scales.negligible(step, promised, 3)
    # A column that has faded away no longer says where its variable belongs.
    faded = (scales.norms < eps**0.5 * scales.longest).any(-1, keepdim=True)
    # Residuals that have vanished are at a minimum whatever the Hessian, unless a loss hid them.
    # A column counts as dependent within 30 roundings, so that many may be left.
    vanished = 2 * scales.decrease + (30 * scales.floor * model.degenerate) ** 2
    exact = mask & solved & near & (model.square <= vanished)
    for roots in (a for a in model.roots if a is not None):
        seen = (roots > eps).all(-1, keepdim=True)
        exact = exact & (seen.all() if fit.algebra else seen)
    mask = mask & solved & (near | rounded) & ~(faded | model.degenerate | exact)
    if mask.any():
        newton, sound = _newton_step(fit, state, step, mask)
        small = scales.negligible(newton, model.energy(newton) / 2, 10)
        # A correction that has only drifted along a gauge refutes nothing.
        adrift = model.energy(newton - step) / 2 <= rounding
        adrift = adrift & (dot(model.gradient, newton).abs() <= blur)
        mask = mask & sound & (small | adrift | (rounded & ~near))
        step = newton.where(mask & near & small, step)
    ended, status = mask | exact, torch.where(near, Status.CONVERGED, Status.ROUNDING_FLOOR)
    moving = ended & near & (fit.iterations > 0)
    if not moving.any():
        return ended, status, here
    move = model.chart.rows(step.where(moving & (scales.norms > 0), 0))
    trial, after = fit.linearise(fit.evaluate(fit.advance(here.x, move).where(moving, here.x)))
    flatter = length(after.gradient / scales.lengths, 1) <= length(
        model.gradient / scales.lengths, 1
    )
    level = trial.cost <= here.cost + fit.noise(here) + scales.floor * model.square.sqrt()
    return ended, status, trial.where(moving & level & flatter.unsqueeze(-1), here)


def _newton_step(fit: Fit, state: Linearised, step: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Corrects a Gauss–Newton step; and says whether that met only positive curvature.

    The Hessian is shifted by the slopes, which along a set of equivalent minima are what bend it.
    The solve starts off at random, so it cannot end without meeting the way out of a saddle.
    """
    model, scales, chart = state.model, state.scales, state.model.chart
    least = fit.eps**0.75 * scales.lengths.square()
    damping = scales.damping(0).maximum(least)
    shift = damping + (model.gradient.abs() / scales.ranges).where(scales.ranges > 0, 0).minimum(
        1e-3 * scales.lengths.square()
    )
    if all(fit.forward):  # The Jacobian has just been checked, and it took second derivatives.
        fit.second_order.trust_autograd()
    hessian, generator = fit.hessian(state.here), fixed_generator()

    def product(p: Tensor) -> Tensor:
        return chart.lowered(hessian(chart.rows(p))).where(fit.free, 0)

    b = model.random_gradient(generator) + damping.sqrt() * noise(step, step.shape[1:], generator)
    guess = model.inverse(b * fit.free, damping)
    size = (model.energy(step) + 1e-4 * scales.decrease) / dot(b, guess)
    guess = (0.3 * size.sqrt() * guess).where(mask, 0)
    start = (step + guess).where(mask, 0)
    found = truncated_cg(
        fit.flat,
        fit.flat.start,
        lambda p: product(p) + shift * p,
        -model.gradient - product(start) - shift * guess,
        mask,
        goal=1e-4,
        max_products=100 + 4 * step.shape[-1] if fit.algebra and not fit.algebra.direct else 100,
        precondition=lambda r: model.inverse(r, damping),
    )
    return start + found.step, found.solved & ~found.flat
