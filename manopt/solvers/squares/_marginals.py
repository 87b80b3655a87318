"""Many diagonal blocks of a sparse (JᵀJ)⁻¹ at once, by selected inversion.

A multifrontal QR factorisation of J gives R without squaring the condition number. Takahashi's
recurrence then gives (RᵀR)⁻¹ wherever R has an entry, from the last front to the first. Both take
time in proportion to the length of a banded graph.
"""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, on_host
from ._sparse import Sparse


class _Front(NamedTuple):
    """Consecutive coordinates that are eliminated together."""

    #: Those, which are the first `size`, and then the later ones that they are coupled with.
    coordinates: Array
    size: int
    #: The front that eliminates the first of the later ones, or -1.
    parent: int


def marginals(model: Sparse, wanted: Tensor, softest: float) -> Tensor | None:
    """The block of each row of coordinates. That of a coordinate in no residual is infinite.

    The answer is None if JᵀJ, scaled to a unit diagonal, may have an eigenvalue below `softest`.
    """
    chosen, norms = on_host(wanted), model.norms[0]
    if not np.isfinite(norms).all():
        return None
    places, fronts = _analyse(model, chosen)
    rows = _factorise(_unit_columns(model, places), fronts)
    try:
        with np.errstate(all="ignore"):
            blocks, trace = _invert(fronts, rows, places[chosen])
            blocks /= norms[chosen][:, :, None] * norms[chosen][:, None]
    except np.linalg.LinAlgError:
        return None
    return torch.from_numpy(blocks).to(wanted.device) if 0 < trace < 1 / softest else None


def _analyse(model: Sparse, chosen: Array) -> tuple[Array, list[_Front]]:
    """The place of each coordinate in an order of minimum degree, and the fronts in that order."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    pattern = model.algebra.pattern
    sizes = np.concatenate([np.full(a.count, a.size) for a in pattern.nodes if a.size])
    count, node_of = len(sizes), np.arange(len(sizes)).repeat(sizes)
    # Each row of a term joins its nodes, and so does each block that is asked for.
    cliques = [node_of[a] for a in (*map(on_host, pattern.columns), chosen)]
    incidence = sparse.vstack([_matrix(np.ones(a.shape), a, count) for a in cliques], format="csr")
    graph = incidence.T @ incidence + sparse.eye_array(count)
    options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    rank = splu(graph.tocsc(), "MMD_AT_PLUS_A", **options).perm_c
    order = rank.argsort()
    later = sparse.triu(graph.tocsr()[order][:, order], 1, format="csr")

    # Eliminating a node couples all its later neighbours, and so hands them to the first of them.
    coupled = [set(a.tolist()) for a in np.split(later.indices, later.indptr[1:-1])]
    for own in filter(None, coupled):
        first = min(own)
        coupled[first] |= own - {first}
    firsts = [
        j
        for j in range(count)
        if not (j and j in coupled[j - 1] and len(coupled[j - 1]) == len(coupled[j]) + 1)
    ]
    front_of = np.searchsorted(firsts, np.arange(count), "right") - 1
    starts = np.concatenate([[0], sizes[order].cumsum()])
    spans = [np.arange(starts[j], starts[j + 1]) for j in range(count)]
    fronts = []
    for first, stop in zip(firsts, [*firsts[1:], count], strict=True):
        rest = sorted(coupled[stop - 1])
        coordinates = np.concatenate([spans[j] for j in (*range(first, stop), *rest)])
        parent = front_of[rest[0]] if rest else -1
        fronts.append(_Front(coordinates, starts[stop] - starts[first], parent))
    return np.concatenate([spans[j] for j in rank]), fronts


def _matrix(values: Array, columns: Array, width: int) -> Any:
    """The sparse matrix with these values in each row; those of a repeated column are added."""
    from scipy import sparse

    rows = np.arange(len(values)).repeat(values.shape[1])
    return sparse.csr_array((values.ravel(), (rows, columns.ravel())), (len(values), width))


def _unit_columns(model: Sparse, places: Array) -> Any:
    """J with columns of length 1, in their new order. A column of zeros gets a row of its own."""
    from scipy import sparse

    norms, size = model.norms[0], len(places)
    unused = places[norms == 0, None]
    pieces = [_matrix(np.ones(unused.shape), unused, size)]
    for block, columns in zip(model.blocks, map(on_host, model.columns), strict=True):
        if block.numel():
            values = on_host(block.mT) / np.where(norms > 0, norms, 1)[columns][:, None]
            own = places[columns].repeat(block.shape[-1], 0)
            pieces.append(_matrix(values.reshape(own.shape), own, size))
    return sparse.vstack(pieces, format="csr")


def _factorise(jacobian: Any, fronts: list[_Front]) -> list[Array]:
    """Each front's rows of R. What is left of its triangle joins the rows of its parent."""
    jacobian.sort_indices()
    leading = jacobian.indices[jacobian.indptr[:-1]]
    jacobian = jacobian[leading.argsort()]
    bounds = np.searchsorted(np.sort(leading), [*(a.coordinates[0] for a in fronts), np.inf])
    row_of = np.arange(len(leading)).repeat(np.diff(jacobian.indptr))
    handed: dict[int, list[tuple[Array, Array]]] = defaultdict(list)
    rows = []
    for k, (coordinates, size, parent) in enumerate(fronts):
        top, children = bounds[k + 1] - bounds[k], handed.pop(k, [])
        matrix = np.zeros((max(top + sum(len(a) for a, _ in children), size), len(coordinates)))
        own = slice(*jacobian.indptr[bounds[k : k + 2]])
        columns = coordinates.searchsorted(jacobian.indices[own])
        matrix[row_of[own] - bounds[k], columns] = jacobian.data[own]
        for values, theirs in children:
            matrix[top : top + len(values), coordinates.searchsorted(theirs)] = values
            top += len(values)
        upper = np.asarray(np.linalg.qr(matrix, "r"))
        rows.append(upper[:size].copy())
        handed[parent].append((upper[size:, size:], coordinates[size:]))
    return rows


def _invert(fronts: list[_Front], rows: list[Array], chosen: Array) -> tuple[Array, float]:
    """The chosen blocks of Z = (RᵀR)⁻¹, and its trace.

    For a front with the rows [A B] and W = A⁻¹B, Z₁₂ = −WZ₂₂ and Z₁₁ = A⁻¹A⁻ᵀ − Z₁₂Wᵀ, where Z₂₂
    is a part of the parent's Z.
    """
    blocks, trace = np.empty((*chosen.shape, chosen.shape[1])), 0.0
    asked, firsts = defaultdict(list), [a.coordinates[0] for a in fronts]
    for i, k in enumerate(np.searchsorted(firsts, chosen.min(1), "right") - 1):
        asked[k].append(i)
    children = Counter(front.parent for front in fronts)
    kept: dict[int, Array] = {}
    for k, (coordinates, size, parent) in reversed([*enumerate(fronts)]):
        z, inverse = np.empty((len(coordinates),) * 2), np.linalg.inv(rows[k][:, :size])
        if parent >= 0:
            within = fronts[parent].coordinates.searchsorted(coordinates[size:])
            z[size:, size:] = kept[parent][within[:, None], within]
            children[parent] -= 1
            if not children[parent]:
                del kept[parent]
        w = inverse @ rows[k][:, size:]
        z[:size, size:] = -w @ z[size:, size:]
        z[size:, :size] = z[:size, size:].T
        z[:size, :size] = inverse @ inverse.T - z[:size, size:] @ w.T
        trace += z.diagonal()[:size].sum()
        within = coordinates.searchsorted(chosen[asked[k]])
        blocks[asked[k]] = z[within[:, :, None], within[:, None]]
        if children[k]:
            kept[k] = z
    return blocks, trace
