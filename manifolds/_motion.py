"""A manifold as a step sees it: in the coordinates in which its momentum is kept."""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ._host import is_differentiated
from ._inputs import per_point
from ._linalg.products import dot, length

# A Python number where the host knows the value, else a tensor on the point's device.
Scalar: TypeAlias = float | Tensor

#: The operations that make up a step.
STEPPING = frozenset(
    ("project", "to_tangent", "retract", "transport", "inner", "riemannian_gradient")
)


class Motion:
    """What a step asks of a manifold, answered by its operations on input that is checked.

    Vectors are held in the coordinates of the motion `stored`, or else in the point's own. A
    subclass that has coordinates of its own may answer in them directly.
    """

    #: The name of the coordinates; empty for the point's own.
    coordinates = ""
    #: Whether `square` has the point's own shape.
    squares_entries = False

    def __init__(self, manifold: Any, stored: "Motion | None" = None) -> None:
        self.manifold, self.stored = manifold, stored
        if stored is not None:
            self.coordinates = stored.coordinates

    def encode(self, x: Tensor, v: Tensor) -> Tensor:
        """The coordinates of the tangent vector `v`."""
        return v if self.stored is None else self.stored.encode(x, v)

    def decode(self, x: Tensor, w: Tensor) -> Tensor:
        """The tangent vector with the coordinates `w`."""
        return w if self.stored is None else self.stored.decode(x, w)

    def upgraded(self, x: Tensor, v: Tensor) -> Tensor:
        """The coordinates of a vector from an unmarked state, where a subclass had it plain."""
        return self.encode(x, v) if self.stored is None else self.stored.upgraded(x, v)

    def locate(self, x: Tensor) -> Any:
        """What the methods below get in place of the point."""
        return x

    def gradient(self, x: Any, egrad: Tensor) -> Tensor:
        return self.encode(x, self.manifold._unchecked.riemannian_gradient(x, egrad))

    def square(self, x: Any, w: Tensor) -> Tensor:
        """The squared norm: one number a point, with unit axes to broadcast against it."""
        if self.manifold._ambient_metric and not self.manifold._replaced:
            rank = len(self.manifold.shape)
            if is_differentiated(w):  # A norm has no second derivative at zero.
                return dot(w, w, rank, keepdim=True)
            return length(w, rank, keepdim=True).square()  # In one pass.
        v = self.decode(x, w)
        return per_point(self.manifold, self.manifold._unchecked.inner(x, v, v))

    def travel(
        self, x: Any, step: Tensor, vectors: list[Tensor], reach: float | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Retract along `step`, and transport `vectors`. `reach` is as for `_retract_within`."""
        manifold, v = self.manifold, self.decode(x, step)
        if manifold._replaced:
            # A user's formula may refuse NaN, or answer an overflow of a / |a| with a finite point.
            usable = dot(v, v, len(manifold.shape), keepdim=True).isfinite()
            v = torch.where(usable, v, 0)
        y = (
            manifold._unchecked.retract(x, v)
            if reach is None
            else manifold._retract_within(x, v, reach)
        )
        carried = [manifold._unchecked.transport(x, y, self.decode(x, w)) for w in vectors]
        carried = [self.encode(y, u) for u in carried]
        return torch.where(usable, y, math.nan) if manifold._replaced else y, carried
