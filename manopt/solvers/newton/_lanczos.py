"""The eigenvectors of a large Hessian that matter to a Newton step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, every, finite, largest, on_host, some
from ..local import Local
from ._subspace import MOST_NUMBERS, Subspace, combined, symmetric_eigh

# Up to this many entries a point, Lanczos vectors are kept orthogonal. Then `dim` of them solve
# any system, where rounding would otherwise ask for thousands.
_ORTHOGONAL = 2048
# Beyond this order, LAPACK's routine for tridiagonal matrices pays for a loop over the problems.
_TRIDIAGONAL = 100
# The order at which the Ritz values are first looked at unasked; then at each doubling.
_FIRST_LOOK = 32
# Of a basis that is too long to keep, at most so many of the lowest Ritz vectors are kept.
_LOWEST = 12


class _Place(NamedTuple):
    """All that the recurrence needs to go on: w = βv, z = Pw, β and the v before."""

    w: Tensor
    z: Tensor
    beta: Tensor
    earlier: Tensor


class Lanczos:
    """The Krylov space of the preconditioned Hessian and `b`."""

    def __init__(self, local: Local, b: Tensor, watched: Tensor, mask: Array) -> None:
        """The subspace will also hold the Newton steps for the stack `watched`."""
        self.local, self.b, self.watched, self.going = local, b, watched, mask
        self.orthogonal = b.shape[-1] <= _ORTHOGONAL
        #: The diagonal of the tridiagonal matrix, and the length of b followed by the subdiagonal.
        self.alphas: list[Array] = []
        self.betas: list[Array] = []
        self.orders = np.zeros(mask.shape, np.int64)
        #: The share of b that a solve in this space leaves, but for directions without curvature.
        self.residual: Array = np.ones(mask.shape)
        # Orthogonal vectors cannot be made anew without the earlier ones.
        self._room = local.dim if self.orthogonal else max(1, MOST_NUMBERS // b.numel())
        self._stored = b.new_empty(1 + self.orthogonal, min(_FIRST_LOOK, self._room), *b.shape)
        #: Where the vectors that were not kept begin, and their products with `watched`.
        self._unkept: _Place | None = None
        self._products: list[Tensor] = []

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
        first = self._place(self.b, torch.zeros_like(self.b))
        for k, (z, curvature, place) in enumerate(self._vectors(first), 1):
            numbers = torch.stack([first.beta, curvature, place.beta])
            length, alpha, beta = finite(on_host(numbers))
            if self._unkept is not None:
                space, x = self.local.space, self.local.here.x
                self._products.append(space.products(x, self.watched, z[None]))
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
        return self._subspace(values, vectors)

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

    def _subspace(self, values: Array, vectors: Array) -> Subspace:
        """A basis that was not kept whole is made a second time, and reduced on the way.

        What is left are the lowest Ritz vectors, the highest, and the Newton steps along all the
        others for `b` and for the `watched` vectors.
        """
        local, kept, slopes = self.local, self._stored[0], self.betas[0] * vectors[:, 0]
        if self._unkept is None:
            return Subspace(local, kept[: len(self.alphas)], vectors, values, slopes)
        k, tail = len(self.alphas), self._vectors(self._unkept)
        products = [local.space.products(local.here.x, self.watched, kept), *self._products]
        sides = np.concatenate([slopes[:, None], on_host(torch.cat(products, -1)) @ vectors], 1)
        ends = np.r_[: min(_LOWEST, self._room // 4 + 1, k - 1), k - 1]
        steps = finite(sides / values[:, None]) * ~np.isin(np.arange(k), ends)
        axes = np.broadcast_to(np.eye(k)[ends], (len(values), len(ends), k))
        basis = np.linalg.qr(np.concatenate([axes, steps], 1).swapaxes(1, 2))[0]
        values, turn = symmetric_eigh(basis.swapaxes(1, 2) @ (values[..., None] * basis))
        multiples = local.space.column((vectors @ basis).swapaxes(1, 2))
        frame = combined(multiples[..., : len(kept)], kept)
        kept = self._stored = kept.new_empty(0)
        for i, (z, *_) in zip(range(self._room, k), tail, strict=False):
            frame.addcmul_(multiples[..., i].T[..., None], z)
        return Subspace(local, frame, turn, values, (slopes[:, None] @ basis @ turn)[:, 0])

    def _vectors(self, place: _Place) -> Iterator[tuple[Tensor, Tensor, _Place]]:
        """Each vector z = Pv of the frame, with its curvature and the place that follows."""
        local, space, x = self.local, self.local.space, self.local.here.x
        while True:
            factor = place.beta.reciprocal().nan_to_num_(0, 0, 0)
            v, z = place.w * factor, (place.z * factor).nan_to_num_(0, 0, 0)
            stored = self._store(place, z, v)
            image = local.hessian(z)
            alpha = space.inner(x, z, image)
            w = image.addcmul(alpha, v, value=-1).addcmul_(place.beta, place.earlier, value=-1)
            if self.orthogonal:
                overlaps = space.inner(x, w, stored[0]).permute(1, 2, 0)
                w = w - combined(overlaps, stored[1])[0]
            # Rounding would otherwise leave a normal part, on which the Hessian looks flat.
            place = self._place(local.project(space.tangent(x, w)), v)
            yield z, alpha, place

    def _place(self, w: Tensor, earlier: Tensor) -> _Place:
        z = self.local.precondition(w)
        return _Place(w, z, self.local.space.inner(self.local.here.x, w, z).sqrt(), earlier)

    def _store(self, place: _Place, z: Tensor, v: Tensor) -> Tensor:
        """Returns the vectors that have been kept."""
        k, stored = len(self.alphas), self._stored
        if k >= self._room:
            self._unkept = self._unkept or place
            return stored
        if k == stored.shape[1]:
            self._stored = stored.new_empty(len(stored), min(2 * k, self._room), *z.shape)
            self._stored[:, :k] = stored
        self._stored[0, k] = z
        if self.orthogonal:
            self._stored[1, k] = v
        return self._stored[:, : k + 1]
