"""A function of one tiny point, rewritten to act on a batch entry by entry.

The compiler gives each product of tiny matrices a loop of its own over the batch. Once every entry
is a vector along the batch, all operations are elementwise, and they fuse into a single loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten

# These only move entries about, as views do.
_MOVES = (aten.clone, aten.cat, aten.diagonal_scatter, aten.copy, aten._unsafe_view)


# The compiler would split so long a loop, and would not vectorise loads with a stride.
OPTIONS = {"max_fusion_size": 4096, "cpp.enable_tiling_heuristics": False}


def entrywise(
    function: Callable[..., list[Tensor]], examples: list[Tensor]
) -> Callable[..., list[Tensor]]:
    """`function` of tensors like `examples`, extended to a batch axis in front of any of them."""
    parts: Any = get_decompositions([aten.linalg_vector_norm, aten.addmm, aten.sum.default])
    graph = make_fx(torch.func.functionalize(function), parts, "fake")(*examples)
    graph.graph.eliminate_dead_code()

    def batched(*tensors: Tensor) -> list[Tensor]:
        entries = [_apart(a, like.shape) for a, like in zip(tensors, examples, strict=True)]
        return [_together(result) for result in _Entries(graph).run(*entries)]

    return batched


def _boxed(items: Sequence[Any], shape: Sequence[int]) -> ndarray[Any, Any]:
    box = np.empty(len(items), object)
    for i, item in enumerate(items):
        box[i] = item
    return box.reshape(shape)


def _apart(a: Tensor, shape: torch.Size) -> ndarray[Any, Any]:
    return _boxed(a.reshape(*a.shape[: a.ndim - len(shape)], -1).unbind(-1), shape)


def _together(entries: ndarray[Any, Any]) -> Tensor:
    stacked = torch.stack(torch.broadcast_tensors(*entries.flat), -1)
    return stacked.reshape(*stacked.shape[:-1], *entries.shape)


class _Entries(torch.fx.Interpreter):
    """Runs a graph on arrays whose elements are tensors. A constant stays an ordinary tensor."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__(graph)
        self.known: dict[Any, tuple[Tensor, Any]] = {}

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not any(isinstance(a, ndarray) for a in tree_leaves(args)):
            with _disable_current_modes():
                return target(*args, **kwargs)
        if target is aten.mm.default:
            return self._sum(self._each(aten.mul.Tensor, args[0][:, :, None], args[1]), [1], False)
        if target is aten.sum.dim_IntList:
            return self._sum(args[0], args[1], len(args) > 2 and args[2])
        if target.is_view or target.overloadpacket in _MOVES:
            return _moved(target, args)
        if torch.Tag.pointwise in target.tags or target is aten._to_copy.default:
            return self._each(target, *args, **kwargs)
        raise NotImplementedError(f"{target} has no entrywise form")

    def _each(self, operation: Any, *args: Any, **options: Any) -> ndarray[Any, Any]:
        arrays = [self._constant(a) if isinstance(a, Tensor) else a for a in args]
        spread = np.broadcast(*(a if isinstance(a, ndarray) else _boxed([a], ()) for a in arrays))
        return _boxed([self._once(operation, row, options) for row in spread], spread.shape)

    def _constant(self, a: Tensor) -> ndarray[Any, Any]:
        with _disable_current_modes():
            values = a.flatten().tolist()
        make, options = aten.scalar_tensor.default, {"dtype": a.dtype}
        return _boxed([self._once(make, [value], options) for value in values], a.shape)

    def _once(self, operation: Any, row: Any, options: dict[str, Any]) -> Tensor:
        """One entry. A symmetric product asks for most of its entries twice."""
        names = [id(a) if isinstance(a, Tensor) else repr(a) for a in row]
        commutes = operation in (aten.mul.Tensor, aten.add.Tensor) and not options
        key = (operation, frozenset(names) if commutes else tuple(names), repr(options))
        if key not in self.known:
            entry = operation(*row, **options)
            if not entry.ndim and operation is not aten.scalar_tensor.default:
                entry = entry.as_strided((), ())  # Stored, and not computed anew for each point.
            self.known[key] = entry, row
        return self.known[key][0]

    def _sum(self, a: ndarray[Any, Any], axes: Any, keepdim: bool) -> ndarray[Any, Any]:
        add = np.frompyfunc(lambda *pair: self._once(aten.add.Tensor, pair, {}), 2, 1)
        axes = tuple(axes or range(a.ndim))
        total = functools.reduce(lambda b, axis: add.reduce(b, axis, keepdims=True), axes, a)
        return total if keepdim else total.squeeze(axes)


def _moved(operation: Any, args: Any) -> ndarray[Any, Any]:
    """Applies the operation to the entries' positions, to see where each goes."""
    pool: list[Tensor] = []

    def positions(a: Any) -> Any:
        if not isinstance(a, ndarray):
            return a
        pool.extend(a.flat)
        return torch.arange(len(pool) - a.size, len(pool)).view(a.shape)

    with _disable_current_modes():
        moved = operation(*tree_map(positions, args))
        return _boxed([pool[i] for i in moved.flatten().tolist()], moved.shape)
