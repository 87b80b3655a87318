"""Gradients through a solve, by the implicit function theorem.

At an isolated minimum the Riemannian gradient stays zero as the data change, so the point moves by
−H⁻¹ times the change of the gradient. Nothing of the iterations is kept.
"""

import dataclasses
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds._inputs import no_autocast
from ..manifolds._linalg.autograd import first_order_only
from ._hessian import Hessian
from ._objective import Objective
from ._space import Numbers, fixed_generator
from ._truncated_cg import Solution, truncated_cg
from .result import Result

_WHY = "minimize(differentiable=True) has no second derivative"


def attach_gradients(objective: Objective, x: Tensor, result: Result, tol: float) -> Result:
    """`result`, with `x` and `cost` joined to the graph of whatever the cost depends on."""
    space, functions = objective.space, objective.functions
    if any(leaf._is_learned() for leaf in space.leaves):
        raise ValueError("differentiable=True cannot follow a manifold whose constraint is learned")
    inverse = _InverseHessian(objective, x, result.success.cpu().numpy().reshape(-1), tol)
    if functions.grad is None and not inverse.twice_differentiable:
        raise ValueError(
            "differentiable=True needs a cost that autograd can differentiate twice, or a grad= "
            "written in torch"
        )
    if trouble := inverse.trouble(np.ones(space.count, bool)):
        warnings.warn(f"{trouble}. Backward through such a result.x will raise.", stacklevel=4)
    with torch.enable_grad():
        if functions.grad is None:
            _, value, egrads = objective.differentiate(x, keep_graph=True)
            egrad = space.join(egrads)
        else:
            value = functions.value(space.point(x))
            egrad = objective.rows("grad(x)", functions.grad(space.point(x)))
            if not egrad.requires_grad:
                warnings.warn(
                    "grad(x) depends on no tensor that requires grad, so result.x has no gradient",
                    stacklevel=4,
                )
        egrad = space.scale(objective.scale, egrad)
        point = space.point(_Solution.apply(egrad, x, inverse))  # type: ignore[no-untyped-call]
        cost = _Envelope.apply(value.to(result.cost), egrad, inverse)  # type: ignore[no-untyped-call]
    return dataclasses.replace(result, x=point, cost=cost)


class _InverseHessian:
    def __init__(self, objective: Objective, x: Tensor, reached: Numbers, tol: float) -> None:
        self.objective, self.now, self.reached = objective, objective.sample(x), reached
        space, hessian = objective.space, Hessian(objective, self.now)
        self.twice_differentiable = hessian.twice_differentiable
        self.unknown = (hessian.error > 0.02) & (not hessian.exact)
        #: Whether a product calls the user's functions, whose data may have changed since.
        self.live = not hessian.exact or objective.functions.hessp is not None
        self.operator = hessian.at(self.now)
        self.accuracy = space.eps ** (3 / 4 if hessian.exact else 1 / 2)
        # From a generic right-hand side, CG cannot converge without meeting any flat direction.
        b = space.stride(x, space.noise(fixed_generator(1)))
        typical = space.norm(x, self.operator(b)) / space.norm(x, b)
        self.least = max(self.accuracy, space.eps ** (2 / 3), 10 * tol) * typical
        self.isolated = self.solve(b, reached, max(self.accuracy, 1e-6)).solved

    def solve(self, b: Tensor, mask: Numbers, goal: float) -> Solution:
        space = self.objective.space
        most = 100 + 10 * space.width
        return truncated_cg(
            space, self.now.x, self.operator, b, mask, goal=goal, most=most, least=self.least
        )

    def trouble(self, used: Numbers, need_isolation: bool = True) -> str:
        """Why the gradient of some problem in `used` does not exist; empty if all do."""
        if (missed := used & ~self.reached).any():
            return f"The optimum was not reached{_where(missed)}; see result.message"
        if need_isolation and (rough := used & self.unknown).any():
            return f"Finite differences do not give the Hessian{_where(rough)}; give hessp="
        if need_isolation and (loose := used & ~self.isolated).any():
            return (
                f"The optimum is not isolated{_where(loose)}: the Hessian is singular or "
                "indefinite. Remove the cost's symmetry, as with Grassmann in place of Stiefel"
            )
        return ""

    def require(self, used: Numbers, need_isolation: bool) -> None:
        if trouble := self.trouble(used, need_isolation):
            raise RuntimeError(
                f"{trouble}. So there is no gradient; leave such problems out of the loss."
            )


class _Solution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, egrad: Tensor, x: Tensor, inverse: _InverseHessian) -> Tensor:
        ctx.inverse = inverse
        ctx.save_for_backward(egrad)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        inverse: _InverseHessian = ctx.inverse
        objective, now, space = inverse.objective, inverse.now, inverse.objective.space
        used = cotangent.ne(0).any(-1).cpu().numpy()
        inverse.require(used, need_isolation=True)
        with torch.no_grad(), no_autocast(cotangent), np.errstate(all="ignore"):
            if inverse.live and not np.allclose(
                objective.cost(now.x), now.cost, 100 * space.eps, 0, equal_nan=True
            ):
                raise RuntimeError("the cost's data changed between minimize and backward")
            # Scaled, so that the squares of a tiny cotangent do not underflow.
            size = cotangent.abs().amax(-1, keepdim=True)
            b = space.gradient(now.x, space.only(used, cotangent / size))
            step = inverse.solve(b, used, inverse.accuracy).step * size
        return (
            first_order_only(-step, torch.cat([ctx.saved_tensors[0], cotangent]), _WHY),
            None,
            None,
        )


class _Envelope(torch.autograd.Function):
    """At a minimum, the point's own change does not move the cost to first order."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, egrad: Tensor, inverse: _InverseHessian) -> Tensor:
        ctx.inverse = inverse
        ctx.save_for_backward(egrad)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        ctx.inverse.require(cotangent.ne(0).cpu().numpy().reshape(-1), need_isolation=False)
        return first_order_only(cotangent, ctx.saved_tensors[0], _WHY), None, None


def _where(mask: Numbers) -> str:
    if mask.size == 1:
        return ""
    return f" in {mask.sum()} of {mask.size} problems (the first has flat index {mask.argmax()})"
