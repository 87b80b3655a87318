"""A dense Jacobian, kept with the triangle of its QR factorisation: no JᵀJ is formed."""

import numpy as np
from torch import Tensor

from .._algebra import host_dot
from .._arrays import Array, every, on_host
from ._chart import Chart
from ._model import Model
from ._triangles import damped, solve, triangle

#: A column that has no more than so many roundings beyond the span of others depends on them.
DEPENDENT = 30


class Dense(Model):
    r: Array

    def __init__(self, chart: Chart, columns: Tensor) -> None:
        """`columns` are those of [J r], of shape (columns, problems, residuals)."""
        self.chart, self.columns = chart, columns
        self._upper = upper = triangle(columns)
        #: ‖r + Jp‖² is ‖c + Rp‖² and a constant.
        self.r, self.c = upper[:, :-1, :-1], upper[:, :-1, -1]
        squares = np.einsum("pij,pij->pj", upper, upper)
        self.norms, self.square = np.sqrt(squares[:, :-1]), squares[:, -1:]
        self.finite = every(np.isfinite(squares))
        self.gradient = np.einsum("pi,pij->pj", self.c, self.r)
        eps, pivots = chart.space.eps, abs(self.r.diagonal(0, 1, 2))
        self.least_damping = np.where(pivots <= DEPENDENT * eps * self.norms, eps**0.5, eps**2)
        self._damped: tuple[Array, Array] | None = None

    def _factor(self, damping: Array) -> Array:
        if self._damped is None or self._damped[0] is not damping:
            self._damped = damping, damped(self._upper, damping)
        return self._damped[1]

    def step(self, damping: Array, precise: bool) -> Array:
        upper = self._factor(damping)
        return solve(upper, -upper[:, :-1, -1], twice=False)

    def _times(self, step: Array) -> Array:
        image: Array = np.einsum("pij,pj->pi", self.r, step)
        return image

    def energy(self, step: Array) -> Array:
        image = self._times(step)
        return host_dot(image, image)

    def predicted(self, step: Array) -> Array:
        image = self._times(step)  # The terms of Jᵀr·p would cancel where J is ill-conditioned.
        return -host_dot(image, self.c + image / 2)

    def inverse(self, b: Array, damping: Array) -> Array:
        return solve(self._factor(damping), b, twice=True)

    def adjoint(self, vectors: list[Tensor], mask: Array) -> Array:
        rows, slopes = slice(None) if every(mask) else mask.nonzero()[0], np.zeros(self.c.shape)
        slopes[rows] = on_host((self.columns[:-1, rows] * vectors[0][rows]).sum(-1)).T
        return slopes
