"""The one Riemannian step, on one tensor."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import Kernel, select
from .._masters import reconciled, rounded
from ..manifolds import Euclidean, Lorentz, Manifold, PoincareBall
from ..manifolds._diffusion import Diffusion
from ..manifolds._host import can_look, on_host
from ..manifolds._inputs import HALF, no_autocast, per_point, real_dtype, working_dtype
from ..manifolds._linalg.autograd import with_value
from ..manifolds._linalg.products import dot, length
from ..manifolds._motion import STEPPING, Scalar
from ..manifolds.hyperbolic._base import RADIUS, Hyperbolic
from ._commit import Verdict, both, commit, finite, finite_together
from ._direction import direction, require_graph
from ._geometry import GEOMETRY, geometry_of
from ._noise import SEED, Noise, successor
from ._rule import Context, Promises, Rule, Slot, State

#: A step reads and writes a dict of tensors: the point under this name, its count of steps as
#: "step", the rule's slots, and for half precision a float32 copy of the point as "master".
POINT = ""
#: What a step that `holds` may add to the tensors that it gives: which points it has held.
HELD = " held"
_RESERVED = (POINT, HELD, "step", "master", "skipped", "pending", GEOMETRY, "recoded")
# A step's bound is rounded up to one of these, so that compiled code has few variants.
_REACHES = (0.0075, 0.075, 0.75, 7.5, 75.0)
# The longest step, times √c, that blames the end of the range and not the rate. It covers a third
# of the range: 5 of 15 in float32, and 2 of about 6 in half precision.
_ORDINARY, _ORDINARY_IN_HALF = math.sinh(5), math.sinh(2)


class Form(NamedTuple):
    """A slot, as it is for one tensor. A free one with a shape of its own is "shared"."""

    kind: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Move(NamedTuple):
    x: Tensor
    here: Any
    step: Tensor
    y: Tensor
    #: The rule's new slots, and those of them that are vectors after transport to `y`.
    slots: State
    carried: State


class Step:
    """A rule wrapped in the geometry of a manifold whose points are single tensors.

    Where the metric has a `weight`, the rule runs in the variable √weight·x, whose metric has none.
    The tensor holds `scale` times the points. With `hold`, a hyperbolic point that an ordinary step
    would take past the end of its range stays where it is, and that is no failure.
    """

    def __init__(
        self,
        rule: Rule,
        manifold: Manifold,
        decay: float,
        weight: float = 1.0,
        scale: float = 1.0,
        decoupled: bool = False,
        hold: bool = False,
    ) -> None:
        self.rule, self.manifold, self.rank = rule, manifold, len(manifold.shape)
        self.unit, self.scale, self.decoupled = weight**-0.5, scale, decoupled
        self.decay = 0.0 if manifold.constant_norm else decay
        if self.decay and decoupled and rule.draws_noise and getattr(rule, "temperature", 0):
            raise ValueError(
                "decoupled_weight_decay must be False for a rule that samples, since the prior "
                "of weight_decay has to pass through the rule as the gradient does"
            )
        self.promises: Promises = getattr(rule.direction, "promises", Promises())
        self.longest = self.promises.longest(rule) if self.promises.longest else math.inf
        flat = isinstance(manifold, Euclidean)
        self.per_element = flat or rule.per_element
        if self.per_element and not (manifold._ambient_metric or manifold._replaced):
            raise ValueError(
                f"second_moment='element' needs the metric of the surrounding space, and may go "
                f"uphill in that of {manifold!r}; use second_moment='point' for it"
            )
        own_coordinates = self.per_element or not self.promises.coordinate_free
        self.projects = own_coordinates and not (flat and not manifold._replaced)
        self.motion = manifold._motion(own_coordinates)
        self.diffusion = Diffusion(manifold, self.motion)
        #: What the seeds of a rule that draws noise follow from, if not from torch's generator.
        self.seed: int | None = getattr(rule, "seed", None)
        # To hold a sampled point would change its law, and a user's NaN may have any cause.
        self.holds = hold and isinstance(manifold, Hyperbolic) and not rule.draws_noise
        self.holds &= STEPPING.isdisjoint(manifold._replaced)
        #: What a state must have been made for.
        self.geometry = geometry_of(manifold, self.motion.coordinates)
        #: Whether a state that names no geometry has plain tangent vectors, unlike this step.
        self.recodes = bool(manifold._replaced and self.motion.coordinates)

    def forms(self, x: Tensor) -> dict[str, Form]:
        """The rule's slots for `x`."""
        shape, dtype = tuple(x.shape), working_dtype(x.dtype)
        slots, title = self.rule.slots(shape), f"{type(self.rule).__name__}.slots"
        if not isinstance(slots, Mapping) or not all(isinstance(s, Slot) for s in slots.values()):
            raise TypeError(f"{title} must return a dict of manopt.Slot, got {slots!r}")
        forms = {SEED: Form("shared", (), torch.int64)} if self.rule.draws_noise else {}
        reserved = (*_RESERVED, *forms)
        for name, slot in slots.items():
            if not isinstance(name, str) or name in reserved:
                raise ValueError(f"{title} must use strings other than {reserved}, got {name!r}")
            forms[name] = (
                Form(slot.kind, shape, dtype)
                if slot.shape is None
                else Form("shared", slot.shape, dtype)
            )
            if slot.kind == "moment":
                rank = 0 if self.per_element or self.motion.squares_entries else self.rank
                reduced = shape[: x.ndim - rank] + (1,) * rank
                forms[name] = Form("moment", reduced, working_dtype(real_dtype(x)))
        return forms

    def propose(
        self,
        lr: Scalar,
        old: State,
        egrad: Tensor,
        forms: dict[str, Form],
        reach: float | None = None,
        decaying: Tensor | None = None,
        differentiable: bool = False,
    ) -> tuple[State, Verdict]:
        """The tensors after a step, and which points may take it. No argument is changed.

        With a `reach`, a step that is longer may be judged bad. `decaying` confines weight decay.
        """
        stored = old[POINT]
        if (
            not differentiable
            and can_look(stored)
            and (done := self._by_kernel(lr, old, egrad, forms))
        ):
            return done, True
        with contextlib.nullcontext() if differentiable else torch.no_grad(), no_autocast(stored):
            x = self._points(old)
            if differentiable and "master" in old:  # The copy only adds digits to the point.
                x = with_value(stored.to(x.dtype) / self.scale, x)
            new = {"step": old["step"] + 1}
            reach = self.reach(lr, stored) if reach is None else reach
            lr = lr.to(real_dtype(x)) if isinstance(lr, Tensor) else lr
            slots = {name: old[name] for name in forms}
            count = new["step"].to(real_dtype(x))
            egrad = egrad.to(x.dtype)
            coarse = "master" in old and self.holds and isinstance(self.manifold, PoincareBall)
            if coarse:
                # The gradient is the rounded point's, whose metric may be far from the copy's.
                egrad = egrad * (self._gap(stored.to(x.dtype)) / self._gap(x)).to(x.dtype)
            if self.decay and not self.decoupled:
                egrad = torch.add(egrad, x if decaying is None else x * decaying, alpha=self.decay)
            move = self._move(lr, x, egrad, slots, forms, count, reach)
            new |= move.slots | move.carried | self._stored(move.y, stored.dtype)
            good = self._judge(stored, new, forms)
            if coarse:  # Nearer to the rim, rounding could refuse even a step inwards.
                end = self._gap(x).clamp_max(torch.finfo(stored.dtype).eps)
                good = both(good, self._gap(move.y) >= end)
            if self.holds and good is not True:
                new, good = self._hold(old, new, good, forms, move)
            return new, both(good, lr >= 0) if isinstance(lr, Tensor) else good

    def kernel(self, points: Tensor, forms: dict[str, Form]) -> Kernel | None:
        """A native form of this step for tensors like `points`, if there is one."""
        kernel = select(self.manifold, self.rule, points)
        # Of the manifolds with kernels, only this one needs the cut in `_outward`.
        if kernel is None or (self.decay and self.decoupled and isinstance(self.manifold, Lorentz)):
            return None
        job = kernel.job
        kinds = ["tangent"] * job.vectors + ["moment"] * job.moments
        if {(k, form.kind) for k, form in forms.items()} != {
            *zip(kernel.slots, kinds, strict=True)
        }:
            return None
        job.gradient_factor, job.scale, job.longest = self.unit, self.scale, self.longest
        decay = self.decay * self.unit
        job.coupled_decay, job.decoupled_decay = (0, decay) if self.decoupled else (decay, 0)
        return kernel

    def _by_kernel(
        self, lr: Scalar, old: State, egrad: Tensor, forms: dict[str, Form]
    ) -> State | None:
        x, count = old[POINT].contiguous(), old["step"]
        kernel = None if count.ndim or isinstance(lr, Tensor) else self.kernel(x, forms)
        if kernel is None or egrad.shape != x.shape:
            return None
        kernel.job.lr, kernel.job.count = lr * self.unit / self.scale, count.item()
        new = kernel.apply([x, *(old[name] for name in kernel.slots)], egrad)
        names = (POINT, *kernel.slots, "step")
        return dict(zip(names, (*new, count + 1), strict=True)) if new else None

    def _outward(self, here: Any, x: Tensor) -> Tensor:
        """The gradient of ½|x|², cut so that decay shrinks |x| by no greater share than torch's.

        That share is the squared norm of the gradient of |x|, which a metric may make any size.
        """
        if self.manifold._ambient_metric:
            return self.motion.gradient(here, x)
        size = length(x, self.rank, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
        slope = self.motion.gradient(here, x / size)
        return slope * (size / self.motion.square(here, slope).clamp_min(1))

    def _move(
        self,
        lr: Scalar,
        x: Tensor,
        egrad: Tensor,
        slots: State,
        forms: dict[str, Form],
        count: Tensor,
        reach: float | None,
    ) -> _Move:
        motion = self.motion
        here = motion.locate(x)
        g = motion.gradient(here, egrad if self.unit == 1 else egrad * self.unit)
        square = _square if self.per_element else functools.partial(motion.square, here)
        seed = slots.pop(SEED) if self.rule.draws_noise else None
        noise = Noise(self.diffusion, x, seed, self.unit / self.scale)
        context = Context(count, square, self.manifold, x, lr, noise)
        d, slots = direction(self.rule, self.promises.pure, g, slots, context)
        if seed is not None:
            slots[SEED] = successor(seed)
        if self.projects:
            d = self.manifold._unchecked.to_tangent(x, self._bounded(d))
        if self.decay and self.decoupled:
            d = torch.add(d, self._outward(here, x), alpha=self.decay)
        names = [name for name, form in forms.items() if form.kind == "tangent"]
        step = d * (lr * (-self.unit / self.scale))
        travel = self.diffusion.travel if noise.draws else motion.travel
        y, carried = travel(here, step, [slots[name] for name in names], reach)
        if self.manifold._replaced and torch.is_grad_enabled():
            require_graph(f"the retraction of {self.manifold!r}", step, y)
        return _Move(x, here, step, y, slots, dict(zip(names, carried, strict=True)))

    def _gap(self, x: Tensor) -> Tensor:
        """1 − c|x|² on the ball, or NaN out of range."""
        assert isinstance(self.manifold, Hyperbolic)
        return self.manifold._place(x).gap

    def _hold(
        self, old: State, new: State, good: Tensor, forms: dict[str, Form], move: _Move
    ) -> tuple[State, Tensor]:
        """Replace the steps that only the end of the range forbids by steps of length zero.

        The slots go on: momentum that stood still could point outwards for ever.
        """
        assert isinstance(self.manifold, Hyperbolic)
        stay = new | move.slots | {name: old[name] for name in (POINT, "master") if name in old}
        longest = _ORDINARY_IN_HALF if old[POINT].dtype in HALF else _ORDINARY
        at = self.manifold._locate(move.x)
        ordinary = self.motion.square(move.here, move.step) * at.c <= longest**2
        # A point that lies beyond the end, by more than rounding, could never come back.
        within = at.gap >= math.cosh(RADIUS[move.x.dtype] / 2) ** -2 / 2
        held = both(~good & ordinary & within, self._finite(old[POINT], old[POINT], stay, forms))
        assert held is not True
        return commit(~held, new, stay) | {HELD: held}, good | held

    def _bounded(self, d: Tensor) -> Tensor:
        # Transport can turn momentum into a coordinate whose second moment is still zero.
        if not self.rule.per_element or self.longest == math.inf:
            return d
        if d.is_complex():
            return d / (d.abs() / self.longest).clamp_min(1)
        return d.clamp(-self.longest, self.longest)

    def reach(self, lr: Scalar, stored: Tensor) -> float | None:
        """On an accelerator, a bound on the step that the host knows without asking."""
        if on_host(stored):
            return None
        if isinstance(lr, Tensor) or self.longest == math.inf:
            return math.inf
        size = math.prod(stored.shape[stored.ndim - self.rank :]) if self.per_element else 1
        reach: float = lr * self.unit / self.scale * self.longest * math.sqrt(size)
        if stored.dtype in HALF and stored.ndim:  # Its rounding may have left the manifold.
            reach += torch.finfo(stored.dtype).eps * math.sqrt(stored.shape[-1])
        return next((rung for rung in _REACHES if reach <= rung), math.inf)

    def _judge(self, x: Tensor, new: State, forms: dict[str, Form]) -> Verdict:
        """Which points are finite with all their slots, and in their manifold's range."""
        y = rounded(new[POINT], x.dtype)
        good = self._finite(x, y, new, forms)
        if self.manifold._limit(working_dtype(y.dtype)):
            if isinstance(self.manifold, Hyperbolic) and not self.manifold._replaced:
                # `Lorentz` contains points at any distance.
                inside = self._gap(y.to(working_dtype(y.dtype))).squeeze(-1) > 0
            else:
                inside = self.manifold.contains(y)
            if not (can_look(inside) and inside.all()):
                good = both(good, per_point(self.manifold, inside))
        return good

    def _finite(self, x: Tensor, y: Tensor, new: State, forms: dict[str, Form]) -> Verdict:
        own = [new[name] for name, form in forms.items() if form.kind != "shared"]
        good = finite_together([y, *own] if self.rank else [y], self.rank)
        if not self.rank:
            good = good if good is True else good | (y == x)  # A mask of −inf stays as it is.
            good = both(good, finite_together(own, 0)) if own else good
        for name, form in forms.items():
            if form.kind == "shared" and form.dtype != torch.int64:
                good = both(good, finite(new[name]))
        return good

    def _points(self, tensors: State) -> Tensor:
        x = reconciled(tensors["master"], tensors[POINT]) if "master" in tensors else tensors[POINT]
        return x if self.scale == 1 else x / self.scale

    def _stored(self, y: Tensor, dtype: torch.dtype) -> State:
        y = y if self.scale == 1 else y * self.scale
        return {POINT: y.to(dtype), "master": y} if dtype in HALF else {POINT: y}

    def stabilized(self, tensors: State, forms: dict[str, Form]) -> State:
        """`tensors`, with the point projected onto the manifold and its vectors made tangent."""
        raw, motion = self.manifold._unchecked, self.motion
        y = raw.project(self._points(tensors))
        vectors = {
            name: motion.encode(y, raw.to_tangent(y, motion.decode(y, tensors[name])))
            for name, form in forms.items()
            if form.kind == "tangent"
        }
        return tensors | vectors | self._stored(y, tensors[POINT].dtype)


def _square(g: Tensor) -> Tensor:
    return dot(g, g, 0)
