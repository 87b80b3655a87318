"""Where the Jacobian blocks of a sparse problem go in JᵀJ. It is worked out once."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...manifolds._linalg.sparse_solves import Array
from ._chart import Part, offsets
from ._selection import Layout
from ._terms import SparseTerm

# Eliminating landmarks pays if it takes at most so many products for each entry of JᵀJ.
_MOST_FILL = 100


class Nodes(NamedTuple):
    """A tensor of the point, cut into the pieces that the terms ask for."""

    count: int  # type: ignore[assignment]
    #: The coordinates in each, the number of the first node, and that of its first coordinate.
    size: int
    first: int
    offset: int


class Pattern:
    def __init__(self, terms: list[SparseTerm], layout: Layout, parts: list[Part]) -> None:
        self.terms, self.nodes, self.device = terms, [], layout.device
        first = 0
        for leaf, (part, offset) in enumerate(zip(parts, offsets(parts), strict=True)):
            ways = {s.index is None for term in terms for s in term.slots if s.leaf == leaf}
            if len(ways) > 1:
                raise ValueError(
                    "a tensor of the point must be given to all Residuals by its rows or to all as "
                    f"a whole, but that on {layout.leaves[leaf]!r} is given both ways"
                )
            count = 1 if ways == {True} else layout.axes(leaf)[0] if ways else part.variables
            size = part.variables * part.dim // max(count, 1)
            self.nodes.append(Nodes(count, size, first, offset))
            first += count
        self.size = sum(nodes.count * nodes.size for nodes in self.nodes)
        #: For each term and input, the node of each row, counted within its tensor.
        self.indices = [
            [
                torch.zeros(term.count, dtype=torch.long, device=self.device) if i is None else i
                for _, i in term.slots
            ]
            for term in terms
        ]
        #: For each term, the number of columns in each row's Jacobian.
        self.widths = [sum(self.nodes[s.leaf].size for s in term.slots) for term in terms]

    @functools.cached_property
    def columns(self) -> list[Tensor]:
        """For each term, the coordinate of each of those columns."""
        return [
            torch.cat([self._coordinates(s.leaf, i) for s, i in zip(a.slots, own, strict=True)], 1)
            for a, own in zip(self.terms, self.indices, strict=True)
        ]

    def _coordinates(self, leaf: int, index: Tensor) -> Tensor:
        _, size, _, offset = self.nodes[leaf]
        return offset + size * index.unsqueeze(-1) + torch.arange(size, device=index.device)

    def _pairs(self) -> Any:
        """For each term and each pair of its inputs, their tensors and their nodes."""
        for term, own in zip(self.terms, self.indices, strict=True):
            slots = [(s.leaf, i.cpu()) for s, i in zip(term.slots, own, strict=True)]
            yield list(itertools.product(slots, slots))

    @functools.cached_property
    def structure(self) -> "Structure":
        """On the host. Blocks are sorted, not entries, of which there are many times more."""
        sizes = torch.cat([torch.full((n.count,), n.size, device="cpu") for n in self.nodes])
        total, every = len(sizes), torch.arange(len(sizes), device="cpu")
        keys = [every * total + every]
        for pairs in self._pairs():
            for (a, i), (b, j) in pairs:
                keys.append((self.nodes[a].first + i) * total + self.nodes[b].first + j)
        blocks, which = torch.cat(keys).unique(return_inverse=True)
        row, column = blocks // total, blocks % total
        # The rows of one node have equal lengths, and hold its blocks side by side.
        widths = sizes[column]
        lengths = torch.zeros_like(sizes).index_add_(0, row, widths)
        within = _starts(widths) - _starts(lengths)[row]
        corners = _starts(lengths * sizes)[row] + within
        own = iter(which.split([len(key) for key in keys]))
        diagonal = corners[next(own)].repeat_interleave(sizes)
        row_lengths = lengths.repeat_interleave(sizes)
        rank = torch.arange(self.size, device="cpu") - _starts(sizes).repeat_interleave(sizes)
        pointers = torch.cat([_starts(row_lengths), row_lengths.sum(0, keepdim=True)])
        # One row for each node, which its other rows repeat.
        once = _ranges(_starts(sizes)[column], widths)
        indices = once[_ranges(_starts(lengths).repeat_interleave(sizes), row_lengths)]
        places = []
        for term, columns in zip(self.terms, self.columns, strict=True):
            own_sizes = torch.tensor([self.nodes[s.leaf].size for s in term.slots], device="cpu")
            slot = torch.arange(len(own_sizes), device="cpu").repeat_interleave(own_sizes)
            found = [corners[next(own)] for _ in range(len(own_sizes) ** 2)]
            grid = torch.stack(found, -1).unflatten(-1, (len(own_sizes), -1))
            columns = columns.cpu()
            down = (rank[columns] * row_lengths[columns]).unsqueeze(-1)
            places.append(grid[:, slot][:, :, slot].add_(down).add_(rank[columns].unsqueeze(-2)))
        diagonal += rank * (row_lengths + 1)
        return Structure(pointers.int().numpy(), indices.int().numpy(), diagonal.numpy(), places)

    def landmarks(self) -> Nodes | None:
        """The nodes to eliminate first, if that pays: most of the coordinates, and never adjacent.

        Eliminating one couples all its neighbours, so each may have only a few.
        """
        leaf, nodes = max(enumerate(self.nodes), key=lambda pair: pair[1].count * pair[1].size)
        pairs = [pair for own in self._pairs() for pair in own]
        if 2 * nodes.count * nodes.size <= self.size or nodes.count * nodes.size == self.size:
            return None
        if any(a == b == leaf and not i.equal(j) for (a, i), (b, j) in pairs):
            return None
        starts = self.structure.pointers[nodes.offset :: nodes.size][: nodes.count + 1]
        fill = np.square(np.diff(starts) / nodes.size, dtype=np.float64).sum()
        return nodes if fill <= _MOST_FILL * len(self.structure.indices) else None


class Structure(NamedTuple):
    """A symmetric matrix in compressed rows, which are also its compressed columns."""

    pointers: Array
    indices: Array
    #: The places, among its values, of the diagonal; and of each term's products of two columns.
    diagonal: Array
    places: list[Tensor]


def _starts(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths


def _ranges(firsts: Tensor, lengths: Tensor) -> Tensor:
    """The runs of consecutive integers with these first members and lengths, end to end."""
    shifts = (firsts - _starts(lengths)).repeat_interleave(lengths)
    return shifts.add_(torch.arange(len(shifts), device="cpu"))
