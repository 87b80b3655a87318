"""The library's own exception."""

from typing import Any


class NonFiniteError(FloatingPointError):
    """A gradient, or the step it led to, was not finite. That step changed nothing.

    Raised by a stepper, it carries the last good point as `x` and its state as `state`.
    """

    x: Any = None
    state: Any = None
