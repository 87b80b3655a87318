"""Which variables the user means: by an index, the key of a factor, or both."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._start import label
from ...manifolds import Euclidean, Manifold, Positive, Product
from ...manifolds.product import leaves_of
from .._space import recognised


class Selection(NamedTuple):
    #: The factor that was named, and the numbers of its tensors among those of a point.
    manifold: Manifold
    leaves: list[int]
    #: Along the first axis of each, past those of the problems; None for all of it.
    index: Tensor | None  # type: ignore[assignment]


def is_entrywise(leaf: Manifold) -> bool:
    """Whether each entry of a point is a variable of its own."""
    return isinstance(leaf, (Euclidean, Positive)) and not leaf._replaced


def is_bounded(leaf: Manifold) -> bool:
    """Whether each entry is a variable that must stay above zero."""
    return is_entrywise(leaf) and isinstance(leaf, Positive)


class Layout:
    """The tensors of one problem's point."""

    def __init__(self, manifold: Manifold, tensors: list[Tensor], batch_axes: int) -> None:
        self.manifold, self.device = manifold, tensors[0].device
        self.paths, leaves = zip(*leaves_of(manifold), strict=True)
        self.leaves = [*map(recognised, leaves, tensors)]
        self.shapes = [tuple(x.shape[batch_axes:]) for x in tensors]

    def axes(self, number: int) -> tuple[int, ...]:
        """The sizes of those axes of a tensor that count its variables."""
        leaf, shape = self.leaves[number], self.shapes[number]
        return shape if is_entrywise(leaf) else shape[: len(shape) - len(leaf.shape)]

    def select(self, name: str, given: Any, in_terms: bool = False) -> Selection:
        """An index that is `in_terms` is neither negative, as a missing one may be, nor a mask."""
        factor, path = self.manifold, ()
        parts = given if isinstance(given, tuple) and factor._composite else (given,)
        *keys, index = (*parts, None) if not parts or isinstance(parts[-1], str) else parts
        for key in keys:
            known = factor._keys if isinstance(factor, Product) else ()
            if not isinstance(key, (str, int)) or key not in known:
                has = f"the factors {list(known)}" if known else "no factors"
                raise ValueError(f"{name} names the factor {key!r}, but {factor!r} has {has}")
            factor, path = factor.factors[key], (*path, key)  # type: ignore[attr-defined,assignment]
        leaves = [i for i, own in enumerate(self.paths) if own[: len(path)] == path]
        if index is not None:
            index = self._index(name, index, leaves, in_terms)
        return Selection(factor, leaves, index)

    def along_first_axis(self, name: str, selection: Selection) -> Selection:
        """The same variables, by an index."""
        return selection._replace(index=self._index(name, slice(None), selection.leaves, False))

    def _index(self, name: str, given: Any, leaves: list[int], in_terms: bool) -> Tensor:
        counts = set()
        for number in leaves:
            where = label("x0", self.paths[number])
            if not self.axes(number):
                raise ValueError(
                    f"{name} indexes {where}, which is one point of {self.leaves[number]!r}; "
                    "stack the points along a first axis, or take all of it by the index None"
                )
            counts.add(self.axes(number)[0])
        if len(counts) > 1:
            raise ValueError(
                f"{name} indexes factors that hold {sorted(counts)} points; name one of them, "
                "as in (key, index)"
            )
        count = counts.pop()
        given = range(count)[given] if isinstance(given, slice) else given
        index = given if isinstance(given, Tensor) else _from_array(name, given)
        index = index.to(self.device)
        if index.dtype == torch.bool and not in_terms and index.ndim:
            for number in leaves:
                if index.shape != self.axes(number)[: index.ndim]:
                    raise ValueError(
                        f"{name} is a mask of shape {tuple(index.shape)}, but the variables of "
                        f"{label('x0', self.paths[number])} have the shape {self.axes(number)}"
                    )
            return index
        whole = not (index.is_floating_point() or index.is_complex() or index.dtype == torch.bool)
        if index.ndim > 1 or (index.numel() and not whole):
            raise TypeError(
                f"{name} must be an integer or a vector of integers, got {index.dtype} of shape "
                f"{tuple(index.shape)}"
            )
        index, least = index.long(), 0 if in_terms else -count
        if (outside := (index < least) | (index >= count)).any():
            raise IndexError(
                f"{name} holds the index {index[outside][0]}, but {where} has {count} variables, "
                f"numbered from 0 to {count - 1}"
            )
        return index % max(count, 1)

    def variables(self, selection: Selection, number: int) -> Tensor:
        """The positions of the selected variables among those of one tensor, in their order."""
        axes = self.axes(number)
        positions = torch.arange(math.prod(axes), device=self.device).view(axes)
        return (positions if selection.index is None else positions[selection.index]).flatten()

    def held(self, fixed: Any) -> list[Tensor]:
        """For each tensor, which of its variables `fixed` names."""
        masks = [
            torch.zeros(math.prod(self.axes(i)), dtype=torch.bool, device=self.device)
            for i in range(len(self.leaves))
        ]
        if isinstance(fixed, Mapping):
            fixed = [(key, index) for key, index in fixed.items()]
        several = isinstance(fixed, list) and any(isinstance(a, (tuple, str)) for a in fixed)
        for given in [] if fixed is None else fixed if several else [fixed]:
            selection = self.select("fixed", given)
            for number in selection.leaves:
                masks[number][self.variables(selection, number)] = True
        return masks


def spread(masks: list[Tensor], sizes: list[int]) -> Tensor:
    """One row, with so many places for each variable of each tensor."""
    return torch.cat([a.repeat_interleave(n) for a, n in zip(masks, sizes, strict=True)])[None]


def _from_array(name: str, given: Any) -> Tensor:
    array = np.array(given)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an integer or a vector of integers, got {given!r:.80}")
    return torch.from_numpy(array.astype(np.int64) if array.dtype.kind in "iu" else array)
