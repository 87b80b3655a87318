"""A sum of squares as a plain cost, which is how the Newton test and its steps see it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ...manifolds.base import Point
from ...manifolds.product import flatten
from .._objective import Functions, Objective
from .._setup import survey
from .._space import Space
from ..sample import Sample
from ._evaluation import Evaluation
from ._terms import Term


class Squares(Objective):
    def __init__(self, terms: list[Term], space: Space) -> None:
        """This settles the `eps` of the space, since float32 anywhere in the graph limits it."""
        super().__init__(Functions(functools.partial(_cost, terms)), space)
        self.terms = terms
        #: What gives the sample where autograd's gradient has NaN, once that has been seen.
        self.mended: Callable[[Tensor], Sample] | None = None
        self._latest: Evaluation | None = None
        survey(self)
        self.graph_size = self.functions.graph_size or 1

    def evaluate(self, x: Tensor) -> Evaluation:
        self._latest = None  # Its memory is free for the new one.
        self._latest = Evaluation(self.terms, self.space, x, self.functions.calls)
        return self._latest

    def evaluated(self, x: Tensor) -> Evaluation:
        """The same, but at no cost if it is the latest."""
        latest = self._latest
        return latest if latest is not None and latest.x.equal(x) else self.evaluate(x)

    def _sample(self, x: Tensor, watch: Callable[[Tensor], None] | None) -> Sample:
        """The gradient is Jᵀr, for which the squares and their sum need no graph."""
        if self.mended is not None or self.mends:
            return self.mended(x) if self.mended else super()._sample(x, watch)
        evaluation = self.evaluate(x)
        if watch:
            for traced in evaluation.traced:
                watch(traced.output)
        return evaluation.sample(evaluation.egrad())


def _cost(terms: list[Term], x: Point) -> Tensor:
    tensors = flatten(terms[0].layout.manifold, x, "x")
    return functools.reduce(torch.add, [term.cost(term(term.gather(tensors))) for term in terms])
