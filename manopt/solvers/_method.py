"""What the driver asks of a method."""

from collections.abc import Generator
from typing import ClassVar

import numpy as np
import torch

from ._objective import Objective, Sample
from ._space import Numbers

#: The verdict on a problem that is not finished; any other is a `Status`.
RUNNING = -1


class Method:
    """Holds the current sample of every problem, and improves those that are active.

    The keyword-only arguments of `configure` are the options that `minimize` accepts.
    """

    uses_gradient: ClassVar[bool] = True
    default_iterations: ClassVar[int] = 10_000

    def __init__(
        self,
        objective: Objective,
        first: Sample,
        tol: float | None,
        generator: torch.Generator | None,
    ) -> None:
        self.objective, self.space, self.now = objective, objective.space, first
        self.tol = self.default_tol() if tol is None else tol
        self.generator = generator
        self.begin(first)

    @property
    def grad_norm(self) -> Numbers:
        """The norm of each problem's gradient, under the objective's scale."""
        return np.full(self.space.count, np.nan)

    def begin(self, first: Sample) -> None:
        """Set up what a family of methods shares."""

    def default_tol(self) -> float:
        raise NotImplementedError

    def configure(self) -> None:
        """Check the options, and set up."""

    def verdict(self, active: Numbers) -> Numbers:
        """`RUNNING` or a status for each active problem; called before every step."""
        raise NotImplementedError

    def cruise(self) -> Generator[tuple[float, float], None, None]:
        """Iterations of a single problem that need no verdict between them, and may be none.

        Yields the cost and the gradient's norm after each. The state is in order once it is closed.
        """
        yield from ()

    def step(self, active: Numbers) -> None:
        """One iteration. The other problems must stay exactly as they are."""
        raise NotImplementedError
