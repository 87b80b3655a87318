"""Levenberg–Marquardt, with each variable damped by its own column of the Jacobian (Moré, 1978)."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from .._arrays import Array, largest, on_host, some
from ..result import Status
from ..sample import Sample
from ..solver import Solver
from ..stopping import State, Verdict
from ._fit import NEAREST_TO_BOUND, Fit
from ._model import Model, choose
from ._runaway import RECEDING_STEPS, receding
from ._scales import Scales
from ._secants import MOST_PAIRS, Pair, improved

# The first damping. A graph is close to linear but for its long, soft bends, which that would slow.
_FIRST_DENSE, _FIRST_WITH_LANDMARKS, _FIRST_OF_GRAPH = 1e-3, 1e-4, 1e-8
# A step is accepted if it gains the first share of its predicted reduction, and good at the second.
_ACCEPTED, _GOOD = 1e-4, 0.75
# A step is corrected again if the last correction has left only this share of its shortfall.
_NEARING = 0.25
# After a step that gains within the first share of its prediction, the damping may fall this far.
_EXACT, _QUICK_FALL = 0.1, 0.01
# Unless it is that exact, a step of so many times the point tends to land on a far plateau.
_LEAP = 100
# A step after which a dense column is this much shorter has carried its variable onto a plateau.
# Under the damping beside it a step is too short for that, and the column has a zero there.
_COLLAPSE, _CAUTIOUS = 1e-2, 1e3
# Below these shares of ‖r‖², a predicted reduction calls for precise steps, and then for secants.
_NEAR, _ENDGAME = 0.1, 1e-2
# A test is due at a step of this power of `tol`, beside the point or the residuals. Newton steps
# with one dense Hessian then finish quickly; in a sparse problem a single one should.
_DENSE_DUE, _SPARSE_DUE = 0.4, 0.6
# It waits while a step of this share of the point has a visible reduction.
_LONG = 1e-3
# Toward a singular minimum it is due after so many negligible steps. One may be due to damping.
_SHORT_STEPS = 3
# If that was too early, the next is due when the predicted reduction has fallen by this factor.
_FURTHER = 1e-4
# Secants are not worth their time while the predicted reduction falls by more than this a step.
_SLOW = 1e-2
# Under this damping a step is below the rounding of any point.
_MOST_DAMPING = 1e30


@dataclass
class Linearised(State):
    model: Model
    scales: Scales
    #: The damping as a share, and the diagonal that it adds to JᵀJ.
    damping: Array
    diagonal: Array
    #: The next step, and its predicted reduction.
    step: Array
    predicted: Array
    #: The predicted reduction above which no test is due.
    bar: Array | float = np.inf
    #: The problems whose cost has settled, but whose test waits for the end of a valley.
    valley: Array | None = None
    #: How many steps in a row have been negligible, and yet slow to shrink.
    short: Array | int = 0
    #: How many have only taken landmarks further away.
    receding: Array | int = 0
    pairs: list[Pair] = field(default_factory=list)


class _Found(NamedTuple):
    sample: Sample
    model: Model
    #: The step that led there, its damping, and its reduction as a share of the predicted one.
    step: Array
    damping: Array
    ratio: Array
    exhausted: Array
    #: The problems whose step of L-BFGS was refused.
    misled: Array


@dataclass(frozen=True)
class LevenbergMarquardt(Solver):
    """An iteration raises its damping until a step lowers the cost.

    JᵀJ leaves out the curvature of the residuals and of the loss, which makes convergence linear
    where those matter. So near the end it only starts a few updates of L-BFGS.
    """

    max_iterations: ClassVar[int] = 5000

    @property
    def name(self) -> str:
        return "levenberg-marquardt"

    def start(self, problem: Any, here: Sample) -> Linearised:
        model, first = problem.linearised(here.x)[1], _FIRST_DENSE
        if algebra := problem.algebra:
            graph = algebra.direct and not algebra.factoriser.landmarks
            first = _FIRST_OF_GRAPH if graph else _FIRST_WITH_LANDMARKS
        damping = np.full_like(model.square, first)
        return _planned(here, Scales(problem, model, None), damping, False)

    def step(self, problem: Any, state: Linearised, active: Tensor) -> Linearised:
        fit: Fit = problem
        mask = on_host(active)
        found = _search(fit, state, mask)
        # Nielsen's rule, but quicker to trust a model that has proved exact.
        least = np.where(abs(found.ratio - 1) < _EXACT, _QUICK_FALL, 1 / 3)
        factor = np.maximum(1 - (2 * found.ratio - 1) ** 3, least)
        if state.valley is not None:  # There a reduction may be hidden only by the damping.
            hidden = state.valley & (state.predicted <= state.scales.noise)
            factor = np.where(hidden, _QUICK_FALL, factor)
        damping = found.damping * choose(mask & ~found.exhausted, factor, 1)
        share = state.predicted / state.model.square
        scales = Scales(fit, found.model, state.scales)
        precise = not some(share >= _NEAR)
        after = _planned(found.sample, scales, np.maximum(damping, fit.eps**2), precise)
        slow = after.predicted > _SLOW * state.predicted
        after.exhausted, fit.quick = found.exhausted, choose(mask, ~slow, fit.quick)
        _mark_ready(state, after, slow, mask)
        if fit.algebra and some(share < _ENDGAME):
            after.receding = receding(state.scales, scales, after.step, state.receding)
        if some(late := (share < _ENDGAME) & (bool(state.pairs or fit.algebra) | slow)):
            steady = (found.damping == state.damping) & (after.damping <= state.damping)
            if some(late := late & mask & steady):
                after.pairs = _pairs(state, found, after, late)
        return after

    def judge(self, problem: Any, state: Linearised, running: Tensor) -> Verdict:
        if problem.algebra and np.all(state.receding >= RECEDING_STEPS):
            return Verdict(running, Status.DIVERGING)
        return super().judge(problem, state, running)


def _search(fit: Fit, state: Linearised, active: Array) -> _Found:
    """Try the step of L-BFGS if there is one; then the planned step; then ever shorter ones.

    A step that falls short of its prediction is first corrected for the curve of the residuals
    along it, by the chord method. That costs no factorisation, and follows a narrow valley.
    """
    model, scales, damping, chart = state.model, state.scales, state.damping, state.model.chart
    step, predicted, diagonal = state.step, state.predicted, state.diagonal
    move, secant = improved(state.pairs, model.gradient, step)
    searching, late = active, False
    corrected = misled = np.zeros(active.shape, np.bool_)
    taken = turn = np.zeros(step.shape)
    ratio, growth = misled + 1.0, 2.0
    earlier = ratio
    while True:
        hopeful = (predicted > 0) & (damping < (0 if late else _MOST_DAMPING))
        taken = choose(searching, choose(hopeful, move, 0), taken)
        evaluation = fit.evaluate(fit.advance(chart, taken))
        cost, entries = evaluation.reading
        moved = largest(entries != chart.entries)
        searching, fall = searching & moved, model.cost - cost
        # Where rounding hides the reduction, the model is believed, and the damping stays.
        hidden = np.maximum(predicted, -fall) <= scales.noise
        ratio = choose(searching, choose(~hidden, fall / predicted, 0.5), ratio)
        searching = searching & ~(hidden | (abs(ratio - 1) <= _EXACT))
        nearing, earlier = ~corrected | (1 - ratio < _NEARING * (1 - earlier)), ratio
        if some(corrected := searching & (ratio < _GOOD) & nearing & ~secant):
            slopes = model.adjoint(evaluation.residuals(model.roots), corrected)
            turn = move - step - model.inverse(slopes + diagonal * move, diagonal)
            corrected = corrected & (scales.square(turn) < scales.square(step) / 4)
        if some(doubtful := searching & (ratio > _ACCEPTED) & ~corrected):
            leaps = (scales.square(taken) > _LEAP**2 * scales.way) & (scales.way > 0)
            searching = searching & (leaps | ~doubtful)
        if not some(searching):
            sample, new = fit.linearise(evaluation)
            if not some(searching := moved & _is_broken(new, scales, damping, fit)):
                exhausted = active & ~(moved | late)
                return _Found(sample, new, taken, damping, ratio, exhausted, misled)
        late = fit.out_of_time()
        failed = searching & ~secant & ~corrected
        misled, secant = misled | (searching & secant), secant & ~searching
        if some(failed):
            # A tiny damping has far to rise, so from the third failure on the Rayleigh quotient of
            # the step sets it, to make the next `growth` times shorter.
            quotient = model.energy(step) / scales.square(step)
            quotient = np.where(np.isfinite(quotient) & (growth >= 8), quotient, 0)
            damping = np.where(failed, growth * damping + (growth - 1) * quotient, damping)
            growth = growth * (1 + failed)
            step = choose(failed, model.step(diagonal := scales.damping(damping), False), step)
            predicted = model.predicted(step)
        move = choose(corrected, step + turn, step)


def _is_broken(new: Model, scales: Scales, damping: Array, fit: Fit) -> Array | bool:
    """Whether a step has led to where the Jacobian is of no use."""
    broken = not new.finite and largest(~np.isfinite(new.norms + new.gradient))
    if fit.algebra or not some(collapsed := new.chart.pooled(new.norms) < _COLLAPSE * scales.norms):
        return broken
    return broken | (largest(collapsed) & (damping < _CAUTIOUS))


def _planned(here: Sample, scales: Scales, damping: Array, precise: bool) -> Linearised:
    model, fit = scales.model, scales.fit
    step = model.step(diagonal := scales.damping(damping), precise)
    predicted, fit.floor = model.predicted(step), scales.floor
    return Linearised(here, model, scales, damping, diagonal, step, predicted, ready=predicted < 0)


def _mark_ready(before: Linearised, state: Linearised, slow: Array, active: Array) -> None:
    """A test is due once the cost has settled, or `slow` steps stay within `tol`.

    No share of an earlier cost is negligible, since a poor start may cost 1e100 times the minimum.
    """
    scales, fit, square = state.scales, state.scales.fit, state.model.square
    tol = fit.tolerance or fit.default_tol
    share = tol ** (2 * (_SPARSE_DUE if fit.algebra else _DENSE_DUE))
    ready = (state.predicted <= share * square) | (square <= scales.floor**2 + fit.underflow)
    if some(ready) and not fit.algebra:
        state.valley = ready & _is_in_a_valley(state, state.damping <= before.damping)
        ready &= ~state.valley
    if some(slow):
        state.short = (before.short + 1) * (slow & scales.negligible(state.step, tol))
        futile = (state.predicted <= scales.floor**2) & (state.model.cost >= before.model.cost)
        ready |= (state.short >= _SHORT_STEPS) | futile
    # A problem that was ready and yet has taken a step has failed its test.
    state.bar = np.where(active & before.ready, _FURTHER * before.predicted, before.bar)
    state.ready = ready & (state.predicted <= state.bar)


def _is_in_a_valley(state: Linearised, relaxing: Array) -> Array:
    """Whether a long step still has something to gain, however little beside the cost.

    Off the floor of a curved valley the true Hessian has a curvature along it that JᵀJ rightly
    lacks, so Newton steps would crawl. Where the damping is `relaxing`, it is taken to vanish.
    """
    model, scales = state.model, state.scales
    step = choose(relaxing, model.step(scales.damping(0), True), state.step)
    long = scales.square(step) > _LONG**2 * scales.way
    valley: Array = long & (model.predicted(step) > scales.noise)
    return valley


def _pairs(state: Linearised, found: _Found, after: Linearised, late: Array) -> list[Pair]:
    """The secant pairs in the new chart, with that of the last step, for the `late` problems."""
    old, chart = state.model.chart, after.model.chart
    s = found.step
    if old.gaps is not None:
        s = np.maximum(s, (NEAREST_TO_BOUND - 1) * old.gaps)
    carry = chart.transition_from(old)
    pairs = [
        Pair(carry(a.s), carry(a.y), carry(a.image), a.rho * (late & ~found.misled))
        for a in state.pairs[1 - MOST_PAIRS :]
    ]
    y = after.model.gradient - carry(state.model.gradient)
    return [*pairs, Pair.of(carry(s), y, carry(state.step) - after.step, late)]
