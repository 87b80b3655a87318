"""The Fisher metric Σ uv/x on positive entries with fixed sums."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._framed import Framed
from .._linalg.products import largest, widen


class Rooted(NamedTuple):
    x: Tensor
    root: Tensor


class Fisher(Framed[Rooted]):
    """In the roots 2√x the metric is flat, and the coordinates of `v` are v/√x.

    A step moves the roots in a straight line, and squares them. So a minimum on the boundary is an
    ordinary one, and a step that overshoots it comes back inside, where the gradient is not lost.
    """

    def _multipliers(self, x: Tensor, a: Tensor) -> Tensor:
        """The μ for which xμ is normal to the manifold and has the sums of `a`."""
        raise NotImplementedError

    def _balanced(self, a: Tensor) -> Tensor:
        """The positive `a`, scaled to have the right sums."""
        raise NotImplementedError

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        """The projection that is orthogonal under the Fisher metric."""
        x, wide = widen(x), widen(a)
        return (wide - x * self._multipliers(x, wide)).to(a.dtype)

    def _locate(self, x: Tensor) -> Rooted:
        return Rooted(x, x.sqrt())

    def _white_tangent(self, at: Rooted, w: Tensor) -> Tensor:
        return w - at.root * self._multipliers(at.x, at.root * w)

    def _whiten(self, at: Rooted, v: Tensor) -> Tensor:
        return v / at.root

    def _unwhiten(self, at: Rooted, w: Tensor) -> Tensor:
        return at.root * self._white_tangent(at, w)

    def _white_gradient(self, at: Rooted, egrad: Tensor) -> Tensor:
        return self._white_tangent(at, at.root * egrad)

    def _white_hessian(self, at: Rooted, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        excess = egrad - self._multipliers(at.x, at.x * egrad)
        return at.root * ehess_v + self._whiten(at, v) * excess / 2

    def _step(self, at: Rooted, w: Tensor) -> Tensor:
        return self._balanced(self._held(torch.add(at.root, w, alpha=0.5).square()))

    def _carry(self, at: Rooted, to: Rooted, w: Tensor) -> Tensor:
        return self._white_tangent(to, w)

    def _held(self, y: Tensor) -> Tensor:
        # An entry that has underflowed is nearer to this than rounding can tell, in either metric.
        return y.clamp_min(torch.finfo(y.dtype).tiny)

    def _draw(self, noise: Tensor) -> Tensor:
        return self._balanced((noise / 3).exp())

    def _defect(self, x: Tensor) -> Tensor:
        rank = len(self.shape)
        positive = (x > 0).flatten(-rank).all(-1)
        errors = [largest(x.sum(-1 - axis) - 1, rank - 1) for axis in range(rank)]
        return torch.where(positive, torch.stack(errors).amax(0), math.inf)
