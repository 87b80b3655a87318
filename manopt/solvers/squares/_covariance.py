"""The covariance of chosen variables, from the linear model at the end of a solve."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from ..._start import label
from ...manifolds._inputs import no_autocast, real_dtype
from .._arrays import Array
from ..problem import Problem
from ..result import Status
from . import _inverse
from ._chart import MOST_ENTRIES, Chart, is_matrix_group, offsets
from ._dense import Dense
from ._fit import Fit
from ._marginals import marginals
from ._selection import spread
from ._sparse import Sparse

# A joint covariance of so many coordinates takes 3 GB. Columns are found in groups of 32 MB.
_MOST_JOINT, _MOST_NUMBERS = 20_000, 4_000_000
# Beyond so many coordinates, selected inversion is quicker than a sparse solve for each.
_MOST_SOLVES = 100
_UNBOUNDED = (
    "the residuals do not determine these variables, so their covariance is unbounded; fix a "
    "variable or add a prior if the gauge is free, and use float64 if they are nearly dependent"
)


class Covariance:
    """It calls none of the user's functions again, since their data may have changed."""

    def __init__(self, fit: Fit, x: Tensor, status: Array) -> None:
        self.finite = fit.column(status.ravel() != Status.NON_FINITE)
        self.layout, self.space, self.fixed, self.parts = (
            fit.layout,
            fit.space,
            fit.fixed,
            fit.parts,
        )
        self.objective = fit.objective
        if fit.matrix_free:
            self.parts = [p._replace(dim=p.dim * (p.entries <= MOST_ENTRIES)) for p in fit.parts]
            self.evaluation, self.model = fit.evaluate(x), None
        else:
            self.model = fit.linearised(x)[1]
        self.without_basis = [a != b for a, b in zip(self.parts, fit.parts, strict=True)]

    @functools.cached_property
    def _source(self) -> tuple[Chart, _inverse.Columns, Tensor]:
        """The chart, the columns of (JᵀJ)⁻¹, and the variance of a residual."""
        model, rank = self.model, self.space.column(self.space.dim)
        if model is None:
            evaluation = self.evaluation
            chart = Chart(self.space, self.parts, evaluation.x, evaluation.reading[1])
            try:
                operator = evaluation.gauss_newton()
            except RuntimeError as error:
                error.add_note("Without a Jacobian, a covariance needs the residuals' data intact.")
                raise
            if operator is None:
                raise RuntimeError(
                    "without a Jacobian, a covariance needs residuals that autograd can "
                    'differentiate twice; give linear_solver="direct"'
                )
            here = evaluation.sample(evaluation.egrad())
            columns = _inverse.of_operator(Problem(self.objective), here, operator, chart)
            square, count = evaluation.square(), evaluation.count
        else:
            chart, square, count = model.chart, model.chart.put(model.square), model.count
            if isinstance(model, Dense):
                columns, rank = _inverse.of_dense(model)
            else:
                assert isinstance(model, Sparse)
                columns = _inverse.of_sparse(model)
        return chart, columns, (square / (count - rank)).where(count > rank, torch.inf)

    def __call__(
        self, variables: tuple[Any, ...], scaled: bool, joint: bool, reached: Tensor
    ) -> Tensor:
        if not joint and len(variables) > 1:
            raise ValueError(f"joint=False takes one selection of variables, got {len(variables)}")
        pieces = self._pieces(variables or (None,), joint)
        if not reached.all():
            warnings.warn(
                "the solve did not converge, so this is no optimum's covariance", stacklevel=3
            )
        with torch.inference_mode(False), torch.no_grad(), no_autocast(self.space.start):
            blocks = self._blocks(pieces, joint)
            unbounded = ~blocks.isfinite().flatten(1).all(-1) & self.finite
            blocks = self._in_entries(blocks.nan_to_num(0, 0, 0), pieces)
            variance = self._source[2] if scaled else self.space.column(1)
            variance = variance.view(-1, 1, 1, 1).where(self.finite.view(-1, 1, 1, 1), torch.nan)
            if not self.space.batch and unbounded.any():
                raise ValueError(_UNBOUNDED)
            if not self.space.batch and variance.isinf().any():
                raise ValueError(
                    "there are no more residuals than variables, so their variance is unknown; "
                    "divide them by their standard deviations and give scaled=False"
                )
            unbounded = unbounded | variance.isinf().flatten()
            if unbounded.any():
                warnings.warn(f"in {unbounded.sum()} problems, {_UNBOUNDED}", stacklevel=3)
            blocks = (variance * (blocks + blocks.mT) / 2).where(
                ~unbounded.view(-1, 1, 1, 1), torch.inf
            )
        shape = blocks.shape[1 + joint :]
        return blocks.reshape(*self.space.batch, *shape).to(real_dtype(self.space.start))

    def _pieces(self, variables: tuple[Any, ...], joint: bool) -> list[tuple[int, Tensor, Tensor]]:
        """For each tensor that is named: its number, a row of its variables for each block, and
        the rank of each in the answer, where all tensors of one index stand together.
        """
        layout, pieces, first = self.layout, [], 0
        for given in variables:
            selection = layout.select("variables", given)
            if selection.index is None and not joint:
                if not all(map(layout.axes, selection.leaves)):
                    raise ValueError(
                        "joint=False gives a marginal for each point of a stack, but a point of "
                        f"{selection.manifold!r} is not stacked; leave it out, or name a factor"
                    )
                selection = layout.along_first_axis("variables", selection)
            index = selection.index
            rows = (
                1
                if index is None
                else int(index.sum())
                if index.dtype == torch.bool
                else index.numel()
            )
            for leaf in selection.leaves:
                if self.without_basis[leaf]:
                    raise ValueError(
                        f"a point of {label('x', layout.paths[leaf])} has over {MOST_ENTRIES} "
                        'entries; choose other variables, or give linear_solver="direct"'
                    )
                own = layout.variables(selection, leaf)
                own = own.view(rows, own.numel() // max(rows, 1))
                ranks = first + torch.arange(rows, device=own.device).unsqueeze(-1).expand_as(own)
                pieces.append(
                    (leaf, own.view(1, -1), ranks.flatten())
                    if joint
                    else (leaf, own, own.new_zeros(own.shape[1]))
                )
            first += rows
        return pieces

    def _blocks(self, pieces: list[tuple[int, Tensor, Tensor]], joint: bool) -> Tensor:
        """Those of (JᵀJ)⁻¹, as (problems, blocks, n, n), from a few columns at a time."""
        dims, firsts = [part.dim for part in self.parts], offsets(self.parts)
        own = [
            firsts[leaf] + dims[leaf] * a.unsqueeze(-1) + torch.arange(dims[leaf], device=a.device)
            for leaf, a, _ in pieces
        ]
        wanted, fixed = torch.cat([a.flatten(1) for a in own], 1), spread(self.fixed, dims)[0]
        count, n = wanted.shape
        if n > _MOST_JOINT:
            raise ValueError(
                f"a joint covariance of {n:,} coordinates is too large; name some variables, or "
                "give joint=False"
            )
        held = fixed[wanted]
        if isinstance(self.model, Sparse) and not joint and count * n > _MOST_SOLVES:
            blocks = marginals(self.model, wanted, _inverse.softest(self.space.eps))
            if blocks is not None:
                return blocks.masked_fill_(held.unsqueeze(-1) | held.unsqueeze(-2), 0).unsqueeze(0)
        blocks = self.space.column(0).new_zeros(self.space.count, count * n, n)
        places = (~held).flatten().nonzero()[:, 0]
        for some in (
            places.split(max(1, _MOST_NUMBERS // max(len(fixed), 1))) if len(places) else ()
        ):
            columns = self._source[1](wanted.flatten()[some])
            blocks[:, some] = columns.gather(-1, wanted[some // n].expand(len(columns), -1, -1))
            if not self.space.batch and blocks[:, some].isinf().any():
                return blocks.fill_(torch.inf).view(1, count, n, n)
        return blocks.view(len(blocks), count, n, n).masked_fill_(held.unsqueeze(-2), 0)

    def _in_entries(self, blocks: Tensor, pieces: list[tuple[int, Tensor, Tensor]]) -> Tensor:
        """From the coordinates of arbitrary bases to entries, and into the user's order."""
        chart, sizes = self._source[0], [a.shape[1] * self.parts[leaf].dim for leaf, a, _ in pieces]
        for _ in range(2):
            converted, keys = [], []
            for (leaf, own, ranks), a in zip(pieces, blocks.split(sizes, -1), strict=True):
                basis, (_, width, entries) = chart.bases[leaf], self.parts[leaf]
                if basis is not None and not is_matrix_group(self.layout.leaves[leaf]):
                    a, width = a.unflatten(-1, (own.shape[1], width)), entries
                    a = torch.einsum("pbnvd,pbvde->pbnve", a, basis[:, own]).flatten(-2)
                converted.append(a)
                keys.append(ranks.repeat_interleave(width))
            blocks = torch.cat(converted, -1)[..., torch.cat(keys).argsort(stable=True)].mT
        return blocks
