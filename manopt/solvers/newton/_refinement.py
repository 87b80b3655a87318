"""Small curvatures, measured again on the floor of their valley and beside it.

A product with such a direction is small, and so is its rounding. So new products also resolve what
the rounding of the whole Hessian has mixed.
"""

import numpy as np
from torch import Tensor

from .._arrays import Array, finite, largest, on_host
from ..sample import Sample
from ._subspace import Subspace, symmetric_eigh

# The products of a quadratic are the same everywhere, but round anew for this multiple of a vector.
_RESCALING = 0.7


class Refinement:
    """It turns the `chosen` directions of a subspace, and replaces their curvatures and slopes."""

    def __init__(self, subspace: Subspace, chosen: Array, step: Array) -> None:
        """The multiples of the directions in `step` lead to the floor."""
        self.local = local = subspace.local
        m = int(chosen.sum(-1).max())
        order = np.argsort(~chosen, -1, kind="stable")[:, :m]
        self._places = rows, _ = np.arange(len(chosen))[:, None], order
        self._chosen, weights = chosen[rows, order], subspace.weights[rows, :, order]
        present, down = self._chosen[..., None], step[:, None] @ subspace.weights.swapaxes(1, 2)
        vectors = subspace.from_frame(np.concatenate([down, weights * present], 1))
        self._way, self._directions = vectors[0], vectors[1:]
        # Multipliers would have to move too, so a problem that has some is measured where it is.
        self._floor = local.sample(local.retract(self._way)) if local.whole else local.here
        self._block, self._images = self._block_at(self._floor, self._directions)
        self._subspace, self._others = subspace, ~chosen
        # Directions that are not chosen stay last, as greater than any that is.
        top = 2 * m * largest(np.abs(self._block).reshape(len(chosen), -1))
        padding = np.eye(m) * (np.where(top > 0, top, 1) * ~self._chosen)[:, None]
        self._values, self._turn = symmetric_eigh(self._block + padding)
        self._put(subspace.curvatures, self._values)
        self.turn(subspace.slopes)
        turned = self._turn.swapaxes(1, 2) @ weights
        subspace.weights[rows, :, order] = np.where(present, turned, weights)

    def _put(self, whole: Array, part: Array) -> None:
        whole[self._places] = np.where(self._chosen, part, whole[self._places])

    def _block_at(self, there: Sample, directions: Tensor) -> tuple[Array, Tensor]:
        local, space = self.local, self.local.space
        moved = space.transport(local.here.x, there.x, directions)
        images = (local.hessian if there is local.here else local.hessian_at(there))(moved)
        return finite(on_host(space.products(there.x, moved, images))), images

    def mixing(self) -> Array:
        """The curvature that each direction owes to what it still holds of the other ones."""
        subspace, owed = self._subspace, np.zeros_like(self._subspace.slopes)
        across = self._turn.swapaxes(1, 2) @ subspace.coordinates(self._images)
        terms = across**2 * (self._others / np.abs(subspace.curvatures))[:, None]
        # The eigenvalues of the block are rounded as its greatest is.
        rounding = 2 * np.finfo(owed.dtype).eps * largest(np.abs(self._values) * self._chosen)
        self._put(owed, finite(terms).sum(-1) + rounding)
        return owed

    def turn(self, coordinates: Array) -> None:
        """Rewrite those of a vector for the new directions."""
        self._put(coordinates, (coordinates[self._places][:, None] @ self._turn)[:, 0])

    def vary(self, rounding: Tensor, multiple: float, changes: Array) -> None:
        """Write how the curvatures change when the point leaves the floor.

        That is uncertain by a `rounding`, and by what is left of the gradient there. The point
        leaves it by a `multiple` of both.
        """
        local, space, floor = self.local, self.local.space, self._floor
        left = space.norm(floor.x, local.project(floor.grad))
        left = (left / space.norm(local.here.x, local.here.grad)).nan_to_num_(0).clamp_max_(1)
        there = local.sample(local.retract(self._way + multiple * (rounding + left * self._way)))
        block = self._block_at(there, _RESCALING * self._directions)[0] / _RESCALING**2
        change = np.abs(self._turn.swapaxes(1, 2) @ (block - self._block) @ self._turn)
        # Between curvatures that lie apart, a coupling acts only to second order.
        gaps = np.abs(self._values[:, None] - self._values[..., None])
        self._put(changes, np.linalg.norm(change * np.fmin(change / gaps, 1), axis=-1))
