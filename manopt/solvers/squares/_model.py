"""The linear model r + Jp of the weighted residuals, in the coordinates of a chart."""

import numpy as np
from torch import Tensor

from .._algebra import host_dot
from .._arrays import Array, every
from ._chart import Chart


def choose(mask: Array, a: Array, b: Array | float) -> Array:
    """`np.where`, at little cost if the mask holds throughout."""
    return a if every(mask) else np.where(mask, a, b)


class Model:
    """Coordinates that are held have columns of zeros."""

    chart: Chart
    #: What each term's residuals were multiplied by: the root of the loss's slope, or None.
    roots: list[Tensor | None]
    #: The cost, Jᵀr, the lengths of the columns of J, and ‖r‖².
    cost: Array
    gradient: Array
    norms: Array
    square: Array
    #: Whether those are all finite, in every problem.
    finite: bool
    #: The number of one problem's residuals.
    count: int
    #: The triangle of the QR factorisation of J, if that is dense.
    r: Array | None = None
    #: The least damping, as a share of a column's length squared, that a step can resolve.
    least_damping: Array | float

    def step(self, damping: Array, precise: bool) -> Array:
        """The p that minimises ‖r + Jp‖² + ‖dp‖², where `damping` holds the diagonal d².

        It need only be rough unless it is to be `precise`.
        """
        raise NotImplementedError

    def energy(self, step: Array) -> Array:
        """‖Jp‖²."""
        raise NotImplementedError

    def predicted(self, step: Array) -> Array:
        """The reduction of ½‖r + Jp‖²."""
        return -host_dot(self.gradient, step) - self.energy(step) / 2

    def inverse(self, b: Array, damping: Array) -> Array:
        """A positive definite stand-in for (JᵀJ + d²)⁻¹b, for the last `damping` given."""
        raise NotImplementedError

    def adjoint(self, vectors: list[Tensor], mask: Array) -> Array:
        """Jᵀ times a vector that is shaped like each term's residuals, where `mask` asks for it."""
        raise NotImplementedError
