"""The library's own exception, and the words that its messages share."""

from typing import Any

import torch

from .manifolds import Manifold
from .manifolds._diffusion import has_boundary
from .manifolds._inputs import working_dtype
from .manifolds._linalg.newton_schulz import LONGEST_BLIND_STEP
from .manifolds.probability.simplex import Simplex

SKIP_HINT = "With nonfinite='skip', such a step is counted and the run goes on."
MASKED_CAUSES = (
    "its gradient was not finite or overflowed, its rate was negative or not finite, its point had "
    "been moved off the manifold (project it), it left the range that the dtype can hold, it "
    "sampled a density that is too singular at the boundary, or it "
    f"moved an orthonormal frame further than {LONGEST_BLIND_STEP:g} on an accelerator."
)
_SINGULAR = (
    " A Langevin step also fails, at any rate, if the density is too singular at the boundary: "
    "as x^(α − 1) with α < ½, for an entry or eigenvalue x that goes to 0. Use a prior with α ≥ 1, "
    "or on SPD the default metric."
)


class NonFiniteError(FloatingPointError):
    """A gradient, or the step it led to, was not finite or left the manifold's range.

    Raised by a stepper, it carries the last good point as `x` and its state as `state`.
    """

    x: Any = None
    state: Any = None


def range_of(manifold: Manifold, dtype: torch.dtype, sampling: bool) -> str:
    """Sentences on the range of the manifold, if it has one."""
    limit = manifold._limit(working_dtype(dtype))
    tamed = sampling and has_boundary(manifold) and not isinstance(manifold, Simplex)
    return limit and f" On {manifold!r}, {limit}.{_SINGULAR * tamed}"
