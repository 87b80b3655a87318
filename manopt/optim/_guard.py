"""Accounting for the steps that were dropped, and for those in which a point was held back."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._errors import MASKED_CAUSES, SKIP_HINT, NonFiniteError, range_of
from ..manifolds._host import has_values
from ..steppers._commit import Verdict
from ..steppers._watch import Watch
from ._member import Member

_HELD = "Such a point was held, with its state, and those that do not depend on it stepped."


class Failures:
    """Counts the steps that failed in whole or in part, or raises for them."""

    def __init__(self, nonfinite: str, count: Any = 0, held: int = 0) -> None:
        """`count` and `held` are what `stored` gave."""
        self.skip, self.warned, self.watch = nonfinite == "skip", False, Watch()
        count = int(count) if not isinstance(count, Tensor) or has_values(count) else 0
        #: The steps that the host has seen skipped or held; and whether an error is still due.
        self.counted: int = held + count * self.skip
        self.due = bool(count and not self.skip)
        # These are changed in place, so that the replay of a CUDA graph keeps them too.
        #: The count of such steps on the device; and whether no step has been worth a report.
        self.unseen: Tensor | None = None
        self.fine: Tensor | None = None

    @property
    def skipped(self) -> int:
        """This waits for the device."""
        if self.unseen is None or not has_values(self.unseen):
            return self.counted
        return self.counted + int(self.unseen)

    def stored(self) -> dict[str, int]:
        """For a pickle. This waits for the device."""
        return {"failures": int(self._is_due()), "held": self.skipped}

    def _is_due(self) -> bool:
        return self.due or (not self.skip and self._has_masked())

    def _has_masked(self) -> bool:
        return self.fine is not None and has_values(self.fine) and not self.fine

    def dropped(self, culprit: Member | None) -> None:
        """The host has seen a gradient that is not finite."""
        owner = f"The gradient of {culprit.name}" if culprit else "A gradient in another process"
        self._count(f"{owner} holds NaN or inf. That step changed nothing.")

    def held_back(self, culprit: Member | None) -> None:
        """The host has seen a point that could not step."""
        owner = culprit.name if culprit else "a parameter in another process"
        limit = ""
        if culprit:
            step = culprit.step
            limit = range_of(step.manifold, culprit.weight.dtype, step.rule.draws_noise)
        cause = (
            f"A finite gradient would take a point of {owner} out of range, or make it or its "
            f"state overflow: lower the rate, or project a weight that was edited.{limit} {_HELD}"
        )
        self._count(cause)
        self._warn(cause)

    def masked(self, unwarned: Verdict, allowed: Verdict, moved: Tensor, free: Verdict) -> None:
        """A step that only the device knows about; whether all `moved` implies the first two.

        It is `free` if it has held no point at the end of its range.
        """
        if self.fine is None or self.unseen is None or self.fine.device != moved.device:
            self.counted, self.due = self.skipped, self._is_due()
            with torch.inference_mode(False):
                self.fine, self.unseen = (
                    torch.ones_like(moved),
                    torch.zeros_like(moved, dtype=torch.int64),
                )
        if self.skip:
            whole = moved if free is True else moved & free
            self.unseen += ~whole if unwarned is True else unwarned > whole
        elif free is not True:
            self.unseen += ~free
        if not self.warned:
            excused = allowed if self.skip else unwarned
            self.fine &= moved if excused is True else moved >= excused
            if self.watch.saw(self.fine, False) or self.due:
                self.report()

    def report(self) -> None:
        """Raise or warn for masked steps. This waits for the device."""
        if self.skip and self._has_masked():
            self._warn(f"An earlier step would have taken a point out of range. {_HELD}")
        if self._is_due():
            self.due = False
            if self.fine is not None:
                self.fine.fill_(True)
            raise NonFiniteError(
                f"An earlier step was dropped, or held back a point: {MASKED_CAUSES} {SKIP_HINT}"
            )

    def _count(self, cause: str) -> None:
        if not self.skip:
            raise NonFiniteError(f"{cause} {SKIP_HINT}")
        self.counted += 1

    def _warn(self, cause: str) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(f"{cause} optimizer.skipped counts such steps.", stacklevel=2)
