"""Running averages of weights that stay on their manifolds."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from .._constraint import Constraint
from .._masters import master_of, round_into
from .._shards import assign, local, whole
from .._weights import nearest_stored
from ..manifolds import Curvature, Manifold, Stiefel
from ..manifolds._inputs import HALF, no_autocast, number
from ..manifolds._linalg.products import widen
from ._models import constrained, require_model


def multi_avg_fn(
    model: torch.nn.Module, decay: float | None = None
) -> Callable[[Sequence[Tensor], Sequence[Tensor], Tensor | int], None]:
    """The `multi_avg_fn` for an `AveragedModel` of `model` that keeps its constraints.

    Each update moves the average toward the weight by the share 1 − `decay`; or with no `decay` by
    1/(n + 1), which weighs all updates equally.
    """
    require_model(model)
    if decay is not None and number("decay", decay) > 1:
        raise ValueError(f"decay must be in [0, 1], or None for equal weights, got {decay}")
    return _Average(model, decay)


class _Average:
    """torch calls it once for each device and dtype, with tensors that have no names."""

    def __init__(self, model: torch.nn.Module, decay: float | None) -> None:
        self.model, self.decay = model, decay
        # A learned curvature and its points may come in different calls of one update.
        #: The points that wait for their curvature; and the average's log c, before and after.
        self.waiting: list[tuple[Tensor, Tensor, Constraint]] = []
        self.log_c: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}
        self.seen: set[Any] = set()
        #: The half-precision averages of this update, and their float32 copies.
        self.rounded: list[tuple[Tensor, Tensor]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Average, (self.model, self.decay)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of format 1 have what was left of an update."""
        self.__init__(state["model"], state["decay"])  # type: ignore[misc]

    @torch.no_grad()
    def __call__(
        self, averages: Sequence[Tensor], weights: Sequence[Tensor], count: Tensor | int
    ) -> None:
        share = 1 / (int(count) + 1) if self.decay is None else 1 - self.decay
        if (group := (averages[0].device, averages[0].dtype)) in self.seen:  # A new update.
            self.waiting, self.log_c, self.seen, self.rounded = [], {}, set(), []
        self.seen.add(group)
        masters = [*map(master_of, averages)]
        self.rounded += [
            pair for pair in zip(averages, masters, strict=True) if pair[0].dtype in HALF
        ]
        self._update(masters, weights, share, count)
        if self.rounded:
            round_into(*zip(*self.rounded, strict=True))

    def _update(
        self, averages: list[Tensor], weights: Sequence[Tensor], share: float, count: Tensor | int
    ) -> None:
        found = {weight: constraint for _, weight, constraint in constrained(self.model)}
        learned = {c.log_c for own in found.values() if isinstance(c := own.curvature, Curvature)}
        plain: tuple[list[Tensor], list[Tensor]] = [], []
        sources = self._sources(weights)
        for average, weight, source in zip(averages, weights, sources, strict=True):
            if source in found:
                self.waiting.append((average, weight, found[source]))
                continue
            weight = weight.to(average.dtype)  # An average may have more digits than its model.
            if source in learned:
                before = widen(average).clone()
                self.log_c[source] = before, widen(weight), widen(average.lerp_(weight, share))
            elif not (average.is_floating_point() or average.is_complex()):
                average.copy_(weight)  # A count or a mask has no average.
            elif not isinstance(source, torch.nn.Parameter):  # A buffer may hold a mask of −inf.
                average.copy_(torch.where(average == weight, average, average.lerp(weight, share)))
            else:
                plain[0].append(average)
                plain[1].append(weight)
        if plain[0]:
            get_ema_multi_avg_fn(1 - share)(*plain, count)
        waiting, self.waiting = self.waiting, []
        parameters = set(self.model.parameters())
        for average, weight, constraint in waiting:
            c = constraint.curvature
            if not isinstance(c, Curvature) or c.log_c not in parameters:
                _move(average, weight, constraint, share, bool(self.rounded))
            elif c.log_c in self.log_c:
                _move_with_curvature(average, weight, constraint, share, self.log_c[c.log_c])
            else:
                self.waiting.append((average, weight, constraint))

    def _sources(self, weights: Sequence[Tensor]) -> list[Any]:
        """Which tensor of the model each is: by its memory, or if they are copies by its place."""
        parameters: list[Tensor] = list(self.model.parameters())
        tensors = [*parameters, *self.model.buffers()]
        by_memory = {_memory(a): a for a in reversed(tensors) if a.layout == torch.strided}
        sources = [by_memory.get(_memory(a)) for a in weights]
        like = weights[0]
        if all(source is not None for source in sources):
            return sources
        for pool in (parameters, tensors):
            alike = [a for a in pool if a.dtype == like.dtype]
            for kin in (alike, [a for a in alike if a.device == like.device], pool):
                if [a.shape for a in kin] == [a.shape for a in weights]:
                    return kin
        raise ValueError(
            "multi_avg_fn(model) must get the model that AveragedModel averages, but the "
            f"{len(weights)} tensors in {like.dtype} are not those of that model"
        )


def _memory(a: Tensor) -> tuple[Any, ...]:
    return a.device, local(a).data_ptr(), a.shape, a.dtype


def _move(
    average: Tensor, weight: Tensor, constraint: Constraint, share: float, rounded: bool
) -> None:
    """If `rounded`, the average may comply only to half precision."""
    dtype = average.dtype
    old, new = whole(average).clone(), whole(weight).to(dtype)
    for run, own in constraint.runs():
        a, b = constraint.part(old, run), constraint.part(new, run)
        if own is None:
            a.lerp_(b, share)
            continue
        x, y = own.to_points(a), own.to_points(b)
        if rounded or weight.dtype != dtype:
            x, y = own.manifold.project(x), own.manifold.project(y)
        a.copy_(own.to_weight(_toward(own.manifold, x, y, share), a.shape))
    assign(average, old)


def _move_with_curvature(
    average: Tensor, weight: Tensor, constraint: Constraint, share: float, log_c: Sequence[Tensor]
) -> None:
    """As in the optimizers, the variables are log c and √c·x, which lies where c is 1."""
    old, new = (widen(whole(a)) for a in (average, weight))
    before, current, after = ((a.to(old.device) / 2).exp() for a in log_c)
    unit = dataclasses.replace(constraint.manifold, c=1.0)  # type: ignore[type-var]
    x, y = (nearest_stored(unit, a, a.dtype) for a in (old * before, new * current))
    own = dataclasses.replace(unit, c=after**2)  # type: ignore[type-var]
    assign(average, nearest_stored(own, _toward(unit, x, y, share) / after, weight.dtype))


def _toward(manifold: Manifold, x: Tensor, y: Tensor, share: float) -> Tensor:
    """The point that lies this share of the way from `x` to `y`.

    The projected chord serves where the metric is that of the surrounding space, and on frames,
    whose logarithm is a search. It would depend on the basis of a subspace, and ignore any other
    metric, so there it is the geodesic.
    """
    chordal = isinstance(manifold, Stiefel) or (manifold._ambient_metric and not manifold._quotient)
    with no_autocast(x):
        point = x.lerp(y, share)
        if not chordal and share < 1:
            try:
                point = manifold.geodesic(x, y, share)
            except NotImplementedError:
                if manifold._quotient:  # The entries of two such tensors do not correspond.
                    point = manifold.retract(x, share * manifold._toward(x, y))
        nearest: Tensor = manifold.project(point)
    return nearest
