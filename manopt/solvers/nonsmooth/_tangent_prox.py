"""The proximal map within a tangent plane, and a way from there to the manifold that keeps zeros.

The minimum of t h(z) + ‖z − w‖²/2 over the plane that touches the manifold at x is prox(w + n), for
the normal vector n that puts it in the plane. That n minimises the convex dual function, whose
gradient is N(prox(w + n) − x) and whose Hessian is NDN, where N projects onto the normal space and
D is the derivative of prox. Semismooth Newton finds it (Chen, Ma, So and Zhang, 2020).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...manifolds import Euclidean
from ...manifolds._host import can_look
from ...manifolds.euclidean import Linear
from .._hessian import Operator
from .._space import Space, dot
from ._penalty import RowPenalty
from ._penalty_terms import Prox

_NEWTON_STEPS, _TRIALS, _PRODUCTS, _ROUNDS = 30, 30, 200, 30


class Shifted(NamedTuple):
    """w + n, and the proximal map there."""

    w: Tensor
    prox: Prox


class TangentProx:
    def __init__(self, penalty: RowPenalty, space: Space, flat: Tensor) -> None:
        self.penalty, self.space = penalty, space
        #: Whether there is no normal space, and so nothing to solve.
        self.free = all(type(leaf) is Euclidean for leaf in space.leaves)
        tied = [
            torch.full_like(part, type(leaf) is not Euclidean)
            if isinstance(leaf, Linear)
            else ~part
            for leaf, part in zip(space.leaves, space.parts(flat), strict=True)
        ]
        #: The entries that the manifold constrains.
        self.tied = torch.cat(tied, -1)
        own = torch.finfo(space.dtype).eps
        #: The rounding of the computations here, and the relative error that a point may keep.
        self.eps = max(penalty.eps, 0 if space.plain else own)
        self.tolerance = max(2 * self.eps, own / 1000)

    def size(self, x: Tensor) -> Tensor:
        return length(x * self.tied)

    def nearest(self, z: Tensor) -> Tensor:
        return self.space._vector("project", z.nan_to_num(0, 0, 0))

    def normal(self, x: Tensor, a: Tensor) -> Tensor:
        return a - self.space.tangent(x, a)

    def solve(self, x: Tensor, w: Tensor, t: Tensor, mask: Tensor, share: float) -> Shifted:
        """The subproblem at `x`, until the way to the plane is at most that `share` of the step."""
        at = Shifted(w, self.penalty.prox(w, t))
        if self.free:
            return at
        return self._newton(x, at, t, mask, lambda z: share * length(z - x))

    def restore(self, at: Shifted, t: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A value of prox near `at` that lies on the manifold, its shrinkage, and if one was found.

        A retraction would fill in the zeros. This is Newton's method for the constraints instead:
        it solves the subproblem again in the plane at the nearest point, until the two coincide.
        """
        if self.free:
            return at.prox.point, at.prox.shrinkage, mask
        last, going = self.space.column(math.inf), mask
        for rounds_left in reversed(range(_ROUNDS)):
            x = self.nearest(z := at.prox.point)
            gap, size = length(z - x), self.size(x)
            going = going & (gap > 2 * self.tolerance * size) & (gap < 0.8 * last)
            if not (rounds_left and going.any()):
                break
            # The plane itself errs by about the square of the gap.
            goal, last = gap * (10 * gap / size).clamp_max(0.03), gap
            at = self._newton(x, at, t, going, lambda _, goal=goal: goal)  # type: ignore[misc]
        found = mask & (gap <= 32 * self.tolerance * size)
        return self._without_dust(z, gap, size, found), at.prox.shrinkage, found

    def derivative(self, x: Tensor, at: Shifted, mask: Tensor) -> Operator:
        """Of the subproblem's solution by w: D − DN(NDN)⁺ND."""
        slope, error = at.prox.derivative, max(self.eps, self.penalty.roughness)
        if self.free:
            return slope
        shift = self.space.column(100 * error)

        def product(a: Tensor) -> Tensor:
            image = slope(a)
            goal = error**0.7 * length(a)
            return image - slope(self._invert(x, slope, shift, self.normal(x, image), goal, mask))

        return product

    def _without_dust(self, z: Tensor, gap: Tensor, size: Tensor, mask: Tensor) -> Tensor:
        """An entry that a constraint forces to zero gets there only to rounding.

        That happens where two orthogonal columns share a single row.
        """
        dust = mask & self.tied & (z != 0) & (z.abs() < 1000 * self.tolerance * size)
        if not dust.any():
            return z
        clean = z.where(~dust, 0)
        near = length(clean - self.nearest(clean)) <= gap + 2 * self.tolerance * size
        return clean.where(near & self.penalty.value(clean).isfinite(), z)

    def _newton(
        self, x: Tensor, at: Shifted, t: Tensor, mask: Tensor, goal: Callable[[Tensor], Tensor]
    ) -> Shifted:
        size = self.size(x)
        size = size.where(size > 0, self.size(at.w))
        residual, going = self.normal(x, at.prox.point - x), mask
        for _ in range(_NEWTON_STEPS):
            error, enough = length(residual), goal(at.prox.point).maximum(self.tolerance * size)
            if not (going := going & (error > enough)).any():
                break
            # NDN is singular where the support is too small to move some constraint.
            shift = (error / size).clamp(math.sqrt(self.eps), 1)
            inner = (enough / 2).maximum(error * shift.clamp_max(0.1))
            d = self._invert(x, at.prox.derivative, shift, -residual, inner, going)
            at, going = self._search(x, at, t, d, dot(residual, d), going)
            residual = self.normal(x, at.prox.point - x)
        return at

    def _search(
        self, x: Tensor, at: Shifted, t: Tensor, d: Tensor, slope: Tensor, mask: Tensor
    ) -> tuple[Shifted, Tensor]:
        """Where the dual's slope along `d` has halved, and if there is such a place.

        Slopes keep their digits where the dual's values have none left.
        """
        low, high = self.space.column(0), self.space.column(math.inf)
        searching = mask = mask & (slope < 0)
        step = mask.to(slope)
        for _ in range(_TRIALS):
            prox = self.penalty.prox(w := at.w + step * d, t)
            new = slope + dot(prox.point - at.prox.point, d)
            if not (searching := searching & ~(new.abs() <= -slope / 2)).any():
                return Shifted(w, prox), mask
            low, high = step.where(new < 0, low), high.where(new < 0, step)
            guess = step - new / dot(d, prox.derivative(d))
            guess = guess.where((low < guess) & (guess < high), (low + high) / 2)
            step = guess.fmin(10 * step).where(searching, step)
        w = at.w + (step * d).where(~searching, 0)
        return Shifted(w, self.penalty.prox(w, t)), mask & ~searching

    def _invert(
        self, x: Tensor, slope: Operator, shift: Tensor, b: Tensor, goal: Tensor, mask: Tensor
    ) -> Tensor:
        """Conjugate gradients for (NDN + shift) n = b, until the residual is down to `goal`."""
        residual = p = self.normal(x, b).where(mask, 0)
        n, square, enough = torch.zeros_like(b), dot(p, p), goal.square()
        going, pause = square > enough, 1 if can_look(b) else 4
        for i in range(_PRODUCTS):
            if i % pause == 0 and not going.any():
                break
            image = torch.addcmul(self.normal(x, slope(p)), shift, p)
            curvature = dot(p, image)
            going = going & (curvature > 0)
            alpha = (square / curvature).where(going, 0)
            n, residual = n.addcmul_(alpha, p), torch.addcmul(residual, alpha, image, value=-1)
            old, square = square, dot(residual, residual)
            going = going & (square > enough)
            p = torch.addcmul(residual, (square / old).where(going, 0), p)
        return n.nan_to_num(0, 0, 0)


def length(a: Tensor) -> Tensor:
    """The plain length of rows."""
    size: Tensor = torch.linalg.vector_norm(a, dim=-1, keepdim=True)
    return size
