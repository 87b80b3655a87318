"""Nelder–Mead in a tangent space, with the coefficients of Gao and Han (2012)."""

import numpy as np
import torch
from torch import Tensor

from ._direct import DirectSearch
from ._space import Numbers, fixed_generator

# In the chart's coordinates, a length of 1 is about the size of an entry of the point.
_FIRST_SIZE, _CHART_RADIUS = 0.25, 1.0
_MOST_ENTRIES = 2000


class NelderMead(DirectSearch):
    """The simplex lives in coordinates u, and stands for the points retract(center, basis · u)."""

    default_iterations = 50_000

    def configure(self) -> None:
        space = self.space
        if space.width > _MOST_ENTRIES:
            raise ValueError(
                f'method="nelder-mead" takes points of up to {_MOST_ENTRIES} entries, '
                f"got {space.width}; use a method with gradients"
            )
        self.noise = space.noise(fixed_generator(), space.width + 8)
        self.center = self.now.x
        values, _ = self._tangent_frame()
        self.dim = n = max((values > 10 * space.eps**0.5).sum(1).tolist(), default=0)
        self.basis = self.center.new_zeros(space.count, n, space.width)
        # Vertices along the first axis, kept in order of cost.
        self.simplex, self.costs = np.zeros((n + 1, space.count, n)), np.zeros((n + 1, space.count))

    def _tangent_frame(self) -> tuple[Tensor, Tensor]:
        """The principal directions of tangent noise, scaled like the point, and their weights."""
        space, x = self.space, self.now.x
        spanning = space.tangent(x, self.noise).transpose(0, 1)
        _, values, directions = torch.linalg.svd(spanning, full_matrices=False)
        return values, directions * space.magnitudes(x).unsqueeze(1)

    def scatter(self, mask: Numbers) -> None:
        space, n = self.space, self.dim
        self.center = space.where(mask, self.now.x, self.center)
        self.basis = torch.where(
            space.column(mask)[..., None], self._tangent_frame()[1][:, :n], self.basis
        )
        self.simplex[:, mask] = _FIRST_SIZE * np.eye(n + 1, n, -1)[:, None]
        self.costs[0, mask] = self.now.cost[mask]
        self._evaluate_rest(mask)
        self.note_spread(mask, self.costs)

    def advance(self, active: Numbers) -> None:
        if not self.dim:
            return
        n, costs = max(self.dim, 2), self.costs
        centroid = self.simplex[:-1].mean(0)
        away = centroid - self.simplex[-1]
        reflected = self._try(centroid + away, active)
        expand, contract = reflected < costs[0], ~(reflected < costs[-2])
        factor = np.where(
            expand, 1 + 2 / n, np.where(reflected < costs[-1], 1, -1) * (0.75 - 0.5 / n)
        )
        second = self._try(centroid + factor[:, None] * away, active & (expand | contract))
        better = (expand | contract) & (second < np.minimum(reflected, costs[-1]))
        shrink = active & contract & ~better
        moved = active & ~shrink
        self.simplex[-1, moved] = (centroid + np.where(better, factor, 1)[:, None] * away)[moved]
        costs[-1, moved] = np.where(better, second, reflected)[moved]
        best = self.simplex[0, shrink]
        self.simplex[1:, shrink] = best + (1 - 1 / n) * (self.simplex[1:, shrink] - best)
        self._evaluate_rest(shrink)

    def collapsed(self) -> Numbers:
        size = np.abs(self.simplex - self.simplex[0]).max((0, 2), initial=0)
        # Far from its center a retraction flattens out, so the chart moves on.
        strayed = np.linalg.norm(self.simplex[0], axis=-1) > _CHART_RADIUS
        done: Numbers = (
            (size <= self.tol) | (self.costs[-1] - self.costs[0] <= self.resolution()) | strayed
        )
        return done

    def _try(self, u: Numbers, mask: Numbers) -> Numbers:
        if not mask.any():
            return np.full(self.space.count, np.inf)
        v = torch.bmm(self.space.column(u).mT, self.basis)[:, 0]
        return self.try_points(self.space.retract(self.center, v), mask)

    def _evaluate_rest(self, mask: Numbers) -> None:
        """Evaluate all vertices but the first where `mask` says so, and sort every simplex."""
        for i in range(1, self.dim + 1) if mask.any() else ():
            self.costs[i, mask] = self._try(self.simplex[i], mask)[mask]
        order = np.argsort(self.costs, 0, kind="stable")
        self.costs = np.take_along_axis(self.costs, order, 0)
        self.simplex = np.take_along_axis(self.simplex, order[..., None], 0)
