"""From the user's arguments to a `Fit`, and the choice of its linear algebra."""

from typing import Any

import torch
from torch import Tensor

from ..._start import label
from ...losses import Loss
from ...manifolds import Manifold
from ...manifolds._host import on_host
from ...manifolds._inputs import real_dtype
from .._space import Space
from ._chart import MOST_ENTRIES, parts_of
from ._fit import Fit
from ._jacobian import Jacobian
from ._objective import Squares
from ._pattern import Pattern
from ._selection import Layout, spread
from ._space import HeldSpace
from ._sparse import Algebra
from ._terms import SparseTerm, Term
from .residuals import Residuals

# By default no Jacobian is formed past so many columns a row, or so many numbers in all.
_MOST_COLUMNS, _MOST_NUMBERS = 1000, 200_000_000
# Rows of no more columns than this, as an edge between two poses has, always have one.
_FEW_COLUMNS = 12


def prepare(
    residual: Any,
    manifold: Manifold,
    tensors: list[Tensor],
    loss: Loss | None,
    fixed: Any,
    linear_solver: str | None,
) -> Fit:
    layout = Layout(manifold, tensors, 0)
    terms = _read_terms(residual, loss, layout)
    values = [term(term.gather([x.clone() for x in tensors])) for term in terms]
    sparse = [term for term in terms if isinstance(term, SparseTerm)]
    batch = () if sparse else tuple(values[0].shape[:-1])
    layout = _layout(manifold, tensors, batch) if batch else layout
    parts, named = parts_of(layout, tensors), layout.held(fixed)
    held = [a | ~b for a, b in zip(named, _touched(terms, layout), strict=True)]
    single = any(real_dtype(value) == torch.float32 for value in values)
    free, dims = ~spread(held, [p.entries for p in parts]), [p.dim for p in parts]
    space = (
        Space(manifold, tensors, batch, single)
        if free.all()
        else HeldSpace(manifold, tensors, batch, single, free, int((~spread(held, dims)).sum()))
    )
    objective = Squares(terms, space)
    fit = Fit(objective, layout, parts, named, held)
    pattern = Pattern(sparse, layout, parts) if sparse else None
    widths = pattern.widths if pattern else [fit.free.shape[-1]]
    fit.jacobians = [
        Jacobian(n, a.shape[-1] * (1 + a.is_complex()), bool(sparse), objective.graph_size)
        for n, a in zip(widths, values, strict=True)
    ]
    if linear_solver != "direct":
        pairs = zip(widths, values, strict=True)
        wide = [(n, a) for n, a in pairs if n > _FEW_COLUMNS]
        numbers = sum(n * a.shape[:-1].numel() * max(n, a.shape[-1]) for n, a in wide)
        large = max(widths) > _MOST_COLUMNS or numbers > _MOST_NUMBERS
        unasked = linear_solver == "iterative" and not sparse
        fit.matrix_free = large or unasked or any(p.entries > MOST_ENTRIES for p in parts)
    if pattern and not fit.matrix_free:
        direct = on_host(space.start) if linear_solver is None else linear_solver == "direct"
        fit.algebra = Algebra(pattern, fit.flat, direct, space.eps)
    return fit


def _read_terms(given: Any, loss: Loss | None, layout: Layout) -> list[Term]:
    if isinstance(given, Residuals):
        return [SparseTerm(given, loss, layout, "Residuals")]
    if callable(given):
        return [Term(given, loss, layout)]
    listed = given if isinstance(given, (list, tuple)) else []
    if not listed or not all(isinstance(a, Residuals) for a in listed):
        raise TypeError(
            f"residual must be a function, Residuals or a list of Residuals, got {given!r:.200}"
        )
    return [SparseTerm(a, loss, layout, f"residual[{i}]") for i, a in enumerate(listed)]


def _layout(manifold: Manifold, tensors: list[Tensor], batch: tuple[int, ...]) -> Layout:
    layout = Layout(manifold, tensors, len(batch))
    for path, leaf, x in zip(layout.paths, layout.leaves, tensors, strict=True):
        leading = tuple(x.shape[: x.ndim - len(leaf.shape)])
        if leading[: len(batch)] != batch:
            raise ValueError(
                f"residual(x) has the leading axes {batch}, which count independent problems, so "
                f"those of {label('x0', path)} must begin with them; they are {leading}. Flatten "
                "the residuals of one problem, or give each problem a start."
            )
    return layout


def _touched(terms: list[Term], layout: Layout) -> list[Tensor]:
    """For each tensor, which of its variables some term gets."""
    masks = layout.held(None)
    for leaf, index in (slot for term in terms for slot in term.slots):
        masks[leaf].view(layout.axes(leaf))[... if index is None else index] = True
    return masks
