"""Layers of a hyperbolic network, for `PoincareBall` and `Lorentz`."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from .._shards import assign
from ..manifolds import Curvature, Manifold
from ..manifolds._inputs import (
    check_dtype,
    flag,
    integer,
    is_autocast,
    point_dtype,
    positive,
    working_dtype,
)
from ..manifolds._torch import members
from ..manifolds.base import Device
from ..manifolds.hyperbolic import _maps
from ..manifolds.hyperbolic._base import Hyperbolic
from ._layers import constrain

# √c times the typical distance of a new embedding from the origin.
_START = 1e-2


class _Layer(torch.nn.Module):
    """A layer that holds the `Curvature` of its manifold, for it to be trained and saved."""

    def __setattr__(self, name: str, value: Any) -> None:
        held = members(self)[1].get(name) if isinstance(value, Curvature) else None
        # The copies that `DataParallel` makes have no parameter.
        if isinstance(held, Curvature) and value is not held and list(value.parameters()):
            raise AttributeError(
                f"{name} is that of the layer's manifold, and cannot be replaced; make the layer "
                "on a manifold that has the new Curvature"
            )
        super().__setattr__(name, value)


class ToHyperbolic(_Layer):
    """Features `(..., n)` as points: the exponential map at the origin.

    A point is as far from the origin as its features are long. Those longer than `max_norm` are
    first cut to that length; with None they are not.
    """

    def __init__(self, manifold: Manifold, max_norm: float | None = 2.0) -> None:
        super().__init__()
        self.manifold = _adopt(self, "", manifold)
        self.max_norm = _read_max_norm(max_norm)

    def forward(self, features: Tensor) -> Tensor:
        features, dtype = _read("features", features, self.manifold.n, self.manifold)
        return _maps.exp_at_origin(self.manifold, features, self.max_norm, dtype)

    def extra_repr(self) -> str:
        return f"{self.manifold!r}, max_norm={self.max_norm}"


class FromHyperbolic(_Layer):
    """Points as features `(..., n)`: the logarithm at the origin, which undoes `ToHyperbolic`."""

    def __init__(self, manifold: Manifold) -> None:
        super().__init__()
        self.manifold = _adopt(self, "", manifold)

    def forward(self, x: Tensor) -> Tensor:
        x, dtype = _read("x", x, self.manifold.shape[0], self.manifold)
        return _as(_maps.log_at_origin(self.manifold, x), dtype)

    def extra_repr(self) -> str:
        return repr(self.manifold)


class _Hyperplanes(_Layer):
    """A hyperplane for each row of `weight`. Neither that nor `bias` is constrained."""

    bias: torch.nn.Parameter | None

    def __init__(
        self, count: int, n: int, bias: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        like: dict[str, Any] = {"device": device, "dtype": point_dtype(dtype, False)}
        self.weight = torch.nn.Parameter(torch.empty(count, n, **like))
        offsets = torch.nn.Parameter(torch.empty(count, **like)) if flag("bias", bias) else None
        self.register_parameter("bias", offsets)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Random hyperplanes through the origin, which on average lengthen no vector."""
        # Far out, distances grow by the length of a row, so none may be longer than 1.
        rows, columns = self.weight.shape
        directions = torch.nn.functional.normalize(torch.nn.init.normal_(self.weight), dim=1)
        self.weight.copy_(directions * math.sqrt(min(1, columns / rows)))
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def _logits(self, manifold: Hyperbolic, x: Tensor) -> tuple[Tensor, torch.dtype]:
        """The logits in at least single precision, and the dtype of the layer's result."""
        weight, given = self.weight, self.bias
        x, dtype = _read("x", x, manifold.shape[0], manifold, weight.dtype)
        bias = weight.new_zeros(weight.shape[0]) if given is None else given
        return _maps.logits(manifold, x, _as(weight, x.dtype), _as(bias, x.dtype)), dtype


class HyperbolicLogits(_Hyperplanes):
    """The logits `(..., classes)` of points, for multinomial logistic regression.

    Logit k is |w| times the signed distance from a hyperplane, for row w of `weight`. The
    hyperplane is orthogonal to w, and the origin is at the signed distance `bias[k]` from it.
    """

    def __init__(
        self,
        manifold: Manifold,
        classes: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        n = _hyperbolic("manifold", manifold).n
        super().__init__(integer("classes", classes, 1), n, bias, device, dtype)
        self.manifold, self.classes = _adopt(self, "", manifold), int(classes)

    def forward(self, x: Tensor) -> Tensor:
        logits, dtype = self._logits(self.manifold, x)
        return _as(logits, dtype)

    def extra_repr(self) -> str:
        return f"{self.manifold!r}, {self.classes}, bias={self.bias is not None}"


class HyperbolicLinear(_Hyperplanes):
    """From one hyperbolic space to another, of any model, dimension and curvature.

    The signed distances of the result from the coordinate hyperplanes are the `HyperbolicLogits` of
    the input. If given, `max_norm` cuts the length of that vector, and so bounds the distance of
    the result from the origin.
    """

    def __init__(
        self,
        in_manifold: Manifold,
        out_manifold: Manifold,
        *,
        bias: bool = True,
        max_norm: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        n = _hyperbolic("in_manifold", in_manifold).n
        super().__init__(_hyperbolic("out_manifold", out_manifold).n, n, bias, device, dtype)
        self.in_manifold = _adopt(self, "in_", in_manifold)
        self.out_manifold = _adopt(self, "out_", out_manifold)
        self.max_norm = _read_max_norm(max_norm)

    def forward(self, x: Tensor) -> Tensor:
        distances, dtype = self._logits(self.in_manifold, x)
        return _maps.from_distances(self.out_manifold, distances, self.max_norm, dtype)

    def extra_repr(self) -> str:
        options = f"bias={self.bias is not None}, max_norm={self.max_norm}"
        return f"{self.in_manifold!r}, {self.out_manifold!r}, {options}"


class HyperbolicEmbedding(_Layer, torch.nn.Embedding):
    """A table of `count` points, which start near the origin.

    Its weight is constrained, so it needs an optimizer of `manopt.optim`.
    """

    def __init__(
        self,
        count: int,
        manifold: Manifold,
        sparse: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = integer("count", count, 1), _hyperbolic("manifold", manifold).shape[0]
        weight = torch.empty(shape, device=device, dtype=point_dtype(dtype, False))
        super().__init__(*shape, sparse=flag("sparse", sparse), _weight=weight)
        self.manifold = _adopt(self, "", manifold)
        self.reset_parameters()
        constrain(self, "weight", manifold)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, embeddings: Tensor, freeze: bool = True, *, manifold: Manifold, sparse: bool = False
    ) -> Self:
        """A table that holds a copy of these points. As torch's, it is frozen by default."""
        manifold = _hyperbolic("manifold", manifold)
        size = manifold.shape[0]
        _read("embeddings", embeddings, size, manifold)
        if embeddings.ndim != 2:
            shape = tuple(embeddings.shape)
            raise ValueError(f"embeddings must have shape (count, {size}), got {shape}")
        if not (inside := manifold.contains(embeddings)).all():
            raise ValueError(
                f"embeddings must be points of {manifold!r}, but row {int((~inside).nonzero()[0])} "
                "is not; manopt.nn.ToHyperbolic turns features into points"
            )
        like: dict[str, Any] = {"device": embeddings.device, "dtype": embeddings.dtype}
        table = cls(len(embeddings), manifold, sparse, **like)
        with torch.no_grad():
            table.weight.copy_(embeddings)
        table.weight.requires_grad_(not flag("freeze", freeze))
        return table

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Gaussian points about 0.01/√c from the origin, where none is yet above another."""
        weight = self.weight
        if not weight.is_meta:
            noise = torch.randn(
                weight.shape, dtype=working_dtype(weight.dtype), device=weight.device
            )
            assign(weight, self.manifold._draw(_START * noise))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.manifold!r}, sparse={self.sparse}"


def _hyperbolic(name: str, manifold: object) -> Hyperbolic:
    if not isinstance(manifold, Hyperbolic):
        raise TypeError(f"{name} must be a PoincareBall or a Lorentz, got {manifold!r}")
    return manifold


def _adopt(layer: torch.nn.Module, prefix: str, manifold: object) -> Hyperbolic:
    """`manifold`, whose `Curvature` joins the layer, to be trained and saved with it."""
    known = _hyperbolic(f"{prefix}manifold", manifold)
    if isinstance(known.c, Curvature):
        layer.add_module(f"{prefix}curvature", known.c)
    return known


def _read_max_norm(max_norm: float | None) -> float | None:
    return None if max_norm is None else positive("max_norm", max_norm)


def _read(
    name: str, a: Tensor, size: int, manifold: Hyperbolic, other: torch.dtype | None = None
) -> tuple[Tensor, torch.dtype]:
    """The input in at least single precision, and the dtype of the result.

    That is the wider of its own and `other`, and under autocast at least float32.
    """
    if not isinstance(a, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(a).__name__}")
    check_dtype(name, a.dtype, False)
    if a.shape[-1:] != (size,):
        raise ValueError(
            f"{name} must have shape (..., {size}) on {manifold!r}, got {tuple(a.shape)}"
        )
    dtype = a.dtype if other in (None, a.dtype) else torch.promote_types(a.dtype, other)
    working = working_dtype(dtype)
    return _as(a, working), working if working != dtype and is_autocast(a) else dtype


def _as(a: Tensor, dtype: torch.dtype) -> Tensor:
    return a if a.dtype == dtype else a.to(dtype)  # The comparison costs a tenth of the call.
