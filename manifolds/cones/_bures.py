"""The Bures–Wasserstein metric: that of optimal transport between centred Gaussians."""

import math

import torch
from torch import Tensor

from .._linalg.autograd import with_value, zero_where_equal
from .._linalg.definite import cholesky, divide
from .._linalg.lyapunov import lyapunov
from .._linalg.polar import polar
from .._linalg.products import add_product, gram, length, matmul, plus_adjoint, sym
from .._volume import Volume, log_lyapunov
from ._definite import Definite, Factored


class BuresWasserstein(Definite[Factored], reference=True):
    """The coordinates of `v` are the least change ZL of the factor that gives it: Zx + xZ = v."""

    _unique_means = True  # The cost is convex along straight lines.

    def _locate(self, x: Tensor) -> Factored:
        return Factored.of(x)

    def _whiten(self, at: Factored, v: Tensor) -> Tensor:
        return matmul(lyapunov(at.x, sym(v)), at.root)

    def _unwhiten(self, at: Factored, w: Tensor) -> Tensor:
        return plus_adjoint(matmul(w, at.root.mH))

    def _white_gradient(self, at: Factored, egrad: Tensor) -> Tensor:
        return matmul(plus_adjoint(egrad), at.root)

    def _white_hessian(self, at: Factored, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        bending = matmul(plus_adjoint(egrad), self._whiten(at, v))
        return self._white_gradient(at, ehess_v) + bending

    def _step(self, at: Factored, w: Tensor) -> Tensor:
        return at.grown(w)

    def _exp(self, at: Factored, w: Tensor) -> Tensor:
        # The geodesic ends where I + Z turns singular, however near to that x itself is.
        stretch = torch.linalg.solve_triangular(at.root, at.root + w, upper=False, left=False)
        inside = cholesky(sym(stretch).detach())
        return torch.where(inside.isfinite(), at.grown(w), math.nan)

    def _carry(self, at: Factored, to: Factored, w: Tensor) -> Tensor:
        return matmul(w, divide(at.root, to.root))  # Z stays as it is.

    def _log(self, at: Factored, to: Factored) -> Tensor:
        w = matmul(to.root, polar(gram(to.root, at.root))) - at.root
        # y = (L + w)(L + w)ᴴ gives a short w again, without the cancellation.
        exact = self._whiten(at, add_product(to.x - at.x, w, w.mH, -1)).detach()
        short = length(w.detach(), 2, keepdim=True) < 1e-4 * length(at.root, 2, keepdim=True)
        agrees = length(exact - w, 2, keepdim=True) < 1e-14 * length(at.root, 2, keepdim=True)
        return zero_where_equal(at.x, to.x, with_value(w, torch.where(short & agrees, exact, w)))

    def _volume(self) -> Volume:
        return self._triangle(log_lyapunov, smooth=False)

    def _span(self, at: Factored) -> Tensor:
        return length(at.root, 2, keepdim=True) / 4

    def _limit(self, dtype: torch.dtype) -> str:
        return super()._limit(dtype) + ", and a geodesic ends where it meets a singular one"
