"""Directions on which the Hessian is diagonal, and all of them from a dense matrix."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...manifolds._linalg.factorisations import eigh
from .._arrays import Array, largest, on_host
from ..local import Local

#: The numbers that a frame or a Lanczos basis may hold.
MOST_NUMBERS = 2**25


@dataclass
class Subspace:
    """Directions d, on which the Hessian is diagonal with the `curvatures` ⟨d, Hd⟩, ascending.

    Each direction is a column of `weights` times the stack `frame`.
    """

    local: Local
    frame: Tensor
    weights: Array
    curvatures: Array
    #: The gradient's slope along each direction.
    slopes: Array

    def coordinates(self, vectors: Tensor) -> Array:
        """The inner products of a stack with the directions, as (count, vectors, directions)."""
        products = self.local.space.products(self.local.here.x, vectors, self.frame)
        coordinates: Array = on_host(products) @ self.weights
        return coordinates

    def combine(self, coefficients: Array) -> Tensor:
        """The stack with these (count, vectors, directions) multiples of the directions."""
        return self.from_frame(coefficients @ self.weights.swapaxes(1, 2))

    def from_frame(self, multiples: Array) -> Tensor:
        return combined(self.local.space.column(multiples), self.frame)


def combined(multiples: Tensor, frame: Tensor) -> Tensor:
    """The stack with these (count, vectors, len(frame)) multiples of the stack `frame`."""
    return torch.bmm(multiples, frame.transpose(0, 1)).transpose(0, 1)


def dense(local: Local, mask: Array) -> Subspace:
    frame, here = local.frame(), local.here
    slopes = local.space.inner(here.x, here.grad, frame).permute(1, 2, 0)
    table = torch.cat([local.matrix(frame), slopes], 1).cpu().numpy()
    table = np.where(np.isfinite(table) & mask[..., None], table, 0)
    matrix, gradient = table[:, :-1], table[:, -1]
    scaling = local.scaling(matrix, gradient, mask)
    if scaling is not None:
        matrix = matrix * scaling[:, None] * scaling[..., None]
    values, vectors = (
        symmetric_eigh(matrix)
        if local.moving is None
        else _without(matrix, on_host(~frame.any(-1).T))
    )
    weights = vectors if scaling is None else scaling[..., None] * vectors
    return Subspace(local, frame, weights, values, (table[:, -1:] @ weights)[:, 0])


def _without(matrix: Array, absent: Array) -> tuple[Array, Array]:
    """Rounding would mix the rows of zero vectors into the eigenvectors, so they are set apart."""
    bound = largest(np.abs(matrix).sum(-1))
    bound = np.where(bound > 0, bound, 1)
    values, vectors = symmetric_eigh(
        matrix + np.eye(absent.shape[-1]) * (2 * bound * absent)[:, None]
    )
    kept = values < 1.5 * bound
    return np.where(kept, values, largest(values * kept)), vectors * kept[:, None]


def symmetric_eigh(matrices: Array) -> tuple[Array, Array]:
    values, vectors = eigh(torch.from_numpy(matrices + matrices.swapaxes(1, 2)))
    return values.numpy() / 2, vectors.numpy()
