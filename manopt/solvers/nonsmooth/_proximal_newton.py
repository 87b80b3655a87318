"""Newton's method for the fixed point of the proximal gradient step.

With v that step, H the Hessian of the Lagrangian, Q = I − tH and P the derivative of the
subproblem's solution, the Newton step solves (I − PQ) d = v (Si, Absil, Huang, Jiang and Vary,
2024). Times Q the matrix is symmetric. While Q is positive definite, it is positive semidefinite
just if the Hessian of cost plus penalty is, among the points that have the same zeros.
"""

import math

import torch
from torch import Tensor

from .._hessian import Operator
from .._objective import Sample
from .._space import dot, fixed_generator, magnitude
from .._truncated_cg import Solution, truncated_cg
from ._penalised import Penalised
from ._tangent_prox import Shifted

# The work of a bent step, as a multiple of a straight one's, and the trials of each search on it.
_EFFORT, _BISECTIONS = 4, 50
# As shares of the first slope: the rise at which a step is cut, and what is level. The cut must be
# nearly exact, or it falls between two kinks and finds no new zero.
_RISE, _LEVEL = 0.1, 1e-3


class ProximalNewton:
    """The linear model at `here`, for the problems in `mask`."""

    def __init__(self, problem: Penalised, here: Sample, mask: Tensor) -> None:
        self.problem, self.here, self._products = problem, here, 0
        self.x = x = problem.plane.nearest(here.x)
        hessian = problem.lagrangian_hessian(here, problem.subgradient)
        changed = problem.balance(here, hessian, mask)
        self.hessian: Operator = lambda d: hessian(d) / problem.stiffness
        noise = problem.space.noise(fixed_generator()) / problem.stiffness.sqrt()
        self.random = problem.to_tangent(x, noise)
        self.t = t = self._step_length()
        # Rounding in the cost may have driven the solver's step length below this safe one.
        problem.t = t.where(changed | (mask & (t > problem.t)), problem.t)
        problem.bracketed = problem.bracketed & ~changed
        self.at = at = problem.subproblem(here._replace(x=x), t, mask, 1e-4)
        s = problem.subgradient_from(at.prox.shrinkage, t)
        #: The proximal gradient step. As a difference of points it would have fewer digits.
        self.v = -t * problem.space.gradient(x, here.egrad + s) / problem.stiffness
        self.derivative = problem.plane.derivative(x, at, mask)
        #: The length of a move along which a typical curvature shows in the cost.
        self.visible = (1e3 * problem.noise(here) * t).sqrt()
        self.sizes = self._sizes()
        #: The length of a long step.
        self.size = problem.stiff_norm(x, self.sizes * problem.variables.directions(here.x, 0))

    def extent(self, d: Tensor) -> Tensor:
        """The most that `d` moves any variable, as a share of its size."""
        lengths = self.problem.variables.lengths(self.here.x, d)
        counted = (lengths != 0) & (self.problem.flat_entries | (self.sizes > 0))
        return (lengths / self.sizes).where(counted, 0).amax(-1, keepdim=True)

    def step(self, mask: Tensor, goal: Tensor, products: Tensor) -> Solution:
        """The Newton step, or a long one down a direction that has no curvature."""
        b = self._damp(self.v)
        return self._solve(b, self.derivative, mask, goal, products, radius=self.size)

    def across_kinks(self, d: Tensor, mask: Tensor, products: Tensor) -> Tensor:
        """The Newton step `d`, bent wherever it runs into a kink that makes the cost rise.

        A step knows only the present zeros, so along a valley it runs far past the next one. This
        goes on from there, for a few times as many `products`. It is Newton's method with a line
        search on the model's forward-backward envelope (Patrinos and Bemporad, 2013), which is
        smooth and has the gradient −Qv/t.
        """
        problem, at, v = self.problem, self.at, self.v
        step, most = torch.zeros_like(d), self._products + _EFFORT * products
        going = mask
        while True:
            share, at, v = self._search(at, v, d, going)
            step = step + (share * d).where(going, 0)
            going = going & (share > 0) & (share < 1) & (self._products < most)
            if not going.any() or problem.out_of_time():
                return step
            slope, goal = problem.plane.derivative(self.x, at, going), problem.column(1e-3)
            # With a singular Hessian, an unshifted step would climb the walls of its valley.
            shift = problem.stiff_norm(self.x, v) / self.size
            d = self._solve(self._damp(v), slope, going, goal, products, 2 * self.size, shift).step

    def way_out(self, mask: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
        """A long step of negative curvature, and where there is one.

        Conjugate gradients cannot solve for a random vector without meeting such a direction.
        """
        problem = self.problem
        shift = 10 * max(problem.eps, problem.penalty.roughness) ** 0.75
        goal = problem.column(0.01 / math.sqrt(self.x.shape[-1]))
        found = self._solve(self.random, self.derivative, mask, goal, products, shift=shift)
        d = found.direction * self.size / problem.stiff_norm(self.x, found.direction)
        return d.where(found.flat, 0), found.flat

    def on_edge(self, share: float) -> Tensor:
        """Where a move by that `share` of the size meets a kink of prox, which the model lacks.

        There an entry is zero but nothing holds it, so it may leave to one side for free.
        """
        problem, (w, middle) = self.problem, self.at
        d = share * self.sizes * problem.variables.directions(self.here.x, 0)
        up, down = (problem.penalty.prox(w + a, self.t).point - middle.point for a in (d, -d))
        return problem.stiff_norm(self.x, up + down) > 10 * share**2 * self.size

    def on_plateau(self, mask: Tensor, share: float) -> Tensor:
        """Where the curvature of some entries has faded, as when they run away.

        Then they seem to be near zero, or have no slope at all, yet the cost at zero is far above
        the model's. It is a plateau if they still move by that `share`, or may double for free.
        """
        problem, here, x = self.problem, self.here, self.x
        lengths = problem.variables.lengths(here.x, x * problem.flat_entries)
        faint, level = self.sizes > 2 * lengths, (here.egrad == 0) & (problem.subgradient == 0)
        d = x * (mask & problem.flat_entries & (faint | level))
        if not d.any():
            return problem.column(False)
        smooth, noise = here.cost - problem.penalty.value(here.x), problem.noise(here)
        inward, outward = (
            problem.sample(problem.retract(here.x, a)).cost - smooth - dot(here.egrad, a)
            for a in (-d, d)
        )
        reach = problem.stiff_norm(x, d * faint)
        most = reach.square() + (reach > 0) * self.size.square() * problem.eps
        moving = (faint & (d != 0) & (self.v.abs() > share * lengths)).any(-1, keepdim=True)
        return mask & (inward > 10 * most / self.t + 100 * noise) & (moving | (outward <= noise))

    def _search(
        self, at: Shifted, v: Tensor, d: Tensor, mask: Tensor
    ) -> tuple[Tensor, Shifted, Tensor]:
        """The share of `d` at which the envelope stops falling, and `at` and `v` there."""
        problem, x = self.problem, self.x
        bent = self.t * self.hessian(d)
        image = problem.stiffness * (d - bent)
        first = problem.inner(x, image, v)
        low, high, share = problem.column(0), problem.column(1), problem.column(1)
        searching = mask & (first > 0)
        for _ in range(_BISECTIONS):
            new = problem.plane.solve(x, at.w + share * (d - bent), self.t, mask, 1e-4)
            moved = v - share * bent - problem.to_tangent(x, new.prox.shrinkage - at.prox.shrinkage)
            fall = problem.inner(x, image, moved) / first
            searching = searching & torch.where(share < 1, fall.abs() > _LEVEL, fall < -_RISE)
            if not searching.any():
                break
            low, high = share.where(fall > 0, low), high.where(fall > 0, share)
            share = ((low + high) / 2).where(searching, share)
        return share, new, moved

    def _solve(
        self,
        b: Tensor,
        derivative: Operator,
        mask: Tensor,
        goal: Tensor,
        products: Tensor,
        radius: Tensor | None = None,
        shift: Tensor | float = 0,
    ) -> Solution:
        stiffness = self.problem.stiffness

        def product(d: Tensor) -> Tensor:
            self._products += 1
            bent = self.t * self.hessian(d)
            # As I − PQ, a slight curvature would be lost in the rounding of Q.
            if self.problem.plane.free:
                image = d - derivative(d) + derivative(bent)
            else:
                image = self.problem.to_tangent(self.x, d - derivative(d - bent))
            return stiffness * (self._damp(image) + shift * d)

        return truncated_cg(
            self.problem,
            self.x,
            product,
            stiffness * b,
            mask,
            goal=goal,
            max_products=products,
            radius=radius,
            precondition=lambda a: a / stiffness,
        )

    def _damp(self, d: Tensor) -> Tensor:
        return d - self.t * self.hessian(d)

    def _step_length(self) -> Tensor:
        """One that keeps Q positive definite, by the power method."""
        problem, u = self.problem, self.random
        for _ in range(8):
            u = self.hessian((u / problem.stiff_norm(self.x, u)).nan_to_num(0, 0, 0))
        t = 0.4 / problem.stiff_norm(self.x, u)
        return t.where(t.isfinite(), problem.t).minimum(problem.longest(self.x))

    def _sizes(self) -> Tensor:
        """An entry in flat space that is at or near zero takes a share of the others' size."""
        problem, x = self.problem, self.here.x
        flat, variables = problem.flat_entries, problem.variables
        pull = self.t * problem.displacement(self.here.egrad)
        root = problem.stiffness.sqrt()
        usual = torch.stack([self.x, pull, 1e-3 * variables.travel(x)])
        own = self.x.abs().maximum(1e-3 * magnitude(root * usual * flat).amax(0) / root)
        # At a stationary origin only the cost tells a size, if anything does.
        blank = (usual * flat == 0).all(0).all(-1, keepdim=True)
        own = own.where(~blank, self.visible.where(self.visible > 0, 1) / root)
        return torch.where(flat, variables.lengths(x, own * flat), variables.sizes(x))
