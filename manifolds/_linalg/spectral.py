"""Functions of Hermitian matrices, with derivatives that hold at repeated eigenvalues."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import transforms_active
from .autograd import NO_SECOND, apply, differentiated_twice
from .factorisations import eigh, matrix_exp
from .products import gram, identity, matmul, sym


def from_eigen(values: Tensor, vectors: Tensor) -> Tensor:
    """The matrix with these eigenvalues and orthonormal eigenvectors."""
    return matmul(vectors * values.unsqueeze(-2), vectors.mH)


def in_eigenbasis(vectors: Tensor, weights: Tensor, a: Tensor) -> Tensor:
    """`a`, with its entries in the basis `vectors` multiplied by `weights`."""
    return matmul(matmul(vectors, weights * gram(vectors, matmul(a, vectors))), vectors.mH)


def exponential(a: Tensor) -> Tensor:
    """The exponential of a matrix whose trace has no real part."""
    # For one matrix with a norm near 0.04, torch picks a polynomial that errs by 1e-11 in float64.
    # The shift keeps the norm at 1 or more.
    return matrix_exp(a + identity(a)) / math.e


class ScalarFunction:
    """A real function, with what the derivatives of its matrix form need. All are elementwise."""

    def value(self, a: Tensor) -> Tensor:
        raise NotImplementedError

    def slope(self, a: Tensor, b: Tensor) -> Tensor:
        """(f(a) − f(b)) / (a − b), also where `a` and `b` are close or equal."""
        raise NotImplementedError

    def taylor(self, a: Tensor, order: int) -> Tensor:
        """The derivative of this order, 2 or more, divided by its factorial."""
        raise NotImplementedError(NO_SECOND)

    def unit(self, a: Tensor) -> Tensor | float:
        """The distance from `a` over which the function changes markedly."""
        return a

    def divided(self, *points: Tensor) -> Tensor:
        """The divided difference at two points, or at more in rising order."""
        order, gap = len(points) - 1, points[-1] - points[0]
        if order == 1:
            return self.slope(*points)
        stacked = torch.stack(points)
        mean = stacked.mean(0)
        scatter = (stacked - mean).square().sum(0) / 2
        # The higher derivative overflows long before the result does.
        correction = (self.taylor(mean, order + 2) * scatter).nan_to_num(0, 0, 0)
        limit = self.taylor(mean, order) + correction
        close = gap <= torch.finfo(gap.dtype).eps ** (1 / (order + 2)) * self.unit(points[0])
        rise = self.divided(*points[1:]) - self.divided(*points[:-1])
        return torch.where(close, limit, rise / gap)


class _Exp(ScalarFunction):
    def value(self, a: Tensor) -> Tensor:
        return a.exp()

    def slope(self, a: Tensor, b: Tensor) -> Tensor:
        gap = (a - b).abs()
        return torch.maximum(a, b).exp() * torch.where(gap == 0, 1, -torch.expm1(-gap) / gap)

    def taylor(self, a: Tensor, order: int) -> Tensor:
        return a.exp() / math.factorial(order)

    def unit(self, a: Tensor) -> float:
        return 1.0


class _Log(ScalarFunction):
    def value(self, a: Tensor) -> Tensor:
        return a.log()

    def slope(self, a: Tensor, b: Tensor) -> Tensor:
        gap, low = (a - b).abs(), torch.minimum(a, b)
        return torch.where(gap == 0, 1 / low, torch.log1p(gap / low) / gap)

    def taylor(self, a: Tensor, order: int) -> Tensor:
        return -((-a) ** -order) / order


class _Sqrt(ScalarFunction):
    def value(self, a: Tensor) -> Tensor:
        return a.sqrt()

    def slope(self, a: Tensor, b: Tensor) -> Tensor:
        return 1 / (a.sqrt() + b.sqrt())

    def taylor(self, a: Tensor, order: int) -> Tensor:
        return _binomial_term(a, 0.5, order)


class _InverseSqrt(ScalarFunction):
    def value(self, a: Tensor) -> Tensor:
        return a.rsqrt()

    def slope(self, a: Tensor, b: Tensor) -> Tensor:
        return -SQRT.slope(a, b) * a.rsqrt() * b.rsqrt()

    def taylor(self, a: Tensor, order: int) -> Tensor:
        return _binomial_term(a, -0.5, order)


def _binomial_term(a: Tensor, power: float, order: int) -> Tensor:
    return a ** (power - order) * math.prod((power - k) / (k + 1) for k in range(order))


class Floor(ScalarFunction):
    """max(a, least). At the kink it has the derivatives of the flat side."""

    def __init__(self, least: float) -> None:
        self.least = least

    def value(self, a: Tensor) -> Tensor:
        return a.clamp_min(self.least)

    def slope(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(a == b, a > self.least, (self.value(a) - self.value(b)) / (a - b))

    def taylor(self, a: Tensor, order: int) -> Tensor:
        return torch.zeros_like(a)

    def unit(self, a: Tensor) -> float:
        return 0.0  # On one side of the kink the slopes are exact, so their differences are too.


class Step(Floor):
    """1 above `least`, and 0 below: the matrix is the projector on the leading eigenvectors."""

    def value(self, a: Tensor) -> Tensor:
        return (1 + (a - self.least).sign()) / 2

    def slope(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(a == b, 0, (self.value(a) - self.value(b)) / (a - b))


EXP, LOG, SQRT, INVERSE_SQRT = _Exp(), _Log(), _Sqrt(), _InverseSqrt()


class Spectrum(NamedTuple):
    """A Hermitian matrix with its eigendecomposition. Derivatives flow to the matrix alone."""

    matrix: Tensor
    values: Tensor
    vectors: Tensor

    def of(self, function: ScalarFunction, images: Tensor | None = None) -> Tensor:
        """`function` of the matrix; `images` are its values, where the caller knows them better."""
        images = function.value(self.values) if images is None else images
        return _evaluate(function, *self, images)

    def derivative(self, function: ScalarFunction, *directions: Tensor) -> Tensor:
        """The derivative of that, once along each Hermitian direction."""
        matrix, vectors, *rest = torch.broadcast_tensors(self.matrix, self.vectors, *directions)
        values = self.values.expand(matrix.shape[:-1])
        return _evaluate(function, matrix, values, vectors, values.clone(), *rest)


def spectrum(a: Tensor) -> Spectrum:
    return Spectrum(a, *eigh(a.detach()))


def _evaluate(function: ScalarFunction, a: Tensor, *rest: Tensor) -> Tensor:
    if not (torch.compiler.is_compiling() and transforms_active()) or differentiated_twice(a):
        return apply(_Derivative, function, a, *rest)
    # Within `torch.func` the compiler drops a function's own rules, and so gives zeros. Plain
    # operations keep the first derivative. Should a backward pass around the compiled transform
    # ask for a second, the last term makes that NaN.
    change = sym(a - a.detach())
    value = _Derivative.forward(function, a, *rest)
    kink = 1e-30 * (change.abs() ** 1.5).sum((-2, -1), keepdim=True)
    return value + _Derivative.forward(function, a, *rest, change) + kink


class _Derivative(torch.autograd.Function):
    """The derivative of any order, from 0 up, by the formula of Daleckii and Krein.

    Its inner product with one more matrix is symmetric in all of them. So its own derivatives,
    forward and reverse, are this same function.
    """

    @staticmethod
    def forward(
        function: ScalarFunction,
        a: Tensor,
        values: Tensor,
        vectors: Tensor,
        images: Tensor,
        *directions: Tensor,
    ) -> Tensor:
        order = len(directions)
        if order == 0:
            return from_eigen(images, vectors)
        grid = [_placed(values, 1, i, order - i) for i in range(order + 1)]
        if order == 1:
            return in_eigenbasis(vectors, function.slope(*grid), directions[0])
        weights = function.divided(*torch.stack(torch.broadcast_tensors(*grid)).sort(0).values)
        turned = [gram(vectors, matmul(direction, vectors)) for direction in directions]
        total = torch.zeros_like(a)
        for chain in itertools.permutations(turned):
            terms = weights
            for i, link in enumerate(chain):
                terms = terms * _placed(link, 2, i, order - 1 - i)
            total = total + terms.sum(tuple(range(-order, -1)))
        return matmul(matmul(vectors, total), vectors.mH)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slots = range(1, len(ctx.needs_input_grad))
        return None, *(_along(ctx, i, grad) if ctx.needs_input_grad[i] else None for i in slots)

    @staticmethod
    def tangent(ctx: Any, *changes: Tensor) -> Tensor:
        total = _along(ctx, 1, changes[1])
        for i in range(5, len(changes)):
            total = total + _along(ctx, i, changes[i])
        return total


def _along(ctx: Any, slot: int, change: Tensor) -> Tensor:
    """The derivative by the argument in `slot`, which is the matrix (1) or a direction."""
    arguments = [ctx.function, *ctx.saved_tensors]
    if slot != 1:
        del arguments[slot]
    return apply(_Derivative, *arguments, sym(change))


def _placed(a: Tensor, rank: int, before: int, after: int) -> Tensor:
    """`a`, with unit axes before and after its last `rank` ones."""
    return a.reshape(*a.shape[:-rank], *[1] * before, *a.shape[-rank:], *[1] * after)
