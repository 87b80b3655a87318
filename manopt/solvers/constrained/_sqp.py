"""Sequential quadratic programming with the exact Hessian (Nocedal and Wright, chapter 18)."""

import functools

import numpy as np
from torch import Tensor

from .._arrays import Array, every, finite, read, some
from ..sample import Sample
from ._constraints import ROUNDINGS
from ._expansion import Expansion, Trace
from ._problem import OWN_UNITS, Constrained
from ._quadratic import SINGULAR, Programme, positive_inverse, times, top, total

# A problem that has not settled after so many steps is left to the augmented Lagrangian.
_MOST_STEPS = 100
# Armijo's share of the predicted reduction, the factor of each backtrack, and the most trials.
_ARMIJO, _BACKTRACK, _TRIALS = 1e-4, 0.3, 12
# The radius grows to this multiple of a full step, and no step is longer than that many radii.
_GROWTH, _LONGEST = 3, 10
# The ℓ1 merit function is exact if its weights exceed the multipliers; they do by this factor.
_MARGIN = 1.5
# Linearised constraints contradict each other if a step leaves this share of their violation. They
# are then met as far as a least-squares step with this damping meets them.
_CONTRADICTION, _DAMPING = 1e-3, 1e-2
# A short step is rounding if it is still this share of the last.
_STAGNANT = 0.9
# A fall of the merit function is visible at this multiple of its noise.
_VISIBLE = 2
# Constraints balance the gradient if what is left of it is within this share of their terms.
_BALANCED = 1e-2


class Conditions:
    """How far the expansion's point is from the KKT conditions, where 1 is each variable's size."""

    def __init__(self, model: Expansion, equal: Array) -> None:
        self.model, self.equal = model, equal
        #: The length of each constraint's gradient, and its violation.
        self.lengths = np.sqrt(np.einsum("pij,pij->pi", model.jacobian, model.jacobian))
        self.broken, self.residual = self.excess(model.values), top(model.residual)

    def excess(self, values: Array) -> Array:
        return np.where(self.equal, abs(values), np.maximum(values, 0))


class Step:
    """The solution of the quadratic programme.

    Curvature is raised to the slope over the `radius`. That bounds the step as a trust region
    would, and vanishes at a solution, so that convergence stays quadratic.
    """

    def __init__(self, at: Conditions, radius: Array) -> None:
        self.at, model, equal = at, at.model, at.equal
        self.model = model
        gradient, values, jacobian, y = model[2:6]
        per_length = np.where(at.lengths > 0, 1 / at.lengths, 0)
        normals = jacobian * (per_length * (equal | (y > 0)))[..., None]
        slope, bend = top(gradient), top(model.hessian.reshape(len(y), -1))
        size, least = slope + bend, np.minimum(at.residual + top(y * values), slope) / radius
        least = np.maximum(least, np.where(size > 0, SINGULAR * size, 1))
        inverse = positive_inverse(model.hessian, normals, least)
        self.programme = Programme(inverse, gradient, jacobian, equal)
        self._forgiven: Array | float = 0
        self._solve(y)
        left = top(np.maximum(self.left - model.rounding, 0) * per_length)
        relaxed = left > _CONTRADICTION * (top(at.broken * per_length) + self.size)
        if some(relaxed):  # The normal step of Byrd and Omojokun.
            plain = Programme(np.eye(gradient.shape[-1]), 0 * gradient, jacobian, equal)
            rest = values + times(jacobian, plain.solve(values, 0 * y, _DAMPING)[0])
            self._forgiven = np.where(equal | (rest > 0), rest, 0) * relaxed
            self._solve(y * ~relaxed)

    def _solve(self, start: Array) -> None:
        model = self.model
        self.direction, self.multipliers = self.programme.solve(
            model.values - self._forgiven, start
        )
        self.left = self.at.excess(model.values + times(model.jacobian, self.direction))
        self.size = top(self.direction)

    def corrected(self, values: Array) -> Array:
        """With a second-order correction for the `values` at its end, against Maratos' effect."""
        bent = values - self._forgiven - times(self.model.jacobian, self.direction)
        return self.programme.solve(bent, self.multipliers)[0]

    @functools.cached_property
    def next_multipliers(self) -> Array:
        """Those that the step would have under the true Hessian."""
        model = self.model
        gradient = model.gradient + times(model.hessian, self.direction)
        return self.programme.refit(gradient, self.multipliers)


class SQP:
    """Steps with a line search on the ℓ1 merit function. It tells `problem` how each has ended."""

    def __init__(self, problem: Constrained, x: Tensor) -> None:
        self.problem, self.steps = problem, 0
        multipliers, sizes = read(problem.multipliers, problem.variables.sizes(x).expand_as(x))
        self.sizes = sizes[:, problem.second_order.basis.members]
        self.radius, self.weights = np.ones((problem.count, 1)), np.zeros_like(multipliers)
        #: The greatest size that the terms of the gradient have had.
        self.most = np.zeros_like(self.radius)
        self._expand(problem.trace(x), multipliers)

    def _expand(self, trace: Trace, multipliers: Array) -> None:
        problem = self.problem
        sizes = problem.variables.magnitudes(trace.x)
        self.here, model, own, self.sound = trace.expand(problem, multipliers, sizes)
        self.values, self.model = trace.values, model
        # A variable that passes through zero keeps its size, up to that of the others or 1.
        self.sizes = np.fmax(own, np.fmin(self.sizes, np.maximum(top(own), 1)))
        model, self.shares = model.scaled(self.sizes), own / self.sizes
        if not every(self.sound):
            model = Expansion(
                model.basis, *((a.T * self.sound.T).T for a in map(finite, model[1:]))
            )
        self.at = Conditions(model, problem.equal)
        self._step: Step | None = None

    @property
    def step(self) -> Step:
        """A point that meets the conditions to rounding never asks for it."""
        self._step = self._step or Step(self.at, self.radius)
        return self._step

    def advance(self, mask: Array) -> Sample:
        problem, step = self.problem, self.step
        trace, t, length, gained = self._search(mask & self.sound & np.isfinite(step.size))
        # The radius holds a step back that is only a fraction as long, so it must grow by itself.
        felt = _LONGEST * length > self.radius
        longer = np.maximum(self.radius * (1 + felt), _GROWTH * length)
        shorter = np.maximum(length, self.radius / _LONGEST)
        self.radius = np.where(
            t >= self._first_trial(), longer, np.where(t > 0, shorter, self.radius)
        )
        y = self.model.multipliers
        self._expand(trace, np.where(t > 0, y + t * (step.next_multipliers - y), y))
        self.steps += 1

        problem.take(
            self.here.x, problem.column(self.model.multipliers), self.values, mask, self.model
        )
        self._report(mask, t == 0, step.size, gained)
        return self.here

    def _report(self, mask: Array, stood: Array, earlier: Array, gained: Array) -> None:
        """After a step of the `earlier` size, which those that `stood` could not take.

        Around a tiny feasible set all steps are short, so one that has visibly `gained` is not
        taken for rounding, nor for the last if the constraints do not yet balance the gradient.
        """
        problem, at, model, tol = self.problem, self.at, self.model, self.problem.feasibility
        allowed = problem.allowed(at.lengths, model.rounding)
        short = np.where(problem.equal | (model.multipliers > 0), abs(model.values), at.broken)
        met = top(short > allowed) == 0
        # A step is also short where the curvature is huge, as that of x log x is near zero.
        terms = top(abs(at.model.gradient) + times(abs(at.model.hessian), self.shares))
        terms = terms + (force := top(model.multipliers * at.lengths))
        self.most = np.fmax(self.most, terms)
        early = gained & (force > 0) & (at.residual > _BALANCED * force)
        # Along a flat direction, the step from a gradient that is only rounding need not be short.
        done = at.residual <= ROUNDINGS * max(problem.eps, SINGULAR) * terms
        if every(self.sound & met & done & ~early | ~mask):
            problem.report(mask, True, True)
            return
        step, stationary = self.step, at.residual <= np.maximum(tol**0.5 * terms, tol * self.most)
        if some(close := met & stationary & ~done & (step.size <= tol)):
            drift = top((step.next_multipliers - model.multipliers) * at.lengths)
            done |= close & (drift <= OWN_UNITS * tol * terms)
        stagnant = ~gained & (step.size >= _STAGNANT * earlier)
        floor = (stood | stagnant) & (step.size <= problem.eps ** (1 / 3))
        mends = top(step.left > np.maximum(at.broken / 2, allowed)) == 0
        settled = self.sound & ((met & done & ~early) | (floor & mends & stationary))
        failed = ~self.sound | stood | (floor & ~mends) | (self.steps >= _MOST_STEPS)
        problem.report(mask, met, settled)
        problem.by_rounds = problem.by_rounds | (mask & failed & ~settled)

    def _first_trial(self) -> Array:
        share: Array = np.fmin(1, _LONGEST * self.radius / self.step.size)
        return share

    def _search(self, mask: Array) -> tuple[Trace, Array, Array, Array]:
        """The point reached, the multiple and length of the step, and whether its gain shows."""
        problem, step, at, model = self.problem, self.step, self.at, self.at.model
        # Powell's rule lets a weight fall slowly.
        needed = _MARGIN * abs(step.multipliers)
        self.weights = weights = np.where(
            mask, np.fmax(needed, (self.weights + needed) / 2), self.weights
        )
        merit = model.cost + total(weights * at.broken)
        predicted = total(weights * (at.broken - step.left)) - total(
            model.gradient * step.direction
        )
        noise = ROUNDINGS * problem.eps * (abs(model.cost) + total(abs(model.gradient)))
        noise = noise + total(weights * model.rounding)
        t = self._first_trial() * mask
        move, pending = np.where(mask, t * step.direction, 0), mask
        for trial in range(_TRIALS + 1):
            trace = self._trace(move)
            cost, values = read(trace.cost, trace.values)
            fall = merit - cost - total(weights * at.excess(values))
            pending = pending & ~((fall >= _ARMIJO * t * predicted - noise) & (fall < np.inf))
            if trial == _TRIALS or not some(pending):
                break
            shrinking = pending
            if trial == 0 and some(full := pending & (t == 1) & np.isfinite(fall)):
                corrected = step.corrected(
                    np.where(full, np.fmax(values, model.values.min()), model.values)
                )
                full &= top(corrected - step.direction) < step.size
                move, shrinking = np.where(full, corrected, move), pending & ~full
            t = np.where(shrinking, _BACKTRACK * t * (trial < _TRIALS - 1), t)
            move = np.where(shrinking, t * step.direction, move)
        return trace, t, top(move), fall > _VISIBLE * noise

    def _trace(self, move: Array) -> Trace:
        problem, x = self.problem, self.here.x
        y = problem.retract(x, self.model.vectors((move * self.sizes)[:, None])[0])
        if not every(moved := top(move) > 0):
            y = y.where(problem.column(moved), x)
        return problem.trace(y)
