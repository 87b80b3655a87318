"""Gradients through a solve with constraints, from the derivative of the KKT conditions.

Near a regular solution the same constraints c stay active. So with their Jacobian J and the Hessian
H of the Lagrangian, a cotangent b needs the solution of Hu + Jᵀy = b, Ju = 0. That is unchanged by
the term JᵀWJ which the penalty adds to H, and which makes it positive definite.
"""

import torch
from torch import Tensor

from ...manifolds._linalg.krylov import conjugate_gradients
from .._implicit import InverseHessian, attach_gradients, where
from .._random import fixed_generator
from .._space import dot
from ..result import Result
from ._lagrangian import Terms
from ._normals import Jacobian
from ._problem import Constrained

# With this much penalty, JA⁻¹Jᵀ is near enough to W⁻¹ for a few iterations to solve with it.
_PENALTY = 100
# The test of independence leaves this share of its right-hand side; and a solve takes at most so
# many iterations.
_RESIDUAL, _ITERATIONS = 1e-4, 60


def attach_kkt_gradients(outer: Constrained, x: Tensor, notes: Tensor, result: Result) -> Result:
    values, multipliers = notes.tensor_split(2, -1)
    scales, equal = outer.lagrangian.scales(x, outer.ones), outer.constraints.equal
    doubt = outer.eps**0.5
    units = scales.constraints
    active = equal | (multipliers * units > doubt * scales.cost)
    weak = (~active & (values.abs() <= doubt * units)).any(-1, keepdim=True)
    weights = _PENALTY * scales.weights * active
    outer.lagrangian.terms = Terms(multipliers * active, weights, torch.ones_like(active))
    problem = outer.lagrangian.problem
    return attach_gradients(problem, x, result, inverse=_System(outer, x, result, weights, weak))


class _System(InverseHessian):
    def __init__(
        self, outer: Constrained, x: Tensor, result: Result, weights: Tensor, weak: Tensor
    ) -> None:
        super().__init__(outer.lagrangian.problem, x, result)
        self.constraints, self.roots, self.weak = outer.constraints, weights.sqrt(), weak
        self.jacobian = Jacobian(outer, outer.constraints, x)
        # A generic right-hand side has a solution only if the active gradients are independent.
        noise = torch.randn(weights.shape[-1], generator=fixed_generator(), device="cpu")
        b = noise.to(weights) * (weights > 0) * self.isolated
        self.independent = self._dual(b, self.isolated, self.accuracy.clamp_min(_RESIDUAL))[1]

    def _times(self, u: Tensor) -> Tensor:
        """√W J u."""
        return self.roots * self.jacobian.times(u)

    def _pulled(self, z: Tensor, mask: Tensor) -> Tensor:
        """A⁻¹ Jᵀ √W z."""
        return self.solve(self.jacobian.pull(self.roots * z), mask, self.accuracy).step

    def _dual(self, b: Tensor, mask: Tensor, accuracy: Tensor) -> tuple[Tensor, Tensor]:
        def schur(z: Tensor) -> Tensor:
            return self._times(self._pulled(z, mask))

        return conjugate_gradients(schur, b, dot, accuracy, _ITERATIONS)

    def conditions(self, egrad: Tensor, x: Tensor) -> Tensor:
        return torch.cat([egrad, self.constraints.traced(x)[1]], -1)

    def adjoint(self, b: Tensor, mask: Tensor) -> Tensor:
        u = super().adjoint(b, mask)
        z, solved = self._dual(self._times(u), mask, _PENALTY * self.accuracy)
        self.independent = self.independent & solved
        self.require(mask, need_isolation=True)
        return torch.cat([u - self._pulled(z, mask), self.roots * z], -1)

    def trouble(self, used: Tensor, need_isolation: bool = True) -> str:
        if trouble := super().trouble(used, need_isolation):
            return trouble
        if need_isolation and (edge := used & self.weak).any():
            return f"An inequality is active with no multiplier{where(edge)}, which makes a kink"
        if (redundant := used & self.isolated & ~self.independent).any():
            return f"The active constraints are redundant{where(redundant)}; drop those implied"
        return ""
