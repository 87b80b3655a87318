"""The user's constraints, checked, as one row of values for each problem."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..._gradient import filled
from ...manifolds._inputs import as_tensor
from ...manifolds._torch import gradients, gradients_of
from ...manifolds.base import Point
from ...manifolds.product import unflatten
from .._space import Space
from ..result import Multipliers

Given: TypeAlias = Callable[[Point], Any] | Sequence[Callable[[Point], Any]] | None

# An inequality that holds by more than this, as with a bound of inf, is a constant with a square.
FAR_INSIDE = -1e100
#: The roundings that an evaluation may add up to.
ROUNDINGS = 4


def require_functions(name: str, given: Any) -> None:
    listed = given if isinstance(given, (list, tuple)) else [given]
    if given is not None and not all(map(callable, listed)):
        raise TypeError(f"{name} must be a function of x, or a list of them, got {given!r:.200}")


def _leaves(value: Any) -> list[Any]:
    return [a for v in value for a in _leaves(v)] if isinstance(value, (list, tuple)) else [value]


def _like(layout: Any, leaves: Iterator[Tensor]) -> Any:
    return [_like(a, leaves) for a in layout] if isinstance(layout, (list, tuple)) else next(leaves)


class _Group:
    """The equalities or the inequalities. Their values are one tensor, or lists of them."""

    def __init__(self, name: str, given: Given, space: Space) -> None:
        self.name, self.given, self.space = f"{name}(x)", given, space
        self.layout = self._call(lambda: space.point(space.start))
        #: The values at the start.
        self.first = values = [self._read(a) for a in _leaves(self.layout)]
        self.shapes = [tuple(a.shape) for a in values]
        self.sizes = [math.prod(shape[len(space.batch) :]) for shape in self.shapes]
        self.single = any(a.itemsize < 8 for a in values)
        for shape in self.shapes:
            if shape[: len(space.batch)] != space.batch:
                raise ValueError(
                    f"{self.name} must begin with the shape {space.batch} of the cost, which "
                    f"counts independent problems, got {shape}"
                )

    def _call(self, point: Callable[[], Point]) -> Any:
        given = self.given
        return given(point()) if callable(given) else [f(point()) for f in given or ()]

    def _read(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return as_tensor(self.name, value).to(self.space.device)
        if not value.is_floating_point():
            advice = "give its real and imaginary parts"
            if not value.is_complex():
                advice = "write a <= b as a - b, and a == b likewise"
            raise TypeError(f"{self.name} must be real numbers, got {value.dtype}; {advice}")
        return value

    def __call__(self, point: Callable[[], Point]) -> list[Tensor]:
        """The values, shaped as the user has them."""
        values = [self._read(a) for a in _leaves(self._call(point))]
        if (shapes := [a.shape for a in values]) != self.shapes:
            got = [tuple(shape) for shape in shapes]
            raise ValueError(f"{self.name} must keep its shapes {self.shapes}, got {got}")
        return values

    def shaped(self, rows: Tensor) -> Any:
        """Numbers for the constraints, laid out as their values are."""
        pairs = zip(rows.split(self.sizes, -1) if self.sizes else (), self.shapes, strict=True)
        parts = [a.to(self.space.dtype, copy=True).reshape(shape) for a, shape in pairs]
        return None if self.given is None else _like(self.layout, iter(parts))


class Constraints:
    """Rows of values c, of which the `equal` ones must be zero and the others at most that."""

    def __init__(self, equality: Given, inequality: Given, space: Space) -> None:
        self.space = space
        self.groups = _Group("equality", equality, space), _Group("inequality", inequality, space)
        self.counts = [sum(group.sizes) for group in self.groups]
        self.count, self.sizes = sum(self.counts), [n for g in self.groups for n in g.sizes]
        numbers = torch.arange(self.count, device=space.device, dtype=space.wide)[None]
        #: Which are equalities, and weights under which no two cancel.
        self.equal, self.generic = numbers < self.counts[0], 1 + numbers.sin() / 2
        #: Whether some come in float32, which then limits the precision of any point.
        self.single = any(group.single for group in self.groups)

    def parts(self, point: Callable[[], Point]) -> list[Tensor]:
        """Each function gets a `point` of its own, since it may write into that or return it."""
        return [a for group in self.groups if group.given is not None for a in group(point)]

    def of(self, point: Callable[[], Point]) -> Tensor:
        return self.joined(self.parts(point))

    def joined(self, parts: list[Tensor]) -> Tensor:
        """The values, as rows."""
        space = self.space
        rows = [as_rows(a, space, n) for a, n in zip(parts, self.sizes, strict=True)]
        rows = rows or [space.column(0)[:, :0]]
        return (rows[0] if len(rows) == 1 else torch.cat(rows, -1)).clamp_min(FAR_INSIDE)

    def __call__(self, x: Tensor) -> Tensor:
        """A function may raise on NaN, so the start stands in for a point that is lost."""
        kept = x.isfinite().all(-1, keepdim=True)
        inside = x.where(kept, self.space.start)
        return self.of(lambda: self.space.point(inside)).where(kept, torch.nan)

    def at(self, start: Tensor) -> Tensor:
        """The values at a start, which are known if it is the first."""
        if not start.equal(self.space.start):
            return self(start)
        return self.joined([a for group in self.groups for a in group.first])

    def traced(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Fresh leaves for `x`, and the values with their graph."""
        space = self.space
        with torch.enable_grad():
            leaves = [part.requires_grad_() for part in space.split(x.clone())]
            return leaves, self.of(lambda: unflatten(space.manifold, [a.clone() for a in leaves]))

    def pull(self, leaves: list[Tensor], values: Tensor, weights: Tensor, graph: bool) -> Tensor:
        """The Euclidean gradient of Σ weights · values, as rows."""
        with torch.set_grad_enabled(graph):
            return self.space.join(backward([values], [weights], leaves, graph))

    def require_autograd(self) -> None:
        """Raise unless each function has a gradient, which is that of its own problem alone."""
        space, advice = self.space, 'write it in torch, or give grad="finite-differences"'
        leaves = [part.requires_grad_() for part in space.split(space.start.clone())]
        for group in self.groups:
            try:
                with torch.enable_grad():
                    values = group(lambda: unflatten(space.manifold, [a.clone() for a in leaves]))
                    parts = [as_rows(a, space, n) for a, n in zip(values, group.sizes, strict=True)]
            except RuntimeError as error:
                if "numpy()" not in str(error):
                    raise
                raise ValueError(f"{group.name} converts x to NumPy; {advice}") from error
            for part in (a for a in parts if a.numel()):
                seed = self.generic[:, : part.shape[-1]].expand_as(part)
                grads = gradients(part, seed, leaves, False) if part.requires_grad else ()
                if all(a is None for a in grads):
                    raise ValueError(
                        f"{group.name} does not depend on x through torch operations; {advice}"
                    )
                if space.count == 1:
                    continue
                shares = (2 ** (torch.arange(space.count) % 7)).to(part).unsqueeze(-1)
                plain = space.join(filled(grads, leaves))
                gap = (self.pull(leaves, part, shares * seed, False) / shares - plain).norm(dim=-1)
                if (gap > space.eps**0.5 * plain.norm(dim=-1)).any():
                    raise ValueError(
                        f"each problem's part of {group.name} must depend on its own point alone; "
                        "sum the cost if a constraint joins the problems into one"
                    )

    def excess(self, values: Tensor) -> Tensor:
        """The values that break their constraints, and zero for the others."""
        return values.where(self.equal, values.clamp_min(0))

    def multipliers(self, rows: Tensor) -> Multipliers:
        pairs = zip(self.groups, rows.split(self.counts, -1), strict=True)
        return Multipliers(*(group.shaped(own) for group, own in pairs))


def as_rows(a: Tensor, space: Space, width: int, *stack: int) -> Tensor:
    return converted(a, space.device, space.wide).reshape(*stack, space.count, width)


def converted(a: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`a.to`, which is slow to find that it has nothing to do."""
    return a if a.dtype is dtype and a.device == device else a.to(device, dtype)


def backward(
    values: Sequence[Tensor], seeds: Sequence[Tensor], leaves: list[Tensor], graph: bool = False
) -> list[Tensor]:
    """The gradients of Σ seeds · values, which are zero where that does not depend on a leaf."""
    outputs = [value for value in values if value.requires_grad]
    if len(outputs) < len(values):
        seeds = [seed for seed, value in zip(seeds, values, strict=True) if value.requires_grad]
    grads = gradients_of(outputs, seeds, leaves, graph) if outputs else [None] * len(leaves)
    return filled(grads, leaves)


def largest(rows: Tensor) -> Tensor:
    """The greatest magnitude in each row, or zero if it is empty."""
    return torch.nn.functional.pad(rows.abs(), (0, 1)).amax(-1, keepdim=True)
