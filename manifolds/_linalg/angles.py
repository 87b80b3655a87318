"""Angles from cosines, and the logarithm of a rotation or unitary matrix."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch import never_compiled
from .autograd import apply
from .dexp import inverse_dexp
from .factorisations import eigh
from .products import gram, identity, matmul, skew, sym
from .small_rotations import small_exp, small_log
from .spectral import ScalarFunction, exponential, from_eigen

# At δ from a half turn the formula by cosines errs by eps / δ², so closer ones take a Schur form.
_HALF_TURN_COSINE = -math.cos(0.05)
# Gauss's rule for θ / sin θ = ∫ dφ / (1 + cos θ cos φ) up to φ = π/2, as pairs of cos φ and weight.
_RULE = [
    (math.cos(math.pi / 4 * (1 + node)), math.pi / 4 * float(weight))
    for node, weight in zip(*np.polynomial.legendre.leggauss(14), strict=True)
]


class _AngleOverSine(ScalarFunction):
    def value(self, a: Tensor) -> Tensor:
        return 1 / torch.sinc(torch.acos(a.clamp(-1, 1)) / math.pi)

    def slope(self, a: Tensor, b: Tensor) -> Tensor:
        cos = (a + b) / 2
        gap = 1 - cos
        series = -1 / 3 - gap * (4 / 15 + gap * 6 / 35)
        tangent = torch.where(gap < 1e-4, series, (cos * self.value(cos) - 1) / (gap * (1 + cos)))
        close = (a - b).abs() <= torch.finfo(a.dtype).eps ** (1 / 3)
        return torch.where(close, tangent, (self.value(a) - self.value(b)) / (a - b))

    def divided(self, *points: Tensor) -> Tensor:
        """For angles up to π/2. The integrand's divided differences are products: none cancels."""
        stacked, total = torch.stack(points), torch.zeros_like(points[0])
        for cos, weight in _RULE:
            total = total + weight * (-cos) ** (len(points) - 1) / (1 + cos * stacked).prod(0)
        return total


#: θ / sin θ as a function of cos θ. Unlike θ itself, it is smooth at cos θ = 1.
ANGLE_OVER_SINE = _AngleOverSine()


def rotation_exp(turn: Tensor) -> Tensor:
    """The exponential of a skew matrix."""
    return small_exp(turn) if turn.shape[-1] <= 3 and not turn.is_complex() else exponential(turn)


def rotation_log(change: Tensor) -> Tensor:
    """A skew matrix of least norm whose exponential is the rotation `I + change`.

    Taking the difference from I keeps small angles accurate.
    """
    if change.shape[-1] in (2, 3) and not change.is_complex():
        return small_log(change)
    return apply(_RotationLog, change)


class _RotationLog(torch.autograd.Function):
    @staticmethod
    def forward(change: Tensor) -> Tensor:
        # In each plane of rotation the symmetric part is cos θ, and the skew part sin θ.
        rotation = identity(change) + change
        cos, vectors = eigh(sym(rotation))
        log = skew(matmul(skew(change), from_eigen(ANGLE_OVER_SINE.value(cos), vectors)))
        hard = cos[..., 0] < _HALF_TURN_COSINE
        # Under torch.compile this breaks the graph, which is better than a wrong logarithm.
        if not change.is_meta and hard.any():
            logs = [_schur_log(matrix) for matrix in rotation[hard].numpy(force=True)]
            log[hard] = skew(torch.from_numpy(np.stack(logs)).to(log))
        return log

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        change, log = ctx.saved_tensors
        return matmul(identity(change) + change, inverse_dexp(-log, skew(grad)))

    @staticmethod
    def tangent(ctx: Any, step: Tensor) -> Tensor:
        change, log = ctx.saved_tensors
        return inverse_dexp(log, skew(gram(identity(change) + change, step)))


@never_compiled
def _schur_log(rotation: NDArray[Any]) -> NDArray[Any]:
    from scipy.linalg import schur  # Here, since it is slow to import and rarely needed.

    form, basis = schur(rotation)
    if np.iscomplexobj(form):
        phases: NDArray[Any] = basis * 1j * np.angle(form.diagonal()) @ basis.conj().T
        return phases
    log = np.zeros_like(form)
    reversed_axes = []
    i = 0
    while i < len(form):
        if i + 1 < len(form) and form[i + 1, i] != 0:
            (a, b), (c, d) = form[i : i + 2, i : i + 2]
            log[i + 1, i] = math.atan2(c - b, a + d)
            i += 1
        elif form[i, i] < 0:
            reversed_axes.append(i)
        i += 1
    if len(reversed_axes) % 2:
        log.fill(math.nan)
        reversed_axes = []
    log[reversed_axes[1::2], reversed_axes[::2]] = math.pi
    result: NDArray[Any] = basis @ (log - log.T) @ basis.T
    return result
