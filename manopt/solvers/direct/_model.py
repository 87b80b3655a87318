"""A quadratic model of a cost, from its values alone."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from ...manifolds._linalg.factorisations import eigh
from .._objective import Sample
from ..problem import Problem
from ._search import try_points


class Model:
    """Fitted around `center`, along the stack of tangent vectors `frame`.

    Every point that it tries may become `best`.
    """

    def __init__(self, problem: Problem, here: Sample, mask: Tensor) -> None:
        self.problem, self.center, self.best, self.mask = problem, here, here, mask
        basis = problem.basis(here.x)
        self.axes = basis / problem.extent(here.x, basis)
        self.frame = problem.eps**0.25 * self.axes

    def refine(self, improves: Callable[[Sample, Sample], Tensor]) -> None:
        """Fit, take the Newton step, and turn the frame to the model's principal axes; repeatedly.

        One fit sees curvatures only down to its noise. In the turned frame the flat directions
        stand alone, so the next fit can stretch them.
        """
        problem, mask, quiet = self.problem, self.mask, self.problem.column(0)
        patience = 12 if problem.dim <= 4 else 5
        for _ in range(4 * patience):
            rise = self._noise(mask) * problem.eps ** (-1 / 3)
            gradient, hessian = self._fit(rise, mask)
            values, vectors = eigh(hessian)
            turned = torch.einsum("cij,icw->jcw", vectors, self.frame)
            values, slopes = values.T.unsqueeze(-1), (gradient @ vectors).permute(2, 0, 1)
            curvatures = values.abs().maximum(problem.eps ** (1 / 3) * values.abs().amax(0))
            step = ((-slopes / curvatures).nan_to_num(0, 0, 0) * turned).sum(0)
            step = step * self._longest(step).clamp_max(1)
            for t in (1, 1 / 4, 1 / 16, 1 / 256):
                self._change(t * step, mask)
            stretched = turned * (
                values.abs().amin(0).maximum(rise) / curvatures
            ).sqrt().nan_to_num(1, 1)
            quiet = (quiet + 1) * ~improves(self.center, self.best)
            round_ = values.amin(0) > 0.7 * values.amax(0)
            self.frame = problem.transport(
                self.center.x, self.best.x, stretched.where(mask, self.frame)
            )
            self.center, mask = self.best, mask & (quiet < patience) & ~(round_ & (quiet > 0))
            if not mask.any() or problem.out_of_time():
                break

    def is_blind(self, first_cost: Tensor) -> Tensor:
        """Whether no long move changes the cost by much more than its rounding."""
        problem, best = self.problem, self.best
        limit, seen = 1000 * problem.eps * best.cost.abs(), first_cost - best.cost
        blind = self.mask & (seen < limit)
        for axis in self.axes if blind.any() else ():
            # An entry that happens to be near zero is no measure of a long way.
            v = axis * (1 / problem.norm(best.x, axis)).clamp_min(1)
            for sign in (1, -1):
                blind = blind & ~(self._change(sign * v / 2, blind).nan_to_num(0, 0).abs() >= limit)
        return blind

    def _change(self, v: Tensor, mask: Tensor) -> Tensor:
        """The cost at the end of `v`, less that at the center."""
        x = self.problem.retract(self.center.x, v.where(mask, 0))
        self.best, cost = try_points(self.problem, self.best, x, mask)
        return cost - self.center.cost

    def _noise(self, mask: Tensor) -> Tensor:
        """The rounding of the cost, and its change under moves of a few roundings."""
        problem, x = self.problem, self.center.x
        noise, signs = problem.eps * self.center.cost.abs(), torch.arange(x.shape[-1]).to(x).cos()
        for factor in (2, -3):
            v = problem.to_tangent(x, factor * problem.eps * x.abs() * signs)
            noise = noise.maximum(self._change(v, mask).abs().nan_to_num(0, 0))
        return noise

    def _longest(self, v: Tensor) -> Tensor:
        """The greatest multiple of `v` worth trying. In flat space, that is far past the point."""
        problem, x = self.problem, self.center.x
        curved = 0.5 / problem.extent(x, v * ~problem.flat_entries)
        return curved.minimum(problem.eps**-0.5 / problem.extent(x, v))

    def _fit(self, rise: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient and Hessian in the frame, scaled to give this second difference."""
        n = self.problem.dim
        scaled, ahead, behind = zip(*(self._scaled(v, rise, mask) for v in self.frame), strict=True)
        self.frame = torch.stack(scaled).where(mask, self.frame)
        forward, backward = torch.cat(ahead, -1), torch.cat(behind, -1)
        hessian = torch.diag_embed(forward + backward)
        for i, j in itertools.combinations(range(n), 2):
            u, v = self.frame[i], self.frame[j]
            along, across = (self._change(w, mask) + self._change(-w, mask) for w in (u + v, u - v))
            hessian[:, i, j] = hessian[:, j, i] = (along - across)[:, 0] / 4
            if j == n - 1 and self.problem.out_of_time():
                break
        return (forward - backward).unsqueeze(1).nan_to_num(0, 0, 0) / 2, hessian.nan_to_num(
            0, 0, 0
        )

    def _scaled(self, v: Tensor, rise: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A multiple of `v` with a second difference near `rise`, and the changes at its ends."""
        problem, x = self.problem, self.center.x
        # Some entry must move by many roundings.
        roundings = (v.abs() / (problem.eps * x.abs())).nan_to_num(0).amax(-1, keepdim=True)
        least = (16 / roundings).maximum(problem.eps**2 / problem.extent(x, v))
        most = self._longest(v).nan_to_num(1, 1)
        t = tried = problem.column(1).maximum(least.nan_to_num(1, 1)).minimum(most)
        ahead = behind = problem.column(0)
        for _ in range(10):
            tried = t.where(mask, tried)
            ahead = self._change(t * v, mask).where(mask, ahead)
            behind = self._change(-t * v, mask).where(mask, behind)
            seen = (ahead + behind).abs().maximum((ahead - behind).abs() * problem.eps ** (1 / 3))
            t = (
                (t * (rise / seen).nan_to_num(1).sqrt().clamp(1e-2, 1e3))
                .maximum(least)
                .minimum(most)
            )
            mask = mask & ((t > 1.2 * tried) | (t < tried / 1.2))
            if not mask.any():
                break
        return tried * v, ahead, behind
