"""The one Riemannian step, on one tensor of a point."""

import functools
import math

import torch
from torch import Tensor

from ..manifolds import Euclidean, Manifold
from ..manifolds._host import on_host
from ..manifolds._inputs import HALF, working_dtype
from ..manifolds._motion import Direction, Scalar
from ._rule import Rule, Slots


class Factor:
    """A rule wrapped in the geometry of one manifold whose points are single tensors."""

    def __init__(self, rule: Rule, manifold: Manifold, path: tuple[int | str, ...] = ()) -> None:
        self.rule, self.manifold, self.path = rule, manifold, path
        #: What the names of this factor's entries in a state begin with.
        self.prefix = "".join(f"{key}." for key in path)
        self.decay = 0.0 if manifold.constant_norm else rule.weight_decay
        self.flat = isinstance(manifold, Euclidean)
        self.per_element = self.flat or rule._per_element
        self.motion = manifold._motion(ambient=self.per_element)
        self.slot_names = (*rule._vectors, *rule._moments)
        # A moment bounds the vectors that it averages, so it alone can vouch that they are finite.
        self.witnesses = rule._moments or rule._vectors

    def slot_shapes(self, x: Tensor) -> dict[str, tuple[int, ...]]:
        """The name and shape of each slot that goes with `x`."""
        shape, rank = tuple(x.shape), self.motion.rank
        moment = shape if self.per_element else shape[: x.ndim - rank] + (1,) * rank
        shapes = {name: shape if name in self.rule._vectors else moment for name in self.slot_names}
        return {**shapes, "master": shape} if x.dtype in HALF else shapes

    def new_slot(self, name: str, x: Tensor) -> Tensor:
        dtype = working_dtype(x.dtype)
        return x.to(dtype) if name == "master" else x.new_zeros(self.slot_shapes(x)[name], dtype=dtype)

    def reach(self, lr: Scalar, x: Tensor) -> float | None:
        """What the host knows of the step's length, for a device that it should not wait for."""
        if on_host(x):
            return None
        if isinstance(lr, Tensor) or self.rule._longest == math.inf:
            return math.inf
        size = math.prod(self.manifold.shape) if self.per_element else 1
        return lr * self.rule._longest * math.sqrt(size)

    def advance(
        self, lr: Scalar, x: Tensor, egrad: Tensor, slots: Slots, count: Scalar, reach: float | None
    ) -> tuple[Tensor, Slots]:
        """The next point and slots, which may be non-finite. No argument is changed."""
        if x.dtype not in HALF:
            return self._advance(lr, x, egrad, slots, count, reach)
        # Small steps would round to nothing, so they add up in a float32 copy of the point.
        # Where the caller has changed the point since, the copy gives way.
        master = torch.where(slots["master"].to(x.dtype) == x, slots["master"], x)
        if reach is not None and x.ndim:
            reach += torch.finfo(x.dtype).eps * math.sqrt(x.shape[-1])
        y, slots = self._advance(lr, master, egrad.float(), slots, count, reach)
        return y.to(x.dtype), {**slots, "master": y}

    def _advance(
        self, lr: Scalar, x: Tensor, egrad: Tensor, slots: Slots, count: Scalar, reach: float | None
    ) -> tuple[Tensor, Slots]:
        motion = self.motion
        if self.decay:
            egrad = torch.add(egrad, x, alpha=self.decay)
        square = _square if self.per_element else functools.partial(motion.squared_norm, x)
        d, slots = self.rule._direction(motion.gradient(x, egrad), slots, count, square)
        if self.per_element and not self.flat:
            d = Direction(self.manifold._raw_to_tangent(x, d.evaluate()))
        y = motion.move(x, Direction(d.vector, -lr * d.gain, d.divisor), reach)
        for name in self.rule._vectors:
            slots[name] = motion.carry(x, y, slots[name])
        return y, slots


def _square(g: Tensor) -> Tensor:
    return (g.conj() * g).real if g.is_complex() else g * g
