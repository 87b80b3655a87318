"""Rigid motions."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from .._group import Group
from .._inputs import check_sizes
from .._linalg.lengths import smooth_length
from .._linalg.products import gram, identity, largest, matmul, skew
from .._linalg.screws import screw_exp, screw_log
from .._linalg.skew_coordinates import skew_coordinates, skew_matrix
from ..base import Manifold
from ..euclidean import Euclidean
from .orthogonal import SpecialOrthogonal


@dataclass(frozen=True, repr=False)
class SpecialEuclidean(Group, reference=True):
    """The rigid motions SE(n), as (n + 1) × (n + 1) matrices [R t; 0 1].

    The metric is that of the entries, so along a geodesic R turns and t moves in a straight line.
    `exp` is that geodesic; the screw motion of the matrix exponential is `group_exp`.
    """

    n: int
    _: KW_ONLY
    retraction: str = "polar"
    _derived = ("_parts",)

    def __post_init__(self) -> None:
        check_sizes(self, "n")
        parts = SpecialOrthogonal(self.n, retraction=self.retraction), Euclidean(self.n, 1)
        object.__setattr__(self, "_parts", parts)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n + 1, self.n + 1)

    @property
    def dim(self) -> int:
        return self.n * (self.n + 1) // 2

    @property
    def _retracts_by_projection(self) -> bool:  # type: ignore[override]
        return self.retraction == "polar"

    def _each(
        self, operation: str, *tensors: Tensor, options: tuple[Any, ...] = ()
    ) -> list[Tensor]:
        """The operation on the rotations, and on the translations."""
        parts: tuple[Manifold, ...] = self._parts  # type: ignore[attr-defined]
        return [
            getattr(part._unchecked, operation)(*arguments, *options)
            for part, *arguments in zip(parts, *map(_split, tensors), strict=True)
        ]

    def project(self, a: Tensor) -> Tensor:
        return _point(*self._each("project", a))

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return _vector(*self._each("to_tangent", x, a))

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return _point(*self._each("retract", x, v))

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return _vector(*self._each("transport", x, y, v))

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        return _vector(*self._each("riemannian_hessian", x, egrad, ehess_v, v))

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return _point(*self._each("exp", x, v))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return _vector(*self._each("log", x, y))

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        return smooth_length(
            torch.stack(self._each("dist", x, y), -1),
            1,
            lambda: self._magnitude(x),
            of_lengths=True,
        )

    def parallel_transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return _vector(*self._each("parallel_transport", x, y, v))

    def _retract_within(self, x: Tensor, v: Tensor, reach: float | None) -> Tensor:
        return _point(*self._each("_retract_within", x, v, options=(reach,)))

    def _neutral(self, zeros: Tensor) -> Tensor:
        return zeros + identity(zeros)

    def _compose(self, x: Tensor, y: Tensor) -> Tensor:
        return _point(self._each("_compose", x, y)[0], matmul(x[..., :-1, :], y[..., -1:]))

    def _inverse(self, x: Tensor) -> Tensor:
        rotation, translation = _split(x)
        return _point(rotation.mT, -gram(rotation, translation))

    def _group_exp(self, v: Tensor) -> Tensor:
        turn, shift = _split(v)
        return _point(*screw_exp(skew(turn), shift))

    def _group_log(self, x: Tensor) -> Tensor:
        return _vector(*screw_log(*_split(x)))

    def _hat(self, coordinates: Tensor) -> Tensor:
        turn, shift = coordinates.split([self.dim - self.n, self.n], -1)
        return _vector(skew_matrix(turn, self.n), shift.unsqueeze(-1))

    def _vee(self, v: Tensor) -> Tensor:
        turn, shift = _split(v)
        return torch.cat([skew_coordinates(turn), shift.squeeze(-1)], -1)

    def _defect(self, x: Tensor) -> Tensor:
        rotation, translation = self._each("_defect", x)
        return rotation + translation + largest(x[..., -1, :] - identity(x)[-1], 1)

    def _squares(self, x: Tensor, v: Tensor) -> Tensor:
        turn, shift = self._each("_squares", x, v)
        return _vector(turn.expand(*turn.shape[:-2], self.n, self.n), shift)

    def _flat_entries(self, x: Tensor) -> Tensor | bool:
        last = torch.arange(self.n + 1, device=x.device) == self.n
        return last & ~last.unsqueeze(-1)

    def _stride(self, x: Tensor, noise: Tensor) -> Tensor:
        # A translation of any size goes with a rotation whose entries are below 1.
        turn, shift = self._each("to_tangent", x, noise / math.sqrt(self.n))
        return _vector(turn, shift * largest(_split(x)[1], 2, keepdim=True).clamp_min(1))


def _split(a: Tensor) -> tuple[Tensor, Tensor]:
    return a[..., :-1, :-1], a[..., :-1, -1:]


def _vector(turn: Tensor, shift: Tensor) -> Tensor:
    turn, shift = torch.broadcast_tensors(turn, shift)
    return torch.nn.functional.pad(torch.cat([turn, shift[..., :1]], -1), (0, 0, 0, 1))


def _point(rotation: Tensor, translation: Tensor) -> Tensor:
    matrix = _vector(rotation, translation)
    last = identity(matrix)[-1]
    return matrix + last * last.unsqueeze(-1)
