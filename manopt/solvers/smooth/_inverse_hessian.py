"""A preconditioner from the dense Hessian of a small problem, which costs a few iterations."""

import numpy as np
import torch
from torch import Tensor

from .._arrays import largest, some
from ..newton import dense, is_cheap
from ..problem import Problem
from ..sample import Sample

# The Hessian is taken once the gradient has fallen by this factor, and again after each such fall;
# but only if that took so many iterations, since a quicker method needs no help.
_FALL, _ITERATIONS = 0.03, 7
# Beside the greatest, a curvature is at least this share of what is left of the gradient.
_FLOOR = 0.1


class InverseHessian:
    """Curvatures count by their size, above a floor that falls with the gradient.

    So the matrix is positive definite, and does not magnify a symmetry of the cost.
    """

    def __init__(self, problem: Problem, here: Sample) -> None:
        #: The matrix is RᵀR for this R of shape (count, directions, entries); None as yet.
        self.root: Tensor | None = None
        self._first = self._norm = problem.read(here).norm
        self._age = 0

    @classmethod
    def of(cls, problem: Problem, here: Sample) -> "InverseHessian | None":
        own = type(problem) is Problem and problem.preconditioner is None
        cheap = problem.second_order.by_formula and is_cheap(problem, problem.space.most_dim)
        return cls(problem, here) if own and cheap else None

    def times(self, w: Tensor) -> Tensor:
        """The product with these coordinates, once there is a `root`."""
        assert self.root is not None
        return torch.bmm(torch.bmm(w.unsqueeze(1), self.root.mT), self.root).squeeze(1)

    def renew(self, problem: Problem, here: Sample) -> bool:
        """Called at each iteration; says whether there is a new matrix."""
        self._age += 1
        norm, running = problem.read(here).norm, problem.progress.running
        if self._age <= _ITERATIONS or some(running & (norm > _FALL * self._norm)):
            return False
        self._age, self._norm, space = 0, norm, problem.space
        try:
            subspace = dense(problem.local(here, running), running)
        except RuntimeError:  # Autograd may have no second derivative.
            self._norm = 0 * norm
            return False
        sizes = np.abs(subspace.curvatures)
        top = np.where(largest(sizes) > 0, largest(sizes), 1)
        roots = np.fmax(sizes, top * np.fmax(_FLOOR * norm / self._first, problem.eps)) ** -0.5
        directions = subspace.from_frame(subspace.weights.swapaxes(1, 2) * roots[..., None])
        self.root = space.coordinates(here.x, directions).transpose(0, 1)
        return True
