"""A problem with a penalty, and its proximal gradient step."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...manifolds import Euclidean
from .._equilibration import equilibrate
from .._hessian import Operator
from .._objective import Objective, Sample
from .._space import dot, fixed_generator, magnitude
from ..problem import Problem
from ._penalty import RowPenalty
from ._tangent_prox import Shifted, TangentProx, length


class Trial(NamedTuple):
    """The end of a proximal gradient step. Its cost is NaN if there is none."""

    sample: Sample
    subgradient: Tensor
    #: The step length times the curvature that the step met; at most 1 for a step that is safe.
    overshoot: Tensor


class Penalised(Problem):
    """`cost` and `sample` are those of the smooth part f.

    The sample of an iterate holds f + h, the Euclidean gradient of f, and as `grad` the tangent
    part of that plus a subgradient of h. So its `grad` is zero only at a stationary point.
    """

    def __init__(self, objective: Objective, penalty: Any, **given: Any) -> None:
        super().__init__(objective, **given)
        self.penalty = RowPenalty(penalty, self.space)
        self.plane = TangentProx(self.penalty, self.space, self.flat_entries)
        #: The step length, and the subgradient at the iterate, from which the next dual starts.
        self.t, self.subgradient = self.column(1), torch.zeros_like(self.start, dtype=torch.float64)
        #: What `t` is divided by in each variable, which undoes their units.
        self.stiffness = self.column(1)
        #: Whether `t` has yet been too long; the first cost, and the lowest.
        self.bracketed = self.column(False)
        self.highest = self.lowest = self.column(math.inf)

    def subproblem(self, at: Sample, t: Tensor, mask: Tensor, share: float) -> Shifted:
        """The proximal gradient step from `at` within its tangent plane."""
        x, warm = at.x.to(at.grad), self.subgradient
        step = self.to_tangent(x, at.egrad + warm) - warm
        w = x - (t * self.displacement(step)).nan_to_num(0, 0, 0).where(mask, 0)
        return self.plane.solve(x, w, t, mask, share)

    def advance(self, base: Sample, mask: Tensor) -> Trial:
        """The step from `base`, to a point of the manifold that has the zeros of the prox."""
        at = self.subproblem(base, self.t, mask, 0.1)
        mask = mask & ~(self.longest_step(base.x, at.prox.point - base.x) < 1)
        z, shrinkage, found = self.plane.restore(at, self.t, mask)
        x, s = z.to(base.x).where(found, base.x), self.subgradient_from(shrinkage, self.t)
        new = self.whole(self.sample(x), s)
        # With one subgradient at both ends, this is the curvature of the Lagrangian.
        step, change = x.to(z) - base.x, new.grad - self.space.gradient(base.x, base.egrad + s)
        square = self.inner(x, step, self.stiffness * step)
        seen = (step.abs() > 8 * self.eps * x.abs()).any(-1, keepdim=True)
        seen = seen & (self.plane.free | (length(step) > 8 * self.eps * self.plane.size(x)))
        overshoot = (self.t * self.inner(x, step, change) / square).where(seen, 0)
        found = found & (new.cost + dot(new.grad, step)).isfinite()
        return Trial(new._replace(cost=new.cost.where(found, torch.nan)), s, overshoot)

    def take(self, trial: Trial, here: Sample, mask: Tensor) -> Sample:
        """Make `trial` the iterate of the problems in `mask`."""
        self.subgradient = trial.subgradient.where(mask, self.subgradient)
        self.lowest = self.lowest.fmin(trial.sample.cost.where(mask, math.inf))
        return trial.sample.where(mask, here)

    def whole(self, smooth: Sample, s: Tensor) -> Sample:
        """The sample of an iterate, from that of f and a subgradient of h."""
        grad = self.space.gradient(smooth.x, smooth.egrad + s)
        return smooth._replace(cost=smooth.cost + self.penalty.value(smooth.x), grad=grad)

    def subgradient_from(self, shrinkage: Tensor, t: Tensor) -> Tensor:
        weights, s = self.space.weights, shrinkage * (self.stiffness / t)
        return s if weights is None else s * weights

    def displacement(self, egrad: Tensor) -> Tensor:
        """How far a Euclidean gradient moves each entry, for a step length of 1."""
        return self.space.unweighted(egrad) / self.stiffness

    def stiff_norm(self, x: Tensor, v: Tensor) -> Tensor:
        """The length of `v` in the metric of the steps."""
        return self.norm(x, self.stiffness.sqrt() * v)

    def balance(self, here: Sample, hessian: Operator, mask: Tensor) -> Tensor:
        """Set `stiffness` by each variable's curvature; returns where that has changed it."""
        leaves, old = self.space.leaves, self.stiffness
        if len(leaves) == 1 and type(leaves[0]) is not Euclidean:
            return self.column(False)
        source = self.second_order
        source.curvature = equilibrate(self.variables, here, hessian, source.curvature, mask)
        new = (source.curvature / magnitude(source.curvature)).nan_to_num(1).clamp_min(1e-100)
        self.stiffness = self.penalty.share_steps(new.where(mask, old))
        return ((self.stiffness / old).log().abs() > 0.1).any(-1, keepdim=True)

    def longest(self, x: Tensor) -> Tensor:
        """A longer step shrinks a curved factor by so much that the prox loses its digits."""
        curved = ~self.flat_entries
        pull = self.displacement(self.subgradient) * curved
        most: Tensor = 4 * length(x * curved) / self.norm(x, pull)
        return most.where(most > 0, math.inf)

    def ceiling(self, here: Sample, digits: float = 0.75) -> Tensor:
        """The highest cost that a step may reach.

        Gradients judge the steps, since they keep their digits longer. Costs only guard against a
        leap over a hill or a wrong gradient, so they may allow for rounding that cannot be seen:
        they are held to this share of their `digits`.
        """
        scale = dot(here.egrad.abs(), here.x.abs()) + (self.highest - self.lowest)
        return self.lowest + 4 * self.noise(here) + math.pow(self.eps, digits) * scale

    def lagrangian_hessian(self, here: Sample, s: Tensor) -> Operator:
        """The Riemannian Hessian of f + ⟨s, ·⟩."""
        space, x = self.space, here.x
        smooth = self.hessian(here._replace(grad=space.gradient(x, here.egrad)))
        if self.plane.free:
            return smooth

        def bending(v: Tensor) -> Tensor:
            if self.second_order.by_formula:
                return space.hessian(x, s, torch.zeros_like(v), v)
            h = (math.sqrt(self.eps) / self.extent(x, v)).nan_to_num(1, 1)
            change = space.gradient(self.retract(x, h * v), s) - space.gradient(x, s)
            return self.to_tangent(x, change) / h

        return lambda v: smooth(v) + bending(v)

    def calibrate(self, first: Sample) -> None:
        """There is no preconditioner to scale."""

    def first(self, sample: Sample) -> Sample:
        if not (self.count and self.space.width):
            return sample
        self.t = self._first_step(sample)
        self.penalty.require_agreement(sample.x, self.t)
        if (outside := self.penalty.value(sample.x) == math.inf).any():
            sample = self.sample(self._feasible(sample.x, outside))
            self.t = self._first_step(sample)
        finite = (sample.cost + magnitude(sample.egrad)).isfinite()
        shrinkage = self.subproblem(sample, self.t, finite, 1e-3).prox.shrinkage
        self.subgradient = self.subgradient_from(shrinkage, self.t).nan_to_num(0, 0, 0)
        first = self.whole(sample, self.subgradient)
        self.highest = self.lowest = first.cost
        return first

    def _first_step(self, here: Sample) -> Tensor:
        """The inverse of a rough curvature: of f, and of the manifold under the pull of f and h."""
        x, curved = here.x, ~self.flat_entries
        v = self.eps**0.25 * self.random_tangent(x, fixed_generator())
        change = self.space.unweighted(self.sample(self.retract(x, v)).egrad - here.egrad)
        own = (self.norm(x, change) / self.norm(x, v)).nan_to_num(0, 0)
        size, h = self.norm(x, x.to(v)), self.penalty.value(x).abs().nan_to_num(0, 0)
        size = size.where(size > 0, 1)
        pull = (self.norm(x, here.grad) + h / size) / size
        t = 1 / (own + pull.where(curved.any(-1, keepdim=True) | (own == 0), 0))
        return t.where(t.isfinite() & (t > 0), 1)

    def _feasible(self, x: Tensor, outside: Tensor) -> Tensor:
        """A point of the manifold near `x` where the penalty is finite."""
        w, t = x.to(self.t), self.eps * self.t  # So short a step only projects onto the domain.
        z, _, found = self.plane.restore(Shifted(w, self.penalty.prox(w, t)), t, outside)
        x = z.to(x).where(outside, x)
        if (outside & ~(found & self.penalty.value(x).isfinite())).any():
            raise ValueError(
                "the penalty is inf at the start, and no point of the manifold was found nearby "
                "where it is finite. Give one as x0, or state the constraint as inequality="
            )
        return x
