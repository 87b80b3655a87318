"""Doubly stochastic matrices."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._host import can_look
from .._inputs import check_sizes, tolerance
from .._linalg.definite import cholesky
from .._linalg.factorisations import solve
from .._linalg.products import identity, largest, widen
from .._volume import Volume
from ..cones.positive import raised
from ._fisher import Fisher

# The Newton steps of a scaling where its progress can be seen, and where it cannot.
_MOST_STEPS, _BLIND_STEPS = 500, 12


@dataclass(frozen=True, repr=False)
class DoublyStochastic(Fisher, reference=True):
    """The n × n positive matrices whose rows and columns sum to 1, with the metric Σ uv/x."""

    n: int

    def __post_init__(self) -> None:
        check_sizes(self, "n")

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, self.n)

    @property
    def dim(self) -> int:
        return (self.n - 1) ** 2

    def project(self, a: Tensor) -> Tensor:
        """`a` with its rows and columns scaled: the nearest point in relative entropy.

        Entries that are not positive are first replaced, as on `Positive`.
        """
        return self._held(self._balanced(raised(a, 2)))

    def _multipliers(self, x: Tensor, a: Tensor) -> Tensor:
        dtype = a.dtype
        x, a = widen(x), widen(a)
        sums = x.sum(-1, keepdim=True)
        shares, by_row = x / sums, a.sum(-1, keepdim=True)
        columns = _solve(x, shares, _column_sums(x, a - by_row * shares))
        return (columns + by_row / sums - (shares * columns).sum(-1, keepdim=True)).to(dtype)

    def _balanced(self, a: Tensor) -> Tensor:
        """Sinkhorn's scaling by Newton's method, which stays quick near a permutation matrix."""
        logs = widen(a).log()
        fixed, look = logs.detach(), can_look(a)
        shift = -fixed.log_softmax(-1).logsumexp(-2, keepdim=True)
        for count in range(_MOST_STEPS if look else _BLIND_STEPS):
            step, size, error = _newton((fixed + shift).softmax(-1))
            shift = shift + step
            # Where the matrix all but falls into blocks, rounding may keep the steps from ending.
            if look and not ((size > 1e-6) & ((error > 1e-13) | (count < 30))).any():
                break
        for _ in range(2):  # Two steps from the solution give its first three derivatives.
            shift = shift + _newton((logs + shift).softmax(-1))[0]
        y = (logs + shift).softmax(-1)
        error = largest(y.detach().sum(-2, keepdim=True) - 1, 2, keepdim=True)
        return torch.where(error <= tolerance(a.dtype) / 2, y, math.nan).to(a.dtype)

    def _volume(self) -> Volume:
        return Volume("Lebesgue measure in all rows and columns but the last", _volume_term)

    def _limit(self, dtype: torch.dtype) -> str:
        return "entries must be positive, and near enough to a point for the scaling to converge"


def _volume_term(x: Tensor) -> Tensor:
    """The metric has the determinant det(A diag(x) Aᵀ) / ∏x, where A takes the fixed sums.

    Once the rows are eliminated, the numerator is a minor of the Laplacian with the weights xᵀx.
    """
    weights = (x.mT @ x) * (1 - identity(x))
    minor = (torch.diag_embed(weights.sum(-1)) - weights)[..., 1:, 1:]
    return x.log().sum((-2, -1)) / 2 - cholesky(minor).diagonal(0, -2, -1).log().sum(-1)


def _newton(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For rows that sum to 1: a step in the columns' logarithms, its size, and the sums' error."""
    excess = (1 - _peaks(x).sum(-2, keepdim=True)) - _column_sums(x, x)
    step = _solve(x, x, excess)
    size = largest(step.detach(), 2, keepdim=True)
    # This damping converges from any start.
    step = step * torch.where(size < 0.01, 1, size.log1p() / size)
    return step, size, largest(excess.detach(), 2, keepdim=True)


def _peaks(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-1], device=x.device) == x.argmax(-1, keepdim=True)


def _column_sums(x: Tensor, a: Tensor) -> Tensor:
    """Those of `a`, once each row is made to sum to zero at the largest entry of `x`.

    Near a permutation the other entries are tiny, and would be lost in that one's rounding.
    """
    peaks = _peaks(x)
    rest = torch.where(peaks, 0, a)
    return torch.where(peaks, -rest.sum(-1, keepdim=True), a).sum(-2, keepdim=True)


def _solve(x: Tensor, shares: Tensor, sums: Tensor) -> Tensor:
    """The row β that changes the column sums by `sums`, in x∘(β + α) with unchanged row sums."""
    # A graph Laplacian, built from its weights and scaled by their sums, however tiny those are.
    eye, limits = identity(x), torch.finfo(x.dtype)
    weights = (x.mT @ shares) * (1 - eye)
    degrees = weights.sum(-1, keepdim=True) + limits.tiny**0.25
    # The second term fixes the constant in β, and the shift keeps rounding from being magnified.
    constant = degrees.mT / degrees.sum(-2, keepdim=True)
    laplacian = eye * (1 + 64 * limits.eps) + constant - weights / degrees
    return solve(laplacian, sums.mT / degrees).mT
