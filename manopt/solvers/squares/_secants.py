"""A few updates of L-BFGS on top of Gauss–Newton, for the curvature that JᵀJ leaves out."""

from typing import NamedTuple

import numpy as np

from .._algebra import host_dot
from .._arrays import Array

MOST_PAIRS = 4


class Pair(NamedTuple):
    """A step s, the change y of the gradient, and y times the damped inverse of JᵀJ.

    That inverse takes the gradient to the planned step, so `image` needs no further solve.
    """

    s: Array
    y: Array
    image: Array
    #: 1/sᵀy, or zero for a problem that does not use this pair.
    rho: Array

    @classmethod
    def of(cls, s: Array, y: Array, image: Array, mask: Array) -> "Pair":
        rho = 1 / host_dot(s, y)
        used = mask & (rho > 0) & np.isfinite(rho + host_dot(s, image))
        return cls(*(np.where(used, a, 0) for a in (s, y, image, rho)))


def improved(pairs: list[Pair], gradient: Array, planned: Array) -> tuple[Array, Array]:
    """The step of the two-loop recursion, and the problems in which it is not the `planned` one."""
    used = np.zeros((len(planned), 1), bool)
    if not pairs:
        return planned, used
    g, r, alphas = gradient, -planned, []
    for s, y, image, rho in reversed(pairs):
        alphas.append(rho * host_dot(s, g))
        g, r, used = g - alphas[-1] * y, r - alphas[-1] * image, used | (rho > 0)
    for s, y, _, rho in pairs:
        r = r + (alphas.pop() - rho * host_dot(y, r)) * s
    used = used & np.isfinite(slope := host_dot(gradient, r)) & (slope > 0)
    return np.where(used, -r, planned), used
