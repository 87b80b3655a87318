"""A problem with a penalty, and its proximal gradient step."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, every, finite, some
from .._objective import Objective
from .._space import widened
from ..problem import Problem
from ..result import Result
from ..sample import Sample
from ._face import Face
from ._penalty import RowPenalty
from ._tangent_prox import Shifted, TangentProx, length

# The share of its step by which a subproblem may miss the tangent plane: for a step of the method,
# and where its subgradient is to be judged.
ROUGH, FINE = 0.1, 1e-4
# A step of fewer roundings than this tells nothing of the curvature.
_VISIBLE = 8
# A step that would shrink a curved factor by more than this many times its length loses its digits.
_MOST_SHRINKAGE = 4
# Gradients judge the steps, since they keep their digits longer. Costs only guard against a leap
# over a hill or a wrong gradient, so they are held to this share of their digits.
_DIGITS = 3 / 4
# A change of the cost is clear of its noise at this multiple of it.
_CLEAR = 4


class Trial(NamedTuple):
    """The end of a proximal gradient step."""

    sample: Sample
    subgradient: Tensor
    #: NaN if there was no step.
    cost: Array
    #: The step length times the curvature that the step met; at most 1 for a step that is safe.
    overshoot: Array
    #: A bound on the next step length.
    longest: Array | float
    #: The number of nonzero entries.
    support: Array


class Penalised(Problem):
    """`cost` and `sample` are those of the smooth part f.

    The sample of an iterate holds f + h, the Euclidean gradient of f, and as `grad` the tangent
    part of that plus a subgradient of h. So its `grad` is zero only at a stationary point.
    """

    def __init__(self, objective: Objective, penalty: Any, **given: Any) -> None:
        super().__init__(objective, **given)
        self.penalty = RowPenalty(penalty, self.space)
        self.plane = TangentProx(self.penalty, self.variables)
        #: The step length, and the last one that clearly lowered the cost. Noise can shrink only
        #: the first.
        self.t = self.firm = np.ones((self.count, 1))
        #: Whether `t` has yet been too long, and the lowest cost so far.
        self.bracketed, self.lowest = self.t < 0, self.t * math.inf
        #: The number of nonzero entries of the iterate.
        self.support = self.t * self.space.width
        #: The subgradient at the iterate, from which the next dual starts.
        self.subgradient = torch.zeros_like(self.start, dtype=torch.float64)
        #: What `local` gave last.
        self.face: Face | None = None
        #: The gradient's norm on the face where each problem has ended. The subgradient of a sample
        #: comes from the step that led there, and is far from the best after a long one.
        self.stationarity = self.lowest

    def subproblem(self, x: Tensor, egrad: Tensor, t: Tensor, mask: Array, share: float) -> Shifted:
        """The proximal gradient step from `x` within its tangent plane."""
        x, warm = widened(x), self.subgradient
        if not self.plane.free:
            egrad = self.to_tangent(x, egrad + warm) - warm
        step = (t * self.penalty.displacement(egrad)).nan_to_num_(0, 0, 0)
        w = x - (step if every(mask) else step * self.column(mask))
        return self.plane.solve(x, w, t, mask, share)

    def advance(self, x: Tensor, egrad: Tensor, mask: Array) -> Trial:
        """The step from `x`, to a point of the manifold that has the zeros of the prox."""
        space, penalty, t = self.space, self.penalty, self.column(self.t)
        at = self.subproblem(x, egrad, t, mask, ROUGH)
        z, shrinkage, _, _ = at.prox
        if not self.plane.free:
            near = self.column(mask) & ~(self.longest_step(x, z - x) < 1)
            z, shrinkage, found = self.plane.restore(at, t, near)
            z, shrinkage = z.where(found, x), shrinkage.where(found, torch.nan)
        s = penalty.subgradient(shrinkage, t)
        new = self._whole(self.sample(z if z.dtype is x.dtype else z.to(x.dtype)), s)
        # With one subgradient at both ends, this is the curvature of the Lagrangian.
        step, change = widened(new.x) - x, new.grad - space.gradient(x, egrad + s)
        columns = [space.inner(x, step, change), space.inner(x, step, penalty.stiffened(step))]
        columns.append(torch.linalg.vector_norm(z, 0, -1, True))
        if penalty.stiffness is not None or space.weights is not None:
            columns.append(self.stiff_norm(x, widened(x)))
        if not self.variables.all_flat:
            columns.append(self.longest(new.x, s))
        product, square, support, *rest = self.measure(new, *columns)
        now, longest = self.read(new), math.inf if self.variables.all_flat else rest.pop()
        seen = np.sqrt(square) > _VISIBLE * self.eps * (rest[0] if rest else now.size)
        overshoot = np.where(seen, self.t * product / square, 0)
        cost = np.where(np.isfinite(now.cost + product), now.cost, math.nan)
        return Trial(new, s, cost, overshoot, longest, support)

    def advance_beside(self, here: Sample, d: Tensor, mask: Array) -> Trial:
        """The step from the end of `d`."""
        d = (d if every(mask) else d * self.column(mask)).nan_to_num(0, 0, 0)
        base = self.sample(self.retract(here.x, d))
        return self.advance(base.x, base.egrad, mask)

    def take(self, trial: Trial, here: Sample, mask: Array) -> Sample:
        """Make `trial` the iterate of the problems in `mask`."""
        if not some(mask):
            return here
        s = trial.subgradient
        self.subgradient = s if every(mask) else s.where(self.column(mask), self.subgradient)
        self.support = np.where(mask, trial.support, self.support)
        self.lowest = np.fmin(self.lowest, np.where(mask, trial.cost, math.inf))
        self.t = np.where(mask & (trial.longest > 0), np.minimum(self.t, trial.longest), self.t)
        return trial.sample.where(mask, here)

    def ceiling(self, here: Sample) -> Array:
        """The highest cost that a step may reach, which allows for rounding that cannot be seen."""
        scale = self.read(here).sensitivity + (self.progress.readings[0].cost - self.lowest)
        highest: Array = self.lowest + _CLEAR * self.host_noise(here) + self.eps**_DIGITS * scale
        return highest

    def floor(self, here: Sample) -> Array:
        """Below this cost, a point is clearly lower than `here`."""
        cost: Array = self.read(here).cost - _CLEAR * self.host_noise(here)
        return cost

    def stiff_norm(self, x: Tensor, v: Tensor) -> Tensor:
        """The length of `v` in the metric of the steps."""
        stiffness = self.penalty.stiffness
        return self.norm(x, v if stiffness is None else stiffness.sqrt() * v)

    def local(self, here: Sample, mask: Array) -> Face:
        x, t = self.plane.nearest(here.x), self.column(np.maximum(self.t, self.firm))
        at = self.subproblem(x, here.egrad, t, mask, FINE)
        self.face = Face(self, self.plane, here, x, at, t)
        return self.face

    def calibrate(self, first: Sample) -> None:
        """There is no preconditioner to scale, and `first` has found a step length."""

    def first(self, sample: Sample) -> Sample:
        if not (self.count and self.space.width):
            return sample
        self.t, outside = self._first_step(sample)
        self.penalty.require_agreement(sample.x, self.column(self.t))
        if some(outside):
            sample = self.sample(self._feasible(sample.x, self.column(outside)))
            self.t, _ = self._first_step(sample)
        self.firm = self.t
        self.second_order.curvature = 1 / (t := self.column(self.t))
        at = self.subproblem(sample.x, sample.egrad, t, np.isfinite(self.read(sample).norm), FINE)
        self.subgradient = self.penalty.subgradient(at.prox.shrinkage, t).nan_to_num_(0, 0, 0)
        first = self._whole(sample, self.subgradient)
        self.lowest = self.read(first).cost
        return first

    def notes(self) -> Tensor:
        return self.column(self.stationarity)

    def completed(self, result: Result, notes: Tensor) -> Result:
        least = result.grad_norm.fmin(notes.view_as(result.grad_norm).to(result.grad_norm))
        return dataclasses.replace(result, grad_norm=least)

    def _whole(self, smooth: Sample, s: Tensor) -> Sample:
        """The sample of an iterate, from that of f and a subgradient of h."""
        x, cost, _, egrad = smooth
        return Sample(x, cost + self.penalty.value(x), self.space.gradient(x, egrad + s), egrad)

    def longest(self, x: Tensor, s: Tensor) -> Tensor:
        """A bound on the step length under the subgradient `s`, where it is positive."""
        curved = ~self.flat_entries
        return _MOST_SHRINKAGE * length(x * curved) / length(self.penalty.displacement(s) * curved)

    def _first_step(self, here: Sample) -> tuple[Array, Array]:
        """A step length, and whether the penalty is infinite.

        It is the inverse of a rough curvature: of f, and of the manifold under the pull of f and h.
        """
        x, space = here.x, self.space
        v = space.fixed_noise(0) * x.where(x != 0, 1)
        near = self.sample(self.retract(x, v := self.eps**0.25 * self.to_tangent(x, v)))
        turn = space.norm(x, space.unweighted(near.egrad - here.egrad))
        columns = turn, space.quick_norm(x, v), space.quick_norm(x, widened(x))
        change, moved, size, h = self.measure(here, *columns, self.penalty.value(x))
        own, size = finite(change / moved), np.where(size > 0, size, 1)
        pull = (self.read(here).norm + np.abs(finite(h)) / size) / size
        t = finite(1 / (np.where(own > 0, own, pull) if self.variables.all_flat else own + pull))
        return np.where(t > 0, t, 1), h == math.inf

    def _feasible(self, x: Tensor, outside: Tensor) -> Tensor:
        """A point of the manifold near `x` where the penalty is finite."""
        w, t = widened(x), self.column(self.eps * self.t)  # So short a step only projects.
        z, _, found = self.plane.restore(Shifted(w, self.penalty.prox(w, t)), t, outside)
        x = z.to(x).where(outside, x)
        if (outside & ~(found & self.penalty.value(x).isfinite())).any():
            raise ValueError(
                "the penalty is inf at the start, and no point of the manifold was found nearby "
                "where it is finite. Give one as x0, or state the constraint as inequality="
            )
        return x
