"""The Newton steps of a penalised solve, and when they are worth their price.

Each ends with a proximal gradient step, so that it too has exact zeros.
"""

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, every, finite, largest, on_host, some
from ..newton import CLEAR, is_dense
from ..sample import Sample
from ..stopping import Polish
from ._bending import bent_step
from ._lasso import is_small_lasso, proximal_newton
from ._penalised import Penalised, Trial

# The first step on a small face is due once the zeros have been the same for so many iterations.
_CALM = 1
# A bent step is due after the first number of iterations, and then after one within the bounds.
_FIRST_INTERVAL, _INTERVALS = 50, (5, 1000)
# What a wait is multiplied by after a step that did not pay, or divided by after one that did.
_BACKOFF = 3
# A step pays if it gains this share of what it predicts, or of the iterations since the last one.
_PAYS = 0.25
# Beside the greatest, a curvature under this power of the precision is rounding.
_FLAT = 3 / 4
# The trials of a search, and the share of the last that each is.
_TRIALS, _SHORTER = 10, 0.25


class Schedule:
    """A step on a small face is cheap, but knows only the present zeros. A bent step is dear."""

    def __init__(self, problem: Penalised, here: Sample) -> None:
        self.problem, self._cost = problem, problem.read(here).cost
        self._calm = self._waited = np.zeros_like(self._cost)
        self._patience, self._interval = self._calm + _CALM, self._calm + _FIRST_INTERVAL
        # A step that finds its own zeros need not wait for them.
        self._lasso = is_small_lasso(problem)
        self.due: Array = np.full(self._calm.shape, self._lasso)

    def stepped(self, mask: Array, settled: Array) -> None:
        self._calm = np.where(mask, (self._calm + 1) * settled, self._calm)
        self._waited = self._waited + mask
        self._renew()

    def newton(self, here: Sample, mask: Array) -> tuple[Sample, Array]:
        """The steps that are due; returns where one was taken."""
        problem, before, new, moved = self.problem, self.problem.read(here), here, mask & False
        if some(slow := mask & (self._waited >= self._interval)):
            new, taken = _backtrack(problem, here, bent_step(problem, here, slow), slow, slow)
            moved, cost = taken > 0, problem.read(new).cost
            pays = problem.floor(here) - cost > _PAYS * np.maximum(self._cost - before.cost, 0)
            interval = (self._interval * np.where(pays, 1 / _BACKOFF, _BACKOFF)).clip(*_INTERVALS)
            self._interval = np.where(slow, interval, self._interval)
            self._cost = np.where(slow, cost, self._cost)
        if some(quick := mask & ~slow):
            try:
                trial, tried = self._quick(here, quick)
            except (
                RuntimeError
            ):  # Autograd may have no second derivative, which the check finds out.
                problem.local(here, quick).check_hessian(quick)
                trial, tried = self._quick(here, quick)
            good = tried & (trial.cost <= problem.ceiling(here))
            good &= (trial.cost < problem.floor(here)) | (
                problem.read(trial.sample).norm < before.norm
            )
            new, moved = problem.take(trial, new, good), moved | good
        # While Newton's steps halve the gradient, one follows the other.
        again = moved & (problem.read(new).norm < before.norm / 2)
        self._waited = np.where(slow, self._interval * again, self._waited)
        self._calm = np.where(quick, self._patience * again, self._calm)
        self._patience = np.where(quick & ~again, _BACKOFF * self._patience, self._patience)
        self._renew()
        return new, moved

    def _quick(self, here: Sample, mask: Array) -> tuple[Trial, Array]:
        problem = self.problem
        if self._lasso:
            x, egrad, convex = proximal_newton(problem, here, mask)
            # The others take steps on their faces from now on, once their zeros have settled.
            self._lasso = every(convex | ~mask)
            return problem.advance(x, egrad, convex), convex
        return problem.advance_beside(here, _step_on_face(problem, here, mask), mask), mask

    def _renew(self) -> None:
        problem, self.due = self.problem, self._waited >= self._interval
        if some(calm := self._calm >= self._patience):
            entries = problem.support[calm].max() if problem.penalty.zeroes else problem.space.width
            self.due = self.due | (calm & (self._lasso or is_dense(problem, int(entries), calm)))


def search(problem: Penalised, here: Sample, polish: Polish) -> tuple[Sample, Array]:
    """Along the steps that the stopping rule has found, or else bent ones."""
    problem.t, mask = np.maximum(problem.t, problem.firm), polish.mask
    # A step whose gain would show must show one, or two could leap a kink back and forth.
    trusted = ~polish.concave & (polish.gain <= CLEAR**2 * problem.host_noise(here))
    new, taken = _backtrack(problem, here, polish.step, mask, trusted)
    expected = problem.ceiling(here) - _PAYS * polish.gain
    if some(poor := mask & ~polish.concave & ((taken < 1) | (problem.read(new).cost > expected))):
        new, more = _backtrack(problem, new, bent_step(problem, new, poor), poor, mask & False)
        taken = np.maximum(taken, more)
    return new, taken


def _backtrack(
    problem: Penalised, here: Sample, d: Tensor, mask: Array, trusted: Array
) -> tuple[Sample, Array]:
    """A step must lower the cost, unless it is whole and `trusted`; returns the shares taken."""
    best, taken, floor = here, np.zeros(mask.shape), problem.floor(here)
    bar = np.where(trusted, problem.ceiling(here), -np.inf)
    for k in range(_TRIALS):
        trial = problem.advance_beside(here, _SHORTER**k * d, mask)
        good = mask & ((trial.cost < floor) | ((trial.cost <= bar) & (k == 0)))
        best, taken = problem.take(trial, best, good), np.where(good, _SHORTER**k, taken)
        if not some(mask := mask & ~good):
            break
    return best, taken


def _step_on_face(problem: Penalised, here: Sample, mask: Array) -> Tensor:
    """By the dense Hessian, scaled by its diagonal and with its eigenvalues made positive."""
    face = problem.local(here, mask)
    frame = face.frame()
    images = torch.cat([face.hessian(frame), face.here.grad[None]])
    table = finite(on_host(problem.space.products(here.x, images, frame)))
    diagonal = np.abs(table.diagonal(0, 1, 2))[:, None]
    scaling = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    values, vectors = np.linalg.eigh(table[:, :-1] * scaling * scaling.swapaxes(1, 2))
    values, vectors = np.abs(values), vectors * scaling.swapaxes(1, 2)
    values = np.maximum(values, problem.eps**_FLAT * largest(values))
    step = -(table[:, -1:] @ vectors / values[:, None]) @ vectors.swapaxes(1, 2)
    d = torch.bmm(problem.column(step), frame.transpose(0, 1))[:, 0]
    return d if face.offset is None else d + face.offset
