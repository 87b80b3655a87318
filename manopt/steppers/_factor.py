"""The one Riemannian step, on one tensor of a point."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds import Euclidean, Manifold
from ..manifolds._host import on_host
from ..manifolds._inputs import HALF, no_autocast, working_dtype
from ..manifolds._linalg.products import all_finite, batch_last, finite_flag
from ..manifolds._motion import Direction, Scalar
from ._rule import Rule, Slots

# The entries in a block of a large batch: a few such tensors fit in a processor's cache.
_BLOCK = 2**18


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
        self.built_in = manifold._is_plain()
        self.takes_arrays = self.motion.takes_arrays and not self.per_element
        self.slot_names = (*rule._vectors, *rule._moments)
        #: The slot that is finite only if all are: a moment bounds the vectors that it averages.
        self.witness = (*rule._moments, *rule._vectors, "")[0]

    def slot_shapes(self, x: Tensor) -> dict[str, tuple[int, ...]]:
        """The name and shape of each slot that goes with `x`."""
        shape, rank = tuple(x.shape), self.motion.rank
        moment = shape if self.per_element else shape[: x.ndim - rank] + (1,) * rank
        shapes = {name: shape if name in self.rule._vectors else moment for name in self.slot_names}
        return {**shapes, "master": shape} if x.dtype in HALF else shapes

    def new_slot(self, name: str, x: Tensor) -> Tensor:
        dtype = working_dtype(x.dtype)
        return (
            x.to(dtype) if name == "master" else x.new_zeros(self.slot_shapes(x)[name], dtype=dtype)
        )

    def advance(
        self, lr: float, x: Tensor, egrad: Tensor, slots: Slots, count: int
    ) -> tuple[Tensor, Slots] | None:
        """The next point and slots, or None if they are not finite. No argument is changed."""
        if self.takes_arrays and x.ndim == self.motion.rank and x.dtype not in HALF:
            return self._advance_arrays(lr, x, egrad, slots, count)
        if self.built_in and x.numel() > _BLOCK and x.ndim > self.motion.rank and len(x) > 1:
            return self._advance_blocks(lr, x, egrad, slots, count)
        return self._advance_tensors(lr, x, egrad, slots, count)

    def _advance_blocks(
        self, lr: float, x: Tensor, egrad: Tensor, slots: Slots, count: int
    ) -> tuple[Tensor, Slots] | None:
        """A large batch, in blocks whose temporaries stay in the cache."""
        y, new = (
            torch.empty_like(x),
            {name: torch.empty_like(slots[name]) for name in self.slot_shapes(x)},
        )
        rows = max(1, _BLOCK * len(x) // x.numel())
        for start in range(0, len(x), rows):
            block = slice(start, start + rows)
            old = {name: slots[name][block] for name in new}
            result = self._advance_tensors(lr, x[block], egrad[block], old, count)
            if result is None:
                return None
            y[block] = result[0]
            for name, slot in new.items():
                slot[block] = result[1][name]
        return y, new

    def _advance_tensors(
        self, lr: float, x: Tensor, egrad: Tensor, slots: Slots, count: int
    ) -> tuple[Tensor, Slots] | None:
        try:
            with _plain_arithmetic(x, self.built_in):
                y, new = self._advance_any(lr, x, egrad, slots, count, None)
        except (ValueError, RuntimeError):
            # A user's geometry may refuse NaN where ours passes it on.
            if all_finite(egrad):
                raise
            return None
        return (y, new) if self._finite(y, new) else None

    def advance_blind(
        self, lr: Scalar, x: Tensor, egrad: Tensor, slots: Slots, count: Scalar, reach: float | None
    ) -> tuple[Tensor, Slots, Tensor]:
        """The next point and slots and whether they are finite, without reading any value."""
        if reach is None and not on_host(x):
            # The host knows the rate, and with it a bound on the step of an adaptive rule.
            reach = math.inf
            if not isinstance(lr, Tensor) and self.rule._longest < math.inf:
                size = math.prod(self.manifold.shape) if self.per_element else 1
                reach = lr * self.rule._longest * math.sqrt(size)
        dtype = working_dtype(x.dtype)
        lr, count = (a.to(dtype) if isinstance(a, Tensor) else a for a in (lr, count))
        with torch.no_grad(), no_autocast(x):
            y, new = self._advance_any(lr, x, egrad, slots, count, reach)
        return (
            y,
            new,
            finite_flag(y) & finite_flag(new[self.witness]) if self.witness else finite_flag(y),
        )

    def _finite(self, y: Tensor, slots: Slots) -> bool:
        return all_finite(y) and (not self.witness or all_finite(slots[self.witness]))

    @np.errstate(all="ignore")
    def _advance_arrays(
        self, lr: float, x: Any, egrad: Any, slots: Any, count: int
    ) -> tuple[Tensor, Slots] | None:
        slots = {name: slots[name].numpy() for name in self.slot_names}
        y, slots = self._advance(lr, x.numpy(), egrad.numpy(), slots, count, None)
        if not self._finite(y, slots):
            return None
        return torch.from_numpy(y), {name: torch.from_numpy(slot) for name, slot in slots.items()}

    def _advance_any(
        self, lr: Scalar, x: Tensor, egrad: Tensor, slots: Slots, count: Scalar, reach: float | None
    ) -> tuple[Tensor, Slots]:
        if self.motion.tiny and x.ndim == 3 and len(x) >= 512 and on_host(x):
            slots = {name: batch_last(slots[name]) for name in self.slot_shapes(x)}
            y, slots = self._advance_widened(
                lr, batch_last(x), batch_last(egrad), slots, count, reach
            )
            return y.contiguous(), {name: slot.contiguous() for name, slot in slots.items()}
        return self._advance_widened(lr, x, egrad, slots, count, reach)

    def _advance_widened(
        self, lr: Scalar, x: Tensor, egrad: Tensor, slots: Slots, count: Scalar, reach: float | None
    ) -> tuple[Tensor, Slots]:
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


@contextlib.contextmanager
def _switched_off(like: Tensor) -> Iterator[None]:
    with torch.no_grad(), no_autocast(like):
        yield


def _plain_arithmetic(like: Tensor, built_in: bool) -> contextlib.AbstractContextManager[Any]:
    """A context with neither autograd nor autocast, on the host."""
    if built_in and not torch.is_autocast_enabled("cpu"):
        # Skipping autograd's layers outright saves a seventh of a small step. A user's geometry
        # might differentiate something, so it gets the ordinary switches.
        return torch._C._AutoDispatchBelowADInplaceOrView()
    return _switched_off(like)


def _square(g: Tensor) -> Tensor:
    return (g.conj() * g).real if g.is_complex() else g * g
