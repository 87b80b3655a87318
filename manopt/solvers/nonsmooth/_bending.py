"""A Newton step that bends at the kinks it meets, and so finds new zeros along a valley.

With v the proximal gradient step, H the Hessian of the Lagrangian, Q = I − tH and P the derivative
of the subproblem's solution, the Newton step solves (I − PQ) d = v (Si, Absil, Huang, Jiang and
Vary, 2024). Times Q the matrix is symmetric, and is the Hessian of the model's forward-backward
envelope (Patrinos and Bemporad, 2013), which is smooth and has the gradient −Qv/t.
"""

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, read
from .._equilibration import equilibrate
from .._hessian import Operator
from .._space import magnitude
from .._truncated_cg import truncated_cg
from ..sample import Sample
from ._penalised import FINE, Penalised
from ._tangent_prox import Shifted

# The products that one solve may always take, the share of its residual that it leaves, and the
# work of a whole step as a multiple of that.
_PRODUCTS, _RESIDUAL, _EFFORT = 100, 1e-3, 5
# As shares of the first slope: the rise at which a step is cut, and what is level. The cut must be
# nearly exact, or it falls between two kinks and finds no new zero.
_RISE, _LEVEL, _BISECTIONS = 0.1, 1e-3, 50
# After so many steps of the power method, this share of its step length keeps Q positive definite.
_POWERS, _SAFETY = 8, 0.4
# A stiffness that has changed by more than this factor asks for a new step length.
_CHANGED = 1.1
# The least stiffness, which keeps squares in range.
_SOFTEST = 1e-100


def bent_step(problem: Penalised, here: Sample, mask: Array) -> Tensor:
    """Newton's method with a line search on the envelope, for as long as kinks cut its steps."""
    model, going = Model(problem, here, mask), problem.column(mask)
    at, v, step = model.at, model.v, torch.zeros_like(model.v)
    # With a singular Hessian, an unshifted step would climb the walls of its valley.
    shift: Tensor | float = 0
    while True:
        d = model.solve(at, v, going, shift)
        if problem.variables.compact:  # Its own curvature ends a step before a valley does.
            return d
        share, at, v = model.search(at, v, d, going)
        step = step + (share * d).where(going, 0)
        going = going & (share > 0) & (share < 1)
        if model.products >= _EFFORT * model.most or not going.any() or problem.out_of_time():
            return step
        shift = problem.stiff_norm(model.x, v) / model.size


class Model:
    """The quadratic model of the cost, plus the penalty. It renews the problem's step lengths."""

    def __init__(self, problem: Penalised, here: Sample, mask: Array) -> None:
        self.problem, penalty = problem, problem.penalty
        self.x = x = problem.plane.nearest(here.x)
        self.products, self.most = 0, _PRODUCTS + int(problem.progress.iterations.max()) // 2
        hessian = problem.local(here, mask).lagrangian_at(here)
        self.stiffness, changed = _balance(problem, here, hessian, mask)
        self.hessian: Operator = lambda d: hessian(d) / self.stiffness
        u = problem.to_tangent(x, problem.space.fixed_noise(0) / self.stiffness.sqrt())
        for _ in range(_POWERS):
            u = self.hessian((u / problem.stiff_norm(x, u)).nan_to_num_(0, 0, 0))
        top, longest = read(problem.stiff_norm(x, u), problem.longest(x, problem.subgradient))
        t = np.where(top > 0, _SAFETY / top, problem.t)
        t = np.where(longest > 0, np.minimum(t, longest), t)
        problem.t = np.where(changed | (mask & (t > problem.t)), t, problem.t)
        problem.firm = np.where(changed, t, problem.firm)
        problem.bracketed = problem.bracketed & ~changed
        #: The step length that suits the Hessian, on the host and on the device.
        self.length, self.t = t, problem.column(t)
        self.at = problem.subproblem(x, here.egrad, self.t, mask, FINE)
        s = penalty.subgradient(self.at.prox.shrinkage, self.t)
        # As a difference of points, the step would have fewer digits.
        self.v = -self.t * problem.space.gradient(x, here.egrad + s) / self.stiffness
        #: The length of a long step.
        self.size = problem.stiff_norm(
            x, x.abs().maximum(self.t * penalty.displacement(here.egrad).abs())
        )

    def solve(self, at: Shifted, v: Tensor, mask: Tensor, shift: Tensor | float) -> Tensor:
        """The Newton step, or a long one down a direction that has no curvature."""
        problem, stiffness = self.problem, self.stiffness
        derivative = problem.plane.within(self.x, at.prox.derivative)

        def product(d: Tensor) -> Tensor:
            self.products += 1
            bent = self.t * self.hessian(d)
            # As I − PQ, a slight curvature would be lost in the rounding of Q.
            if problem.plane.free:
                image = d - derivative(d) + derivative(bent)
            else:
                image = problem.to_tangent(self.x, d - derivative(d - bent))
            return stiffness * (self._damp(image) + shift * d)

        return truncated_cg(
            problem,
            self.x,
            product,
            stiffness * self._damp(v),
            mask,
            goal=_RESIDUAL,
            max_products=self.most,
            radius=2 * self.size,
            precondition=lambda a: a / stiffness,
        ).step

    def search(
        self, at: Shifted, v: Tensor, d: Tensor, mask: Tensor
    ) -> tuple[Tensor, Shifted, Tensor]:
        """The share of `d` at which the envelope stops falling, and `at` and `v` there."""
        problem, x = self.problem, self.x
        bent = self.t * self.hessian(d)
        image = self.stiffness * (d - bent)
        first = problem.inner(x, image, v)
        low, high, share = problem.column(0), problem.column(1), problem.column(1)
        searching = mask & (first > 0)
        for _ in range(_BISECTIONS):
            new = problem.plane.solve(x, at.w + share * (d - bent), self.t, mask, FINE)
            moved = v - share * bent - problem.to_tangent(x, new.prox.shrinkage - at.prox.shrinkage)
            fall = problem.inner(x, image, moved) / first
            searching = searching & torch.where(share < 1, fall.abs() > _LEVEL, fall < -_RISE)
            if not searching.any():
                break
            low, high = share.where(fall > 0, low), high.where(fall > 0, share)
            share = ((low + high) / 2).where(searching, share)
        return share, new, moved

    def _damp(self, d: Tensor) -> Tensor:
        return d - self.t * self.hessian(d)


def _balance(
    problem: Penalised, here: Sample, hessian: Operator, mask: Array
) -> tuple[Tensor, Array]:
    """Set the stiffness by each variable's curvature; returns it, and where it has changed."""
    penalty, flags = problem.penalty, problem.column(mask)
    old = problem.ones if penalty.stiffness is None else penalty.stiffness
    if len(problem.space.leaves) == 1 and not problem.plane.free:
        return old, mask & False
    curvature = equilibrate(
        problem.variables, here, hessian, old / problem.column(problem.firm), flags
    )
    new = (curvature / magnitude(curvature)).nan_to_num_(1).clamp_min_(_SOFTEST)
    new = penalty.share_steps(new.where(flags, old))
    return new, read(magnitude((new / old).log()))[0] > np.log(_CHANGED)
