"""geoopt's manifolds behind this library's interface.

geoopt is never imported here: whoever holds one of its objects has imported it already.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._inputs import in_field, integer
from ._linalg.factorisations import matrix_rank
from ._linalg.products import add_product, gram, plus_adjoint
from ._motion import Motion
from ._operations import missing
from .base import Device, Manifold


def from_geoopt(manifold: Any, *shape: int) -> Manifold:
    """A geoopt manifold as a `Manifold`, whose points have this shape.

    Steppers, layers and products take a geoopt manifold as it is. But geoopt's do not know the size
    of their points, so give the shape here if you need `dim` or `random_point`.
    """
    if not _is_a(manifold, "Manifold"):
        raise TypeError(
            f"manifold must be a geoopt manifold, got {manifold!r}; "
            'geoopt comes with `pip install ".[geoopt]"` in a clone of manopt'
        )
    if shape and len(shape) != manifold.ndim:
        raise ValueError(f"shape must have {manifold.ndim} sizes for {manifold!r}, got {shape}")
    sizes = tuple(integer("each size in shape", size, 1) for size in shape)
    return Geoopt(manifold, sizes or (None,) * manifold.ndim)


def adapted(manifold: Any) -> Any:
    """`manifold`, wrapped if it is geoopt's."""
    return from_geoopt(manifold) if _is_a(manifold, "Manifold") else manifold


def is_geoopt_parameter(tensor: Any) -> bool:
    """Whether `tensor` carries a geoopt manifold that constrains it."""
    return _is_a(tensor, "ManifoldTensor") and not _is_a(tensor.manifold, "Euclidean")


@dataclass(frozen=True, repr=False)
class Geoopt(Manifold):
    """The adapter. A size of None in the shape stands for any."""

    wrapped: Any
    sizes: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"geoopt.{type(self.wrapped).__name__}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    @property
    def dim(self) -> int:
        x = self.random_point(generator=torch.Generator().manual_seed(0))
        basis = torch.eye(x.numel(), dtype=x.dtype, device=x.device).view(-1, *x.shape)
        if self._complex:
            gradients = torch.view_as_real(
                self.riemannian_gradient(x, torch.cat([basis, 1j * basis]))
            )
        else:
            gradients = self.riemannian_gradient(x, basis)
        return matrix_rank(gradients.flatten(1), rtol=1e-4)

    @property
    def constant_norm(self) -> bool:  # type: ignore[override]
        return _is_a(self.wrapped, "Sphere", "Stiefel")

    @property
    def _complex(self) -> bool:
        return _is_a(_unscaled(self.wrapped), "UpperHalf", "BoundedDomain")

    def project(self, a: Tensor) -> Tensor:
        return self._call("projx", a)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        if _is_a(self.wrapped, "CanonicalStiefel"):  # Its own is no projection: it doubles a part.
            return add_product(a, x, plus_adjoint(gram(x, a)), -0.5)
        return self._call("proju", x, a)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        if _is_a(self.wrapped, "Lorentz"):  # Its own moves the point even for a zero step.
            return self._call("projx", x + v)
        if _is_a(self.wrapped, "CanonicalStiefel"):  # Its own doubles the part along x.
            v = add_product(v, x, gram(x, v), -0.5)
        return self._call("retr", x, v)

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        try:
            return self._call("transp", x, y, v)
        except NotImplementedError:
            return self._unchecked.to_tangent(y, v)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        # Without keepdim, the ball broadcasts one point's metric against another's vector.
        values = self._call("inner", x, u, v, keepdim=True).real
        batch = torch.broadcast_shapes(x.shape, u.shape, v.shape)
        return values.reshape(batch[: len(batch) - len(self.shape)])

    def riemannian_gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        # A copy, since the one of Lorentz negates a part of its argument in place.
        return self._call("egrad2rgrad", x, egrad.clone())

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        raise missing(self, "riemannian_hessian")

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        if _is_a(self.wrapped, "CanonicalStiefel", "BirkhoffPolytope"):
            raise missing(self, "exp")  # Their `expmap` is only a retraction.
        return self._call("expmap", x, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self._call("logmap", x, y)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        return self._call("dist", x, y).real

    def random_point(
        self,
        *batch: int,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> Tensor:
        """A draw by geoopt's own `random` or, where it has none, the projection of noise."""
        if None in self.shape:
            raise ValueError(
                f"{self!r} does not know the shape of its points; "
                "give it with manopt.from_geoopt(manifold, *shape)"
            )
        drawing = _unscaled(self.wrapped)
        if type(drawing).random is sys.modules["geoopt"].Manifold.random:
            noise: Tensor = super().random_point(
                *batch, generator=generator, dtype=dtype, device=device
            )
            return noise
        with nullcontext() if generator is None else _seeded(drawing, generator):
            x: Tensor = drawing.random(*batch, *self.shape)
        # Drawn in geoopt's own dtype, and projected again in ours.
        x = x.detach().as_subclass(Tensor).to(device, dtype and in_field(dtype, self._complex))
        return self._call("projx", x).detach()

    def _call(self, name: str, *tensors: Tensor, **options: Any) -> Tensor:
        try:
            result: Tensor = getattr(self.wrapped, name)(
                *torch.broadcast_tensors(*tensors), **options
            )
        except NotImplementedError:
            raise missing(self, name) from None
        return result.to(tensors[0].dtype)

    def _defect(self, x: Tensor) -> Tensor:
        ball = _unscaled(self.wrapped)
        if not _is_a(ball, "Stereographic"):
            return super()._defect(x)
        # Its projection keeps a margin from the rim, which a learned curvature may move inwards.
        return torch.where(ball.k * x.square().sum(-1) > -1, 0.0, math.inf)

    def _motion(self, own_coordinates: bool) -> Motion:
        return _GeooptMotion(self)

    def _is_learned(self) -> bool:
        return _is_a(_unscaled(self.wrapped), "Lorentz") and _unscaled(self.wrapped).k.requires_grad

    def _arguments(self) -> dict[str, Any]:
        raise TypeError(
            f"{self!r} is a torch module and has no config; use torch.save for point and state"
        )


class _GeooptMotion(Motion):
    """Steps as geoopt's optimizers do: some of its manifolds transport only along a retraction."""

    def __init__(self, manifold: Geoopt) -> None:
        super().__init__(manifold)
        self.wrapped = manifold.wrapped
        self.squares_entries = _is_a(_unscaled(self.wrapped), "Euclidean", "ProductManifold")

    def square(self, x: Tensor, w: Tensor) -> Tensor:
        if self.squares_entries:
            square: Tensor = self.wrapped.component_inner(x, w)
            return square.to(x.dtype)
        return super().square(x, w)

    def travel(
        self, x: Tensor, step: Tensor, vectors: list[Tensor], reach: float | None
    ) -> tuple[Tensor, list[Tensor]]:
        moves = [self.wrapped.retr_transp(x, step, v) for v in vectors]
        y = moves[0][0] if moves else self.wrapped.retr(x, step)
        return y.to(x.dtype), [carried.to(x.dtype) for _, carried in moves]


@contextmanager
def _seeded(manifold: Any, generator: torch.Generator) -> Iterator[None]:
    """geoopt takes no generator, so ours seeds a fork of the global ones that it may draw from.

    No other device is touched: a plain `fork_rng` starts every GPU, and `manual_seed` seeds each.
    """
    seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    held = {a.device for a in (*manifold.parameters(), *manifold.buffers())}
    with ExitStack() as forks:
        forks.enter_context(torch.random.fork_rng([]))
        torch.default_generator.manual_seed(seed)
        for device in held | {torch.get_default_device()}:
            if device.type not in ("cpu", "meta"):
                forks.enter_context(torch.random.fork_rng([device], device_type=device.type))
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
        yield


def _unscaled(manifold: Any) -> Any:
    return _unscaled(manifold.base) if _is_a(manifold, "Scaled") else manifold


def _is_a(value: Any, *names: str) -> bool:
    geoopt = sys.modules.get("geoopt")
    return geoopt is not None and isinstance(value, tuple(getattr(geoopt, name) for name in names))
