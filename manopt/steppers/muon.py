"""Muon (Jordan et al., 2024): steepest descent in the spectral norm, within the tangent space."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Literal, TypeAlias

from torch import Tensor

from ..manifolds import Euclidean, Manifold
from ..manifolds._inputs import choice, flag, integer, number, per_point
from ..manifolds._linalg.products import length
from ..manifolds.product import leaves_of
from ._matrix_sign import over, quintic, rescaled, sign
from ._rule import Context, Slot, State, declare
from ._steepest import steepest
from .base import Stepper

Adjustment: TypeAlias = Literal["original", "match_rms_adamw", "spectral_unclamped"] | None
_GEOMETRY = ("project", "to_tangent", "inner")


@dataclass(frozen=True)
class Muon(Stepper):
    """`d` is the tangent vector of spectral norm 1 that has most in common with the momentum `u`.

    `m = momentum m + (1 − momentum) g`, and `u = m`, or with `nesterov` that average taken again.
    A point is read as a matrix: axes after the first are flattened, and a vector is one column, so
    that `d = u / ‖u‖`. That also holds under another metric than the surrounding space's.

    On `Euclidean` this is `torch.optim.Muon`, whose rough iteration `ns_coefficients`, `eps` and
    `ns_steps` describe; `ns_steps=None` gives the maximiser there too, and `ns_bfloat16` torch's
    precision. `adjust_lr_fn` scales `d` by the shape; off `Euclidean`, only "match_rms_adamw" does.
    """

    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int | None = 5
    adjust_lr_fn: Adjustment = None
    _: KW_ONLY
    ns_bfloat16: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "momentum", number("momentum", self.momentum, below=1))
        object.__setattr__(self, "nesterov", flag("nesterov", self.nesterov))
        given = self.ns_coefficients
        if not (
            isinstance(given, (tuple, list))
            and len(given) == 3
            and all(isinstance(c, Real) and math.isfinite(c) for c in given)
        ):
            raise ValueError(f"ns_coefficients must be three finite numbers, got {given!r}")
        object.__setattr__(self, "ns_coefficients", tuple(map(float, given)))
        object.__setattr__(self, "eps", number("eps", self.eps))
        if self.ns_steps is not None:
            object.__setattr__(self, "ns_steps", integer("ns_steps", self.ns_steps, 0))
            if self.ns_steps >= 100:
                raise ValueError(f"ns_steps must be below 100, or None, got {self.ns_steps}")
        adjustments = (None, "original", "match_rms_adamw", "spectral_unclamped")
        choice("adjust_lr_fn", self.adjust_lr_fn, adjustments)
        object.__setattr__(self, "ns_bfloat16", flag("ns_bfloat16", self.ns_bfloat16))
        if self.ns_bfloat16 and self.ns_steps is None:
            raise ValueError("ns_bfloat16=True is too rough for the maximiser of ns_steps=None")
        super().__post_init__()

    @property
    def per_tensor(self) -> bool:
        return True

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"momentum_buffer": Slot("tangent")}

    def _longest(self) -> float:
        leaves = [leaf for _, leaf in leaves_of(self.manifold)]
        if any(None in leaf.shape for leaf in leaves):
            return math.inf
        shapes = [(leaf, _as_matrix(leaf, leaf.shape)) for leaf in leaves]
        # Torch's iteration overshoots, but flat space has no retraction to plan.
        return max(1.01 * self._gain(leaf, *own) * math.sqrt(min(own)) for leaf, own in shapes)

    @declare(pointwise=True, pure=True, longest=_longest)
    def direction(self, g: Tensor, state: State, context: Context) -> tuple[Tensor, State]:
        manifold, x, rank = context.manifold, context.point, len(context.manifold.shape)
        m = state["momentum_buffer"].lerp(g, 1 - self.momentum)
        u, factor = rescaled(g.lerp(m, self.momentum) if self.nesterov else m, rank)
        shape = _as_matrix(manifold, g.shape[g.ndim - rank :])
        if _is_flat(manifold):
            batch = g.shape[: g.ndim - rank]
            floor = self.eps * factor.reshape(*batch, 1, 1)
            d = self._in_flat_space(u.reshape(*batch, *shape), floor, rank).reshape(g.shape)
        elif not manifold._ambient_metric:
            d = over(u, per_point(manifold, manifold._unchecked.norm(x, u)))
        else:
            # What rounding leaves of a gradient that is almost normal is far from tangent.
            u, _ = rescaled(manifold._unchecked.to_tangent(x, u), rank)
            vector = min(shape) <= 1
            d = over(u, length(u, rank, True)) if vector else steepest(manifold, x, u, shape)
        return d * self._gain(manifold, *shape), {"momentum_buffer": m}

    def _in_flat_space(self, u: Tensor, floor: Tensor, rank: int) -> Tensor:
        if rank < 2:
            return over(u, length(u, 2, keepdim=True).maximum(floor))
        if self.ns_steps is None:
            return sign(u)
        if self.ns_bfloat16 and not u.is_complex():
            rough = quintic(u.bfloat16(), self.ns_coefficients, self.ns_steps, floor.bfloat16())
            return rough.to(u.dtype)
        return quintic(u, self.ns_coefficients, self.ns_steps, floor)

    def _gain(self, manifold: Manifold, rows: int, columns: int) -> float:
        # The other factors suit a weight whose own norm grows with its shape.
        scaled = self.adjust_lr_fn == "match_rms_adamw" or _is_flat(manifold)
        return self._shape_factor(rows, columns) if scaled else 1.0

    def _shape_factor(self, rows: int, columns: int) -> float:
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        ratio = math.sqrt(rows / max(columns, 1))
        return ratio if self.adjust_lr_fn == "spectral_unclamped" else max(ratio, 1.0)


def _is_flat(manifold: Manifold) -> bool:
    return isinstance(manifold, Euclidean) and manifold._replaced.isdisjoint(_GEOMETRY)


def _as_matrix(manifold: Manifold, shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) < 2 or not manifold._ambient_metric:
        return math.prod(shape), 1
    return shape[0], math.prod(shape[1:])
