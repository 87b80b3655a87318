"""Probability vectors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._inputs import check_sizes, tolerance
from .._linalg.products import dot, widen
from .._volume import Volume
from ..cones.positive import raised
from ..spheres.sphere import Sphere
from ._fisher import Fisher, Rooted


@dataclass(frozen=True, repr=False)
class Simplex(Fisher, reference=True):
    """The vectors of n positive numbers that sum to 1, with the Fisher metric Σ uv/x.

    Their roots lie on a sphere, and the distance is twice the angle there.
    """

    n: int

    _derived = ("_sphere",)
    _unique_means = True  # No two roots are more than a quarter turn apart.

    def __post_init__(self) -> None:
        check_sizes(self, "n")
        object.__setattr__(self, "_sphere", Sphere(self.n))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n,)

    @property
    def dim(self) -> int:
        return self.n - 1

    def project(self, a: Tensor) -> Tensor:
        """The nearest probability vector, with a sliver in place of each zero."""
        nearly = self._defect(a.detach()).unsqueeze(-1) <= tolerance(torch.float32)
        lowered = widen(a) - widen(a).detach().amax(-1, keepdim=True)
        ranks = torch.arange(1, self.n + 1, device=a.device)
        levels = (lowered.sort(-1, descending=True).values.cumsum(-1) - 1) / ranks
        inside = raised((lowered - levels.amax(-1, keepdim=True)).relu().to(a.dtype), 1)
        # A point keeps its digits, and still has the nearest one's derivative. If the sum is off by
        # more than a tiny entry can give, the point is scaled instead, which keeps that entry.
        shift = (a.sum(-1, keepdim=True) - 1) / self.n
        room = shift.abs() < a.amin(-1, keepdim=True) / 100
        exact = shift.abs() <= torch.finfo(a.dtype).eps
        kept = a - torch.where(exact, shift - shift.detach(), shift.where(room, 0))
        return self._balanced(torch.where(nearly, kept, inside))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        at = self._place(x)
        inside = self._unwhiten(at, self._log(at, self._place(y))).to(x.dtype)
        # On the boundary no tangent vector has a finite length.
        return torch.where((x > 0).all(-1, keepdim=True), inside, math.nan)

    def _place(self, x: Tensor) -> Rooted:
        # Counts in place of shares would give a wrong answer. Half precision has come this far.
        whole = (x.detach().sum(-1, keepdim=True) - 1).abs() <= tolerance(torch.bfloat16)
        return super()._place(torch.where(whole, x, math.nan))

    def _multipliers(self, x: Tensor, a: Tensor) -> Tensor:
        return a.sum(-1, keepdim=True) / x.sum(-1, keepdim=True)

    def _balanced(self, a: Tensor) -> Tensor:
        return a / a.sum(-1, keepdim=True)

    def _on_sphere(self, operation: str, *tensors: Tensor) -> Tensor:
        result: Tensor = getattr(self._sphere._unchecked, operation)(*tensors)  # type: ignore[attr-defined]
        return result

    def _exp(self, at: Rooted, w: Tensor) -> Tensor:
        root = self._on_sphere("exp", at.root, w / 2)
        inside = (root > 0).all(-1, keepdim=True) & (dot(w, w, 1, keepdim=True) < math.pi**2)
        return torch.where(inside, root.square(), math.nan)

    def _log(self, at: Rooted, to: Rooted) -> Tensor:
        return 2 * self._on_sphere("log", at.root, to.root)

    def _parallel(self, at: Rooted, to: Rooted, w: Tensor) -> Tensor:
        return self._on_sphere("parallel_transport", at.root, to.root, w)

    def _volume(self) -> Volume:
        return Volume("Lebesgue measure in all entries but the last", lambda x: x.log() / 2)

    def _limit(self, dtype: torch.dtype) -> str:
        return "entries must be positive and sum to 1, and a geodesic ends where one reaches 0"
