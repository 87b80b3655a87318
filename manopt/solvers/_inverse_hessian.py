"""A preconditioner from the whole Hessian, where that takes one small pass of autograd."""

import numpy as np
import torch
from torch import Tensor

from ._arrays import Array, read, some
from ._hessian import Hessian
from .progress import Progress
from .sample import Sample

# The most entries of a point; and of a single curved variable, whose Lanczos solve gains as well.
_MOST_ENTRIES, _MOST_ALONE = 160, 640
# The Hessian is taken once the gradient has fallen by this factor, unless that took fewer
# iterations than the first number. It serves for at least the second number.
_FALL, _SOONEST, _LIFE = 0.01, 7, 20
# Its diagonal is raised by these shares of what is left of the gradient, in turn, until it is
# positive definite. So its inverse does not magnify a symmetry of the cost.
_DAMPINGS = (0.01, 0.3, 10.0)
# The numbers that go through autograd at once. Larger temporaries would take fresh pages.
_PIECE = 2**16


class InverseHessian:
    def __init__(self, hessian: Hessian) -> None:
        self.hessian = hessian
        #: The Cholesky factors, or None as yet.
        self.factor: Tensor | None = None
        #: The norm of the first gradient, once it is allowed.
        self._first: Array | None = None

    def allow(self, norm: Array) -> None:
        """Let it be taken, if that pays. `norm` is that of the first gradient."""
        self.forget()
        if self.pays(self.hessian):
            self._first, self._norm, self._due = norm, norm, np.full(norm.shape, _SOONEST)

    @property
    def known(self) -> bool:
        return self.factor is not None

    def forget(self) -> None:
        self.factor = None

    @staticmethod
    def pays(hessian: Hessian) -> bool:
        """In float32 few digits are left to gain, and rounding may be all that a curvature is."""
        space = hessian.space
        if space.eps > torch.finfo(space.wide).eps:
            return False
        most = _MOST_ALONE if hessian.variables.alone else _MOST_ENTRIES
        plain = space.plain and space.ambient and space.weights is None and space.free is None
        return plain and space.width <= most and hessian.objective.functions.small_graph

    def times(self, v: Tensor) -> Tensor:
        assert self.factor is not None
        columns = v.permute(1, 2, 0) if v.ndim > 2 else v.unsqueeze(-1)
        half = torch.linalg.solve_triangular(self.factor, columns, upper=False)
        image: Tensor = torch.linalg.solve_triangular(self.factor.mT, half, upper=True)
        return image.permute(2, 0, 1) if v.ndim > 2 else image.squeeze(-1)

    def renew(self, here: Sample, progress: Progress) -> Tensor | None:
        """Take it at the latest iterate, if that is due. Flags the problems for which it was."""
        if self._first is None:
            return None
        iterations, norm = progress.iterations, progress.readings[-1].norm
        due = progress.running & (iterations >= self._due) & (norm <= _FALL * self._norm)
        if not some(due):
            return None
        self._norm = np.where(due, norm, self._norm)
        self._due = np.where(due, iterations + np.maximum(iterations, _LIFE), self._due)
        space = self.hessian.space
        try:
            matrix, sizes = self._matrix(here)
        except RuntimeError:  # Autograd may have no second derivative.
            self._norm = 0 * norm
            return None
        diagonal = matrix.diagonal(0, 1, 2)
        pending, left = due, np.fmax(norm / self._first, space.eps)
        for damping in _DAMPINGS:
            diagonal.addcmul_(space.column(damping * left), sizes)
            factor, fault = torch.linalg.cholesky_ex(matrix.mT)
            fault, total = read(fault[:, None], factor.diagonal(0, 1, 2).sum(-1, True))
            if some(found := pending & (fault == 0) & np.isfinite(total)):
                self._keep(factor, found)
            if not some(pending := pending & ~found):
                break
        return space.column(due & ~pending) if some(due & ~pending) else None

    def _matrix(self, here: Sample) -> tuple[Tensor, Tensor]:
        """With normal directions as stiff as any; and the sizes of its diagonal."""
        space, product = self.hessian.space, self.hessian.at(here, trust=True)
        tangents = space.tangent(here.x, space.axes.expand(-1, space.count, -1))
        pieces = tangents.split(max(_PIECE // tangents[0].numel(), 1))
        matrix = torch.cat([product(piece) for piece in pieces]).transpose(0, 1)
        sizes = matrix.diagonal(0, 1, 2).abs()
        top = sizes.amax(-1, keepdim=True)
        if not space.euclidean:
            normals = tangents.transpose(0, 1).neg_()
            normals.diagonal(0, 1, 2).add_(1)
            matrix.addcmul_(top.unsqueeze(-1), normals)
        return matrix, top if self.hessian.variables.alone else sizes.where(sizes > 0, top)

    def _keep(self, factor: Tensor, mask: Array) -> None:
        if some(~mask):
            earlier = self.factor
            if earlier is None:
                earlier = self.hessian.curvature.sqrt().expand(factor.shape[:2]).diag_embed()
            factor = factor.where(self.hessian.space.column(mask)[..., None], earlier)
        self.factor = factor
