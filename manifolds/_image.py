"""A manifold that is the image of another under a linear map."""

import math
from typing import Any

import torch
from torch import Tensor

from ._inputs import like_point, working_dtype
from ._linalg.products import widen
from .base import Manifold


class Image(Manifold):
    """The points `_up(z)` for `z` on `core`, with distances that are `scale` times those there."""

    core: Manifold
    scale = 1.0
    _ambient_metric = False

    def _up(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def _down(self, x: Tensor) -> Tensor:
        """The `z` whose image is nearest to `x`."""
        raise NotImplementedError

    def _pull(self, egrad: Tensor) -> Tensor:
        """The adjoint of `_up`, over the square of `scale`."""
        raise NotImplementedError

    @property
    def dim(self) -> int:
        return self.core.dim

    @property
    def _complex(self) -> bool:
        return self.core._complex

    def _there(self, operation: str, *tensors: Tensor) -> Tensor:
        # In double precision, so that the map's rounding does not swamp small distances.
        lowered = [self._down(widen(a)) for a in tensors]
        result: Tensor = getattr(self.core._unchecked, operation)(*lowered)
        return result

    def _through(self, operation: str, *tensors: Tensor) -> Tensor:
        return self._up(self._there(operation, *tensors)).to(tensors[0].dtype).contiguous()

    def project(self, a: Tensor) -> Tensor:
        return self._through("project", a)

    def to_tangent(self, x: Tensor, a: Tensor) -> Tensor:
        return self._through("to_tangent", x, a)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return self._through("retract", x, v)

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._through("transport", x, y, v)

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self._through("exp", x, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self._through("log", x, y)

    def parallel_transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._through("parallel_transport", x, y, v)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return like_point(self.scale**2 * self._there("inner", x, u, v), x)

    def norm(self, x: Tensor, v: Tensor) -> Tensor:
        return like_point(self.scale * self._there("norm", x, v), x)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        return like_point(self.scale * self._there("dist", x, y), x)

    def riemannian_gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        there = self.core._unchecked.riemannian_gradient(
            self._down(widen(x)), self._pull(widen(egrad))
        )
        return self._up(there).to(x.dtype)

    def riemannian_hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        z, w = self._down(widen(x)), self._down(widen(v))
        covectors = self._pull(widen(egrad)), self._pull(widen(ehess_v))
        return self._up(self.core._unchecked.riemannian_hessian(z, *covectors, w)).to(x.dtype)

    def random_point(self, *batch: int, **options: Any) -> Tensor:
        dtype = options.pop("dtype", None) or torch.get_default_dtype()
        z = self.core.random_point(*batch, dtype=working_dtype(dtype), **options)
        x = self._up(self.core.project(widen(z)))
        return x.to(z.dtype if z.is_complex() else dtype)

    def _stride(self, x: Tensor, noise: Tensor) -> Tensor:
        rows = self.core.shape[0]
        there = self.core._unchecked.to_tangent(self._down(widen(x)), self._cropped(widen(noise)))
        return self._up(there / math.sqrt(rows)).to(x.dtype)

    def _cropped(self, a: Tensor) -> Tensor:
        """`a`, cut to the shape of the core's points."""
        return a

    def _retract_within(self, x: Tensor, v: Tensor, reach: float | None) -> Tensor:
        # The margin is for rounding that the map magnifies.
        reach = None if reach is None else 1.5 * reach + 0.01
        z = self.core._retract_within(self._down(widen(x)), self._down(widen(v)), reach)
        return self._up(z).to(x.dtype).contiguous()

    def _toward(self, x: Tensor, y: Tensor) -> Tensor:
        return self._up(self.core._toward(self._down(widen(x)), self._down(widen(y)))).to(x.dtype)

    def _components(self, x: Tensor) -> list[Tensor]:
        others = self.core._components(self._down(widen(x)))[1:]
        return [x, *(self._up(z).to(x.dtype) for z in others)]
