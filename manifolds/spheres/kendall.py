"""Shapes: what remains of landmarks once position, size and rotation are removed."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._inputs import integer, like_point
from .._linalg.autograd import zero_where_equal
from .._linalg.lyapunov import Lyapunov
from .._linalg.polar import polar
from .._linalg.products import add_product, dot, gram, largest, length, matmul, skew, widen
from .._operations import operation
from .._volume import Volume, log_lyapunov
from ..base import Manifold
from .sphere import Sphere

# The squared width of a pre-shape below which it counts as having no extent in a plane.
_THINNEST = 1e-9


@dataclass(frozen=True, init=False, repr=False)
class KendallShape(Manifold, reference=True):
    """The shapes of `landmarks` points in `dim` dimensions (Kendall, 1984).

    A point is a pre-shape: a landmarks × dim matrix x whose rows sum to zero, with unit Frobenius
    norm. It stands for all xR with a rotation R, which a cost must not tell apart. Reflections are
    not removed. The geometry is that of the sphere of pre-shapes, less the directions that only
    rotate one.

    The arguments are kept as `shape`. The attribute `dim` is, as ever, the manifold's dimension.
    """

    _shape: tuple[int, int]
    constant_norm: ClassVar[bool] = True
    _quotient: ClassVar[bool] = True
    _derived = ("_sphere",)

    def __init__(self, landmarks: int, dim: int) -> None:
        landmarks, dim = integer("landmarks", landmarks, 3), integer("dim", dim, 1)
        if dim > landmarks:
            raise ValueError(
                f"dim must be at most landmarks, got landmarks={landmarks} and dim={dim}; "
                "each row of a point is one landmark"
            )
        object.__setattr__(self, "_shape", (landmarks, dim))
        self._derive()

    def _derive(self) -> None:
        object.__setattr__(self, "_sphere", Sphere(self.shape[0] * self.shape[1]))

    def _arguments(self) -> dict[str, Any]:
        return {k: self.shape[1] if k == "dim" else v for k, v in super()._arguments().items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.shape}"

    @property
    def landmarks(self) -> int:
        """The number of landmarks."""
        return self._shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dim(self) -> int:
        k, m = self.shape
        return (k - 1) * m - 1 - m * (m - 1) // 2

    def _volume(self) -> Volume | None:
        # The term is the volume of the pre-shapes of one shape, which in the plane is constant.
        if self.shape[1] < 3:
            return None
        entries = "the area of the sphere of pre-shapes"
        return Volume(entries, lambda x: log_lyapunov(x, skew=True), smooth=False)

    @operation(2)
    def align(self, shapes: Tensor, reference: Tensor) -> Tensor:
        """`shapes`, centred, scaled to unit size, and rotated to be nearest to `reference`.

        This is the partial Procrustes fit. Both may be raw landmarks, of any position and size.
        """
        return _aligned(reference, shapes)[1].to(shapes.dtype)

    def project(self, a: Tensor) -> Tensor:
        """`a`, centred and scaled to unit size. Landmarks that all coincide get a fixed point."""
        return _preshape(a)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return _horizontal(x, _centred(a) - dot(x, a, 2, keepdim=True) * x)

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        return self._unchecked.to_tangent(x, ehess_v - dot(x, egrad, 2, keepdim=True) * v)

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return _preshape(self._on_sphere("exp", _preshape(x), v).unflatten(-1, self.shape))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`exp(x, log(x, y))` is `align(y, x)`."""
        v = self._on_sphere("log", *_aligned(x, y))
        return v.reshape(*v.shape[:-1], *self.shape).to(x.dtype)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        """The angle between the nearest pre-shapes: at most π/2, in two or more dimensions."""
        return like_point(self._on_sphere("dist", *_aligned(x, y)), x)

    def _on_sphere(self, name: str, *tensors: Tensor) -> Tensor:
        result: Tensor = getattr(self._sphere._unchecked, name)(*(a.flatten(-2) for a in tensors))  # type: ignore[attr-defined]
        return result


def _centred(a: Tensor) -> Tensor:
    return a - a.mean(-2, keepdim=True)


def _horizontal(x: Tensor, a: Tensor) -> Tensor:
    """`a`, less its part xΩ with a skew Ω.

    A turn of collinear landmarks about their line moves only their rounding, and is left alone.
    """
    x, v = widen(x), widen(a)
    equations = Lyapunov(gram(x, x), _THINNEST)
    for _ in range(2):  # xᵀx squares the condition number, so refine once.
        v = add_product(v, x, equations.solve_skew(2 * skew(gram(x, v))), -1)
    return like_point(v, a)


def _preshape(a: Tensor) -> Tensor:
    # Differences of landmarks are exact where the mean of distant ones is not. Halves cannot
    # overflow, and nor can squares once the largest entry is 1.
    a = a / 2
    a = a - a[..., :1, :]
    scale = largest(a.detach(), 2, keepdim=True)
    axes = torch.eye(*a.shape[-2:], dtype=a.dtype, device=a.device)
    a = _centred(torch.where(scale == 0, axes, a / torch.where(scale == 0, 1, scale)))
    return a / length(a, 2, keepdim=True)


def _aligned(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """In double precision, the pre-shape of `x`, and that of `y` rotated to be nearest to it."""
    here, there = _preshape(widen(x)), _preshape(widen(y))
    rounding = 32 * torch.finfo(here.dtype).eps  # Of the overlap, however small that is.
    turned = matmul(there, polar(gram(there, here), proper=True, floor=rounding))
    return here, here + zero_where_equal(x, y, turned - here)
