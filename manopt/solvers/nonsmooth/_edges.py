"""Saddles whose way out has one side only, which no smooth problem shows.

On the edge of a face an entry is zero but nothing holds it, so it may leave for free.
"""

import numpy as np
from torch import Tensor

from .._arrays import Array, read, some
from .._space import widened
from ..sample import Sample
from ._bending import Model
from ._face import Face
from ._penalised import Penalised

# A second difference of prox beyond this multiple of the move's square shows a kink.
_KINKED = 10
# The search is this share of the point's length away, or far enough for a usual curvature to show
# as that multiple of the cost's noise; and it takes so many steps to each side.
_DISTANCE, _VISIBLE, _STEPS = 0.01, 1000, 20


def leave_edges(problem: Penalised, face: Face, here: Sample, mask: Array) -> tuple[Sample, Array]:
    """Seek negative curvature in the cone of free moves; returns where the cost has fallen.

    This is the power method on the proximal gradient step, from a random move and its opposite.
    """
    x, best, taken = here.x, here, np.zeros_like(mask)
    random = problem.space.fixed_noise(0)
    if not some(mask := mask & _on_edge(problem, face, random)):
        return best, taken
    problem.t = np.where(mask, Model(problem, here, mask).length, problem.t)
    if problem.penalty.stiffness is not None:
        random = random / problem.penalty.stiffness.sqrt()
    noise, (size,) = problem.host_noise(here), read(problem.stiff_norm(x, widened(x)))
    radius = np.maximum(np.sqrt(_VISIBLE * noise * problem.t), _DISTANCE * size)
    radius = problem.column(np.where(radius > 0, radius, _DISTANCE))
    for d in (random, -random):
        going = mask & ~taken
        for _ in range(_STEPS):
            d = problem.to_tangent(x, d)
            d = (d * (radius / problem.stiff_norm(x, d))).nan_to_num_(0, 0, 0)
            if not some(going := going & (read(d.any(-1, True))[0] > 0)):
                break
            trial = problem.advance_beside(here, d, going)
            good = going & (trial.cost < problem.floor(here))
            best, taken, going = problem.take(trial, best, good), taken | good, going & ~good
            d = widened(trial.sample.x) - x
    return best, taken


def _on_edge(problem: Penalised, face: Face, random: Tensor) -> Array:
    """Whether prox has a kink within the largest error of a success."""
    (w, middle), share = face.at, problem.eps ** (1 / 3)
    d = share * problem.variables.sizes(face.here.x) * random
    up, down = (problem.penalty.prox(w + a, face.t).point for a in (d, -d))
    bend, length = read(*(problem.stiff_norm(w, a) for a in (up + down - 2 * middle.point, d)))
    flags: Array = bend > _KINKED * share * length
    return flags
