"""Langevin dynamics (Welling and Teh, 2011), also with momentum (Chen, Fox and Guestrin, 2014)."""

import inspect
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self, cast

import torch
from torch import Tensor

from ..manifolds._diffusion import has_boundary, obstacle
from ..manifolds._host import is_differentiated
from ..manifolds._inputs import choice, integer, number
from ..manifolds._linalg.autograd import refusal
from ..manifolds._motion import Scalar
from ..manifolds._volume import MEASURES, Measure, conversion, volume_of
from ..manifolds.hyperbolic.curvature import Curvature
from ..manifolds.probability.simplex import Simplex
from ..manifolds.product import leaves_of
from ._boundary import on_simplex, tamed_share
from ._noise import Noise
from ._rule import Context, Slot, State, declare
from .base import Stepper

_DENSITY = "exp(−cost / temperature)"
_JUMPS = (
    "a Langevin step near the boundary of Simplex is not differentiable: it draws from a Bessel "
    "process, and that draw jumps as the point, the gradient and the rate vary. Use finite "
    "differences of a mean, or take the steps on Positive and divide the points by their sums"
)


@dataclass(frozen=True)
class Langevin(Stepper):
    """As the rate goes to 0, this samples the density exp(−cost / temperature).

    `measure` says what that density is with respect to: the "entries" of a point, as in
    `torch.distributions`, or the Riemannian "volume". At a positive temperature it is required
    where the two give different laws, as on `Positive`, `Simplex`, `SPD` and in hyperbolic space.

    With a standard normal tangent vector ξ, `p = momentum p + √lr g + √(2 T (1 − momentum)) ξ`, and
    the step is `−√lr p`. At temperature 0 and a constant rate, this is undampened `Momentum`.

    The rate may change freely. As in the leapfrog method, half of the gradient's kick belongs to
    the last move and is damped with it, so the √lr of `g` is a mean of this rate's and the last's.
    The first step draws `p` in equilibrium, so that to start anew does not cool the chain.

    Near the boundary of `Simplex` the step is that of a Bessel process, so that sparse Dirichlet
    laws are right too; a derivative through that step raises `NotImplementedError`. At other
    boundaries, a step that such a density throws across them fails.

    The noise follows from `seed`, or by default from torch's generator when the state is made.
    """

    temperature: float = 1.0
    momentum: float = 0.0
    _: KW_ONLY
    seed: int | None = None
    measure: Measure | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "temperature", number("temperature", self.temperature))
        object.__setattr__(self, "momentum", number("momentum", self.momentum, below=1))
        if self.seed is not None:
            object.__setattr__(self, "seed", integer("seed", self.seed, 0))
        choice("measure", self.measure, MEASURES)
        super().__post_init__()
        for _, leaf in leaves_of(self.manifold) if self.temperature else []:
            reason = obstacle(leaf, self.momentum > 0)
            if isinstance(getattr(leaf, "c", None), Curvature) and leaf._is_learned():
                reason = "its volume changes with the learned curvature; give c as a number"
            if reason:
                raise ValueError(f"Langevin cannot sample on {leaf!r}: {reason}")
            conversion(leaf, self.measure, _DENSITY)

    def _derive(self) -> None:
        if "measure" not in vars(self):
            self._assume_volume()

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        if "measure" in arguments or "measure" not in inspect.signature(cls).parameters:
            return super()._from_arguments(arguments)
        stepper = super()._from_arguments(arguments | {"measure": "volume"})
        stepper._assume_volume()
        return stepper

    def _assume_volume(self) -> None:
        """A stored stepper that names no measure samples the volume."""
        differ = any(volume_of(leaf) for _, leaf in leaves_of(self.manifold))
        object.__setattr__(self, "measure", "volume" if differ else None)

    @property
    def draws_noise(self) -> bool:
        return True

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        slots = {"momentum": Slot("tangent"), "root_rate": Slot("free", shape=())}
        return slots if self.momentum else {}

    @declare(coordinate_free=True, pure=True)
    def direction(self, g: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        if not (self.temperature or self.momentum):
            return g, {}
        if self.temperature and self.measure == "entries":
            g = self._in_volume(g, context)
        if self.temperature and has_boundary(context.manifold):  # Then there is no momentum.
            return self._with_boundary(g, context), {}
        inverse_root = _inverse_root(context.lr)
        root = context.lr * inverse_root
        spread: Scalar = math.sqrt(2 * self.temperature * (1 - self.momentum))
        if self.momentum:
            root = torch.zeros_like(state["root_rate"]) + root
            begun = context.step > 1
            last = torch.where(begun, state["root_rate"], 0 if self.temperature else root)
            spread *= torch.where(begun, 1, torch.full_like(root, (1 - self.momentum**2) ** -0.5))
            kick = torch.add(root, last, alpha=self.momentum) / (1 + self.momentum)
            p = torch.add(g * kick, state["momentum"], alpha=self.momentum)
        else:
            p = g * root
        if self.temperature:
            p = p + spread * context.noise()
        slots: dict[str, Any] = {"momentum": p, "root_rate": root} if self.momentum else {}
        return p * inverse_root, slots

    def _with_boundary(self, g: Tensor, context: Context) -> Tensor:
        """The direction on a manifold near whose boundary the drift may be singular."""
        noise = cast(Noise, context.noise)
        unit, inverse_root = noise.unit, _inverse_root(context.lr)
        shake = noise() * (math.sqrt(2 * self.temperature) * inverse_root)
        time = g.real.new_zeros(()) + context.lr * (self.temperature * unit**2)
        slope = g / (self.temperature * unit)
        if isinstance(noise.diffusion.own, Simplex):
            stiff, step = on_simplex(noise, slope, time)
            explicit, bessel = g + shake, (step * (inverse_root**2 / -unit)).detach()
            if is_differentiated(explicit):
                bessel = bessel + refusal(explicit, stiff, _JUMPS)
            return torch.where(stiff, bessel, explicit)
        return g * tamed_share(noise.diffusion, context.point, slope, time) + shake

    def _in_volume(self, g: Tensor, context: Context) -> Tensor:
        """The gradient of cost − temperature · term, which has the same law in the volume."""
        volume = conversion(context.manifold, self.measure, _DENSITY)
        if volume is None:
            return g
        if torch.is_grad_enabled() and not volume.smooth:
            raise NotImplementedError(
                f"a step with measure='entries' is not differentiable on {context.manifold!r}, "
                "since that needs second derivatives of eigenvalues; use measure='volume'"
            )
        noise = cast(Noise, context.noise)
        slope = noise.diffusion.gradient(context.point, volume.with_gradient(context.point)[1])
        return g - (self.temperature * noise.unit * slope).to(g.dtype)


def _inverse_root(lr: Scalar) -> Scalar:
    """1 / √lr; at the rate 0, where nothing moves, 1."""
    if isinstance(lr, Tensor):
        return torch.where(lr > 0, lr, 1).rsqrt()
    return 1 / math.sqrt(lr) if lr > 1e-70 else 1.0  # Below that, float32 would overflow.
