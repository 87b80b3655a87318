"""The proximal map within a tangent plane, and a way from there to the manifold that keeps zeros.

The minimum of t h(z) + ‖z − w‖²/2 over the plane that touches the manifold at x is prox(w + n), for
the normal vector n that puts it in the plane. That n minimises the convex dual function, whose
gradient is N(prox(w + n) − x) and whose Hessian is NDN, where N projects onto the normal space and
D is the derivative of prox. Semismooth Newton finds it (Chen, Ma, So and Zhang, 2020).
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...manifolds import Euclidean
from ...manifolds.euclidean import Linear
from .._arrays import Array
from .._hessian import Operator
from .._space import dot, widened
from .._variables import Variables
from ._linear import conjugate_gradients
from ._penalty import RowPenalty
from ._penalty_terms import Prox

# The most steps of each loop. All converge superlinearly, so they take far fewer.
_STEPS = 30
# The share of its residual that a linear solve may leave, and the factor by which a search grows.
_FORCING, _GROWTH = 0.1, 10
# The way back to the manifold goes on while its gap shrinks to the first share. Each plane is
# solved to the second share of the gap.
_PROGRESS, _COARSEST = 0.8, 0.03
# A point is on the manifold within the first multiple of the tolerance, and an entry within the
# second may be meant for zero.
_ON, _DUST = 32, 1000
# NDN is shifted by this multiple of the error of D, and solved to this power of that error.
_SHIFT, _DIGITS = 100, 0.7


class Shifted(NamedTuple):
    """w + n, and the proximal map there."""

    w: Tensor
    prox: Prox


class TangentProx:
    def __init__(self, penalty: RowPenalty, variables: Variables) -> None:
        self.penalty, self.variables = penalty, variables
        self.space = space = variables.space
        #: Whether there is no normal space, and so nothing to solve.
        self.free = all(type(leaf) is Euclidean for leaf in space.leaves)
        own = torch.finfo(space.dtype).eps
        #: The rounding of the computations here, and the relative error that a point may keep.
        self.eps = max(penalty.eps, 0 if space.plain else own)
        self.tolerance = max(2 * self.eps, own / _DUST)

    @functools.cached_property
    def tied(self) -> Tensor:
        """The entries that the manifold constrains."""
        pairs = zip(self.space.leaves, self.space.parts(self.variables.flat), strict=True)
        tied = [
            torch.full_like(part, type(leaf) is not Euclidean)
            if isinstance(leaf, Linear)
            else ~part
            for leaf, part in pairs
        ]
        return torch.cat(tied, -1)

    def size(self, x: Tensor) -> Tensor:
        return length(x * self.tied)

    def nearest(self, z: Tensor) -> Tensor:
        if self.free:
            return widened(z)
        return widened(
            self.space.join(self.space.each("project", z.nan_to_num(0, 0, 0), wide=True))
        )

    def normal(self, x: Tensor, a: Tensor) -> Tensor:
        return a - self.space.tangent(x, a)

    def solve(self, x: Tensor, w: Tensor, t: Tensor, mask: Tensor | Array, share: float) -> Shifted:
        """The subproblem at `x`, until the way to the plane is at most that `share` of the step."""
        at = Shifted(w, self.penalty.prox(w, t))
        if self.free:
            return at
        mask = mask if isinstance(mask, Tensor) else self.space.column(mask)
        return self._newton(x, at, t, mask, lambda z: share * length(z - x))

    def restore(self, at: Shifted, t: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A value of prox near `at` that lies on the manifold, its shrinkage, and if one was found.

        A retraction would fill in the zeros. This is Newton's method for the constraints instead:
        it solves the subproblem again in the plane at the nearest point, until the two coincide.
        """
        if self.free:
            return at.prox.point, at.prox.shrinkage, mask
        last, going = self.space.column(math.inf), mask
        for rounds_left in reversed(range(_STEPS)):
            x = self.nearest(z := at.prox.point)
            gap, size = length(z - x), self.size(x)
            going = going & (gap > 2 * self.tolerance * size) & (gap < _PROGRESS * last)
            if not (rounds_left and going.any()):
                break
            # The plane itself errs by about the square of the gap.
            goal, last = gap * (gap / size / _FORCING).clamp_max(_COARSEST), gap
            at = self._newton(x, at, t, going, lambda _, goal=goal: goal)  # type: ignore[misc]
        found = mask & (gap <= _ON * self.tolerance * size)
        return self._without_dust(z, gap, size, found), at.prox.shrinkage, found

    def within(self, x: Tensor, slope: Operator, exact: bool = False) -> Operator:
        """D − DN(NDN)⁺ND, for `slope` as D, which may be more `exact` than the prox's own.

        For the derivative of prox, it is that of the subproblem's solution. For a projection, it
        projects onto the tangent vectors in its range.
        """
        if self.free:
            return slope
        error = self.eps if exact else max(self.eps, self.penalty.roughness)
        shift = self.space.column(_SHIFT * error)

        def product(a: Tensor) -> Tensor:
            image = slope(a)
            return image - slope(self._invert(x, slope, shift, image, error**_DIGITS * length(a)))

        return product

    def _without_dust(self, z: Tensor, gap: Tensor, size: Tensor, mask: Tensor) -> Tensor:
        """An entry that a constraint forces to zero gets there only to rounding.

        That happens where two orthogonal columns share a single row.
        """
        dust = mask & self.tied & (z != 0) & (z.abs() < _DUST * self.tolerance * size)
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
        for _ in range(_STEPS):
            error, enough = length(residual), goal(at.prox.point).maximum(self.tolerance * size)
            if not (going := going & (error > enough)).any():
                break
            # NDN is singular where the support is too small to move some constraint.
            shift = (error / size).clamp(math.sqrt(self.eps), 1)
            inner = (enough / 2).maximum(error * shift.clamp_max(_FORCING))
            d = self._invert(x, at.prox.derivative, shift, -residual.where(going, 0), inner)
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
        for _ in range(_STEPS):
            prox = self.penalty.prox(w := at.w + step * d, t)
            new = slope + dot(prox.point - at.prox.point, d)
            if not (searching := searching & ~(new.abs() <= -slope / 2)).any():
                return Shifted(w, prox), mask
            low, high = step.where(new < 0, low), high.where(new < 0, step)
            guess = step - new / dot(d, prox.derivative(d))
            guess = guess.where((low < guess) & (guess < high), (low + high) / 2)
            step = guess.fmin(_GROWTH * step).where(searching, step)
        w = at.w + (step * d).where(~searching, 0)
        return Shifted(w, self.penalty.prox(w, t)), mask & ~searching

    def _invert(self, x: Tensor, slope: Operator, shift: Tensor, b: Tensor, goal: Tensor) -> Tensor:
        """Conjugate gradients for (NDN + shift) n = Nb, until the residual is down to `goal`."""
        return conjugate_gradients(
            lambda p: torch.addcmul(self.normal(x, slope(p)), shift, p), self.normal(x, b), goal
        )


def length(a: Tensor) -> Tensor:
    """The plain length of rows."""
    size: Tensor = torch.linalg.vector_norm(a, dim=-1, keepdim=True)
    return size
