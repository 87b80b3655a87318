"""Eigenvectors of the Hessian: all from a dense matrix, or those that matter by Lanczos."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...manifolds._linalg.factorisations import eigh
from .._arrays import Array, every, finite, largest, on_host, some
from ..local import Local

#: The numbers that a frame or a Lanczos basis may hold. A longer basis is made anew when needed.
MOST_NUMBERS = 2**25
# Up to this many entries a point, Lanczos vectors are kept orthogonal. Then `dim` of them solve
# any system, where rounding would otherwise ask for thousands.
_ORTHOGONAL = 2048
# Beyond this order, LAPACK's routine for tridiagonal matrices pays for a loop over the problems.
_TRIDIAGONAL = 100
# The order at which the Ritz values are first looked at unasked; then at each doubling.
_FIRST_LOOK = 32


@dataclass
class Subspace:
    """Directions d, on which the Hessian is diagonal with the `curvatures` ⟨d, Hd⟩, ascending.

    Each direction is a column of `weights` times the frame, whose pieces `frame()` gives.
    """

    local: Local
    frame: Callable[[], Iterator[Tensor]]
    weights: Array
    curvatures: Array
    #: The gradient's slope along each direction.
    slopes: Array

    def coordinates(self, vectors: Tensor) -> Array:
        """The inner products of a stack with the directions, as (count, vectors, directions)."""
        space, x = self.local.space, self.local.here.x
        parts = [space.products(x, vectors, piece).cpu().numpy() for piece in self.frame()]
        products: Array = (
            parts[0] if len(parts) == 1 else np.concatenate(parts, -1)
        ) @ self.weights
        return products

    def combine(self, coefficients: Array) -> Tensor:
        """The stack with these (count, vectors, directions) multiples of the directions."""
        return self.from_frame(coefficients @ self.weights.swapaxes(1, 2))

    def from_frame(self, multiples: Array) -> Tensor:
        table, first, total = self.local.space.column(multiples), 0, None
        for piece in self.frame():
            part = torch.bmm(table[..., first : first + len(piece)], piece.transpose(0, 1))
            first, total = first + len(piece), part if total is None else total + part
        assert total is not None
        return total.transpose(0, 1)


def dense(local: Local, mask: Array) -> Subspace:
    frame, here = local.frame(), local.here
    slopes = local.space.inner(here.x, here.grad, frame).permute(1, 2, 0)
    table = torch.cat([local.matrix(frame), slopes], 1).cpu().numpy()
    table = np.where(np.isfinite(table) & mask[..., None], table, 0)
    matrix, gradient = table[:, :-1], table[:, -1]
    scaling = local.scaling(matrix, gradient, mask)
    if scaling is not None:
        matrix = matrix * scaling[:, None] * scaling[..., None]
    values, vectors = symmetric_eigh(matrix)
    weights = vectors if scaling is None else scaling[..., None] * vectors
    return Subspace(local, lambda: iter([frame]), weights, values, (table[:, -1:] @ weights)[:, 0])


def symmetric_eigh(matrices: Array) -> tuple[Array, Array]:
    values, vectors = eigh(torch.from_numpy(matrices + matrices.swapaxes(1, 2)))
    return values.numpy() / 2, vectors.numpy()


class Lanczos:
    """The Krylov space of the preconditioned Hessian and `b`."""

    def __init__(self, local: Local, b: Tensor, mask: Array) -> None:
        self.local, self.b, self.going = local, b, mask
        self.orthogonal = b.shape[-1] <= _ORTHOGONAL
        #: The diagonal of the tridiagonal matrix, and the length of b followed by the subdiagonal.
        self.alphas: list[Array] = []
        self.betas: list[Array] = []
        self.orders = np.zeros(mask.shape, np.int64)
        #: The share of b that a solve in this space leaves, but for directions without curvature.
        self.residual: Array = np.ones(mask.shape)
        self._room = MOST_NUMBERS // b.numel()
        self._stored: Tensor | None = b.new_empty(1 + self.orthogonal, 0, *b.shape)

    def run(
        self,
        goal: Array,
        most: int,
        late: Callable[[], bool],
        judge: Callable[["Lanczos", Array, Array], Array],
    ) -> Subspace:
        """Go on until `judge`, given the Ritz values and vectors, sets goals that are met.

        A residual of `goal` is worth asking it about.
        """
        left, pivot, look = self.residual, np.inf, _FIRST_LOOK
        convex, limit = self.going, min(most, self.local.dim) if self.orthogonal else most
        for k, (_, numbers) in enumerate(self._vectors(True), 1):
            length, alpha, beta = finite(on_host(torch.cat(numbers, -1))).T[..., None]
            self.betas = self.betas or [length]
            # These are the pivots and residuals of conjugate gradients.
            pivot = alpha - self.betas[-1] * (self.betas[-1] / pivot)
            left, self.orders = left * beta / np.abs(pivot), self.orders + self.going
            self.alphas.append(alpha)
            self.betas.append(beta)
            turned, convex = convex & (pivot <= 0), convex & (pivot > 0)
            spanned = ~(beta > self.local.space.eps * np.abs(alpha))
            last = k >= limit or late()
            ready = every((left <= goal) | spanned | ~self.going)
            self.going = self.going & ~spanned
            if ready or last or k >= look or some(turned & self.going):
                values, vectors = self._ritz()
                goal, look = judge(self, values, vectors), max(look, 2 * k)
                if self.orthogonal and k >= self.local.dim:
                    self.residual = 0 * self.residual
                if last or not some(going := self.going & (self.residual > goal)):
                    break
                self.going, left = going, self.residual
        slopes = self.betas[0] * vectors[:, 0]
        return Subspace(self.local, self._frame, vectors, values, slopes)

    def measure_residual(self, values: Array, vectors: Array, counted: Array) -> None:
        ends = np.take_along_axis(vectors, (self.orders - 1).clip(0)[..., None], 1)[:, 0]
        beta = np.take_along_axis(np.hstack(self.betas), self.orders, 1)
        terms = np.where(counted, vectors[:, 0] * ends / values, 0)
        self.residual = beta * np.abs(terms.sum(-1, keepdims=True))

    def _ritz(self) -> tuple[Array, Array]:
        """A problem that has ended earlier gets vectors of zeros, with the greatest values."""
        k = len(self.alphas)
        used, alphas = np.arange(k) < self.orders, np.hstack(self.alphas)
        alphas = np.where(used, alphas, largest(np.abs(alphas) * used))
        betas = np.hstack(self.betas)[:, 1:k] * used[:, 1:]
        if k > _TRIDIAGONAL:
            from scipy.linalg import eigh_tridiagonal

            pairs = [eigh_tridiagonal(a, b) for a, b in zip(alphas, betas, strict=True)]
            values, vectors = (np.stack(a) for a in zip(*pairs, strict=True))
        else:
            matrices, i = np.zeros((len(alphas), k, k)), np.arange(k)
            matrices[:, i, i], matrices[:, i[1:], i[:-1]] = alphas, 2 * betas
            values, vectors = symmetric_eigh(matrices)
        return values, vectors * used[..., None]

    def _frame(self) -> Iterator[Tensor]:
        if self._stored is not None:
            return iter([self._stored[0, : len(self.alphas)]])
        return (z[None] for z, _ in itertools.islice(self._vectors(False), len(self.alphas)))

    def _vectors(self, first_pass: bool) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
        """Each vector z = Pv of the frame, with the length of b and the next two coefficients."""
        local, space, x = self.local, self.local.space, self.local.here.x
        w, v = self.b, torch.zeros_like(self.b)
        z = local.precondition(w)
        length = beta = space.inner(x, w, z).sqrt()
        for k in itertools.count():
            factor = beta.reciprocal().nan_to_num_(0, 0, 0)
            earlier, v, z = v, w * factor, (z * factor).nan_to_num_(0, 0, 0)
            if first_pass:
                self._store(k, z, v)
            image = local.hessian(z)
            alpha = space.inner(x, z, image)
            w = image.addcmul(alpha, v, value=-1).addcmul_(beta, earlier, value=-1)
            if self.orthogonal and self._stored is not None:
                overlaps = space.inner(x, w, self._stored[0, : k + 1]).permute(1, 2, 0)
                w = w - torch.bmm(overlaps, self._stored[1, : k + 1].transpose(0, 1))[:, 0]
            # Rounding would otherwise leave a normal part, on which the Hessian looks flat.
            w = local.project(space.tangent(x, w))
            current, z = z, local.precondition(w)
            beta = space.inner(x, w, z).sqrt()
            yield current, (length, alpha, beta)

    def _store(self, k: int, z: Tensor, v: Tensor) -> None:
        stored = self._stored
        if stored is not None and k == stored.shape[1]:
            order = max(2 * k, _FIRST_LOOK)
            # Orthogonal vectors cannot be made anew without the earlier ones.
            if order > self._room and not self.orthogonal:
                stored = self._stored = None
            else:
                self._stored = stored.new_empty(len(stored), order, *z.shape)
                self._stored[:, :k] = stored
                stored = self._stored
        if stored is not None:
            stored[0, k] = z
            if self.orthogonal:
                stored[1, k] = v
