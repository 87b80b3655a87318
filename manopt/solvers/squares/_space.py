"""A space in which some variables stay where they are."""

import functools

from torch import Tensor

from ...manifolds import Manifold
from .._space import Space


class HeldSpace(Space):
    """Only the entries in the row `free` move, and they have `dim` dimensions."""

    free: Tensor

    def __init__(
        self,
        manifold: Manifold,
        tensors: list[Tensor],
        batch: tuple[int, ...],
        single: bool,
        free: Tensor,
        dim: int,
    ) -> None:
        super().__init__(manifold, tensors, batch, single)
        self.free, self._dim = free, dim

    @functools.cached_property
    def dim(self) -> int:
        return self._dim

    @functools.cached_property
    def most_dim(self) -> int:
        return self._dim

    def tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return super().tangent(x, a).where(self.free, 0)

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return super().gradient(x, egrad).where(self.free, 0)

    def hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        return super().hessian(x, egrad, ehess_v, v).where(self.free, 0)

    def long_tangent(self, x: Tensor, noise: Tensor) -> Tensor:
        return super().long_tangent(x, noise).where(self.free, 0)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return super().retract(x, v.where(self.free, 0)).where(self.free, x)
