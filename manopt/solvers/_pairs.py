"""The inverse Hessian of L-BFGS, in the compact form of Byrd, Nocedal and Schnabel (1994).

With steps S, gradient changes Y, R = triu(SᵀY) and D = diag(SᵀY), it gives
Hg = γg + Sp − γYq, where q = R⁻¹Sᵀg and p = R⁻ᵀ((D + γYᵀY)q − γYᵀg).
"""

from typing import Any, NamedTuple

import numpy as np

from ._space import Numbers, choose


class Products(NamedTuple):
    """The small matrices of a batch of problems, or of a single one. They change in place.

    A pair whose row and column of R⁻¹ are zero takes no part, which is how one is dropped.
    """

    inverse: Numbers
    middle: Numbers
    diagonal: Numbers
    #: γ, with a last axis of length 1.
    gamma: Numbers

    def single(self) -> "Products":
        return Products(*(a[0] for a in self))

    def weights(self, against: Numbers) -> Numbers:
        """The w with −Hg = [S Y]w − γg, from `against` = [S Y]ᵀg."""
        m = self.diagonal.shape[-1]
        q = _times(self.inverse, against[..., :m])
        bent = self.gamma * (against[..., m:] - _times(self.middle, q)) - self.diagonal * q
        return np.concatenate([_times(self.inverse.swapaxes(-1, -2), bent), self.gamma * q], -1)

    def learn(self, j: int, against: Numbers, step_square: Any, eps: float) -> None:
        """Take in the new pair `j`, from `against` = [S Y]ᵀy and its step's squared length."""
        m, inverse = self.diagonal.shape[-1], self.inverse
        product, square = against.T[j], against.T[m + j]
        # A pair whose curvature is not clearly positive would make H indefinite.
        good = product > eps * (square * step_square) ** 0.5
        reciprocal = choose(good, 1 / product, 0.0)
        inverse[..., j, :] = inverse[..., j] = 0
        inverse.T[j] = _times(inverse, against[..., :m]).T * -reciprocal
        inverse.T[j, j], self.diagonal.T[j] = reciprocal, product
        self.middle[..., j, :] = self.middle[..., j] = against[..., m:]
        self.gamma.T[0] = choose(good, product / square, self.gamma.T[0])


def _times(matrices: Numbers, vectors: Numbers) -> Numbers:
    product: Numbers = (
        matrices.dot(vectors) if vectors.ndim == 1 else np.einsum("bij,bj->bi", matrices, vectors)
    )
    return product
