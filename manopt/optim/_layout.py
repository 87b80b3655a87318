"""Noticing cheaply when a group's parameters or their state have changed their form."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from torch import Tensor

_TRAITS = operator.attrgetter("dtype", "device", "shape")


class Layout:
    """Everything but values on which the plan of a step depends."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self.traits: Any = None
        self.objects: list[Any] = []

    def remember(self, state: Mapping[Tensor, dict[str, Any]], options: Any) -> None:
        self.traits, self.objects = self._read(state, options)

    def unchanged(self, state: Mapping[Tensor, dict[str, Any]], options: Any) -> bool:
        traits, objects = self._read(state, options)
        same = traits == self.traits and len(objects) == len(self.objects)
        return same and all(map(operator.is_, objects, self.objects))

    def _read(self, state: Mapping[Tensor, dict[str, Any]], options: Any) -> tuple[Any, list[Any]]:
        weights = self.weights
        layouts = [None if (grad := weight.grad) is None else grad.layout for weight in weights]
        traits = options, layouts, [*map(_TRAITS, weights)], [weight.stride() for weight in weights]
        states = [*map(state.get, weights)]
        return traits, [*states, *itertools.chain(*map(dict.values, filter(None, states)))]
