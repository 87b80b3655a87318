"""A Jacobian in blocks, whose normal equations are solved by conjugate gradients.

On the host their preconditioner is a factorisation, which is exact when it is new and is kept for
as long as a few iterations make up for its age. On an accelerator it is the diagonal blocks.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...manifolds._linalg.products import length
from ...manifolds._linalg.sparse_solves import Map
from .._arrays import Array, on_host
from .._hessian import Operator
from .._truncated_cg import Solution, truncated_cg
from ..problem import Problem
from ._chart import Chart
from ._cholesky import Factoriser, NotDefinite
from ._gauge import deflated
from ._model import Model
from ._pattern import Pattern

# The iterations that an old factorisation is given, and those of a new one, whose shift they undo.
_WITH_OLD, _WITH_NEW = 8, 200
# Those that the diagonal blocks are given for a step that need not be precise.
_WITH_BLOCKS = 500
# The share of its residual at which a solve ends. The next step makes up for the rest.
_FORCING = 0.03
# Two dampings that are so far apart give unlike steps, and the lesser is lost in their sum.
_APART = 1e3
# Conjugate gradients resolve a curvature down to this share of the factorisation's shift.
_RESOLVED = 1e-4


def least_shift(eps: float) -> float:
    """The share of its diagonal that is added to JᵀJ, so that a free gauge can be factorised."""
    return math.pow(eps, 3 / 4)


class Sparse(Model):
    def __init__(
        self,
        chart: Chart,
        blocks: list[Tensor],
        residuals: list[Tensor],
        free: Tensor,
        algebra: "Algebra",
    ) -> None:
        self.chart, self.algebra, self.columns = chart, algebra, algebra.pattern.columns
        if not free.all():
            pairs = zip(blocks, self.columns, strict=True)
            blocks = [a.masked_fill_(~free[0][own].unsqueeze(-1), 0) for a, own in pairs]
        self.blocks = blocks
        self._gradient = self._adjoint(residuals)
        #: The diagonal of JᵀJ.
        self.squares = self._summed([length(a, 1).square() for a in blocks])
        self.gradient, self.norms = on_host(self._gradient), np.sqrt(on_host(self.squares))
        self.square = on_host(_square(residuals))
        self.finite = math.isfinite(self.norms.sum() + self.square.sum())
        self.least_damping = _RESOLVED * algebra.shift

    def _summed(self, values: list[Tensor]) -> Tensor:
        total = values[0].new_zeros(self.algebra.pattern.size)
        for own, a in zip(self.columns, values, strict=True):
            total.index_add_(0, own.flatten(), a.flatten())
        return total.unsqueeze(0)

    def _times(self, step: Tensor) -> list[Tensor]:
        pairs = zip(self.blocks, self.columns, strict=True)
        return [(step[0][own].unsqueeze(-2) @ a)[:, 0] for a, own in pairs]

    def deflated(self, solve: Map, shift: Tensor) -> Map:
        def times(columns: Array) -> Array:
            matrix, pairs = self.chart.put(columns), zip(self.blocks, self.columns, strict=True)
            return on_host(torch.cat([(a.mT @ matrix[own]).flatten(0, 1) for a, own in pairs]))

        diagonals = on_host(shift[0]), on_host(self.squares[0])
        return deflated(solve, times, *diagonals, _RESOLVED * self.algebra.shift)

    def adjoint(self, vectors: list[Tensor], mask: Array) -> Array:
        return on_host(self._adjoint(vectors))

    def _adjoint(self, vectors: list[Tensor]) -> Tensor:
        return self._summed(
            [a @ v.unsqueeze(-1) for a, v in zip(self.blocks, vectors, strict=True)]
        )

    def product(self, step: Tensor) -> Tensor:
        """JᵀJp."""
        return self._adjoint(self._times(step))

    def energy(self, step: Array) -> Array:
        return on_host(_square(self._times(self.chart.put(step))))

    def step(self, damping: Array, precise: bool) -> Array:
        return on_host(self._step(self.chart.put(damping), precise))

    def _step(self, damping: Tensor, precise: bool) -> Tensor:
        algebra = self.algebra

        def solve(most: int) -> Solution:
            return truncated_cg(
                algebra.flat,
                algebra.flat.start,
                lambda p: self.product(p) + damping * p,
                -self._gradient,
                algebra.flat.column(True),
                goal=_FORCING,
                max_products=most,
                precondition=algebra.precondition,
            )

        if not algebra.direct:
            algebra.renew(self, damping)
            return solve(100 + 4 * algebra.pattern.size if precise else _WITH_BLOCKS).step
        if precise and algebra.serves(damping):
            algebra.deflate()
            if (found := solve(_WITH_OLD)).solved:
                return found.step
        algebra.renew(self, damping)
        if not precise and algebra.damped(self.squares, damping):
            return algebra.precondition(-self._gradient)
        return solve(_WITH_NEW).step

    def inverse(self, b: Array, damping: Array) -> Array:
        return on_host(self.algebra.precondition(self.chart.put(b)))

    def factorised(self, factoriser: Factoriser, shift: Tensor) -> Map:
        """The inverse of JᵀJ with `shift` on its diagonal, on the host."""
        from scipy import sparse

        structure, size = self.algebra.pattern.structure, self.algebra.pattern.size
        values = torch.zeros(len(structure.indices), dtype=torch.float64, device="cpu")
        for a, places in zip(self.blocks, structure.places, strict=True):
            values.scatter_add_(0, places.flatten(), (a @ a.mT).cpu().flatten())
        data = values.numpy()
        data[structure.diagonal] += shift[0].cpu().numpy()
        return factoriser(
            sparse.csr_array((data, structure.indices, structure.pointers), (size, size))
        )

    def block_inverse(self, shift: Tensor) -> Operator:
        """The inverse of the blocks on the diagonal, one for each node."""
        pattern, inverses = self.algebra.pattern, []
        sizes = [nodes.count * nodes.size for nodes in pattern.nodes]
        totals = [
            own.view(nodes.count, nodes.size).diag_embed()
            for nodes, own in zip(pattern.nodes, shift[0].split(sizes), strict=True)
        ]
        for term, indices, a in zip(pattern.terms, pattern.indices, self.blocks, strict=True):
            pieces = a.split([pattern.nodes[slot.leaf].size for slot in term.slots], 1)
            for slot, index, piece in zip(term.slots, indices, pieces, strict=True):
                totals[slot.leaf].index_add_(0, index, piece @ piece.mT)
        for total in totals:
            eye = torch.eye(total.shape[-1], dtype=total.dtype, device=total.device)
            root = torch.linalg.cholesky_ex(total).L
            half = torch.linalg.solve_triangular(root, eye, upper=False)
            inverses.append(half.mT @ half)

        def inverse(b: Tensor) -> Tensor:
            pairs = zip(inverses, b[0].split(sizes), strict=True)
            return torch.cat([(a @ own.view(*a.shape[:2], 1)).view(1, -1) for a, own in pairs], -1)

        return inverse


class Algebra:
    """What the models of one solve share: the pattern, and the latest preconditioner."""

    def __init__(self, pattern: Pattern, flat: Problem, direct: bool, eps: float) -> None:
        self.pattern, self.flat, self.direct = pattern, flat, direct
        self.factoriser = Factoriser(pattern.landmarks() if direct else None)
        self.shift = least_shift(eps)
        self.precondition: Callable[[Tensor], Tensor] = torch.clone
        self._least: Tensor | None = None
        self._deflation: Callable[[], Map] | None = None

    def serves(self, damping: Tensor) -> bool:
        """Whether the preconditioner was made for about this damping, or for less."""
        return self._least is not None and bool((self._least <= damping).all())

    def damped(self, squares: Tensor, damping: Tensor) -> bool:
        """Whether the shift is lost beside this damping."""
        return bool((damping >= _APART * self.shift * squares).all())

    def renew(self, model: Sparse, damping: Tensor) -> None:
        squares = model.squares
        self._least, self._deflation = damping / _APART - self.shift * squares, None
        if not self.direct:
            self.precondition = model.block_inverse(damping + self.shift * squares)
            return
        self.precondition = lambda b: torch.full_like(b, torch.nan)  # Frees the old factors.
        for share in (1, _APART, _APART**2):
            shift = damping + share * self.shift * squares
            try:
                solve = model.factorised(self.factoriser, shift)
            except NotDefinite:
                continue
            self.precondition = functools.partial(on_tensors, solve)
            if not self.damped(squares, damping):
                self._deflation = functools.partial(model.deflated, solve, shift)
            return

    def deflate(self) -> None:
        """Ready the factorisation to serve at other points, and in the test."""
        if self._deflation:
            self.precondition = functools.partial(on_tensors, self._deflation())
            self._deflation = None


def on_tensors(solve: Map, rows: Tensor) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(solve(rows.T.cpu().numpy()).T)).to(rows)


def _square(vectors: list[Tensor]) -> Tensor:
    return torch.stack([v.square().sum() for v in vectors]).sum().view(1, 1)
