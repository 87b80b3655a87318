"""The affine-invariant mean of a batch, in a form that compiles and has derivatives of any order.

The mean LLᵀ of the xᵢ solves Σ log zᵢ = 0, for zᵢ = L⁻¹xᵢL⁻ᵀ. So it changes by LwLᵀ, where

    H w = mean Dlog(zᵢ)[L⁻¹ dxᵢ L⁻ᵀ],    H w = mean Dlog(zᵢ)[sym(zᵢw)].

H is the Hessian of half the mean squared distance. Points lie along axis −3, which results keep.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..manifolds import SPD
from ..manifolds._inputs import no_autocast
from ..manifolds._linalg.autograd import apply, with_value
from ..manifolds._linalg.definite import cholesky, congruence, divide
from ..manifolds._linalg.factorisations import eigh
from ..manifolds._linalg.nested import nested
from ..manifolds._linalg.products import gram, identity, largest, longest, matmul, sym
from ..manifolds._linalg.spectral import EXP, LOG, SQRT, Spectrum, from_eigen, spectrum
from ..manifolds._torch import never_compiled, transforms_active
from ..manifolds.cones.spd import solve_hessian
from ._spd_checks import operation

# Newton's last step is taken from this many times the final accuracy.
_LAST_STEP = 100
_MOST_PRODUCTS = 200
_apply_eagerly = never_compiled(apply)


def batch_mean(points: Tensor, tol: float) -> Tensor:
    """The mean, to within a geodesic distance of about `tol`."""
    # Within `torch.func` the compiler would drop the rules below, and give zeros.
    attach = _apply_eagerly if torch.compiler.is_compiling() and transforms_active() else apply
    return attach(_Mean, points, *_SEARCH(points.detach(), tol), tol).squeeze(-3)


def geodesic(x: Tensor, y: Tensor, t: Tensor | float) -> Tensor:
    """`SPD.geodesic` without derivatives, as one node of a graph in place of some hundreds."""
    point: Tensor = _GEODESIC(x, y, x.new_ones(()) * t)
    return point


def _search(points: Tensor, tol: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean; and L and the spectra of the zᵢ, from before the last step.

    Newton's method takes two or three steps. If it falters, `frechet_mean` has a line search.
    """
    with no_autocast(points):
        mean, previous = _start(points), math.inf
        while True:
            root, values, vectors = _around(mean, points)
            pull = from_eigen(values.log(), vectors).mean(-3, keepdim=True)
            size = longest(pull)
            if not size < previous / 2:
                mean = SPD(points.shape[-1]).frechet_mean(points.movedim(-3, 0), tol=tol)
                return mean.unsqueeze(-3), *_around(mean.unsqueeze(-3), points)
            accuracy = max(min(size, 1) / 200, tol / max(size, tol))
            mean = congruence(root, spectrum(_solve(values, vectors, pull, accuracy)).of(EXP))
            if size <= _LAST_STEP * tol:
                return mean, root, values, vectors
            previous = size


def _start(points: Tensor) -> Tensor:
    """Midway between the arithmetic and harmonic means, whose leading errors are opposite."""
    inverses = divide(cholesky(points), identity(points)).flatten(-3, -2).unsqueeze(-3)
    root = cholesky(gram(inverses, inverses) / points.shape[-3])
    ratio = spectrum(congruence(root.mT, points.mean(-3, keepdim=True)))
    return congruence(divide(root, identity(root)).mT, ratio.of(SQRT))


def _around(mean: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    root = cholesky(mean)
    values, vectors = eigh(congruence(divide(root, identity(root)), points))
    # An eigenvalue under the rounding of the largest may have come out negative.
    return root, torch.maximum(values, torch.finfo(values.dtype).eps * values[..., -1:]), vectors


def _solve(values: Tensor, vectors: Tensor, b: Tensor, accuracy: float) -> Tensor:
    """H⁻¹b. H is well conditioned whatever the points, so single precision serves if it can."""
    dtype = torch.float32 if accuracy >= 1e-6 else b.dtype
    logs, bases = values.log().to(dtype).movedim(-2, 0), vectors.to(dtype).movedim(-3, 0)
    scale = largest(b, 2, keepdim=True).clamp_min(torch.finfo(b.dtype).tiny)
    with no_autocast(b):
        unit = sym(b / scale).squeeze(-3).to(dtype)
        w = solve_hessian(logs, bases, 1 / len(logs), unit, accuracy, _MOST_PRODUCTS)
    return sym(w.unsqueeze(-3) * scale)


def _search_shapes(points: Tensor, tol: float) -> tuple[Tensor, ...]:
    one = points[..., :1, :, :]
    return one, one, points[..., 0], points


_SEARCH = operation(
    "search(Tensor points, float tol) -> (Tensor, Tensor, Tensor, Tensor)", _search, _search_shapes
)
_GEODESIC = operation(
    "geodesic(Tensor x, Tensor y, Tensor t) -> Tensor",
    lambda x, y, t: SPD(x.shape[-1]).geodesic(x, y, t),
    lambda x, y, t: x,
)
_SOLVE = operation(
    "solve(Tensor values, Tensor vectors, Tensor b, float accuracy) -> Tensor",
    _solve,
    lambda values, vectors, b, accuracy: b,
)


class _Mean(torch.autograd.Function):
    """Gives the result of the search its derivatives."""

    @staticmethod
    def forward(
        points: Tensor, mean: Tensor, root: Tensor, values: Tensor, vectors: Tensor, tol: float
    ) -> Tensor:
        return mean.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.tol = inputs[5]
        ctx.save_for_backward(inputs[0], output, *inputs[2:5])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        root, inverse, z = _whitened(*ctx.saved_tensors)
        w = apply(_InverseHessian, *z, congruence(root.mT, grad), ctx.tol)
        return congruence(inverse.mT, z.derivative(LOG, w / z.matrix.shape[-3])), *[None] * 5

    @staticmethod
    @nested
    def tangent(ctx: Any, change: Tensor, *_: Any) -> Tensor:
        root, inverse, z = _whitened(*ctx.saved_tensors)
        pull = z.derivative(LOG, congruence(inverse, change)).mean(-3, keepdim=True)
        return congruence(root, apply(_InverseHessian, *z, pull, ctx.tol))


def _whitened(
    points: Tensor, mean: Tensor, root: Tensor, values: Tensor, vectors: Tensor
) -> tuple[Tensor, Tensor, Spectrum]:
    """L, L⁻¹ and the spectra of the zᵢ, as functions of the points."""
    root = with_value(cholesky(mean), root)
    inverse = divide(root, identity(root))
    return root, inverse, Spectrum(congruence(inverse, points), values, vectors)


class _InverseHessian(torch.autograd.Function):
    """H⁻¹b, whose change is H⁻¹(db − dH H⁻¹b)."""

    @staticmethod
    def forward(z: Tensor, values: Tensor, vectors: Tensor, b: Tensor, tol: float) -> Tensor:
        w: Tensor = _SOLVE(values, vectors, b, tol)
        return w

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.tol = inputs[4]
        ctx.save_for_backward(*inputs[:3], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        z, w = Spectrum(*ctx.saved_tensors[:3]), ctx.saved_tensors[3]
        u = apply(_InverseHessian, *z, grad, ctx.tol)
        total = z.derivative(LOG, u, sym(matmul(z.matrix, w)))
        total = total + sym(matmul(z.derivative(LOG, u), w))
        return -total / z.matrix.shape[-3], None, None, u, None

    @staticmethod
    @nested
    def tangent(ctx: Any, dz: Tensor, _: Tensor, __: Tensor, db: Tensor, ___: None) -> Tensor:
        z, w = Spectrum(*ctx.saved_tensors[:3]), ctx.saved_tensors[3]
        total = z.derivative(LOG, dz, sym(matmul(z.matrix, w)))
        total = total + z.derivative(LOG, sym(matmul(dz, w)))
        return apply(_InverseHessian, *z, db - total.mean(-3, keepdim=True), ctx.tol)
