"""The library's own exception, and the words that its messages share."""

from typing import Any

import torch

from .manifolds import Manifold
from .manifolds._inputs import working_dtype
from .manifolds._linalg.newton_schulz import LONGEST_BLIND_STEP

SKIP_HINT = "With nonfinite='skip', such a step is counted and the run goes on."
MASKED_CAUSES = (
    "its gradient was not finite or overflowed, its rate was negative or not finite, its point had "
    "been moved off the manifold (project it), it left the range that the dtype can hold, or it "
    f"moved an orthonormal frame further than {LONGEST_BLIND_STEP:g} on an accelerator."
)


class NonFiniteError(FloatingPointError):
    """A gradient, or the step it led to, was not finite or left the manifold's range.

    Raised by a stepper, it carries the last good point as `x` and its state as `state`.
    """

    x: Any = None
    state: Any = None


def range_of(manifold: Manifold, dtype: torch.dtype) -> str:
    """A sentence on the range of the manifold, if it has one."""
    limit = manifold._limit(working_dtype(dtype))
    return limit and f" On {manifold!r}, {limit}."
