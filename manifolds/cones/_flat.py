"""The metrics that make the positive definite matrices flat, by a global chart."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._linalg import series
from .._linalg.autograd import with_value
from .._linalg.definite import cholesky, logarithm, whiten
from .._linalg.products import gram, identity, length, matmul, plus_adjoint, sym
from .._linalg.spectral import EXP, LOG, ScalarFunction, Spectrum, spectrum
from .._volume import Volume, eigenvalues
from ._definite import Definite, Factored, log_pivots

# Within this distance, a difference of charts would cancel.
_NEAR = 0.01


class _Spectra(NamedTuple):
    x: Spectrum
    log: Spectrum


class LogEuclidean(Definite[_Spectra], reference=True):
    """The chart is the matrix logarithm (Arsigny, Fillard, Pennec and Ayache, 2007)."""

    _flat_chart = True

    def _locate(self, x: Tensor) -> _Spectra:
        x = sym(x)
        return _Spectra(*logarithm(x, 0.0, lambda: cholesky(x)))

    def _whiten(self, at: _Spectra, v: Tensor) -> Tensor:
        return at.x.derivative(LOG, sym(v))

    def _unwhiten(self, at: _Spectra, w: Tensor) -> Tensor:
        return sym(at.log.derivative(EXP, sym(w)))

    def _white_gradient(self, at: _Spectra, egrad: Tensor) -> Tensor:
        return self._unwhiten(at, egrad)

    def _white_hessian(self, at: _Spectra, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        bending = at.log.derivative(EXP, sym(egrad), self._whiten(at, v))
        return self._white_gradient(at, ehess_v) + bending

    def _exp(self, at: _Spectra, w: Tensor) -> Tensor:
        end = spectrum(sym(at.log.matrix + w))
        y = sym(end.of(EXP))
        # A short step, as a change of x, does not suffer the rounding of two decompositions.
        short = length(w.detach(), 2, keepdim=True) < _NEAR
        return with_value(y, torch.where(short, at.x.matrix + _rise(EXP, at.log, end, w), y))

    def _log(self, at: _Spectra, to: _Spectra) -> Tensor:
        plain = to.log.matrix - at.log.matrix
        return _refined(plain, _rise(LOG, at.x, to.x, to.x.matrix - at.x.matrix))

    def _parallel(self, at: _Spectra, to: _Spectra, w: Tensor) -> Tensor:
        return w

    def _volume(self) -> Volume:
        def term(root: Tensor) -> Tensor:
            # The slope of exp between log a and log b is √(ab) sinh(t)/t, with t = log(a/b)/2.
            logs = eigenvalues(root).log()
            squares = (logs.unsqueeze(-1) - logs.unsqueeze(-2)).square() / 4
            pairs = series.even(squares, lambda t: t.sinh() / t, 1 / 6, 1 / 120).log()
            return self._log_invariant(root) + pairs.sum((-2, -1)) * (1 if self._complex else 0.5)

        return self._triangle(term, smooth=False)


class LogCholesky(Definite[Factored], reference=True):
    """The chart is the Cholesky factor with the logarithm taken of its diagonal (Lin, 2019)."""

    _flat_chart = True

    def _locate(self, x: Tensor) -> Factored:
        return Factored.of(x)

    def _whiten(self, at: Factored, v: Tensor) -> Tensor:
        return matmul(at.root, _half(whiten(at.root, v))) / _stretch(at)

    def _unwhiten(self, at: Factored, w: Tensor) -> Tensor:
        return plus_adjoint(matmul(_stretch(at) * _lower(w), at.root.mH))

    def _white_gradient(self, at: Factored, egrad: Tensor) -> Tensor:
        return _stretch(at) * _lower(matmul(plus_adjoint(egrad), at.root))

    def _white_hessian(self, at: Factored, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        w = self._whiten(at, v)
        moved = _stretch(at) * _lower(matmul(plus_adjoint(egrad), _stretch(at) * w))
        stretched = identity(w) * w * self._white_gradient(at, egrad)
        return self._white_gradient(at, ehess_v) + moved + stretched

    def _exp(self, at: Factored, w: Tensor) -> Tensor:
        factor = (at.root + w).tril(-1) + torch.diag_embed(_diagonal(at.root) * _diagonal(w).exp())
        return sym(matmul(factor, factor.mH))

    def _log(self, at: Factored, to: Factored) -> Tensor:
        def chart(change: Tensor, logs: Tensor) -> Tensor:
            return change.tril(-1) + torch.diag_embed(logs)

        change = to.root - at.root
        plain = chart(change, _diagonal(to.root).log() - _diagonal(at.root).log())
        # The factors differ by LD, where D + Dᴴ = L⁻¹(y − x − the square of that difference)L⁻ᴴ.
        relative = _half(whiten(at.root, to.x - at.x - matmul(change, change.mH))).detach()
        return _refined(plain, chart(matmul(at.root, relative), _diagonal(relative).log1p()))

    def _parallel(self, at: Factored, to: Factored, w: Tensor) -> Tensor:
        return w

    def _volume(self) -> Volume:
        def term(root: Tensor) -> Tensor:
            # A pivot scales each real number of x below it, and its square is on the diagonal.
            below = torch.arange(self.n - 1, -1, -1, device=root.device) * (1 + self._complex)
            return (below + 2) * log_pivots(root)

        return self._triangle(term)

    def _span(self, at: Factored) -> Tensor:
        # Off the diagonal the chart has the units of the factor.
        return _diagonal(at.root).amin(-1)[..., None, None].clamp_max(1)


def _rise(function: ScalarFunction, start: Spectrum, end: Spectrum, change: Tensor) -> Tensor:
    """f(end) − f(start): between the two eigenbases, a slope times each entry of their `change`."""
    slopes = function.slope(end.values.unsqueeze(-1), start.values.unsqueeze(-2))
    between = gram(end.vectors, matmul(change.detach(), start.vectors))
    return sym(matmul(matmul(end.vectors, slopes * between), start.vectors.mH))


def _refined(plain: Tensor, exact: Tensor) -> Tensor:
    near = length(plain.detach(), 2, keepdim=True) < _NEAR
    return with_value(plain, torch.where(near & exact.isfinite(), exact, plain))


def _diagonal(a: Tensor) -> Tensor:
    return a.diagonal(dim1=-2, dim2=-1).real


def _lower(a: Tensor) -> Tensor:
    """The lower triangle, with a real diagonal."""
    return a.tril(-1) + torch.diag_embed(_diagonal(a))


def _half(a: Tensor) -> Tensor:
    """The lower triangular D with D + Dᴴ = a."""
    return a.tril(-1) + torch.diag_embed(_diagonal(a) / 2)


def _stretch(at: Factored) -> Tensor:
    """The derivative of the factor by the chart, entry by entry."""
    return torch.where(identity(at.root.real) > 0, at.root.real, 1)
