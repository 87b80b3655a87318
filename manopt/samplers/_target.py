"""The user's density, checked, as a function of the positions of a row of chains."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._gradient import filled
from .._start import label
from ..manifolds import Manifold
from ..manifolds._host import can_look
from ..manifolds._linalg.products import all_finite, widen
from ..manifolds._volume import Measure, conversion
from ..manifolds.base import Point, _noise
from ..manifolds.frames._base import Frames
from ..manifolds.product import leaves_of, unflatten
from ._flows import flow_of


class State(NamedTuple):
    """Each list has a tensor for each factor, and each tensor has the chains on its first axis.

    Positions are in double precision, so that the rounding of single does not spoil the flow.
    """

    positions: list[Tensor]
    points: list[Tensor]
    gradients: list[Tensor]
    #: With respect to the measure that the flows keep; and as the user's function gave it.
    log_density: Tensor
    given: Tensor

    def where(self, chosen: Tensor, other: "State") -> "State":
        """This state in the `chosen` chains, and `other` in the rest."""
        parts = (select(chosen, a, b) for a, b in zip(self[:3], other[:3], strict=True))
        positions, points, gradients = parts
        values = select(chosen, [self.log_density, self.given], [other.log_density, other.given])
        return State(positions, points, gradients, *values)


def per_chain(values: Tensor, like: Tensor) -> Tensor:
    """One value a chain, ready to broadcast against `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def select(chosen: Tensor, these: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    return [a.where(per_chain(chosen, a), b) for a, b in zip(these, others, strict=True)]


def squared(a: Tensor) -> Tensor:
    return (a.conj() * a).real if a.is_complex() else a * a


def total(parts: list[Tensor]) -> Tensor:
    """The sum of all entries, for each chain."""
    sums = [a.flatten(1).sum(1) if a.ndim > 1 else a for a in parts]
    return sum(sums[1:], sums[0])


class Target:
    def __init__(
        self,
        log_density: Callable[[Point], Any],
        manifold: Manifold,
        x0: list[Tensor],
        measure: Measure | None,
        generator: torch.Generator | None,
    ) -> None:
        self.function, self.manifold, self.generator = log_density, manifold, generator
        self.leaves = [leaf for _, leaf in leaves_of(manifold)]
        self.flows = [flow_of(leaf, x) for leaf, x in zip(self.leaves, x0, strict=True)]
        #: Each factor's Jacobian terms: from `measure` to the volume, and from that to the flow's.
        self.volumes = [
            (i, volume)
            for i, (leaf, flow) in enumerate(zip(self.leaves, self.flows, strict=True))
            for volume in (conversion(leaf, measure, "exp(log_density)"), flow.volume)
            if volume is not None
        ]
        self.shapes, self.dtypes = [x.shape for x in x0], [x.dtype for x in x0]
        value = _checked(log_density(unflatten(manifold, [x.clone() for x in x0])))
        self.batch, self.chains, self.eps = value.shape, value.numel(), torch.finfo(value.dtype).eps
        for (path, leaf), x in zip(leaves_of(manifold), x0, strict=True):
            batch = x.shape[: x.ndim - len(leaf.shape)]
            if batch[: value.ndim] != value.shape:
                raise ValueError(
                    f"log_density must return one value a chain, and x0 must begin with those "
                    f"axes; got the shape {tuple(value.shape)}, but {label('x0', path)} has the "
                    f"batch {tuple(batch)} of points on {leaf!r}"
                )
        if not self.chains:
            raise ValueError(f"x0 must hold at least one chain, got the batch {tuple(self.batch)}")
        #: How many entries a chain has, which bounds its kinetic energy in equilibrium.
        self.entries = sum(x.numel() for x in x0) // self.chains
        #: Whether autograd has found any gradient.
        self.differentiable = False
        points = [x.reshape(self.chains, *x.shape[value.ndim :]) for x in x0]
        # A start in single precision is off the manifold by more than the flow allows.
        exact = zip(self.flows, self.leaves, map(widen, points), strict=True)
        positions = [flow.position(leaf.project(x)) for flow, leaf, x in exact]
        self.start = self._evaluate(positions, points, raw=True)
        self._require_finite(self.start)

    def as_point(self, points: list[Tensor]) -> Point:
        """In the layout of `x0`."""
        parts = (x.reshape(shape) for x, shape in zip(points, self.shapes, strict=True))
        return unflatten(self.manifold, parts)

    def at(self, positions: list[Tensor], fallback: State) -> State:
        """The state at `positions`, with a log density of NaN where they are out of range.

        The user's function sees the point of `fallback` there, since it may raise on any other.
        """
        points = [f.point(z, d) for f, z, d in zip(self.flows, positions, self.dtypes, strict=True)]
        if can_look(points[0]) and all(map(all_finite, points)):
            return self._evaluate(positions, points)
        held = total([squared(0 * x) for x in points]) == 0
        state = self._evaluate(
            select(held, positions, fallback.positions), select(held, points, fallback.points)
        )
        return state._replace(
            log_density=state.log_density.where(held, math.nan),
            given=state.given.where(held, math.nan),
        )

    def _evaluate(self, positions: list[Tensor], points: list[Tensor], raw: bool = False) -> State:
        """Unless `raw`, an entry of the gradient that is not finite counts as 0.

        Any kick that is a function of the position keeps the law. To reject would cut it off.
        """
        given, egrads = self._differentiate(points)
        values = given
        for i, volume in self.volumes:
            term, slope = volume.with_gradient(points[i])
            values, egrads[i] = values + total([term]), egrads[i] + slope
        egrads = egrads if raw else list(map(_finite_part, egrads))
        gradients = [
            f.gradient(z, g) for f, z, g in zip(self.flows, positions, egrads, strict=True)
        ]
        return State(positions, points, gradients, values, given)

    def _differentiate(self, points: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        leaves = [x.detach().requires_grad_() for x in points]
        with torch.enable_grad():
            value = _checked(self.function(self.as_point(leaves)))
            summed = value.sum()
        if value.shape != self.batch:
            raise ValueError(
                f"log_density must always return the shape {tuple(self.batch)}, one value a "
                f"chain, got {tuple(value.shape)}"
            )
        egrads: Any = [None] * len(leaves)
        if summed.requires_grad:
            egrads = torch.autograd.grad(summed, leaves, allow_unused=True)
        self.differentiable |= any(g is not None for g in egrads)
        values = value.detach().to(points[0].device).reshape(-1)
        return widen(values), list(map(widen, filled(egrads, leaves)))

    def noise(self, like: Tensor) -> Tensor:
        """Standard normal in each real entry, and in each part of a complex one."""
        noise = _noise(like.shape, self.generator, like.dtype, like.device)
        return noise * math.sqrt(2) if noise.is_complex() else noise

    def uniform(self, like: Tensor) -> Tensor:
        source = like.device if self.generator is None else self.generator.device
        draws = torch.rand(like.shape, generator=self.generator, dtype=like.dtype, device=source)
        return draws.to(like.device)

    def velocities(self, state: State, steps: list[Tensor]) -> list[Tensor]:
        """Standard normal tangent vectors, times the step of each variable."""
        parts = zip(self.flows, state.positions, steps, strict=True)
        return [flow.velocity(z, self.noise(z), step) for flow, z, step in parts]

    def _require_finite(self, start: State) -> None:
        slopes = total([squared(0 * g) for g in start.gradients])
        for values, message in (
            (start.log_density, "log_density is {} at x0{}; start where the density is positive"),
            (slopes, "the gradient of log_density is {} at x0{}; start where it is smooth"),
        ):
            if not values.isfinite().all():
                chain = int(values.isfinite().int().argmin())
                which = f" in chain {chain}" if self.batch else ""
                raise ValueError(message.format(values[chain].item(), which))

    def check(self, steps: list[Tensor]) -> None:
        """Raise unless each chain's value is a differentiable function of its own point alone.

        Some chains take a random step and the others stay, so that any two differ at some time.
        """
        start = self.start
        parts = zip(self.flows, start.positions, self.velocities(start, steps), strict=True)
        moved = self.at([flow.advance(z, w)[0] for flow, z, w in parts], start)
        change = (moved.given - start.given).abs().nan_to_num(0, 0)
        rounding = 16 * self.eps * start.given.abs() + self.eps**0.5 + change / 1000
        index = torch.arange(self.chains, device=change.device)
        for bit in range(-1, (self.chains - 1).bit_length()):
            expected = start if bit < 0 else moved.where((index >> bit) % 2 == 1, start)
            got = self._evaluate(expected.positions, expected.points).given
            if ((got - expected.given).abs() > rounding).any():
                raise ValueError(_RANDOM if bit < 0 else _MIXED)
        if not self.differentiable and change.any():
            raise ValueError(
                "log_density does not depend on x through torch operations, so autograd finds no "
                "gradient; look for .detach(), .item(), NumPy or torch.no_grad"
            )
        if any(leaf._quotient for leaf in self.leaves):
            self._require_invariance(moved)
            for state in (start, moved):
                self._require_no_signs(state, rounding)

    def _require_invariance(self, state: State) -> None:
        egrads = self._differentiate(state.points)[1]
        for leaf, flow, z, g in zip(self.leaves, self.flows, state.positions, egrads, strict=True):
            if not leaf._quotient:
                continue
            vertical = flow.vertical(z, g)
            slope, whole = (total([squared(a)]).sqrt() for a in (vertical, g))
            if (slope > 0.01 + 10 * self.eps**0.5 * whole).any():
                raise ValueError(_BASIS.format(leaf, "are rotated"))

    def _require_no_signs(self, state: State, rounding: Tensor) -> None:
        """No small rotation changes the sign of a real column, so no gradient shows that."""
        generator, known = torch.Generator().manual_seed(0), state.given.isfinite()
        slack = 0.01 + rounding + 16 * self.eps * state.given.abs()
        for i, (leaf, x) in enumerate(zip(self.leaves, state.points, strict=True)):
            if not (leaf._quotient and isinstance(leaf, Frames)):
                continue
            for _ in range(max(16 // self.chains, 2)):
                signs = _noise(x[..., :1, :].shape, generator, torch.float32, x.device).sign()
                points = [*state.points[:i], x * signs, *state.points[i + 1 :]]
                gap = (self._differentiate(points)[0] - state.given).abs()
                if (known & ~(gap <= slack)).any():
                    raise ValueError(_BASIS.format(leaf, "are negated"))


_BASIS = (
    "log_density must have one value for all the matrices that stand for a point of {!r}, but it "
    "changes when their columns {}"
)
_RANDOM = (
    "log_density must give the same value at the same point, but two calls differed; for "
    "minibatches, use manopt.Langevin"
)
_MIXED = (
    "each value of log_density(x) must depend on its own chain's point alone, but they share "
    "points; sum over the axes of one chain only"
)


def _finite_part(a: Tensor) -> Tensor:
    return a.where(a.isfinite(), 0) if a.is_complex() else a.nan_to_num(0, 0, 0)


def _checked(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype not in (torch.float32, torch.float64):
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"log_density must return a float32 or float64 tensor, got {got}")
    return value
