"""The matrix exponential and logarithm of rotations and rigid motions, for repeated derivatives.

The exponential of [Ω u; 0 0] is [exp Ω, Vu; 0 1], where V = (exp Ω − I) / Ω. Ω is the turn, and u
the shift. A rotation or unitary matrix alone has no shift, and gets an empty one back.
"""

import math

import torch
from torch import Tensor

from .._host import can_look
from . import series
from .angles import rotation_log
from .newton_schulz import newton_schulz_step
from .products import add_product, dot, identity, length, longest, matmul, widen
from .skew_coordinates import skew_coordinates, skew_matrix

# Up to this angle, Taylor's series of this degree is exact to rounding, with two derivatives.
_TAYLOR_ANGLE, _TAYLOR_DEGREE = 0.25, 13
# The longest turn that is exponentiated where no value can be read.
_LONGEST_BLIND_TURN = 1e6


def screw_exp(turn: Tensor, shift: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The rotation exp Ω, and the translation Vu."""
    if _has_closed_form(turn):
        return _small_exp(turn, shift)
    if can_look(turn) and math.isfinite(angle := longest(turn.detach())):
        return _exp_by_squaring(turn, shift, angle)
    beyond = length(turn.detach(), 2, keepdim=True) > _LONGEST_BLIND_TURN
    return _exp_by_squaring(turn.masked_fill(beyond, math.nan), shift, _LONGEST_BLIND_TURN)


def screw_log(rotation: Tensor, translation: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The turn, with angles up to π, and the shift."""
    if _has_closed_form(rotation):
        return _small_log(rotation, translation)
    # Near a half turn, `rotation_log` magnifies any defect in single precision.
    precise = newton_schulz_step(widen(rotation))
    turn = rotation_log(precise - identity(precise)).to(rotation.dtype)
    if translation is None:
        return turn, turn[..., :0]
    # The singular values of V lie in [2/π, 1], so its inverse is harmless.
    v = _exp_by_squaring(turn, identity(turn), math.pi)[1]
    return turn, matmul(torch.linalg.inv_ex(v).inverse, translation)


def _has_closed_form(a: Tensor) -> bool:
    return a.shape[-1] in (2, 3) and not a.is_complex()


def _small_exp(turn: Tensor, shift: Tensor | None) -> tuple[Tensor, Tensor]:
    """Rodrigues' formula, and its integral V."""
    square = dot(turn, turn, 2, keepdim=True) / 2
    sincs, remainders = series.sinc_and_remainder(torch.stack([square, square / 4]))
    sinc, half = sincs.unbind()
    versine = half * half / 2
    rotation = identity(turn) + sinc * turn + versine * matmul(turn, turn)
    return rotation, _quadratic(turn, versine, remainders[0], shift)


def _small_log(rotation: Tensor, translation: Tensor | None) -> tuple[Tensor, Tensor]:
    """By t = tan(θ/4), which is smooth in the rotation and at most 1, up to a half turn."""
    n = rotation.shape[-1]
    sine = skew_coordinates(rotation)
    trace = rotation.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True)
    if n == 2:
        angle = torch.atan2(sine, trace / 2)
        if translation is None:
            return skew_matrix(angle, n), rotation[..., :0]
        tangent = (angle / 4).tan()
    else:
        tangent = _quarter_tangent(rotation, sine, trace)
    ratio, remainder = series.atanc_and_remainder(dot(tangent, tangent, 1, keepdim=True))
    turn = skew_matrix(angle if n == 2 else 4 * ratio * tangent, n)
    # V⁻¹ = I − Ω/2 + Ω²(1 − (θ/2) cot(θ/2)) / θ², and (θ/2) cot(θ/2) = ratio·(1 − t²).
    weight = (ratio + remainder) / (16 * ratio * ratio)
    return turn, _quadratic(turn, -0.5, weight.unsqueeze(-1), translation)


def _quarter_tangent(rotation: Tensor, sine: Tensor, trace: Tensor) -> Tensor:
    """The axis times tan(θ/4), given the axis times sin θ."""
    # This is 4qqᵀ for the unit quaternion q. Its longest row is a multiple of q that cannot cancel.
    top = torch.cat([1 + trace, 2 * sine], -1).unsqueeze(-2)
    block = rotation + rotation.mT + (1 - trace).unsqueeze(-1) * identity(rotation)
    outer = torch.cat([top, torch.cat([top.mT[..., 1:, :], block], -1)], -2)
    best = outer.detach().diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None]
    quaternion = outer.take_along_dim(best, -2).squeeze(-2)
    size = dot(quaternion, quaternion, 1, keepdim=True).sqrt()
    scalar, vector = quaternion[..., :1], quaternion[..., 1:]
    return vector / (scalar + torch.where(scalar < 0, -size, size))


def _quadratic(turn: Tensor, first: Tensor | float, second: Tensor, a: Tensor | None) -> Tensor:
    """(I + first·Ω + second·Ω²) a."""
    if a is None:
        return turn[..., :0]
    once = matmul(turn, a)
    return a + first * once + second * matmul(turn, once)


def _exp_by_squaring(turn: Tensor, shift: Tensor | None, angle: float) -> tuple[Tensor, Tensor]:
    """Scaling and squaring, for angles up to `angle`.

    torch's `matrix_exp` scales by the size of the shift and of incoming gradients too, and loses
    digits to each. Squaring the difference from I, as here, loses none to needless steps.
    """
    squarings = math.ceil(math.log2(max(angle / _TAYLOR_ANGLE, 1)))
    part, eye = turn * 0.5**squarings, identity(turn)
    v = eye + part / _TAYLOR_DEGREE
    for k in range(_TAYLOR_DEGREE - 1, 1, -1):
        v = add_product(eye, part, v, 1 / k)
    change = matmul(part, v)
    moved = turn[..., :0] if shift is None else matmul(v, shift)
    for _ in range(squarings):
        if shift is not None:
            moved = add_product(moved, change, moved, 0.5)
        change = add_product(2 * change, change, change, 1)
    return eye + change, moved
