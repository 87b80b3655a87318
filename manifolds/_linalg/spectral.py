"""Functions of Hermitian matrices, with gradients that hold at repeated eigenvalues."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .autograd import apply, first_order_only
from .products import gram, identity, largest, matmul


class ScalarFunction(NamedTuple):
    """A real function and its derivative, both elementwise."""

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh`, but a matrix that is not finite gets NaN values and spoils no other."""
    finite = largest(a, 2, keepdim=True).isfinite()
    values, vectors = torch.linalg.eigh(torch.where(finite, a, 0))
    return torch.where(finite[..., 0], values, math.nan), vectors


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
    shifted: Tensor = torch.linalg.matrix_exp(a + identity(a))
    return shifted / math.e


def matrix_function(a: Tensor, function: ScalarFunction) -> Tensor:
    """`function` applied to the eigenvalues of the Hermitian matrix `a`."""
    return apply(_MatrixFunction, a, *eigh(a.detach()), function.value, function.slope)


class _MatrixFunction(torch.autograd.Function):
    @staticmethod
    def forward(a: Tensor, values: Tensor, vectors: Tensor, value: Any, slope: Any) -> Tensor:
        return from_eigen(value(values), vectors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.value, ctx.slope = inputs[3:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Daleckii–Krein: divided differences, which for close eigenvalues are slopes.
        a, values, vectors = ctx.saved_tensors
        rows, columns = values.unsqueeze(-1), values.unsqueeze(-2)
        gaps = rows - columns
        close = gaps.abs() <= torch.finfo(values.dtype).eps ** (1 / 3) * rows.abs().clamp_min(1)
        differences = (ctx.value(rows) - ctx.value(columns)) / torch.where(close, 1, gaps)
        weights = torch.where(close, ctx.slope((rows + columns) / 2), differences)
        return first_order_only(in_eigenbasis(vectors, weights, grad), a), None, None, None, None

    @staticmethod
    def tangent(ctx: Any, change: Tensor, *_: Any) -> Tensor | None:
        return _MatrixFunction.backward(ctx, change)[0]  # The derivative is self-adjoint.
