"""Several spheres side by side."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from torch import Tensor

from .._group import Group
from .._inputs import Field, check_sizes
from .._linalg.lengths import smooth_length
from .._linalg.products import largest
from ..base import Formula, Manifold
from .sphere import Sphere


class _Spheres(Manifold):
    """A point is a row of unit vectors, to each of which the formulas of `_sphere` apply."""

    _sphere: Sphere
    constant_norm: ClassVar[bool] = True

    def _vectors(self, a: Tensor) -> Tensor:
        """`a` with its vectors along the last axis, and their index before it."""
        raise NotImplementedError

    def _restore(self, vectors: Tensor) -> Tensor:
        raise NotImplementedError

    def _each(self, operation: str, *tensors: Tensor) -> Tensor:
        result: Tensor = getattr(self._sphere._unchecked, operation)(*map(self._vectors, tensors))
        if operation == "dist":
            return smooth_length(result, 1, lambda: math.sqrt(result.shape[-1]), of_lengths=True)
        return self._restore(result)

    def project(self, a: Tensor) -> Tensor:
        return self._each("project", a)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return self._each("to_tangent", x, a)

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        return self._each("riemannian_hessian", x, egrad, ehess_v, v)

    def _bending(self, x: Tensor, egrad: Tensor) -> Formula:
        each = self._sphere._bending(self._vectors(x), self._vectors(egrad))
        return lambda v: self._restore(each(self._vectors(v)))

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self._each("exp", x, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self._each("log", x, y)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        return self._each("dist", x, y)

    def parallel_transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._each("parallel_transport", x, y, v)

    def _retract_within(self, x: Tensor, v: Tensor, reach: float | None) -> Tensor:
        x, v = self._vectors(x), self._vectors(v)
        return self._restore(self._sphere._retract_within(x, v, reach))

    def _defect(self, x: Tensor) -> Tensor:
        return largest(self._sphere._defect(self._vectors(x)), 1)


@dataclass(frozen=True, repr=False)
class Oblique(_Spheres, reference=True):
    """The n × p matrices whose columns are unit vectors.

    The whole matrix is one point, with one second moment and one distance. For vectors that are
    points of their own, use a batch on `Sphere`.
    """

    n: int
    p: int
    _: KW_ONLY
    field: Field = "real"
    _derived = ("_sphere",)

    def __post_init__(self) -> None:
        check_sizes(self, "n", "p")
        object.__setattr__(self, "_sphere", Sphere(self.n, field=self.field))
        if self._sphere.dim == 0:
            raise ValueError("n must be at least 2 for real columns, which otherwise are only ±1")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, self.p)

    @property
    def dim(self) -> int:
        return self.p * self._sphere.dim

    def _vectors(self, a: Tensor) -> Tensor:
        return a.mT

    def _restore(self, vectors: Tensor) -> Tensor:
        return vectors.mT


@dataclass(frozen=True, repr=False)
class ComplexCircle(_Spheres, Group, reference=True):
    """Vectors of n complex numbers that each have modulus 1: a group of phases."""

    n: int = 1
    field: ClassVar[Field] = "complex"
    _sphere = Sphere(1, field="complex")

    def __post_init__(self) -> None:
        check_sizes(self, "n")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n,)

    @property
    def dim(self) -> int:
        return self.n

    def _vectors(self, a: Tensor) -> Tensor:
        return a.unsqueeze(-1)

    def _restore(self, vectors: Tensor) -> Tensor:
        return vectors.squeeze(-1)

    def _neutral(self, zeros: Tensor) -> Tensor:
        return zeros + 1

    def _compose(self, x: Tensor, y: Tensor) -> Tensor:
        return self._unchecked.project(x * y)

    def _inverse(self, x: Tensor) -> Tensor:
        return x.conj().resolve_conj()

    def _group_exp(self, v: Tensor) -> Tensor:
        return self._hat(v.imag).exp()

    def _group_log(self, x: Tensor) -> Tensor:
        return self._hat(x.imag.atan2(x.real))

    def _hat(self, coordinates: Tensor) -> Tensor:
        return 1j * coordinates

    def _vee(self, v: Tensor) -> Tensor:
        return v.imag.clone()
