"""What a random walk needs to have the Riemannian volume as its stationary measure.

Its noise must be isotropic in the metric. And since a step of the rate h has a length of order √h,
an error of second order in the retraction, or of first order in the transport, is a drift as large
as the gradient's, however small h is.
"""

from typing import Any

import torch
from torch import Tensor

from ._framed import Framed
from ._image import Image
from ._linalg.products import add_product, gram, skew, widen
from ._motion import STEPPING, Motion
from .base import Manifold
from .cones._bures import BuresWasserstein
from .euclidean import Linear
from .frames._base import Frames
from .frames._weighted import WeightedImage
from .probability._fisher import Fisher


def has_boundary(manifold: Manifold) -> bool:
    """Whether a walk meets an edge of `manifold` in a finite time."""
    return isinstance(manifold._variant or manifold, (Fisher, BuresWasserstein))


def obstacle(manifold: Manifold, momentum: bool) -> str:
    """Why no such walk can be made on `manifold`, as a clause; empty if one can."""
    own = manifold._variant or manifold
    if isinstance(own, WeightedImage):
        return "isotropic noise needs a square root of B; give B as a dense matrix"
    replaced = sorted(STEPPING & manifold._replaced)
    if not manifold._ambient_metric or isinstance(own, Framed):
        if replaced:
            return (
                f"it has its own {', '.join(replaced)} and a metric that need not be the "
                "surrounding space's, so no isotropic noise is known"
            )
        if not isinstance(own, (Framed, Frames, Image)):
            return "no isotropic noise is known for its metric"
    if momentum and has_boundary(manifold):
        return "its geodesics end at a boundary, where momentum is not reflected; use momentum=0"
    return ""


class Diffusion:
    """The noise and the move of a random walk, in the coordinates of `motion`."""

    def __init__(self, manifold: Manifold, motion: Motion) -> None:
        self.manifold, self.motion = manifold, motion
        self.obstacle = obstacle(manifold, False)
        self.own: Any = manifold._variant or manifold
        self.built_in = STEPPING.isdisjoint(manifold._replaced)
        self.framed = isinstance(self.own, Framed)
        self.second_order = self.built_in and (self.framed or manifold._retracts_by_projection)
        flat = self.built_in and isinstance(manifold, Linear)
        self.keeps_lengths = flat or (self.built_in and bool(motion.coordinates))

    def noise(self, x: Tensor, entries: Tensor) -> Tensor:
        """The standard normal tangent vector at `x` that comes from standard normal `entries`."""
        if self.obstacle:
            raise ValueError(f"no noise can be drawn on {self.manifold!r}: {self.obstacle}")
        if not self.framed:
            return self.motion.encode(x, _isotropic(self.manifold, x, entries))
        at = self.own._place(x)
        v = self.own._unwhiten(at, widen(entries))
        noise: Tensor = (self.own._whiten(at, v) if self.motion.coordinates else v).to(x.dtype)
        return noise

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        """The Riemannian gradient at `x`, in the precision of `egrad`."""
        return self.motion.gradient(self.motion.locate(x.to(egrad.dtype)), egrad)

    def travel(
        self, x: Any, step: Tensor, vectors: list[Tensor], reach: float | None
    ) -> tuple[Tensor, list[Tensor]]:
        """`Motion.travel`, along the geodesic to second order, and with no loss of energy."""
        motion, raw = self.motion, self.manifold._unchecked
        if not self.second_order:
            # A geodesic accelerates along the normal alone, so take off what else a trial adds.
            trial = motion.travel(x, step, [], reach)[0]
            step = 2 * step - motion.encode(x, raw.to_tangent(x, trial - x))
        if self.keeps_lengths:
            return motion.travel(x, step, vectors, reach)
        y, carried = motion.travel(x, step, [], reach)[0], []
        for v in [motion.decode(x, w) for w in vectors]:
            u = raw.to_tangent(y, v)
            before, after = raw._squares(x, v), raw._squares(y, u)
            some = (before > 0) & (after > 0)
            ratio = torch.where(some, before, 1) / torch.where(some, after, 1)
            carried.append(motion.encode(y, u * ratio.sqrt()))
        return y, carried


def _isotropic(manifold: Manifold, x: Tensor, entries: Tensor) -> Tensor:
    if manifold._ambient_metric:
        return manifold._unchecked.to_tangent(x, entries)
    own = manifold._variant or manifold
    if isinstance(own, Image):
        there = _isotropic(own.core, own._down(widen(x)), own._cropped(widen(entries)))
        return (own._up(there) / own.scale).to(x.dtype)
    assert isinstance(own, Frames)
    v = own._unchecked.to_tangent(x, entries)
    return add_product(v, x, skew(gram(x, v)), own._turn_weight**-0.5 - 1)
