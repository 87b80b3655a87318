"""What short moves show: the noise of the cost and its gradient, and whether they agree."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array, finite, read, some
from .._space import magnitude
from .._variables import greatest_ratio
from ..local import Local
from ._scales import Scales

# A short move is of few roundings below this many, as it is in float32 or far from the origin.
_FEW = 1000
# The roundings that a gradient may add up to.
_ROUNDINGS = 16
# A move is too short, or the Hessian is wrong, if that misses this share of the gradient's change.
_MISMATCH = 0.05
# The longer moves that are then tried, on a logarithmic scale from the short probe to the long one.
_RUNGS = (1 / 3, 2 / 3, 1)
# Noise is a jump if it is this share of what the long probe does to the gradient.
_JUMP = 0.25
#: A change is clear of another at this multiple of it.
CLEAR = 8
# A smooth cost follows the trapezoid rule over the long probe to this share of its second order.
_THIRD_ORDER = 0.01
# A misfit is confirmed over this multiple of the probe, if it scales with it to within the share.
_BACKWARD, _LINEAR = -0.25, 1 / 3


class _Pair(NamedTuple):
    """What two moves show. Gradients are sized by what they do over each variable's own scale."""

    #: The Hessian's images of the moves, and the changes of the gradient less those.
    images: Tensor
    samples: Tensor
    #: The change of the gradient in each variable, and what is predicted, added up over both.
    slopes: Tensor
    expected: Tensor
    noise: Array
    change: Array
    predicted: Array
    cost_noise: Array


class Noise:
    """Two moves of eps^(2/3) show noise, as what the Hessian does not predict.

    They are too short for third derivatives. They are also long enough to change every rounding,
    unless the cost cancels, and are then lengthened. A move of eps^(1/3), the largest error of a
    success, shows whether the gradient is smooth and is the cost's.
    """

    def __init__(self, local: Local, scales: Scales, seed: int, dense: bool) -> None:
        self.local, self.scales, here, space = local, scales, local.here, local.space
        variables, eps = local.objective.variables, space.eps
        #: Random directions with a length between 1/2 and 1 in each variable.
        self.directions = variables.uneven_directions(here.x, seed, 2)
        least = CLEAR * scales.resolution
        short = (eps ** (2 / 3) * scales.own).maximum(least)
        self.moves = self.sized(short, self.directions)
        self.long = self.sized(
            (eps ** (1 / 3) * scales.own).maximum(CLEAR * least), self.directions[0]
        )
        pair, far = self._try(self.moves), local.change(self.long)
        change, slopes = far.grad - here.grad, variables.lengths(here.x, here.grad)
        self.slopes, self._long_change, self._long_end = pair.slopes + slopes, change, far.sample.x
        # Within a probe of a singular minimum or matrix, higher derivatives would pass for noise.
        growth = variables.lengths(here.x, change)
        singular = (pair.slopes > CLEAR * pair.expected) & (growth > eps**-0.5 * pair.slopes)
        wide, any_singular, steepest, faintest, coarse, self.misfit, self.quadratic = read(
            self._weighed(growth),
            singular.any(-1, keepdim=True),
            self._weighed(slopes),
            self.slopes.where(scales.own > 0, 1).amin(-1, keepdim=True),
            greatest_ratio(scales.resolution, short),
            far.misfit,
            space.inner(here.x, change, self.long),
        )
        rounding = _ROUNDINGS * eps * (local.problem.read(here).sensitivity + steepest)
        #: Whether the Hessian fails to predict the gradient, over moves of any length.
        self.mismatched: Array = ~(pair.noise <= (_MISMATCH + 2 * coarse) * pair.change + rounding)
        #: Whether the gradient jumps within the short moves, if not within a few roundings.
        self.kinked: Array = (
            pair.noise > np.maximum(_JUMP * wide, CLEAR * pair.predicted) + rounding
        )
        #: Whether the long probe changes it by far more than the Hessian can.
        self.abrupt: Array = wide > CLEAR * eps ** (-1 / 3) * pair.predicted + rounding
        if some(
            short_of := self.mismatched & local.problem.progress.running & np.isfinite(pair.noise)
        ):
            pair, wide = self._lengthen(pair, wide, short, short_of)
        steep = (pair.change > CLEAR * pair.predicted) & (wide > eps**-0.5 * pair.change)
        if some(steep := steep & self.mismatched) or some(self.mismatched & (coarse < 1 / _FEW)):
            moves = self.sized(least, self.directions)
            shortest = self._try(moves)
            smooth = self.mismatched & (shortest.noise < _JUMP * shortest.predicted)
            steep, self.mismatched = steep | smooth, self.mismatched & ~smooth
            pair = self._chosen(steep, moves, shortest, pair)
        if some(partly := (any_singular > 0) & ~self.mismatched & ~steep):
            moves = self.sized(least, self.directions).where(singular, self.moves)
            moves = local.project(moves)
            pair = self._chosen(partly, moves, self._try(moves), pair)
        # Beside the small noise along a valley, the second order of a move of few roundings shows.
        # The opposite moves cancel it, and the gradient's own noise too. But Lanczos takes its
        # directions from that, so it needs samples that hold it.
        if dense and some(few := (coarse > 1 / _FEW) & ~self.mismatched & ~steep):
            odd = pair.samples - self._try(-self.moves).samples
            pair = pair._replace(samples=(odd / 2**0.5).where(space.column(few), pair.samples))
        #: Two samples of the gradient's noise, and how much of a change of the cost may be noise.
        self.images, self.samples, self.cost = pair.images, pair.samples, pair.cost_noise
        #: Whether the gradient jumps: within the short moves, or within differences for a Hessian.
        self.rough: Array = (pair.noise > _JUMP * wide + rounding) | ~np.isfinite(pair.noise)
        #: Whether the Hessian predicts far more than the gradient does.
        self.overrated: Array = pair.predicted > CLEAR * pair.change + rounding
        self.rough |= self.overrated
        source = local.second_order
        if local.objective.functions.automatic and some(source.checked):
            # Differences that have refuted autograd may have measured one tooth of a saw.
            predicted, found = (variables.lengths(here.x, v) for v in (self._long_image, change))
            excess = self._weighed((predicted - CLEAR * found).clamp_min(0))
            exact, missed = read(source.exact, excess)
            self.rough |= (exact == 0) & (missed > _MISMATCH * wide + rounding)
        self.undefined: Array = ~np.isfinite(pair.noise)
        limits = torch.finfo(torch.float32 if space.single else space.dtype)
        #: Whether some variable has no slope, or one that underflows.
        self.idle: Array = faintest < limits.tiny / limits.eps
        #: The curvature along the long probe, over a move by each variable's own scale.
        self.stiffness: Array = np.abs(self.quadratic) / eps ** (2 / 3)

    def sized(self, lengths: Tensor, directions: Tensor) -> Tensor:
        return self.local.project(lengths * directions)

    def _weighed(self, slopes: Tensor) -> Tensor:
        return (slopes * self.scales.own).amax(-1, keepdim=True)

    def _try(self, moves: Tensor) -> _Pair:
        local, here = self.local, self.local.here
        grads, misfits = zip(*(local.change(move)[1:] for move in moves), strict=True)
        changes = torch.stack(grads) - here.grad
        del grads
        images = local.hessian(moves)
        # A move that has left the cost's domain shows nothing.
        changes = changes.where(changes.isfinite(), images)
        samples = changes - images
        measure = functools.partial(local.objective.variables.lengths, here.x)
        noises, lengths, predictions = map(measure, (samples, changes, images))
        *sizes, m, n = read(
            *(a for b in (noises, lengths, predictions) for a in self._weighed(b)), *misfits
        )
        noise, change, predicted = np.maximum(sizes[::2], sizes[1::2])
        cost_noise = finite(2 * np.fmax(np.abs(m), np.abs(n)))
        rows = images, samples.nan_to_num_(0, 0, 0), lengths.sum(0), predictions.sum(0)
        return _Pair(*rows, noise, change, predicted, cost_noise)

    def _chosen(self, mask: Array, moves: Tensor, new: _Pair, old: _Pair) -> _Pair:
        """The problems in `mask` go by these `moves` from now on."""
        flags = self.local.space.column(mask)
        self.moves = moves.where(flags, self.moves)
        tensors = [a.where(flags, b) for a, b in zip(new[:4], old[:4], strict=True)]
        arrays = [np.where(mask, a, b) for a, b in zip(new[4:], old[4:], strict=True)]
        return _Pair._make([*tensors, *arrays])

    def _lengthen(
        self, pair: _Pair, wide: Array, short: Tensor, mask: Array
    ) -> tuple[_Pair, Array]:
        """Beside a longer move, a mismatch shrinks if it is rounding and not a wrong Hessian."""
        # A gradient that lags behind its prediction has yet to show the size of its roundings.
        pending, lagging = mask, pair.change < pair.predicted
        growth = (
            (self.local.space.eps ** (1 / 3) * self.scales.range / short)
            .nan_to_num_(1)
            .clamp_min_(1)
        )
        # A gradient that does not change at all refutes no Hessian.
        self.mismatched = self.mismatched & (pair.change > 0)
        for power in _RUNGS:
            moves = self.sized(short * growth**power, self.directions)
            longer = self._try(moves)
            share, earlier = (a.noise / np.maximum(a.change, a.predicted) for a in (longer, pair))
            better = pending & (share < earlier / 2)
            lagging &= pending & (earlier > 1 / 2)
            pair = self._chosen(better | lagging, moves, longer, pair)
            wide, self.mismatched = (
                np.where(pending, np.fmax(wide, longer.change), wide),
                self.mismatched & ~better,
            )
            if not some(pending := pending & ~(share <= _MISMATCH)):
                break
        return pair, wide

    def unpredicted(self, share: float) -> Tensor:
        """What the Hessian misses of the gradient's change over this share of the long probe."""
        local = self.local
        if share == 1:
            return (self._long_change - self._long_image).nan_to_num_(0, 0, 0)
        change = local.change(share * self.long).grad - local.here.grad
        return (change - share * self._long_image).nan_to_num_(0, 0, 0)

    def overstated(self) -> Array:
        """Whether the Hessian has far more curvature than the cost shows over the long probe."""
        (predicted,) = read(self.local.space.inner(self.local.here.x, self.long, self._long_image))
        rounding = self.local.space.eps * np.abs(self.local.problem.read(self.local.here).cost)
        flags: Array = np.abs(predicted) > CLEAR * (np.abs(self.quadratic) + rounding)
        return flags

    @functools.cached_property
    def _long_image(self) -> Tensor:
        return self.local.hessian(self.long)

    @functools.cached_property
    def random(self) -> Array:
        """Whether a second call at the point changes the gradient by as much as a move did."""
        local, here = self.local, self.local.here
        again = local.sample(here.x).grad - here.grad
        change, noise = read(*(local.space.norm(here.x, v) for v in (again, self.samples[0])))
        flags: Array = self.rough & (CLEAR * change > noise) & (change > 0)
        return flags

    def wrong_gradient(self, mask: Array, noise: Array) -> Array:
        """Whether the cost, whose `noise` is known, has a slope that the gradient lacks.

        The misfit is then in proportion to the move. So it is within one rounding of a cost that
        cancels, but there it does not last over a longer move.
        """
        local, size = self.local, np.abs(self.misfit)
        suspect: Array = mask & (size > _THIRD_ORDER * np.abs(self.quadratic) + CLEAR * noise)
        if local.objective.functions.differenced or not some(suspect):
            return np.zeros_like(mask)
        back, x = local.change(_BACKWARD * self.long), local.here.x
        chord = self._long_end - x
        bend = (back.sample.x - x) / _BACKWARD - chord
        misfit, bent, straight = read(back.misfit, magnitude(bend), magnitude(chord))
        # The factors of a nearly deficient matrix can turn far within any move.
        suspect &= bent < _LINEAR * straight
        if some(suspect := suspect & (np.abs(misfit / _BACKWARD - self.misfit) < _LINEAR * size)):
            ratios = (self.scales.range / self.scales.own).nan_to_num_(torch.inf)
            growth = ratios.amin(-1, keepdim=True)
            move = growth.clamp_min(CLEAR) * self.long
            odd, room = read(local.change(move).misfit - local.change(-move).misfit, growth)
            # Beside a minimiser at zero, a misfit must also matter over the variables' ranges.
            least = np.maximum(_LINEAR * size, _THIRD_ORDER * room * np.abs(self.quadratic))
            suspect &= ~(np.abs(odd) / (2 * np.maximum(room, CLEAR)) < least)
        return suspect
