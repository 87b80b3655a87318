"""A sum of squares as a plain cost, which is how the Newton test and its steps see it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ...manifolds.base import Point
from ...manifolds.product import flatten
from .._objective import NO_AUTOGRAD, Functions, Objective
from .._setup import survey
from .._space import Space
from ..sample import Sample
from ._terms import Term


class Squares(Objective):
    def __init__(self, terms: list[Term], space: Space) -> None:
        """This settles the `eps` of the space, since float32 anywhere in the graph limits it."""
        super().__init__(Functions(functools.partial(_cost, terms)), space)
        self.terms = terms
        #: What gives the sample where autograd's gradient has NaN, once that has been seen.
        self.mended: Callable[[Tensor], Sample] | None = None
        try:
            survey(self)
        except ValueError as error:
            if error.args != (NO_AUTOGRAD,):  # The first Jacobian says that in better words.
                raise
        self.graph_size = self.functions.graph_size or 1

    def sample(self, x: Tensor, watch: Callable[[Tensor], None] | None = None) -> Sample:
        return super().sample(x, watch) if self.mended is None else self.mended(x)


def _cost(terms: list[Term], x: Point) -> Tensor:
    tensors = flatten(terms[0].layout.manifold, x, "x")
    return functools.reduce(torch.add, [term.cost(term(term.gather(tensors))) for term in terms])
