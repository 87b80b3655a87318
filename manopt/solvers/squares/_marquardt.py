"""Levenberg–Marquardt, with each variable damped by its own column of the Jacobian (Moré, 1978)."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._objective import Sample
from ..solver import Solver
from ..stopping import Stopping
from ._fit import Fit
from ._model import Model
from ._scales import Linearised, Scales
from ._secants import MOST_PAIRS, Pair, improved, without
from ._verdict import GaussNewtonTest

# The first damping. A graph is close to linear but for its long, soft bends, which that would slow.
_FIRST_DENSE, _FIRST_WITH_LANDMARKS, _FIRST_OF_GRAPH = 1e-3, 1e-4, 1e-8
# A step after which a dense column is this much shorter has carried its variable onto a plateau.
_COLLAPSE = 1e-2
# Below this share of ‖r‖², a promised decrease is near enough the end for secants to hold.
_ENDGAME = 1e-2


@dataclass
class _State(Linearised):
    damping: Tensor
    pairs: list[Pair] = field(default_factory=list)


class _Found(NamedTuple):
    sample: Sample
    model: Model
    #: The damping that led there, and the decrease as a share of the one promised.
    damping: Tensor
    ratio: Tensor
    exhausted: Tensor
    #: The problems whose step of L-BFGS was refused.
    misled: Tensor


@dataclass(frozen=True)
class LevenbergMarquardt(Solver):
    """An iteration raises its damping until a step lowers the cost.

    JᵀJ leaves out the curvature of the residuals and of the loss, which makes convergence linear
    where those matter. So near the end it only starts a few updates of L-BFGS.
    """

    max_iterations: ClassVar[int] = 5000

    stopping: Stopping = field(default=GaussNewtonTest(), kw_only=True)

    def start(self, problem: Any, here: Sample) -> _State:
        _, model = problem.linearised(here.x)
        scales = Scales.of(problem, model, None)
        damping = problem.column(_FIRST_DENSE)
        if algebra := problem.algebra:
            graph = algebra.direct and not algebra.factoriser.landmarks
            damping = problem.column(_FIRST_OF_GRAPH if graph else _FIRST_WITH_LANDMARKS)
        plan = model.plan(scales.damping(damping), False)
        promised = model.promised(plan.step)
        return _State(here, model, scales, plan, promised, problem.column(False), damping)

    def step(self, problem: Any, state: _State, active: Tensor) -> _State:
        fit: Fit = problem
        here, planned = state.here, state.model.chart.rows(state.plan.step)
        found = _search(fit, state, *improved(fit, here, state.pairs, planned), active)
        # Nielsen's rule, but quicker to trust a model that has proved exact.
        least = torch.where((found.ratio - 1).abs() < 0.1, 0.01, 1 / 3)
        factor = (1 - (2 * found.ratio - 1) ** 3).maximum(least).where(active & ~found.exhausted, 1)
        after = _planned(fit, state, found, (found.damping * factor).clamp_min(fit.eps**2))
        late = (state.promised < _ENDGAME * state.model.square) & (after.damping <= state.damping)
        if (late := late & active & (found.damping == state.damping)).any():
            x = found.sample.x
            grad, before = fit.transport(
                here.x, x, torch.stack([here.grad, planned]).where(late, 0)
            )
            now = found.model.chart.rows(after.plan.step)
            pair = Pair(-fit.toward(x, here.x), found.sample.grad - grad, before - now)
            after.pairs = without([*without(state.pairs, found.misled), pair][-MOST_PAIRS:], ~late)
        return after


def _search(fit: Fit, state: _State, move: Tensor, secant: Tensor, active: Tensor) -> _Found:
    """Try `move`; then the planned step, if that was a `secant` one; then ever shorter steps.

    A step that falls short of its promise is first corrected for the curve of the residuals along
    it, which costs no factorisation and follows a narrow valley.
    """
    here, model, scales, damping = state.here, state.model, state.scales, state.damping
    noise = scales.noise(here.cost)
    step, promised, x, searching = state.plan.step, state.promised, here.x, active
    exhausted = corrected = misled = fit.column(False)
    ratio, growth = fit.column(1), fit.column(2)
    while True:
        trial = fit.advance(here.x, move.where(searching, 0).nan_to_num(0, 0, 0))
        lost = (trial == here.x).all(-1, keepdim=True) | ~(damping < 1e30) | ~(promised > 0)
        exhausted = exhausted | (searching & lost)
        searching = searching & ~lost & (not fit.out_of_time() or x is here.x)
        x = trial.where(searching, x)
        evaluation = fit.evaluate(x)
        fall = here.cost - evaluation.cost
        # Where rounding hides the decrease, the model is believed, and the damping stays.
        hidden = (promised <= noise) & (fall >= -noise)
        ratio = (fall / promised).where(~hidden, 0.5).where(searching, ratio)
        corrected = searching & (ratio < 0.75) & ~(corrected | secant | hidden)
        turn = torch.zeros_like(step)
        if corrected.any():
            diagonal, residuals = scales.damping(damping), evaluation.residuals(model.roots)
            turn = -model.inverse(model.adjoint(residuals) + diagonal * step, diagonal)
            corrected = corrected & (scales.square(turn) < scales.square(step) / 4)
        searching = searching & (corrected | ~(ratio > 1e-4))
        if not searching.any():
            sample, new = fit.linearise(evaluation)
            norms = new.chart.pooled(new.norms)
            collapsed = (norms < _COLLAPSE * scales.norms) & (damping < 1e3) & (not fit.algebra)
            broken = (collapsed | ~(norms + new.gradient).isfinite()).any(-1, keepdim=True)
            if not (searching := broken & (x != here.x).any(-1, keepdim=True)).any():
                return _Found(sample, new, damping, ratio, exhausted, misled)
        x, failed = here.x.where(searching, x), searching & ~secant & ~corrected
        misled, secant = misled | (searching & secant), secant & ~searching
        if failed.any():
            # A tiny damping has far to rise, so from the third failure on the Rayleigh quotient of
            # the step sets it, to make the next `growth` times shorter.
            quotient = (model.energy(step) / scales.square(step)).nan_to_num(0, 0, 0)
            raised = growth * damping + (growth - 1) * quotient * (growth >= 8)
            damping, growth = raised.where(failed, damping), (2 * growth).where(failed, growth)
            step = model.plan(scales.damping(damping), False).step.where(failed, step)
            promised = model.promised(step)
        move = model.chart.rows(step + turn.where(corrected, 0))


def _planned(fit: Fit, state: _State, found: _Found, damping: Tensor) -> _State:
    model, scales = found.model, Scales.of(fit, found.model, state.scales)
    precise = bool((state.promised < 0.1 * state.model.square).all())
    diagonal, least = scales.damping(damping), scales.damping(0)
    plan = model.plan(diagonal, precise)
    promised = model.promised(plan.step)
    # A step that only its damping makes negligible proves nothing.
    undamped = (diagonal <= 2 * least).all(-1, keepdim=True) & precise
    held_back = scales.negligible(plan.step, promised) & ~undamped
    if held_back.any():
        damping = damping.where(~held_back, fit.eps**2)
        plan = model.plan(scales.damping(damping), True)
        promised = model.promised(plan.step)
    after = _State(found.sample, model, scales, plan, promised, undamped | held_back, damping)
    after.exhausted = found.exhausted
    return after
