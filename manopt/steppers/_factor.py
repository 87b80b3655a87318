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
from ..manifolds._inputs import HALF, no_autocast, real_dtype, tolerance, working_dtype
from ..manifolds._linalg.products import all_finite, batch_last, finite_flag
from ..manifolds._motion import Direction, Scalar
from ._memory import blocks
from ._rule import Rule, Slots


class Factor:
    """A rule wrapped in the geometry of one manifold whose points are single tensors.

    Where the metric has a `weight`, the rule runs in the variable √weight·x, whose metric has none.
    """

    #: The length, in the manifold's own metric, of a unit vector of the weighted one.
    unit = 1.0

    def __init__(
        self,
        rule: Rule,
        manifold: Manifold,
        decay: float,
        decoupled: bool = False,
        path: tuple[int | str, ...] = (),
        weight: float = 1.0,
    ) -> None:
        self.rule, self.manifold, self.path = rule, manifold, path
        self.unit = weight**-0.5
        #: What the names of this factor's entries in a state begin with.
        self.prefix = "".join(f"{key}." for key in path)
        self.decay, self.decoupled = 0.0 if manifold.constant_norm else decay, decoupled
        self.flat = isinstance(manifold, Euclidean)
        self.per_element = self.flat or rule._per_element
        self.motion = manifold._motion(ambient=self.per_element)
        self.moment_per_entry = self.per_element or self.motion.moment_per_entry
        self.built_in = manifold._is_plain()
        if self.per_element and self.built_in and not manifold._has_ambient_metric():
            raise ValueError(
                f"second_moment='element' needs the metric of the surrounding space, and may go "
                f"uphill in that of {manifold!r}; use second_moment='point' for it"
            )
        self.takes_arrays = self.motion.takes_arrays and not self.per_element
        self.slot_names = (*rule._vectors, *rule._moments)
        #: The slot that is finite only if all are: a moment bounds the vectors that it averages.
        self.witness = (*rule._moments, *rule._vectors, "")[0]

    def limit(self, dtype: torch.dtype) -> str:
        """A sentence on the range of the manifold, if it has one, for the error of a bad step."""
        limit = self.manifold._limit(working_dtype(dtype))
        return limit and f" On {self.manifold!r}, {limit}."

    def slot_shapes(self, x: Tensor) -> dict[str, tuple[int, ...]]:
        """The name and shape of each slot that goes with `x`."""
        shape, rank = tuple(x.shape), self.motion.rank
        moment = shape if self.moment_per_entry else shape[: x.ndim - rank] + (1,) * rank
        shapes = {name: shape if name in self.rule._vectors else moment for name in self.slot_names}
        return {**shapes, "master": shape} if x.dtype in HALF else shapes

    def slot_dtype(self, name: str, x: Tensor) -> torch.dtype:
        return working_dtype(real_dtype(x) if name in self.rule._moments else x.dtype)

    def new_slot(self, name: str, x: Tensor) -> Tensor:
        dtype = self.slot_dtype(name, x)
        return (
            x.to(dtype) if name == "master" else x.new_zeros(self.slot_shapes(x)[name], dtype=dtype)
        )

    def advance(
        self, lr: float, x: Tensor, egrad: Tensor, slots: Slots, count: Scalar
    ) -> tuple[Tensor, Slots] | None:
        """The next point and slots, or None if they are not finite. No argument is changed."""
        if x.ndim == self.motion.rank:
            if self.takes_arrays and x.is_cpu and x.dtype not in HALF:
                return self._advance_arrays(lr, x, egrad, slots, count)
        elif self.built_in and len(blocks(x)) > 1:
            return self._advance_blocks(lr, x, egrad, slots, count)
        return self._advance_tensors(lr, x, egrad, slots, count)

    def _advance_blocks(
        self, lr: float, x: Tensor, egrad: Tensor, slots: Slots, count: Scalar
    ) -> tuple[Tensor, Slots] | None:
        y = torch.empty_like(x)
        new = {name: torch.empty_like(slots[name]) for name in self.slot_shapes(x)}
        for block in blocks(x):
            old = {name: slots[name][block] for name in new}
            result = self._advance_tensors(lr, x[block], egrad[block], old, count)
            if result is None:
                return None
            y[block] = result[0]
            for name, slot in new.items():
                slot[block] = result[1][name]
        return y, new

    def _advance_tensors(
        self, lr: float, x: Tensor, egrad: Tensor, slots: Slots, count: Scalar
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
        self,
        lr: Scalar,
        x: Tensor,
        egrad: Tensor,
        slots: Slots,
        count: Scalar,
        reach: float | None,
        stored_as: torch.dtype,
    ) -> tuple[Tensor, Slots]:
        """The next point and slots, without reading any value. `finite_flag` judges them."""
        if reach is None and not on_host(x):
            # The host knows the rate, and with it a bound on the step of an adaptive rule.
            reach = math.inf
            if not isinstance(lr, Tensor) and self.rule._longest < math.inf:
                size = math.prod(x.shape[x.ndim - self.motion.rank :]) if self.per_element else 1
                reach = lr * self.unit * self.rule._longest * math.sqrt(size)
        if reach is not None and stored_as in HALF and x.ndim:
            # Half precision's rounding may have left the point this far off its manifold.
            reach += torch.finfo(stored_as).eps * math.sqrt(x.shape[-1])
        dtype = working_dtype(real_dtype(x))
        lr, count = (a.to(dtype) if isinstance(a, Tensor) else a for a in (lr, count))
        with torch.no_grad(), no_autocast(x):
            return self._advance_any(lr, x, egrad, slots, count, reach)

    def finite_flag(self, y: Tensor, slots: Slots, rank: int | None = None) -> Tensor:
        """Whether a step is finite, as a tensor on the device; given a `rank`, for each point."""
        finite = finite_flag(y, rank)
        return finite & finite_flag(slots[self.witness], rank) if self.witness else finite

    def _finite(self, y: Tensor, slots: Slots) -> bool:
        return all_finite(y) and (not self.witness or all_finite(slots[self.witness]))

    @np.errstate(all="ignore")
    def _advance_arrays(
        self, lr: float, x: Any, egrad: Any, slots: Any, count: Scalar
    ) -> tuple[Tensor, Slots] | None:
        slots = {name: slots[name].numpy() for name in self.slot_names}
        y, slots = self._advance(lr, x.numpy(), egrad.numpy(force=True), slots, count, None)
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
        master = reconciled(slots["master"], x)
        y, slots = self._advance(lr, master, egrad.float(), slots, count, reach)
        rounded = y.to(x.dtype)
        if self.manifold._limit(y.dtype):
            inside = self.manifold._defect(rounded.float()) <= tolerance(x.dtype)
            rounded = torch.where(self.manifold._spread(inside), rounded, math.nan)
        return rounded, {**slots, "master": y}

    def _advance(
        self, lr: Scalar, x: Tensor, egrad: Tensor, slots: Slots, count: Scalar, reach: float | None
    ) -> tuple[Tensor, Slots]:
        motion = self.motion
        here = motion.locate(x)
        if self.decay and not self.decoupled:
            egrad = torch.add(egrad, x, alpha=self.decay)
        if self.unit != 1:
            egrad, lr = egrad * self.unit, lr * self.unit
        square = _square if self.per_element else functools.partial(motion.squared_norm, here)
        d, slots = self.rule._direction(motion.gradient(here, egrad), slots, count, square)
        if self.per_element and not self.flat:
            # Transport can turn momentum into a coordinate whose second moment is still zero.
            entries = _held_within(d.evaluate(), self.rule._longest)
            d = Direction(self.manifold._raw_to_tangent(x, entries))
        if self.decay and self.decoupled:
            d = Direction(d.added_to(self.decay * motion.gradient(here, x)))
        step = Direction(d.vector, -lr * d.gain, d.divisor)
        return motion.travel(here, step, reach, slots, self.rule._vectors), slots


def reconciled(master: Tensor, x: Tensor) -> Tensor:
    """The float32 copy of the half-precision `x`, in which steps too small for `x` add up.

    Where the caller has changed `x` since the last step, the copy gives way.
    """
    return torch.where(master.to(x.dtype) == x, master, x)


@contextlib.contextmanager
def _switched_off(like: Tensor) -> Iterator[None]:
    with torch.no_grad(), no_autocast(like):
        yield


def _plain_arithmetic(like: Tensor, built_in: bool) -> contextlib.AbstractContextManager[Any]:
    """A context with neither autograd nor autocast, on the host."""
    if built_in and like.is_cpu and not torch.is_autocast_enabled("cpu"):
        # Skipping autograd's layers outright saves a seventh of a small step. A user's geometry
        # might differentiate something, so it gets the ordinary switches.
        return torch._C._AutoDispatchBelowADInplaceOrView()
    return _switched_off(like)


def _held_within(a: Tensor, bound: float) -> Tensor:
    return a / (a.abs() / bound).clamp_min(1) if a.is_complex() else a.clamp(-bound, bound)


def _square(g: Tensor) -> Tensor:
    return (g.conj() * g).real if g.is_complex() else g * g
