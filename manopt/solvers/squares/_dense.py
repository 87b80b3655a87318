"""A dense Jacobian, kept as the triangle of its QR factorisation: no JᵀJ is formed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._space import dot
from ._chart import Chart
from ._model import Model, Plan, noise
from ._triangles import damped, solve, triangle


class Dense(Model):
    def __init__(
        self, chart: Chart, columns: Sequence[Tensor], residuals: Tensor, free: Tensor
    ) -> None:
        self.chart, self.columns = chart, columns
        if not free.all():
            pairs = zip(columns, free[0].tolist(), strict=True)
            self.columns = [a if moves else torch.zeros_like(a) for a, moves in pairs]
        self._upper = upper = triangle([*self.columns, residuals])
        #: ‖r + Jp‖² is ‖c + Rp‖² and a constant.
        self.r, self.c = upper[:, :-1, :-1], upper[:, :-1, -1]
        squares = _times(upper.square().mT, upper.new_ones(1).expand(upper.shape[:-1]))
        self.norms, self.square = squares[:, :-1].sqrt(), squares[:, -1:].contiguous()
        self.gradient = _times(self.r.mT, self.c)
        # What a column has beyond the span of those before it may be only rounding.
        eps, pivots = chart.space.eps, self.r.diagonal(0, -2, -1).abs()
        dependent = (pivots <= 30 * eps * self.norms) & free
        self.least_damping = eps**0.5 * dependent.double() + eps**2
        self.degenerate = dependent.any(-1, keepdim=True)
        self._damped: tuple[Tensor, Tensor] | None = None

    def _factor(self, damping: Tensor) -> Tensor:
        if self._damped is None or self._damped[0] is not damping:
            self._damped = damping, damped(self._upper, damping)
        return self._damped[1]

    def plan(self, damping: Tensor, precise: bool) -> Plan:
        upper = self._factor(damping)
        step = solve(upper, -upper[:, :-1, -1], twice=False)
        return Plan(step, dot(step, torch.zeros_like(step)) == 0)

    def energy(self, step: Tensor) -> Tensor:
        image = _times(self.r, step)
        return dot(image, image)

    def promised(self, step: Tensor) -> Tensor:
        image = _times(self.r, step)  # The terms of Jᵀr·p would cancel where J is ill-conditioned.
        return -dot(image, self.c + image / 2)

    def inverse(self, b: Tensor, damping: Tensor) -> Tensor:
        return solve(self._factor(damping), b, twice=True)

    def adjoint(self, vectors: list[Tensor]) -> Tensor:
        return torch.cat([dot(a, vectors[0]) for a in self.columns], -1)

    def random_gradient(self, generator: torch.Generator) -> Tensor:
        return noise(self.r, (self.r.shape[-1],), generator) @ self.r


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return torch.bmm(matrices, vectors.unsqueeze(-1))[..., 0]
