"""A dense Jacobian, kept as the triangle of its QR factorisation: no JᵀJ is formed."""

import torch
from torch import Tensor

from ...manifolds._linalg.factorisations import qr
from ...manifolds._linalg.products import length
from .._space import dot
from ._chart import Chart
from ._model import Model, Plan, noise


def triangle(columns: Tensor) -> Tensor:
    """The square R of each matrix with these columns, given as (problems, columns, rows).

    A large batch takes modified Gram–Schmidt on all its matrices at once. For R that is as stable
    as Householder's method (Björck and Paige, 1992). It overwrites `columns`.
    """
    count, k, rows = columns.shape
    if count < 4 * k * k:
        return torch.nn.functional.pad(qr(columns.mT)[1], (0, 0, 0, max(k - rows, 0)))
    upper = columns.new_zeros(count, k, k)
    for j in range(k):
        first, rest = columns[:, j : j + 1], columns[:, j + 1 :]
        size = upper[:, j : j + 1, j : j + 1] = length(first, 1, keepdim=True)
        if j + 1 < k:
            size = size.where(size > 0, 1)
            overlaps = (rest * first).sum(-1, keepdim=True) / size
            upper[:, j, j + 1 :] = overlaps[..., 0]
            rest.addcmul_(overlaps / size, first, value=-1)
    return upper


class Dense(Model):
    def __init__(self, chart: Chart, columns: Tensor, residuals: Tensor, free: Tensor) -> None:
        self.chart = chart
        self.columns = columns if free.all() else columns.masked_fill_(~free.unsqueeze(-1), 0)
        upper = triangle(torch.cat([columns, residuals.unsqueeze(1)], 1))
        #: ‖r + Jp‖² is ‖c + Rp‖² and a constant.
        self.r, self.c = upper[:, :-1, :-1], upper[:, :-1, -1]
        self.norms, self.square = length(self.r.mT, 1), dot(upper[..., -1], upper[..., -1])
        self.gradient = (self.r * self.c.unsqueeze(-1)).sum(-2)
        # What a column has beyond the span of those before it may be only rounding.
        eps, pivots = chart.space.eps, self.r.diagonal(0, -2, -1).abs()
        dependent = (pivots <= 30 * eps * self.norms) & free
        self.least_damping = torch.where(dependent, eps**0.5, torch.full_like(pivots, eps**2))
        self.degenerate = dependent.any(-1, keepdim=True)
        self._damped: tuple[Tensor, Tensor] | None = None

    def _factor(self, damping: Tensor) -> Tensor:
        if self._damped is None or self._damped[0] is not damping:
            top = torch.cat([self.r.mT, self.c.unsqueeze(1)], 1)
            bottom = torch.nn.functional.pad(damping.sqrt().diag_embed(), (0, 0, 0, 1))
            self._damped = damping, triangle(torch.cat([top, bottom], -1))[:, :-1]
        return self._damped[1]

    def plan(self, damping: Tensor, precise: bool) -> Plan:
        upper = self._factor(damping)
        step = -torch.linalg.solve_triangular(upper[..., :-1], upper[..., -1:], upper=True)[..., 0]
        return Plan(step, step.isfinite().all(-1, keepdim=True))

    def _times(self, step: Tensor) -> Tensor:
        return (self.r * step.unsqueeze(-2)).sum(-1)

    def energy(self, step: Tensor) -> Tensor:
        return self._times(step).square().sum(-1, keepdim=True)

    def promised(self, step: Tensor) -> Tensor:
        image = self._times(step)  # The terms of Jᵀr·p would cancel where J is ill-conditioned.
        return -dot(image, self.c + image / 2)

    def inverse(self, b: Tensor, damping: Tensor) -> Tensor:
        upper = self._factor(damping)[..., :-1]
        half = torch.linalg.solve_triangular(upper.mT, b.unsqueeze(-1), upper=False)
        solution: Tensor = torch.linalg.solve_triangular(upper, half, upper=True)
        return solution[..., 0]

    def adjoint(self, vectors: list[Tensor]) -> Tensor:
        return (self.columns @ vectors[0].unsqueeze(-1))[..., 0]

    def random_gradient(self, generator: torch.Generator) -> Tensor:
        return (self.r * noise(self.r, (self.r.shape[-1], 1), generator)).sum(-2)
