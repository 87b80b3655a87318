"""What the metrics on positive definite matrices share."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._framed import Framed
from .._host import can_look
from .._inputs import Field, real_dtype, tolerance
from .._linalg.definite import cholesky
from .._linalg.products import largest, matmul, plus_adjoint, sym, widen
from .._linalg.spectral import EXP, Floor, spectrum
from .._volume import Volume

Place = TypeVar("Place")


class Factored(NamedTuple):
    x: Tensor
    #: The Cholesky factor L.
    root: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Factored":
        x = sym(x)
        return cls(x, cholesky(x))

    def grown(self, change: Tensor) -> Tensor:
        """(L + change)(L + change)ᴴ, in a form that a small change does not round away."""
        return self.x + plus_adjoint(matmul(change, torch.add(self.root, change, alpha=0.5).mH))


@dataclass(frozen=True, repr=False)
class Definite(Framed[Place]):
    """The set of positive definite matrices. A subclass adds a metric."""

    n: int
    _: KW_ONLY
    field: Field = "real"

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, self.n)

    @property
    def dim(self) -> int:
        return self.n**2 if self._complex else self.n * (self.n + 1) // 2

    def project(self, a: Tensor) -> Tensor:
        """The Hermitian part if it is positive definite; else its low eigenvalues are raised.

        They become a sliver of the largest magnitude. Zero goes to the identity.
        """
        x = sym(a)
        definite = _is_definite(x)
        if can_look(x) and definite.all():
            return x
        parts = spectrum(widen(x))
        scale = largest(parts.values, 1)[..., None, None]
        unit = torch.where(scale > 0, scale, 1)
        floor = Floor(tolerance(real_dtype(a)))
        lifted = parts._replace(matrix=parts.matrix / unit, values=parts.values / unit[..., 0])
        y = sym(lifted.of(floor)) * torch.where(scale > 0, scale, 1 / floor.least)
        return torch.where(definite, x, y.to(a.dtype))

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return sym(a)

    def _held(self, y: Tensor) -> Tensor:
        return torch.where(_is_definite(y), y, math.nan)

    def _triangle(self, term: Callable[[Tensor], Tensor], smooth: bool = True) -> Volume:
        """The `Volume` whose term is this function of the Cholesky factor."""
        entries = "Lebesgue measure in the lower triangle"
        return Volume(entries, lambda x: term(cholesky(sym(x))), smooth)

    def _log_invariant(self, root: Tensor) -> Tensor:
        """The term of the affine-invariant volume: (dim / n) log det x."""
        return log_pivots(root).sum(-1) * (2 * self.dim / self.n)

    def _draw(self, noise: Tensor) -> Tensor:
        return sym(spectrum(sym(noise) / math.sqrt(2 * self.n)).of(EXP))

    def _defect(self, x: Tensor) -> Tensor:
        return largest(x - x.mH, 2) / largest(self._held(x), 2)

    def _limit(self, dtype: torch.dtype) -> str:
        most = 1 / torch.finfo(dtype).eps
        return (
            f"matrices must be positive definite as rounded to {dtype}, which fails near a "
            f"condition number of 1e{int(math.log10(most) + 0.5)}"
        )


def log_pivots(root: Tensor) -> Tensor:
    return root.diagonal(dim1=-2, dim2=-1).real.log()


def _is_definite(x: Tensor) -> Tensor:
    # In its own precision too, since that is the one in which a user's cost factorises it.
    x = sym(x.detach())
    sizes = largest(cholesky(x), 2, keepdim=True)
    if widen(x).dtype != x.dtype:
        sizes = sizes + largest(cholesky(widen(x)), 2, keepdim=True)
    return sizes.isfinite()
