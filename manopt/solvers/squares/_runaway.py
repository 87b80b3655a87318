"""Landmarks that run away, in a problem too large to follow them until their slopes are noise."""

import numpy as np

from .._arrays import Array, largest
from ._scales import Scales

#: So many steps that take a variable further, while the cost stays settled, show that it diverges.
RECEDING_STEPS = 4
# The cost has settled if a step gains no more than this multiple of `tol`, as a share of it.
_SETTLED = 100
# A variable is on its way out if its column has faded to the first share of its greatest length,
# and its next step is the second share of its range. The last has added the third share to that.
_FADED, _ONWARD, _GROWN = 1e-4, 1e-2, 1e-3
# The others are at rest unless one could gain this share of ‖r‖² alone, but for its damping.
_HELD_BACK = 0.1


def receding(before: Scales, now: Scales, step: Array, count: Array | int) -> Array:
    """The `count` of such steps, after the one between these scales; `step` is the next."""
    model, fit = now.model, now.fit
    tol = fit.tolerance or fit.default_tol
    settled = before.model.cost - model.cost <= _SETTLED * tol * abs(model.cost)
    ranges = now.ranges()
    away = (now.norms < _FADED * now.longest) & (abs(step) > _ONWARD * ranges)
    further = largest(away & (ranges > (1 + _GROWN) * before.ranges()))
    gains = np.square(model.gradient) / (np.square(now.norms) + now.damping(0))
    resting = ~largest(~away & (gains > _HELD_BACK * model.square))
    counted: Array = (count + further) * (settled & resting)
    return counted
