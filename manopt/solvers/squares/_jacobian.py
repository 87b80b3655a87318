"""The Jacobian of one term, by the coordinates of its inputs.

It is written into a tensor of shape (columns, rows, residuals), which may be a view.
"""

import enum
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...manifolds._torch import batched
from .._space import Space, widened
from ._chart import Chart
from ._evaluation import Traced, as_real, is_out_of_memory

# Backward passes are batched until they hold so many numbers together.
_MOST_NUMBERS = 2**22
# With no more numbers than this, a batched pass takes about as long as a single one.
_FEW_NUMBERS = 2**17
# Beyond so many residuals in a row, a pass for each is too slow: the time grows as their square.
_MOST_PASSES = 1000


class Mode(enum.Enum):
    #: A pass for each column, which needs a second derivative of autograd's.
    COLUMNS = enum.auto()
    #: A pass for each residual of a row.
    RESIDUALS = enum.auto()
    DIFFERENCES = enum.auto()


class Jacobian:
    """How a term with so many columns and residuals in each row is differentiated."""

    def __init__(self, columns: int, residuals: int, sparse: bool, graph_size: int) -> None:
        """One backward pass holds `graph_size` numbers."""
        self.columns, self.residuals = columns, residuals
        # A pass by columns costs about two by residuals, unless those are the many of a dense fit.
        self._unbatched = Mode.COLUMNS if (1 + sparse) * columns < residuals else Mode.RESIDUALS
        self.mode = Mode.RESIDUALS if residuals * graph_size <= _FEW_NUMBERS else self._unbatched
        #: How many passes are taken at once.
        self._batch = max(_MOST_NUMBERS // graph_size, 1)
        self._seeds: Tensor | None = None

    def give_up_columns(self) -> None:
        if self.mode is Mode.COLUMNS:
            many = self.residuals > max(_MOST_PASSES, 4 * self.columns)
            self.mode = self._unbatched = Mode.DIFFERENCES if many else Mode.RESIDUALS

    def write(self, traced: Traced, chart: Chart, out: Tensor) -> list[Tensor]:
        """Returns the rows of the cost's gradient by each input."""
        if not out.numel():
            return traced.gradient()
        while self.mode is not Mode.DIFFERENCES:
            try:
                by = self._by_columns if self.mode is Mode.COLUMNS else self._by_residuals
                return by(traced, chart, out)
            except RuntimeError as error:
                if self._batch > 1:  # A custom function may read its seed, or memory may be short.
                    self._batch, self.mode, self._seeds = 1, self._unbatched, None
                elif self.mode is Mode.COLUMNS and not is_out_of_memory(error):
                    self.give_up_columns()
                else:
                    raise
        fill_by_differences(traced, chart, out.fill_(torch.nan))
        return traced.gradient()

    def _by_columns(self, traced: Traced, chart: Chart, out: Tensor) -> list[Tensor]:
        def forward(slot: int, change: Tensor) -> list[Tensor]:
            return [traced.forward(change, slot)]

        traced.linear_in_seed()  # No graph can be begun within a batched pass.
        for slot, basis, own in _slots(traced, chart, out):
            for some in self._chunks(len(own)):
                changes = traced.shaped(_changes(basis, own, some), slot)
                (images,) = _passes(functools.partial(forward, slot), changes)
                own[some] = images.reshape(-1, *own.shape[1:])
        return traced.gradient()

    def _by_residuals(self, traced: Traced, chart: Chart, out: Tensor) -> list[Tensor]:
        chunks, weighed = self._chunks(self.residuals), traced.weighed(traced.residuals)
        weighed, whole = weighed.to(out).unsqueeze(-1), len(chunks) == 1
        grads: dict[int, Tensor] = {}
        slots = [*_slots(traced, chart, out)]
        for some in chunks:
            seeds = self._seeds
            if seeds is None:
                seeds = _axes(traced.residuals, self.residuals, some).to(traced.output.dtype)
                seeds = seeds.reshape(-1, *traced.output.shape)
                self._seeds = seeds if whole else None
            stacks = _passes(traced.adjoint, seeds)
            for slot, basis, own in slots:
                a = widened(as_real(stacks[slot])).reshape(len(seeds), traced.count, -1)
                a = a.permute(1, 2, 0)
                grad = torch.bmm(a, weighed if whole else weighed[:, some])
                grads[slot] = grads[slot] + grad if slot in grads else grad
                if basis is not None:
                    a = (basis @ a.unflatten(1, (basis.shape[1], basis.shape[3]))).flatten(1, 2)
                (own if whole else own[..., some]).copy_(a.transpose(0, 1))
        return [grad.squeeze(-1) for grad in grads.values()]

    def second_term(self, traced: Traced, space: Space) -> Tensor:
        """Σ rᵢ∇²rᵢ by the entries of all the inputs, with the shape (rows, entries, entries)."""
        traced.linear_in_seed()
        axes = _axes(traced.residuals, space.width, slice(0, space.width))
        if self._batch >= space.width:
            return space.join(batched(traced.bend, *space.split(axes))).transpose(0, 1)
        return torch.stack([space.join(traced.bend(*space.split(a))) for a in axes], 1)

    def _chunks(self, count: int) -> list[slice]:
        return [slice(i, min(i + self._batch, count)) for i in range(0, count, self._batch)]


def _passes(one: Callable[[Tensor], list[Tensor]], seeds: Tensor) -> list[Tensor]:
    return [a.unsqueeze(0) for a in one(seeds[0])] if len(seeds) == 1 else batched(one, seeds)


def fill_by_differences(traced: Traced, chart: Chart, out: Tensor) -> None:
    """Replace the entries that are not finite.

    Autograd gives NaN wherever it multiplies zero by infinity, as for (t/K)ⁿ at t = 0 and n < 1.
    """
    eps = max(chart.space.eps, torch.finfo(traced.residuals.dtype).eps)
    for slot, basis, own in _slots(traced, chart, out):
        x, known = traced.rows(traced.inputs[slot].detach()).double(), own.isfinite()
        for k in (~known).flatten(1).any(-1).nonzero()[:, 0].tolist():
            change = _changes(basis, own, slice(k, k + 1))[0]
            size = (change * x).abs().sum(-1, True) / change.square().sum(-1, True)
            # An entry may be small by its unit or by chance, so two steps are tried.
            slope, error = _difference(traced, slot, x, change, eps ** (1 / 3) * size)
            if (size < 1).any():
                other, its_error = _difference(traced, slot, x, change, eps ** (1 / 3))
                slope = other.where((its_error < error) | (size == 0), slope)
            own[k] = own[k].where(known[k], slope)


def _difference(
    traced: Traced, slot: int, x: Tensor, change: Tensor, step: Tensor | float
) -> tuple[Tensor, Tensor]:
    """The central difference, and the share of it by which its two halves disagree."""

    def residuals(rows: Tensor) -> Tensor:
        inputs = [a.detach().clone() for a in traced.inputs]
        inputs[slot] = traced.shaped(rows, slot)
        return traced.rows(traced.term(inputs)).double()

    ahead, behind = residuals(x + step * change), residuals(x - step * change)
    first, second = ahead - behind, ahead + behind - 2 * traced.residuals
    error = second.abs().sum(-1, True) / first.abs().sum(-1, True)
    return first / (2 * step), error.nan_to_num(torch.inf, torch.inf)


def _slots(
    traced: Traced, chart: Chart, out: Tensor
) -> Iterator[tuple[int, Tensor | None, Tensor]]:
    """For each input its number, its bases as (rows, variables, dim, entries), and its columns."""
    first = 0
    for slot, (leaf, index) in enumerate(traced.term.slots):
        basis, count = chart.bases[leaf], chart.sizes[leaf]
        if index is not None:
            rows = traced.term.layout.axes(leaf)[0]
            count //= rows
            if basis is not None:
                basis = basis.unflatten(1, (rows, -1))[0].index_select(0, index)
        if basis is not None:
            basis = basis.expand(traced.count, -1, -1, -1)
        yield slot, basis, out if count == len(out) else out[first : first + count]
        first += count


def _changes(basis: Tensor | None, columns: Tensor, some: slice) -> Tensor:
    """For some of an input's coordinates, its change along each, as a stack of rows."""
    if basis is None:
        return _axes(columns[0], len(columns), some)
    rows, variables, dim, entries = basis.shape
    if variables == 1:
        return basis[:, 0, some].transpose(0, 1)
    chosen = torch.arange(some.start, some.stop, device=basis.device)
    changes = basis.new_zeros(rows, len(chosen), variables, entries)
    changes[:, chosen - some.start, chosen // dim] = basis.flatten(1, 2)[:, some]
    return changes.flatten(2).transpose(0, 1)


def _axes(like: Tensor, size: int, some: slice) -> Tensor:
    """Some rows of the identity of that size, each repeated for all the rows of `like`."""
    axes = like.new_zeros(some.stop - some.start, 1, size)
    axes.diagonal(some.start, 0, 2).fill_(1)
    return axes.expand(-1, len(like), -1)
