"""Gradients through a solve, by the implicit function theorem.

At an isolated minimum the Riemannian gradient stays zero as the data change, so the point moves by
−H⁻¹ times the change of the gradient. Nothing of the iterations is kept.
"""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor

from ..manifolds._inputs import no_autocast
from ..manifolds._linalg.autograd import first_order_only
from ._equilibration import equilibrate
from ._hessian import Hessian, Operator
from ._space import magnitude
from ._truncated_cg import Solution, truncated_cg
from .problem import Problem
from .result import Result

#: The `tol` of a differentiable solve, in roundings: an error in x is one in its derivative too.
FULL_ACCURACY = 16
_WHY = "a solve with differentiable=True has no second derivative"


def attach_gradients(
    problem: Problem,
    x: Tensor,
    result: Result,
    precondition: Operator | None = None,
    inverse: "InverseHessian | None" = None,
) -> Result:
    """`result`, with `x` and `cost` joined to the graph of whatever the cost depends on.

    Entries of `x` that the space holds still may have a graph of their own.
    """
    objective, space = problem.objective, problem.space
    functions = objective.functions
    if any(leaf._is_learned() for leaf in space.leaves):
        raise ValueError("differentiable=True cannot follow a manifold whose constraint is learned")
    inverse = inverse or InverseHessian(problem, x.detach(), result, precondition)
    if functions.differenced or (functions.automatic and not inverse.twice_differentiable):
        raise ValueError(
            "differentiable=True needs a cost that autograd can differentiate twice, or a grad= "
            "written in torch"
        )
    if trouble := inverse.trouble(space.column(True)):
        warnings.warn(f"{trouble}. Backward through such a result.x will raise.", stacklevel=3)
    with torch.enable_grad():
        if functions.automatic:
            _, value, egrads = objective.differentiate(x, keep_graph=True)
            egrad = space.join(egrads)
        else:
            value, given = functions.evaluate(space.point(x))
            egrad = objective.given_gradient(x, given)
            if not egrad.requires_grad:
                warnings.warn(
                    "grad(x) depends on no tensor that requires grad, so result.x has no gradient",
                    stacklevel=3,
                )
        rows = _Solution.apply(inverse.conditions(egrad, x), x, inverse)  # type: ignore[no-untyped-call]
        point = space.point(rows)
        value = result.cost + (value - value.detach()).to(result.cost)
        cost = _Envelope.apply(value, egrad, inverse)  # type: ignore[no-untyped-call]
    return dataclasses.replace(result, x=point, cost=cost)


class InverseHessian:
    def __init__(
        self, problem: Problem, x: Tensor, result: Result, precondition: Operator | None = None
    ) -> None:
        reached = result.success.reshape(-1, 1)
        self.problem, self.here, self.reached = problem, problem.sample(x), reached
        objective, space = problem.objective, problem.space
        functions, variables, here = objective.functions, objective.variables, self.here
        self.twice_differentiable, self.live = True, False
        self.unknown, self.isolated = space.column(False), reached
        if not (space.count and space.most_dim):
            return
        hessian = Hessian(objective, central=True)
        self.operator = hessian.at(here)
        if functions.automatic:
            self.twice_differentiable = Hessian(objective, central=True).autograd_agrees(here)
        self.unknown = hessian.rough & ~hessian.exact
        #: Whether a product calls the user's functions, whose data may have changed since.
        self.live = functions.hessp is not None or not hessian.exact.all()
        self.curvature = hessian.curvature = equilibrate(
            variables, here, self.operator, problem.second_order.curvature, reached
        )
        self.accuracy = space.eps ** torch.where(hessian.exact, 3 / 4, 1 / 2).to(space.wide)
        self.least = self.accuracy.clamp_min(max(space.eps ** (2 / 3), 10 * (problem.tol or 0)))
        self.precondition = precondition or (lambda v: v / hessian.curvature)
        if precondition:  # It hides small curvatures from the iterations.
            self.least = space.column(0)
        # From a generic right-hand side, CG cannot converge without meeting any flat direction.
        b = self.curvature.sqrt() * variables.uneven_directions(x, 1)
        found = self.solve(b, reached, self.accuracy.clamp_min(1e-6))
        square = problem.inner(x, found.step, self.curvature * found.step)
        self.isolated = found.solved & (problem.inner(x, found.step, b) > self.accuracy * square)

    def solve(self, b: Tensor, mask: Tensor, goal: Tensor) -> Solution:
        problem = Problem(self.problem.objective)  # One without a deadline.
        return truncated_cg(
            problem,
            self.here.x,
            self.operator,
            b,
            mask,
            goal=goal,
            max_products=100 + 10 * b.shape[-1],
            least=self.least,
            precondition=self.precondition,
        )

    def conditions(self, egrad: Tensor, x: Tensor) -> Tensor:
        """What stays zero as the data change, with its graph."""
        return egrad

    def adjoint(self, b: Tensor, mask: Tensor) -> Tensor:
        """The weights on the `conditions` that undo the tangent vector `b`."""
        return self.solve(b, mask, self.accuracy).step

    def trouble(self, used: Tensor, need_isolation: bool = True) -> str:
        """Why the gradient of some problem in `used` does not exist; empty if all do."""
        if (missed := used & ~self.reached).any():
            return f"The optimum was not reached{where(missed)}; see result.message"
        if need_isolation and (rough := used & self.unknown).any():
            return f"Finite differences do not give the Hessian{where(rough)}; give hessp="
        if need_isolation and (loose := used & ~self.isolated).any():
            return (
                f"The optimum is not isolated{where(loose)}: the Hessian is singular or "
                "indefinite. Remove the cost's symmetry, as with Grassmann in place of Stiefel, or "
                "with fixed= in least_squares"
            )
        return ""

    def require(self, used: Tensor, need_isolation: bool) -> None:
        if trouble := self.trouble(used, need_isolation):
            raise RuntimeError(
                f"{trouble}. So there is no gradient; leave such problems out of the loss."
            )


class _Solution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, egrad: Tensor, x: Tensor, inverse: InverseHessian) -> Tensor:
        ctx.inverse = inverse
        ctx.save_for_backward(egrad)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor, None]:
        inverse: InverseHessian = ctx.inverse
        problem, here, space = inverse.problem, inverse.here, inverse.problem.space
        used = cotangent.ne(0).any(-1, keepdim=True)
        inverse.require(used, need_isolation=True)
        with torch.no_grad(), no_autocast(cotangent):
            if inverse.live and not problem.cost(here.x).allclose(
                here.cost, 100 * space.eps, 0, equal_nan=True
            ):
                raise RuntimeError("the cost's data changed between the solve and backward")
            step = torch.zeros_like(ctx.saved_tensors[0])
            if space.count and space.most_dim:
                # Scaled, so that the squares of a tiny cotangent do not underflow.
                size = magnitude(cotangent)
                b = space.gradient(here.x, cotangent / size)
                step = (inverse.adjoint(b, used) * size).to(step)
        inputs = torch.cat([ctx.saved_tensors[0], cotangent], -1)
        return first_order_only(-step, inputs, _WHY), cotangent, None


class _Envelope(torch.autograd.Function):
    """At a minimum, the point's own change does not move the cost to first order."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, egrad: Tensor, inverse: InverseHessian) -> Tensor:
        ctx.inverse = inverse
        ctx.save_for_backward(egrad)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        ctx.inverse.require(cotangent.ne(0).reshape(-1, 1), need_isolation=False)
        return first_order_only(cotangent, ctx.saved_tensors[0], _WHY), None, None


def where(mask: Tensor) -> str:
    if len(mask) == 1:
        return ""
    return (
        f" in {mask.sum()} of {len(mask)} problems (the first has flat index {mask.int().argmax()})"
    )
