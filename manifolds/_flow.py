"""The geodesic flow, which moves a point and its velocity together and keeps their volume.

A flow has a form of its own for a point, its *position*. It writes tangent vectors in coordinates
whose inner product is the plain one of their entries. Nothing here raises: a chain that overflows
gets NaN.
"""

from typing import Any

import torch
from torch import Tensor

from ._framed import Framed
from ._image import Image
from ._linalg.angles import rotation_exp
from ._linalg.definite import cholesky, congruence
from ._linalg.factorisations import eigh
from ._linalg.newton_schulz import newton_schulz_step
from ._linalg.products import add_product, dot, gram, length, matmul, row_dot, skew, sym
from ._linalg.spectral import from_eigen
from ._linalg.unit_determinant import without_phase
from ._volume import Volume
from .base import Manifold
from .frames._base import flow
from .groups.special_euclidean import _point, _split, _vector
from .spheres.kendall import _centred


class Flow:
    """The defaults serve any manifold that has `exp` and the metric of the surrounding space."""

    #: If the flow keeps another measure than the manifold's volume, its `term` turns a log density
    #: in the volume into one in that measure.
    volume: Volume | None = None

    def __init__(self, manifold: Any) -> None:
        self.manifold, self.rank = manifold, len(manifold.shape)
        self._to_tangent = manifold._unchecked.to_tangent

    def position(self, x: Tensor) -> Tensor:
        return x

    def point(self, z: Tensor, dtype: torch.dtype) -> Tensor:
        """The point at `z`, which is not finite if it is out of the range of `dtype`."""
        return z.to(dtype)

    def tangent(self, z: Tensor, a: Tensor) -> Tensor:
        """The orthogonal projection of `a` onto the coordinates of tangent vectors."""
        return self._to_tangent(z, a)  # type: ignore[no-any-return]

    def velocity(self, z: Tensor, noise: Tensor, step: Tensor) -> Tensor:
        """A velocity from standard normal `noise`, with the scale `step` in each variable."""
        return step * self.tangent(z, noise)

    def gradient(self, z: Tensor, egrad: Tensor) -> Tensor:
        return self.tangent(z, egrad)

    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        """The position and velocity at time 1 on the geodesic that leaves `z` with velocity `w`."""
        z, w = z.contiguous(), w.contiguous()
        end, velocity = torch.func.jvp(lambda v: self.manifold._unchecked.exp(z, v), (w,), (w,))[:2]
        velocity = self.tangent(end, velocity)
        # A step that changes the speed has left the geodesic, as at a wall, and must be rejected.
        before, after = (length(v, self.rank, keepdim=True) for v in (w, velocity))
        return end.where((after - before).abs() <= 1e-6 * before, torch.nan), velocity

    def vertical(self, z: Tensor, egrad: Tensor) -> Tensor:
        """On a quotient, the part of a gradient along the other tensors for the same point."""
        return torch.zeros_like(egrad)

    def pooled(self, squares: Tensor) -> Tensor:
        """The squares of coordinates, as a mean over the dimensions of each variable.

        A variable is a part whose metric may be scaled alone, and leave the geodesics as they are.
        """
        axes = tuple(range(-self.rank, 0))
        return (squares.sum(axes, True) if axes else squares) / max(self.manifold.dim, 1)

    def reflected(self, z: Tensor, noise: Tensor) -> Tensor:
        """`z` in the other connected component, by a random isometry that is its own inverse."""
        frame = z if self.rank == 2 else z.unsqueeze(-1)
        normal = noise.reshape(frame.shape)[..., :1]
        normal = normal / length(normal, 2, keepdim=True)
        return add_product(frame, normal, gram(normal, frame), -2).reshape(z.shape)


class StillFlow(Flow):
    """With no dimension there is one point, or the two points ±z."""

    def tangent(self, z: Tensor, a: Tensor) -> Tensor:
        return torch.zeros_like(a)

    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return z, w

    def reflected(self, z: Tensor, noise: Tensor) -> Tensor:
        return -z


class LinearFlow(Flow):
    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return z + w, w

    def pooled(self, squares: Tensor) -> Tensor:
        return squares


def great_circle(z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    angle = length(w, 1, keepdim=True).clamp_min(1e-30)
    cos, sin = angle.cos(), angle.sin()
    end = torch.addcmul(cos * z, sin / angle, w)
    return end / length(end, 1, keepdim=True), torch.addcmul(cos * w, sin * angle, z, value=-1)


class SphereFlow(Flow):
    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return great_circle(z, w)


class SpheresFlow(Flow):
    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        vectors, restore = self.manifold._vectors, self.manifold._restore
        end, velocity = great_circle(vectors(z), vectors(w))
        return restore(end), restore(velocity)

    def pooled(self, squares: Tensor) -> Tensor:
        spheres = self.manifold
        means: Tensor = spheres._vectors(squares).sum(-1, True) / spheres._sphere.dim
        return spheres._restore(means)  # type: ignore[no-any-return]


class ShapeFlow(Flow):
    """A great circle of pre-shapes that starts horizontal stays so, and is a geodesic of shapes.

    So the volume is that of the shapes, although their orbits under rotation differ in size.
    """

    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        # The kicks would magnify any rounding of the centre.
        end, velocity = great_circle(_centred(z).flatten(-2), _centred(w).flatten(-2))
        return end.view(z.shape), velocity.view(z.shape)

    def vertical(self, z: Tensor, egrad: Tensor) -> Tensor:
        return matmul(z, skew(gram(z, egrad)))


class SimplexFlow(LinearFlow):
    """Straight lines in the log ratios: the position is log x, plus any constant.

    There the boundary is infinitely far away, and every Dirichlet density is log-concave. In the
    volume of the Fisher metric, one with a concentration below ½ has no bound.
    """

    volume = Volume("Lebesgue measure in the log ratios", lambda x: x.log() / 2)

    def position(self, x: Tensor) -> Tensor:
        return x.log()

    def point(self, z: Tensor, dtype: torch.dtype) -> Tensor:
        x = z.softmax(-1).to(dtype)
        return torch.where(x > 0, x, torch.nan)

    def tangent(self, z: Tensor, a: Tensor) -> Tensor:
        return a

    def velocity(self, z: Tensor, noise: Tensor, step: Tensor) -> Tensor:
        """Each entry has the mass 1 / step², and their centre of mass is at rest.

        No kick moves that centre, and no point depends on it. If it drifted, the warm-up would take
        the drift for progress.
        """
        w = step * noise
        return w - row_dot((-2 * step.log()).softmax(-1), w)

    def gradient(self, z: Tensor, egrad: Tensor) -> Tensor:
        x = z.softmax(-1)
        return x * (egrad - row_dot(x, egrad))


class FrameFlow(Flow):
    """Under the metric trace(uᴴv). Every other invariant one has a multiple of its volume.

    On a quotient, such as the subspaces, a geodesic that starts horizontal stays so.
    """

    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        along = gram(z, w)
        turn = skew(along)
        if z.shape[-1] == z.shape[-2]:
            end = newton_schulz_step(matmul(z, rotation_exp(turn)))
            return self._held(end), matmul(end, turn)
        # With w = zA + u, the geodesic is exp(tW) z exp(−tA) for W = 2zAzᴴ + uzᴴ − zuᴴ.
        across = add_product(w, z, along, -1)
        square = gram(across, across)
        stay, leave = flow(turn, square, 1.0)
        end = newton_schulz_step(matmul(z, stay) + matmul(across, leave))
        inward = 2 * matmul(turn, stay) - matmul(square, leave)
        return self._held(end), matmul(z, inward) + matmul(across, stay) - matmul(end, turn)

    def vertical(self, z: Tensor, egrad: Tensor) -> Tensor:
        return matmul(z, skew(gram(z, egrad - self.tangent(z, egrad))))

    def _held(self, end: Tensor) -> Tensor:
        """The exponential of a huge step is finite, but far from orthonormal."""
        excess = dot(end, end, 2, keepdim=True) - end.shape[-1]
        return torch.where(
            excess.abs() < 1e3 * torch.finfo(end.dtype).eps * end.shape[-1], end, torch.nan
        )


class SpecialUnitaryFlow(FrameFlow):
    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        end, velocity = super().advance(z, w)
        return without_phase(end), velocity


class RigidFlow(Flow):
    def __init__(self, manifold: Any) -> None:
        super().__init__(manifold)
        self.rotation = FrameFlow(manifold._parts[0])

    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        (rotation, translation), (turn, shift) = _split(z), _split(w)
        rotation, turn = self.rotation.advance(rotation, turn)
        return _point(rotation, translation + shift), _vector(turn, shift)

    def pooled(self, squares: Tensor) -> Tensor:
        turn, shift = _split(squares)
        return _vector(self.rotation.pooled(turn).expand_as(turn), shift)


class FramedFlow(Flow):
    """Where geodesics are unique, so that parallel transport gives the velocity at the end."""

    manifold: Framed[Any]

    def point(self, z: Tensor, dtype: torch.dtype) -> Tensor:
        return self.manifold._held(z.to(dtype))

    def tangent(self, z: Tensor, a: Tensor) -> Tensor:
        at = self.manifold._locate(z)
        return self.manifold._whiten(at, self.manifold._unwhiten(at, a))

    def gradient(self, z: Tensor, egrad: Tensor) -> Tensor:
        return self.manifold._white_gradient(self.manifold._locate(z), egrad)

    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        manifold = self.manifold
        at = manifold._locate(z)
        end = manifold._exp(at, w)
        return end, w if manifold._flat_chart else manifold._parallel(at, manifold._locate(end), w)

    def pooled(self, squares: Tensor) -> Tensor:
        return squares if self.manifold._flat_chart else super().pooled(squares)


class AffineFlow(FramedFlow):
    """The position is any F with x = FFᴴ, and the coordinates F⁻¹vF⁻ᴴ are constant on the way."""

    def position(self, x: Tensor) -> Tensor:
        return cholesky(sym(x))

    def point(self, z: Tensor, dtype: torch.dtype) -> Tensor:
        return super().point(sym(matmul(z, z.mH)), dtype)

    def tangent(self, z: Tensor, a: Tensor) -> Tensor:
        return sym(a)

    def gradient(self, z: Tensor, egrad: Tensor) -> Tensor:
        return congruence(z.mH, egrad)

    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        values, vectors = eigh(w)
        return matmul(z, from_eigen((values / 2).exp(), vectors)), w


class ImageFlow(Flow):
    """The flow of the core, whose metric is a multiple of that of its image."""

    manifold: Image

    def __init__(self, manifold: Manifold, core: Flow) -> None:
        super().__init__(manifold)
        self.core = core

    def position(self, x: Tensor) -> Tensor:
        return self.manifold._down(x)

    def point(self, z: Tensor, dtype: torch.dtype) -> Tensor:
        return self.manifold._up(z).to(dtype)

    def tangent(self, z: Tensor, a: Tensor) -> Tensor:
        return self.core.tangent(z, a)

    def gradient(self, z: Tensor, egrad: Tensor) -> Tensor:
        return self.core.gradient(z, self._pulled(egrad))

    def vertical(self, z: Tensor, egrad: Tensor) -> Tensor:
        return self.core.vertical(z, self._pulled(egrad))

    def _pulled(self, egrad: Tensor) -> Tensor:
        return self.manifold.scale**2 * self.manifold._pull(egrad)

    def advance(self, z: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return self.core.advance(z, w)
