"""Symmetric positive definite matrices, and their affine-invariant metric."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from .._host import can_look, is_differentiated
from .._inputs import check_sizes, choice, per_point, real_dtype
from .._linalg.definite import cholesky, congruence, divide, logarithm, whiten
from .._linalg.factorisations import svd
from .._linalg.krylov import conjugate_gradients
from .._linalg.products import add_product, all_finite, dot, length, matmul, sym, zero_or_nan
from .._linalg.spectral import EXP, SQRT, Spectrum, in_eigenbasis, spectrum
from .._mean_search import Pull, Pulled
from .._operations import SET_BY_VARIANT, use_variant
from .._volume import Volume
from ._bures import BuresWasserstein
from ._definite import Definite, Factored
from ._flat import LogCholesky, LogEuclidean

_OTHERS: dict[str, type[Definite[Any]]] = {
    "log-euclidean": LogEuclidean,
    "bures-wasserstein": BuresWasserstein,
    "log-cholesky": LogCholesky,
}


@dataclass(frozen=True, repr=False, kw_only=True)
class SPD(Definite[Factored], reference=True):
    """The symmetric (or Hermitian) positive definite n × n matrices.

    The default metric is trace(x⁻¹u x⁻¹v), under which the coordinates of `v` are L⁻¹vL⁻ᴴ for
    x = LLᴴ. It is blind to the scale of the data and to any linear change of their basis.
    """

    metric: Literal["affine-invariant", "log-euclidean", "bures-wasserstein", "log-cholesky"] = (
        "affine-invariant"
    )

    _derived = SET_BY_VARIANT

    def __post_init__(self) -> None:
        check_sizes(self, "n")
        choice("metric", self.metric, ("affine-invariant", *_OTHERS))
        if self.metric in _OTHERS:
            use_variant(self, _OTHERS[self.metric](self.n, field=self.field))

    def _locate(self, x: Tensor) -> Factored:
        return Factored.of(x)

    def _whiten(self, at: Factored, v: Tensor) -> Tensor:
        return whiten(at.root, v)

    def _unwhiten(self, at: Factored, w: Tensor) -> Tensor:
        return congruence(at.root, w)

    def _white_gradient(self, at: Factored, egrad: Tensor) -> Tensor:
        return congruence(at.root.mH, egrad)

    def _white_hessian(self, at: Factored, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        bending = matmul(self._whiten(at, v), self._white_gradient(at, egrad))
        return self._white_gradient(at, ehess_v) + sym(bending)

    def _exp(self, at: Factored, w: Tensor) -> Tensor:
        factor = matmul(at.root, spectrum(w / 2).of(EXP))
        return sym(matmul(factor, factor.mH))

    def _log(self, at: Factored, to: Factored) -> Tensor:
        return _relative(at, to)[1].matrix

    def _parallel(self, at: Factored, to: Factored, w: Tensor) -> Tensor:
        return congruence(divide(to.root, matmul(at.root, _relative(at, to)[0].of(SQRT))), w)

    def _carry(self, at: Factored, to: Factored, w: Tensor) -> Tensor:
        # Parallel transport turns coordinates by the polar factor of M⁻¹L, where y = MMᴴ.
        ratio = divide(to.root, at.root)
        if is_differentiated(ratio) or not (can_look(ratio) and all_finite(ratio)):
            return self._parallel(at, to, w)
        u, _, vh = svd(ratio)
        return congruence(matmul(u, vh), w)

    def _step(self, at: Factored, w: Tensor) -> Tensor:
        return at.grown(_change(at, w))

    def _arrive(self, y: Tensor) -> tuple[Tensor, Factored | None]:
        if real_dtype(y) != torch.float64:
            return super()._arrive(y)
        at = self._locate(y)
        held = can_look(y) and all_finite(at.root)
        return y if held else y + zero_or_nan(at.root[..., :1, :1]), at

    def _volume(self) -> Volume:
        return self._triangle(self._log_invariant)

    def _pulls(self, points: Tensor, weights: Tensor) -> Pull:
        targets, shares = self._locate(points), per_point(self, weights)

        def pull(x: Tensor) -> Pulled:
            at = self._locate(x)
            logs = _relative(at, targets)[1]
            total = (shares * logs.matrix).sum(0)
            cost = (weights * dot(logs.values, logs.values, 1)).sum(0)
            return Pulled(
                self._unwhiten(at, total),
                cost,
                lambda: self._unwhiten(at, _newton_step(logs, shares, total)),
                unique=True,
            )

        return pull

    def _travel(self, at: Factored, w: Tensor, riders: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        # The step itself gives the square root that parallel transport needs.
        change = _change(at, w)
        y = at.grown(change)
        root = cholesky(y)
        turn = divide(root, at.root + change) if riders else root
        return y + zero_or_nan(root[..., :1, :1]), [congruence(turn, rider) for rider in riders]


def _change(at: Factored, w: Tensor) -> Tensor:
    """L(C − I), for a polynomial C that is near exp(w/2) and positive definite for every `w`.

    C is (I + t + t²/2)⁴ with t = w/8, which keeps falling until w is −8.
    """
    excess = add_product(w / 8, w, w, 1 / 128)
    for _ in range(2):
        excess = add_product(2 * excess, excess, excess, 1)
    return matmul(at.root, excess)


def _newton_step(logs: Spectrum, shares: Tensor, pull: Tensor) -> Tensor:
    accuracy = length(pull, 2, keepdim=True).clamp(1e-4, 1) / 20
    return solve_hessian(logs.values, logs.vectors, shares, pull, accuracy, 10)


def solve_hessian(
    logs: Tensor,
    vectors: Tensor,
    shares: Tensor | float,
    b: Tensor,
    accuracy: Tensor | float,
    most: int,
) -> Tensor:
    """H⁻¹b, for the Hessian H of half the weighted squared distances to the points along axis 0.

    That of each is diagonal in the eigenbasis of the point's logarithm, whose spectrum is given.
    """
    gaps = (logs.unsqueeze(-1) - logs.unsqueeze(-2)).abs().clamp_min(1e-8) / 2
    weights = shares * gaps / gaps.tanh()
    return conjugate_gradients(
        lambda w: in_eigenbasis(vectors, weights, w).sum(0),
        b,
        lambda u, v: dot(u, v, 2, keepdim=True),
        accuracy,
        most,
    )[0]


def _relative(at: Factored, to: Factored) -> tuple[Spectrum, Spectrum]:
    """The spectra of L⁻¹yL⁻ᴴ and of its logarithm."""
    x, y = at.x, to.x
    # Between neighbours, y − x is exact.
    near = length((y - x).detach(), 2, keepdim=True) < length(y.detach(), 2, keepdim=True) / 2
    excess = whiten(at.root, torch.where(near, y - x, y))
    return logarithm(excess, near[..., 0].to(y.real.dtype), lambda: divide(at.root, to.root))
