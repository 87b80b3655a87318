"""What all groups offer."""

import torch
from torch import Tensor

from ._inputs import as_tensor, batch_sizes, in_field, point_dtype, working_dtype
from ._operations import operation
from .base import Device, Manifold


class Group(Manifold):
    """A manifold whose points can be composed. A subclass gives the private formulas."""

    def identity(
        self, *batch: int, dtype: torch.dtype | None = None, device: Device = None
    ) -> Tensor:
        """The neutral element, or a batch of them."""
        shape = (*batch_sizes(batch), *self.shape)
        zeros = torch.zeros(shape, dtype=point_dtype(dtype, self._complex), device=device)
        return self._neutral(zeros)

    @operation(2)
    def compose(self, x: Tensor, y: Tensor) -> Tensor:
        """The product `x y`, with its rounding repaired so that long chains do not drift."""
        return self._compose(x, y)

    @operation(1)
    def inverse(self, x: Tensor) -> Tensor:
        """The point that composes with `x` to the identity."""
        return self._inverse(x)

    @operation(1)
    def group_exp(self, v: Tensor) -> Tensor:
        """The group's exponential of `v`, a tangent vector at the identity.

        On a matrix group it is the matrix exponential.
        """
        return self._group_exp(v)

    @operation(1)
    def group_log(self, x: Tensor) -> Tensor:
        """The inverse of `group_exp` that turns the least. A reflection has none."""
        return self._group_log(x)

    def hat(self, coordinates: Tensor) -> Tensor:
        """The element of the Lie algebra, a tangent vector at the identity, with `dim` coordinates.

        They are real: the angle on SO(2), the rotation vector on SO(3), and on SE(n) those of the
        rotation followed by those of the translation.
        """
        given = as_tensor("coordinates", coordinates)
        if given.shape[-1:] != (self.dim,):
            raise ValueError(
                f"coordinates must have shape (..., {self.dim}) on {self!r}, "
                f"got {tuple(given.shape)}"
            )
        element = self._hat(given.to(working_dtype(given.dtype)))
        return element.to(in_field(given.dtype, self._complex))

    @operation(1)
    def vee(self, v: Tensor) -> Tensor:
        """The inverse of `hat`. Any part of `v` outside the Lie algebra is dropped."""
        return self._vee(v)

    def _neutral(self, zeros: Tensor) -> Tensor:
        raise NotImplementedError

    def _compose(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _inverse(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _group_exp(self, v: Tensor) -> Tensor:
        raise NotImplementedError

    def _group_log(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _hat(self, coordinates: Tensor) -> Tensor:
        """For a Lie algebra of all tensors: the entries in order, a complex one as two."""
        if self._complex:
            coordinates = torch.complex(coordinates[..., ::2], coordinates[..., 1::2])
        return coordinates.reshape((*coordinates.shape[:-1], *self.shape))

    def _vee(self, v: Tensor) -> Tensor:
        batch = v.shape[: v.ndim - len(self.shape)]
        return (torch.stack([v.real, v.imag], -1) if self._complex else v).reshape(*batch, self.dim)
