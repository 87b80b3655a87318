"""The penalty of one factor, on tensors shaped as the user has them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...manifolds._inputs import as_tensor, in_field, real_dtype
from ...penalties import GroupL1, _SumOfNorms
from .._hessian import Operator

# A change of slope beyond the first is a kink, which is left by the second times that many steps.
_JUMP, _ASIDE = 1e-3, 8
# The most of those moves, each longer by that factor.
_MOVES = 3


class Prox(NamedTuple):
    """The proximal map at some w."""

    point: Tensor
    #: w less that, which is t times a subgradient there.
    shrinkage: Tensor
    #: A generalised Jacobian. It is symmetric, with eigenvalues in [0, 1].
    derivative: Operator
    #: Its pseudo-inverse, if that has a closed form. Both take stacks.
    inverse: Operator | None


def soft_threshold(w: Tensor, threshold: Tensor) -> Prox:
    """The proximal map of Σ threshold |wᵢ|."""
    shrinkage = w.clamp(-threshold, threshold)
    moves = functools.cache(lambda: (w.abs() >= threshold).to(w))

    def restrict(a: Tensor) -> Tensor:
        return moves() * a

    return Prox(w - shrinkage, shrinkage, restrict, restrict)


class Term:
    """No penalty."""

    #: The relative rounding of `prox`, and the relative error of its derivative.
    eps = roughness = torch.finfo(torch.float64).eps
    #: Whether it is a weighted sum of the sizes of real entries.
    entrywise = True

    def __init__(self, x: Tensor, batch: tuple[int, ...]) -> None:
        self.batch, self.weights = batch, _wide(x.new_zeros(()))

    def value(self, x: Tensor) -> Tensor:
        """A column."""
        return x.new_zeros(math.prod(self.batch), 1, dtype=torch.float64)

    def prox(self, w: Tensor, t: Tensor) -> Prox:
        return Prox(w, torch.zeros_like(w), lambda a: a, lambda a: a)

    def pooled(self, a: Tensor) -> Tensor:
        """The most of `a` over entries that must share a step length, ready to broadcast."""
        return a

    def largest(self, a: Tensor) -> Tensor:
        """The most of `a` in each problem, shaped like `t`."""
        return self.rows(a).amax(-1).view(self.step_shape(a))

    def step_shape(self, x: Tensor) -> tuple[int, ...]:
        """The shape of `t`: a number for each problem, which broadcasts against `x`."""
        return self.batch and self.batch + (1,) * (x.ndim - len(self.batch))

    def rows(self, a: Tensor) -> Tensor:
        """The entries of each problem along one axis."""
        return a.reshape(*self.batch, math.prod(a.shape[len(self.batch) :]))


class Norms(Term):
    """`L1` or `GroupL1`, whose shrinkage and derivative have closed forms."""

    def __init__(
        self, penalty: _SumOfNorms, name: str, x: Tensor, batch: tuple[int, ...], rank: int
    ) -> None:
        """`rank` is the number of axes of one point of the manifold."""
        super().__init__(x, batch)
        shape = list(x.shape)
        if isinstance(penalty, GroupL1):
            if not len(batch) - x.ndim <= penalty.axis < rank:
                raise ValueError(
                    f"{name} has axis={penalty.axis}, but a point has {rank} axes; "
                    "for single entries use L1"
                )
            axis = penalty.axis - rank * (penalty.axis >= 0)
            penalty = dataclasses.replace(penalty, axis=axis)
            del shape[axis]
        given = tuple(getattr(penalty.weight, "shape", ()))
        sizes = zip(reversed(given), reversed(shape), strict=False)
        if len(given) > len(shape) or any(a not in (1, b) for a, b in sizes):
            each = (*batch, *[1] * (len(shape) - len(batch)))
            raise ValueError(
                f"the weight of {name} must broadcast to the shape {tuple(shape)}, got {given}"
                + (f"; one for each problem has the shape {each}" if batch else "")
            )
        self.penalty, self.weights = penalty, penalty._weights(_wide(x))
        self.entrywise = not (isinstance(penalty, GroupL1) or x.is_complex())

    def value(self, x: Tensor) -> Tensor:
        terms = self.weights * self.penalty._norms(_wide(x))
        return terms.reshape(math.prod(self.batch), -1).sum(-1, keepdim=True)

    def pooled(self, a: Tensor) -> Tensor:
        return a.amax(self.penalty.axis, True) if isinstance(self.penalty, GroupL1) else a

    def prox(self, w: Tensor, t: Tensor) -> Prox:
        threshold = t * self.weights
        if self.entrywise:
            return soft_threshold(w, threshold)
        norms = self.penalty._norms(w)
        alive, norms = norms >= threshold, norms.where(norms > 0, 1)
        share, unit = (threshold / norms).where(alive, 1), (w / norms).where(alive, 0)

        def scaled(a: Tensor, across: Tensor) -> Tensor:
            along = self.penalty._sums((unit.conj() * a).real) * unit
            return along + across * (a - along)

        return Prox(
            w - share * w,
            share * w,
            lambda a: scaled(a, 1 - share),
            lambda a: scaled(a, (1 / (1 - share)).nan_to_num(0, 0)),
        )


class Custom(Term):
    """The user's functions. Differences give the derivative, so they need not suit autograd."""

    entrywise = False

    def __init__(
        self,
        value: Callable[..., Any],
        prox: Callable[..., Any],
        name: str,
        x: Tensor,
        batch: tuple[int, ...],
    ) -> None:
        super().__init__(x, batch)
        self._value, self._prox, self.name = value, prox, name
        self.own, self.dtype = x.dtype, _wide(x).dtype
        if self.own != self.dtype and not self._works_in_double(x):
            self.dtype = self.own
        self.eps = torch.finfo(self.dtype).eps
        self.roughness = math.sqrt(self.eps)

    def _works_in_double(self, x: Tensor) -> bool:
        t = _wide(x).real.new_ones(self.step_shape(x))
        try:
            return bool(self._prox(_wide(x).clone(), t).dtype == self.dtype)
        except (RuntimeError, TypeError, AttributeError):
            return False

    def value(self, x: Tensor) -> Tensor:
        given = self._value(x.to(self.own, copy=True))
        if not isinstance(given, Tensor):
            given = as_tensor(f"{self.name}.value(x)", given)
        if given.shape != self.batch or given.is_complex():
            raise ValueError(
                f"{self.name}.value(x) must be real and have the cost's shape {self.batch}, one "
                f"value for each problem; got {given.dtype} of shape {tuple(given.shape)}"
            )
        value: Tensor = given.detach().to(x.device, torch.float64, copy=True)
        return value.reshape(-1, 1)

    def pooled(self, a: Tensor) -> Tensor:
        return self.largest(a)

    def prox(self, w: Tensor, t: Tensor) -> Prox:
        z = self._call(w, t)
        base = functools.cache(lambda: self._off_kinks(w, z, t))

        def derivative(a: Tensor) -> Tensor:
            if a.ndim > w.ndim:
                return torch.stack([derivative(one) for one in a])
            (start, end, step), length = base(), self.largest(a.abs())
            h = (step / length).where(length > 0, 1)
            return (self._call(start + h * a, t) - end) / h

        return Prox(z, w - z, derivative, None)

    def _off_kinks(self, w: Tensor, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A point near `w` at which differences are linear, its prox, and their step.

        An entry within a step of a kink moves away on its own side, or from on it to the flatter.
        """
        size = self.largest(w.abs())
        step = self.roughness * size.where(size > 0, 1)
        uneven = torch.linspace(1, 2, w.numel() // max(step.numel(), 1), device=w.device)
        e, short = step * uneven.view(w.shape[len(self.batch) :]), self.roughness**0.5

        def slope(k: float) -> Tensor:
            return ((self._call(w + k * e, t) - z) / (k * e)).real

        # Where entries are coupled, one move can bring others to their kinks.
        for k in range(1, _MOVES + 1):
            up, down = slope(1), slope(-1)
            if not ((jump := up - down).abs() > _JUMP).any():
                break
            own = slope(short).minimum(slope(-short))
            w = w + _ASIDE**k * e * torch.where(2 * own > up + down, jump, -jump)
            z = self._call(w, t)
        return w, z, step

    def _call(self, w: Tensor, t: Tensor) -> Tensor:
        x, name = w.to(self.dtype, copy=True), f"{self.name}.prox(x, t)"
        z = self._prox(x, t.to(real_dtype(x), copy=True))
        z = z if isinstance(z, Tensor) else as_tensor(name, z, x)
        if z.shape != w.shape or z.is_complex() != w.is_complex():
            raise ValueError(
                f"{name} must be like x, {x.dtype} of shape {tuple(w.shape)}; "
                f"got {z.dtype} of shape {tuple(z.shape)}"
            )
        point: Tensor = z.detach().to(w, copy=True)
        return point


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.to(in_field(torch.float64, x.is_complex()))
