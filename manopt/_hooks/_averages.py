"""Keeping torch's `AveragedModel` and Lightning's stochastic weight average on their manifolds.

Neither offers a hook, so their `update_parameters` are wrapped. The update is theirs, in float32 at
least, and is followed by a projection.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from .._constraint import Constraint
from .._masters import master_of, round_into
from .._records import find, record_of_group
from .._shards import assign, whole
from .._weights import nearest_stored, projection
from ..manifolds import Curvature
from ..manifolds._inputs import HALF
from ..manifolds._linalg.products import widen
from ..nn._averaging import _Average

_LIGHTNING = [
    f"{package}.callbacks.stochastic_weight_avg"
    for package in ("lightning.pytorch", "pytorch_lightning")
]
Function = Callable[..., Any]


def wrap_averages() -> None:
    _wrap_torchs()
    for name in _LIGHTNING:
        if callback := getattr(sys.modules.get(name), "StochasticWeightAveraging", None):
            _wrap_lightnings(callback)


@functools.cache
def _wrap_torchs() -> None:
    theirs = AveragedModel.update_parameters

    @functools.wraps(theirs)
    def update_parameters(self: AveragedModel, model: Module) -> None:
        given = self.avg_fn, self.multi_avg_fn
        if isinstance(self.multi_avg_fn, _Average) or not (kept := _Kept(self, model)).weights:
            return theirs(self, model)
        try:
            if self.multi_avg_fn:
                self.multi_avg_fn = _all_on_masters(self.multi_avg_fn)
            elif any(a.dtype in HALF for a in self.parameters()):
                self.avg_fn = _on_master(self.avg_fn or get_swa_avg_fn())
            kept.update(lambda: theirs(self, model))
        finally:
            self.avg_fn, self.multi_avg_fn = given

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]


@functools.cache
def _wrap_lightnings(callback: Any) -> None:
    theirs = callback.update_parameters

    @functools.wraps(theirs)
    def update_parameters(
        average_model: Module, model: Module, n_averaged: Any, avg_fn: Any
    ) -> None:
        kept = _Kept(average_model, model)
        function = _on_master(avg_fn) if kept.weights else avg_fn
        kept.update(lambda: theirs(average_model, model, n_averaged, function))

    callback.update_parameters = staticmethod(update_parameters)


class _Kept:
    """The constrained weights of an average."""

    def __init__(self, average: Module, model: Module) -> None:
        pairs = list(zip(average.named_parameters(), model.parameters(), strict=False))
        #: For each parameter of the model, that of the average.
        self.copies: dict[Tensor, Tensor] = {source: weight for (_, weight), source in pairs}
        found = find([*self.copies, *self.copies.values()])
        self.weights: list[tuple[str, Tensor, Constraint]] = []
        for (name, weight), source in pairs:
            # The model decides, also that a constraint is lifted; the copy only if it says nothing.
            theirs = found.get(id(source), found.get(id(weight)))
            if theirs and theirs.constraint:
                self.weights.append((name, weight, theirs.constraint))
                if id(weight) not in found and self._log_c(theirs.constraint) is None:
                    record_of_group(weight, theirs.constraint)  # A copy lacks what a group named.

    @torch.no_grad()
    def update(self, theirs: Callable[[], None]) -> None:
        # As in the optimizers, the variables under a learned curvature are log c and √c·x. So the
        # points are averaged and projected at the model's curvature.
        self._rescale(1)
        try:
            theirs()
            for name, weight, constraint in self.weights:
                master = master_of(weight)
                value = projection(master, constraint, name, stored=weight.dtype)
                if value is not None:
                    assign(master, value)
                    weight.copy_(master)
        finally:
            self._rescale(-1)

    def _rescale(self, power: int) -> None:
        for _, weight, constraint in self.weights:
            if (log_c := self._log_c(constraint)) is not None:
                change = widen(self.copies[log_c]) - widen(log_c).to(weight.device)
                c = widen(log_c if power > 0 else self.copies[log_c]).exp()
                manifold = dataclasses.replace(constraint.manifold, c=c)  # type: ignore[type-var]
                master = master_of(weight)
                moved = widen(whole(master)) * (power * whole(change) / 2).exp()
                assign(master, nearest_stored(manifold, moved, weight.dtype))
                weight.copy_(master)

    def _log_c(self, constraint: Constraint) -> Tensor | None:
        """The parameter of the constraint's curvature, if that is averaged too."""
        c = constraint.curvature
        return c.log_c if isinstance(c, Curvature) and c.log_c in self.copies else None


def _on_master(avg_fn: Function) -> Function:
    def precise(average: Tensor, weight: Tensor, count: Any) -> Any:
        if average.dtype not in HALF:
            return avg_fn(average, weight, count)
        master = master_of(average)
        return master.copy_(avg_fn(master, weight.float(), count))

    return precise


def _all_on_masters(multi_avg_fn: Function) -> Function:
    def precise(averages: Sequence[Tensor], weights: Sequence[Tensor], count: Any) -> None:
        if averages[0].dtype not in HALF:
            multi_avg_fn(averages, weights, count)
            return
        masters = [*map(master_of, averages)]
        multi_avg_fn(masters, [weight.float() for weight in weights], count)
        round_into(averages, masters)

    return precise
