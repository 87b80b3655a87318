"""Doubly stochastic matrices."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._host import can_look
from .._inputs import tolerance
from .._linalg.products import identity, largest, widen
from ..cones.positive import raised
from ._fisher import Fisher

# The Newton steps of a scaling where its progress can be seen, and where it cannot.
_MOST_STEPS, _BLIND_STEPS = 500, 12


@dataclass(frozen=True, repr=False)
class DoublyStochastic(Fisher):
    """The n × n positive matrices whose rows and columns sum to 1, with the metric Σ uv/x."""

    n: int

    def __post_init__(self) -> None:
        self._sizes("n")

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
        columns = _solve(x, shares, (a - by_row * shares).sum(-2, keepdim=True))
        return (columns + by_row / sums - (shares * columns).sum(-1, keepdim=True)).to(dtype)

    def _balanced(self, a: Tensor) -> Tensor:
        """Sinkhorn's scaling by Newton's method, which stays quick near a permutation matrix."""
        logs = widen(a).log()
        fixed, look = logs.detach(), can_look(a)
        shift = -fixed.log_softmax(-1).logsumexp(-2, keepdim=True)
        goal = 4 * self.n * torch.finfo(logs.dtype).eps
        for _ in range(_MOST_STEPS if look else _BLIND_STEPS):
            step, error = _newton((fixed + shift).softmax(-1))
            # This damping converges from any start, and costs nothing near the end.
            size = largest(step, 2, keepdim=True).clamp_min(goal)
            shift = shift + step * (size.log1p() / size)
            if look and not (error > max(goal, 1e-12)).any():
                break
        for _ in range(2):  # Two steps from the solution give its first three derivatives.
            shift = shift + _newton((logs + shift).softmax(-1))[0]
        y = (logs + shift).softmax(-1)
        error = largest(y.detach().sum(-2, keepdim=True) - 1, 2, keepdim=True)
        return torch.where(error <= tolerance(a.dtype) / 2, y, math.nan).to(a.dtype)

    def _limit(self, dtype: torch.dtype) -> str:
        return "entries must be positive, and near enough to a point for the scaling to converge"


def _newton(x: Tensor) -> tuple[Tensor, Tensor]:
    """For rows that sum to 1: the step in the columns' logarithms, and the error of their sums."""
    excess = 1 - x.sum(-2, keepdim=True)
    return _solve(x, x, excess), largest(excess.detach(), 2)


def _solve(x: Tensor, shares: Tensor, sums: Tensor) -> Tensor:
    """The row β that changes the column sums by `sums`, in x∘(β + α) with unchanged row sums."""
    # A graph Laplacian, built from its weights so that its rows sum to exactly zero.
    eye, n = identity(x), x.shape[-1]
    weights = (x.mT @ shares) * (1 - eye)
    # Near a permutation the weights vanish. The shift keeps rounding from being magnified there.
    shift = 64 * torch.finfo(x.dtype).eps
    laplacian = eye * (weights.sum(-1, keepdim=True) + shift) - weights + 1 / n
    solution: Tensor = torch.linalg.solve_ex(laplacian, sums.mT).result
    return solution.mT
