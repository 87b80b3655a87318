"""Accounting for the steps that were dropped, and for those in which a point was held back."""

import warnings
from typing import Any

from torch import Tensor

from .._errors import MASKED_CAUSES, SKIP_HINT, NonFiniteError, range_of
from ..manifolds._host import has_values
from ..steppers._watch import Watch
from ._member import Member

_HELD = "Such a point was held, with its state, and those that do not depend on it stepped."


class Failures:
    """Counts the steps that failed in whole or in part, or raises for them."""

    def __init__(self, nonfinite: str, count: Any = 0) -> None:
        self.skip, self.warned, self.watch = nonfinite == "skip", False, Watch()
        # These are tensors once a step on a device has been masked.
        self.count: Any = count
        self.held: Any = False

    def dropped(self, culprit: Member | None) -> None:
        """The host has seen a gradient that is not finite."""
        owner = f"The gradient of {culprit.name}" if culprit else "A gradient in another process"
        self._count(f"{owner} holds NaN or inf. That step changed nothing.")

    def held_back(self, culprit: Member | None) -> None:
        """The host has seen a point that could not step."""
        owner = culprit.name if culprit else "a parameter in another process"
        limit = range_of(culprit.layout.manifold, culprit.weight.dtype) if culprit else ""
        cause = (
            f"A finite gradient would take a point of {owner} out of range, or make it or its "
            f"state overflow: lower the rate, or project a weight that was edited.{limit} {_HELD}"
        )
        self._count(cause)
        self._warn(cause)

    def masked(self, failed: Tensor, held: Tensor) -> None:
        """A step that only the device knows about."""
        self.count = failed.long() + _beside(self.count, failed)
        if self.skip and not self.warned:
            self.held = held | _beside(self.held, held)
        if not self.warned and self.watch.saw(self.held if self.skip else self.count):
            self.report()

    def report(self) -> None:
        """Raise or warn for masked steps. This waits for the device."""
        flag = self.held if self.skip else self.count
        if (isinstance(flag, Tensor) and not has_values(flag)) or not flag:
            return
        if self.skip:
            return self._warn(f"An earlier step would have taken a point out of range. {_HELD}")
        self.count = 0
        raise NonFiniteError(
            f"An earlier step was dropped, or held back a point: {MASKED_CAUSES} {SKIP_HINT}"
        )

    def _count(self, cause: str) -> None:
        if not self.skip:
            raise NonFiniteError(f"{cause} {SKIP_HINT}")
        self.count = self.count + 1

    def _warn(self, cause: str) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(f"{cause} optimizer.skipped counts such steps.", stacklevel=2)


def _beside(earlier: Any, like: Tensor) -> Any:
    return earlier.to(like.device) if isinstance(earlier, Tensor) else earlier
