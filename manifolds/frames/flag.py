"""Nested subspaces."""

from collections.abc import Mapping, Set
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._inputs import Field, integer
from .._linalg.polar import polar
from .._linalg.products import add_product, gram, matmul
from .._matrix import Matrix
from ._base import Frames


@dataclass(frozen=True, repr=False)
class Flag(Frames, reference=True):
    """Nested subspaces of Rⁿ or Cⁿ, whose dimensions are the increasing `signature` (k₁, k₂, …).

    A point is an orthonormal frame whose first kᵢ columns span the i-th subspace. A cost must
    depend on those spans alone, and so ignore turns within each block of columns. The metric is
    `Stiefel`'s trace(uᴴv), on the tangent vectors for which xᴴv has zero diagonal blocks.
    `retraction` is as on `Stiefel`.
    """

    n: int
    signature: tuple[int, ...]
    _: KW_ONLY
    field: Field = "real"
    retraction: str = "polar"
    _derived = ("_same_block",)
    _quotient: ClassVar[bool] = True

    def __post_init__(self) -> None:
        signature = _read_signature(self.signature, integer("n", self.n, 1))
        object.__setattr__(self, "signature", signature)
        super().__post_init__()
        blocks = [torch.ones(size, size, device="cpu") for size in self._sizes]
        object.__setattr__(self, "_same_block", Matrix(torch.block_diag(*blocks)))

    @property
    def p(self) -> int:
        return self.signature[-1]

    @property
    def _sizes(self) -> list[int]:
        return [k - j for j, k in pairwise((0, *self.signature))]

    @property
    def dim(self) -> int:
        pairs = zip(self._sizes, self.signature, strict=True)
        return sum(size * (self.n - k) for size, k in pairs) * (1 + self._complex)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        # Stiefel's projection removes the Hermitian part of xᴴa. Within a block, remove it all.
        along = gram(x, a)
        twice = along + along.mH + self._same_block._like(along) * (along - along.mH)  # type: ignore[attr-defined]
        return add_product(a, x, twice, -0.5)

    def _toward(self, x: Tensor, y: Tensor) -> Tensor:
        """The chord to the frame of the flag `y` that is nearest to `x`."""
        pairs = zip(x.split(self._sizes, -1), y.split(self._sizes, -1), strict=True)
        return torch.cat([matmul(b, polar(gram(b, a))) for a, b in pairs], -1) - x


def _read_signature(given: Any, n: int) -> tuple[int, ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, (str, Set, Mapping)) or not hasattr(given, "__iter__"):
        raise TypeError(
            "signature must be a sequence of the dimensions of the nested subspaces, such as "
            f"(1, 2, 3) for three ordered directions, got {given!r}"
        )
    signature = tuple(integer("each dimension in signature", k, 1) for k in given)
    if not signature:
        raise ValueError("signature must hold at least one dimension, got none")
    if any(j >= k for j, k in pairwise(signature)):
        raise ValueError(
            f"signature must increase, as the dimensions of nested subspaces do, got {signature}; "
            f"for blocks of columns with these sizes, pass {tuple(accumulate(signature))}"
        )
    if signature[-1] > n:
        raise ValueError(f"signature must end at n or below, got n={n} and signature={signature}")
    return signature
