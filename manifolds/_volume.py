"""The two measures that a density may refer to: the entries of a point, and the volume.

The measure of the entries is Lebesgue's in those entries that determine a point, or else the area
in the surrounding space. On a quotient it is that of all the tensors that stand for the points.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ._linalg.factorisations import svdvals
from ._linalg.products import identity, widen

Measure: TypeAlias = Literal["entries", "volume"]
MEASURES = (None, "entries", "volume")


class Volume(NamedTuple):
    """How the Riemannian volume differs from the measure of the entries."""

    #: Which entries those are, as a phrase; or, if there is no `term`, why none can be named.
    entries: str
    #: log d(entries)/d(volume) up to a constant: its sum turns a log density in the entries into
    #: one in the volume. Its shape begins with the batch.
    term: Callable[[Tensor], Tensor] | None
    #: False if it is made of singular values, whose second derivative is lost where they tie.
    smooth: bool = True

    def with_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`term` and the Euclidean gradient of its sum, in double precision."""
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():  # Where autograd records.
                return self.with_gradient(x.clone())

        def summed(y: Tensor) -> tuple[Tensor, Tensor]:
            assert self.term is not None
            values = self.term(y)
            return values.sum(), values

        egrad, values = torch.func.grad(summed, has_aux=True)(widen(x))
        return values, egrad


def volume_of(manifold: Any) -> Volume | None:
    """None if the two measures on `manifold`, which is no product, give the same laws."""
    return manifold._volume() if manifold.dim else None


def conversion(manifold: Any, measure: Measure | None, subject: str) -> Volume | None:
    """What turns a density under `measure` into one in the volume; None if it needs nothing.

    `subject` names the density in an error.
    """
    volume = volume_of(manifold)
    if volume is None or measure == "volume":
        return None
    if volume.term is None:
        raise ValueError(
            f"on {manifold!r}, give measure='volume', which takes {subject} as a density with "
            f"respect to the Riemannian volume. measure='entries' has no one meaning there: "
            f"{volume.entries}"
        )
    if measure is None:
        raise ValueError(
            f"on {manifold!r}, give measure= to say what {subject} is a density with respect to, "
            f"since the two choices give different laws. measure='entries' means {volume.entries}, "
            "as in torch.distributions and most textbooks. measure='volume' means the Riemannian "
            "volume, as for a density that is written in terms of dist"
        )
    return volume


def eigenvalues(factor: Tensor) -> Tensor:
    """Those of FᴴF, from the factor F, which keeps the digits of the small ones."""
    return svdvals(factor.where(factor.isfinite(), 0)).square()


def log_lyapunov(factor: Tensor, skew: bool = False) -> Tensor:
    """Half the log determinant of Z ↦ MZ + ZM with M = FᴴF, on Hermitian Z or real `skew` ones.

    Its eigenvalues are the sums of pairs of those of M; each pair counts twice if Z is complex.
    """
    values = eigenvalues(factor)
    sums = values.unsqueeze(-1) + values.unsqueeze(-2)
    logs = sums.where(identity(sums) == 0, 1).log() if skew else sums.log()
    return (logs if factor.is_complex() else logs.triu()).sum((-2, -1)) / 2
