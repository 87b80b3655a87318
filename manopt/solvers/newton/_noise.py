"""What short moves show: the noise of the cost and its gradient, and whether they agree."""

import functools

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, finite, read, some
from .._space import dot
from ..local import Local
from ._scales import Scales

# A probe is at least so many roundings long, so that rounding the point changes it little.
_SHORTEST = 100
# The roundings that a gradient may add up to.
_ROUNDINGS = 16
# A Hessian that misses this share of the gradient's change is compared with differences.
_MISMATCH = 0.05
# Noise is a jump if it is this share of what the long probe does to the gradient.
_JUMP = 0.25
# A change is clear of another at this multiple of it.
CLEAR = 8
# A smooth cost follows the trapezoid rule over the long probe to this share of its second order.
_THIRD_ORDER = 0.01
# A misfit is confirmed over this multiple of the probe, and must scale with it to within a third.
_BACKWARD = -0.25


class Noise:
    """Two moves of eps^(2/3) show noise, as what the Hessian does not predict.

    They are long enough to change every rounding, even within a cost that cancels, and too short
    for third derivatives. One move of eps^(1/3), the largest error of a success, shows the rest.
    """

    def __init__(self, local: Local, scales: Scales, seed: int) -> None:
        self.local, here, space = local, local.here, local.space
        variables, x, eps = local.objective.variables, here.x, space.eps
        #: Random directions with a length between 1/2 and 1 in each variable.
        self.directions = local.project(variables.uneven_directions(x, seed, 2))
        least = _SHORTEST * scales.resolution
        self.moves = self.sized((eps ** (2 / 3) * scales.own).maximum(least), self.directions)
        self.long = self.sized((eps ** (1 / 3) * scales.own).maximum(least), self.directions[0])
        first, second, far = (local.change(v) for v in (*self.moves, self.long))
        self.images = local.hessian(self.moves)
        changes = torch.stack([first.grad, second.grad, far.grad]) - here.grad
        #: Two samples of the gradient's noise. A probe that has left the cost's domain gives none.
        self.samples = changes[:2].where(changes[:2].isfinite(), self.images) - self.images
        #: The slopes in each variable, added up over the point and both short moves.
        lengths = variables.lengths(x, torch.cat([self.samples, changes, self.images[:1]]))
        self.slopes = lengths[2] + lengths[3] + variables.lengths(x, here.grad)
        rounding = dot(here.egrad.abs(), x.abs()) + dot(here.grad.abs(), self.long.abs()) / eps ** (
            1 / 3
        )
        sizes = (lengths * scales.own).amax(-1, keepdim=True)
        columns = first.misfit, second.misfit, far.misfit, space.inner(x, changes[2], self.long)
        a, b, near, _, wide, predicted, rounding, m, n, self.misfit, self.quadratic = read(
            *sizes, rounding, *columns
        )
        noise, rounding = np.maximum(a, b), _ROUNDINGS * eps * rounding
        #: How much of a change of the cost may be noise.
        self.cost: Array = finite(2 * np.fmax(np.abs(m), np.abs(n)))
        self.mismatched: Array = ~(noise <= _MISMATCH * finite(near) + rounding)
        #: Whether the gradient jumps: within the short moves, or within differences for a Hessian.
        self.rough: Array = (noise > _JUMP * wide + rounding) | ~np.isfinite(noise)
        self.rough |= predicted > CLEAR * near + rounding
        #: The curvature along the long probe, over a move by each variable's own scale.
        self.stiffness: Array = np.abs(self.quadratic) / eps ** (2 / 3)
        self.samples = self.samples.nan_to_num_(0, 0, 0)

    def sized(self, lengths: Tensor, directions: Tensor) -> Tensor:
        return self.local.project(lengths * directions)

    @functools.cached_property
    def random(self) -> Array:
        """Whether a second call at the point changes the gradient by as much as a move did."""
        local, here = self.local, self.local.here
        again = local.sample(here.x)
        change, noise = read(
            *(local.space.norm(here.x, v) for v in (again.grad - here.grad, self.samples[0]))
        )
        flags: Array = self.rough & (CLEAR * change > noise) & (change > 0)
        return flags

    def wrong_gradient(self, mask: Array, noise: Array) -> Array:
        """Whether the cost, whose `noise` is known, has a slope that the gradient lacks."""
        # A wrong gradient's misfit over the short moves was taken for noise, but is far smaller.
        suspect = mask & (
            np.abs(self.misfit) > _THIRD_ORDER * np.abs(self.quadratic) + CLEAR * noise
        )
        if self.local.objective.functions.differenced or not some(suspect):
            return np.zeros_like(mask)
        (misfit,) = read(self.local.change(_BACKWARD * self.long).misfit)
        flags: Array = suspect & (
            3 * np.abs(misfit / _BACKWARD - self.misfit) < np.abs(self.misfit)
        )
        return flags
