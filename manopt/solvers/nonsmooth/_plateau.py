"""Variables whose slope has faded on their way, as towards the boundary of an open manifold.

Gradients near such a point are all negligible, and a descent from beside it returns. It is a
minimum only if the cost is no lower where those variables count again.
"""

import torch
from torch import Tensor

from ..problem import Problem
from ..sample import Sample

# They place the share of the way back, between eps and 1, to within a few per cent of itself.
_BISECTIONS = 10


def way_back(problem: Problem, here: Sample, faded: Tensor) -> Tensor:
    """The chord to the start, in those `faded` entries in which it does not lead uphill."""
    # Near a boundary, the Riemannian gradient underflows long before the Euclidean one.
    slope, chord = here.grad.where(here.grad != 0, here.egrad), problem.start - here.x
    return chord.where(faded & (slope.sign() * chord <= 0), 0)


def plateau_edge(
    problem: Problem, here: Sample, back: Tensor, ceiling: Tensor, blur: Tensor
) -> Sample:
    """A point along `back` that is lower than `here`, or else the last one under the `ceiling`."""
    space, best, low, high = problem.space, here, problem.column(problem.eps), problem.column(1)
    ceiling = ceiling.fmax(here.cost + blur)
    for _ in range(_BISECTIONS):
        share = (low * high).sqrt()
        trial = problem.sample(space.join(space.each("project", here.x + share * back)))
        good = trial.cost <= torch.where(best.cost < here.cost - blur, best.cost, ceiling)
        best, low, high = trial.where(good, best), share.where(good, low), high.where(good, share)
    return best
