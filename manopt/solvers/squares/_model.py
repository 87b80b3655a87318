"""The linear model r + Jp of the weighted residuals, in the coordinates of a chart."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._space import dot
from ._chart import Chart


class Plan(NamedTuple):
    """A step that minimises ‖r + Jp‖² + ‖dp‖², for a diagonal damping d."""

    step: Tensor
    #: Whether it is known to be accurate.
    solved: Tensor


class Model:
    """Coordinates that are held have columns of zeros."""

    chart: Chart
    #: What each term's residuals were multiplied by: the root of the loss's slope, or None.
    roots: list[Tensor | None]
    #: Jᵀr, the lengths of the columns of J, and ‖r‖².
    gradient: Tensor
    norms: Tensor
    square: Tensor
    #: The number of one problem's residuals.
    count: int
    #: The least damping, as a share of a column's length squared, that a step can resolve.
    least_damping: Tensor | float
    #: The problems in which J may hide something from the step.
    degenerate: Tensor

    def plan(self, damping: Tensor, precise: bool) -> Plan:
        """`damping` holds d². The step need only be rough unless it is to be `precise`."""
        raise NotImplementedError

    def energy(self, step: Tensor) -> Tensor:
        """‖Jp‖²."""
        raise NotImplementedError

    def promised(self, step: Tensor) -> Tensor:
        """The decrease of ½‖r + Jp‖²."""
        return -dot(self.gradient, step) - self.energy(step) / 2

    def inverse(self, b: Tensor, damping: Tensor) -> Tensor:
        """A positive definite stand-in for (JᵀJ + d²)⁻¹b, for the last `damping` given."""
        raise NotImplementedError

    def adjoint(self, vectors: list[Tensor]) -> Tensor:
        """Jᵀ times a vector that is shaped like each term's residuals."""
        raise NotImplementedError

    def random_gradient(self, generator: torch.Generator) -> Tensor:
        """Jᵀz, for Gaussian z."""
        raise NotImplementedError


def noise(like: Tensor, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, device="cpu").to(like)
