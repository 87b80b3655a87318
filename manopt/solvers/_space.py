"""A batch of problems as the rows of one matrix.

Points and tangent vectors are (problems, entries) tensors, whatever the manifold, so that methods
do their linear algebra once. Points keep the user's dtype. Vectors and numbers are float64, and a
number for each problem is a column, which broadcasts against rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from .._kernels import Kernel, select
from ..manifolds import Euclidean, Manifold
from ..manifolds._host import on_host
from ..manifolds._inputs import has_double, real_dtype
from ..manifolds._linalg.factorisations import matrix_rank
from ..manifolds._linalg.products import widen
from ..manifolds.base import Point
from ..manifolds.product import leaf_weights, leaves_of, unflatten
from ._arrays import Array, on_device

# On an accelerator a frame is retracted without reading any value, and is NaN after a longer step.
_LONGEST_STEP = 100.0
# Fixed random rows of up to so many numbers are kept, since seeding takes longer than a small step.
_MOST_KEPT = 2**15
_BROADCASTING = ("transport", "inner", "riemannian_hessian")


class Space:
    """The geometry of rows. Rows may be stacked along further leading axes."""

    #: A row of flags for the entries that may move; None if all may.
    free: Tensor | None = None
    #: Whether points and gradients have been seen to be far from the ends of float64's range, so
    #: that a length needs no care. None until the first is seen.
    moderate: bool | None = None

    def __init__(
        self,
        manifold: Manifold,
        tensors: list[Tensor],
        batch: tuple[int, ...],
        single: bool = False,
    ) -> None:
        if not has_double(tensors[0]):
            device = tensors[0].device.type
            raise TypeError(
                f"solvers and checks compute in float64, which the device {device!r} lacks; keep "
                f"the point on the CPU, and give the cost as lambda x: cost(x.to({device!r})).cpu()"
            )
        self.manifold, self.batch, self.count = manifold, batch, math.prod(batch)
        pairs = zip(leaves_of(manifold), tensors, strict=True)
        self.leaves = [recognised(leaf, x) for (_, leaf), x in pairs]
        self.shapes = [tuple(tensor.shape) for tensor in tensors]
        # A complex entry takes two places in a row.
        self.sizes = [math.prod(a.shape[len(batch) :]) * (1 + a.is_complex()) for a in tensors]
        self.width = sum(self.sizes)
        self.dtype, self.device = real_dtype(tensors[0]), tensors[0].device
        #: Whether the cost comes in float32, which then limits the precision of any point.
        self.single = single
        self.eps: float = torch.finfo(torch.float32 if single else self.dtype).eps
        #: Whether the metric is that of the rows themselves, up to the weights of a product.
        self.ambient = all(leaf._ambient_metric for leaf in self.leaves)
        self.simple = len(self.leaves) == 1 and not self.leaves[0]._complex
        self.plain = not any(leaf._replaced for leaf in self.leaves)
        self._blind = self.plain and not on_host(tensors[0])
        #: Whether a step can leave the range of the manifold, which gives NaN.
        self.limited = self._blind or any(leaf._limit(self.dtype) for leaf in self.leaves)
        self.start = self.join(tensors)
        self.wide = torch.float64
        self.leaf_weights = leaf_weights(manifold)
        #: What the metric is multiplied by at each entry; None if that is 1 throughout.
        self.weights: Tensor | None = None
        if set(self.leaf_weights) != {1}:
            weights = zip(self.leaf_weights, self.sizes, strict=True)
            self.weights = torch.cat([self.column(w)[:1].expand(-1, n) for w, n in weights], -1)
        #: Whether the rows themselves are the points, with no constraint and no weight.
        self.euclidean = self.weights is None and all(type(a) is Euclidean for a in self.leaves)
        self._kernels: dict[tuple[str, torch.dtype], Kernel | None] = {}

    @functools.cached_property
    def dim(self) -> int:
        """The dimension of one problem. A wrapped manifold may not know it, so it is measured."""
        if not self.plain and self.count and 0 < self.width <= 2000:
            spanning = self.tangent(self.start, self.noise(fixed_generator(), self.width + 8))
            return matrix_rank(spanning[:, 0].nan_to_num(), atol=10 * self.eps**0.5)
        return sum(
            leaf.dim * math.prod(shape[len(self.batch) : len(shape) - len(leaf.shape)])
            for leaf, shape in zip(self.leaves, self.shapes, strict=True)
        )

    @functools.cached_property
    def most_dim(self) -> int:
        """A bound on `dim` that costs nothing."""
        return self.dim if self.plain else self.width

    def column(self, value: float | Array) -> Tensor:
        """The same number, or flag, for each problem; or a host array, on the device."""
        if isinstance(value, np.ndarray):
            return on_device(value, self.device)
        dtype = torch.bool if isinstance(value, bool) else self.wide
        return torch.full((self.count, 1), value, dtype=dtype, device=self.device)

    def parts(self, rows: Tensor) -> tuple[Tensor, ...]:
        """The columns of each factor."""
        return (rows,) if len(self.sizes) == 1 else rows.split(self.sizes, -1)

    def split(self, rows: Tensor) -> list[Tensor]:
        """The tensors of the point or vector in `rows`, shaped as the user has them."""
        if self.simple:
            return [rows.reshape(rows.shape[:-2] + self.shapes[0])]
        parts = zip(self.leaves, self.parts(rows), self.shapes, strict=True)
        return [
            (torch.complex(a[..., ::2], a[..., 1::2]) if leaf._complex else a).reshape(
                rows.shape[:-2] + shape
            )
            for leaf, a, shape in parts
        ]

    def join(self, tensors: list[Tensor]) -> Tensor:
        stack = tensors[0].shape[: tensors[0].ndim - len(self.shapes[0])]
        if self.simple:
            return tensors[0].contiguous().view(*stack, self.count, self.width)
        tensors = [torch.view_as_real(a.resolve_conj()) if a.is_complex() else a for a in tensors]
        parts = [a.reshape(*stack, self.count, n) for a, n in zip(tensors, self.sizes, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def point(self, rows: Tensor) -> Point:
        """A copy of `rows` as the user has points, so that writing into it does no harm."""
        return unflatten(self.manifold, iter(self.split(rows.to(self.dtype, copy=True))))

    def each(
        self, operation: Callable[..., Any] | str, *rows: Tensor, wide: bool = False
    ) -> list[Tensor]:
        """An operation of the manifold, or a function of a factor, on the parts of these rows.

        It runs in the dtype of the points. With `wide`, the library's own manifolds run it in
        float64, whose range holds the square of any float32 gradient.
        """
        dtype = self.wide if wide and self.plain else self.dtype
        rows = tuple(a if a.dtype is dtype else a.to(dtype) for a in rows)
        # Unless a point is factorised once for a whole stack of vectors.
        shared = self.plain and operation in _BROADCASTING and rows[-1].ndim > 2
        if not shared and any(a.ndim > 2 for a in rows):
            rows = torch.broadcast_tensors(*rows)
        columns = [self.split(a) for a in rows]
        parts = zip(self.leaves, *columns, strict=True)
        if isinstance(operation, str):
            return [getattr(leaf._unchecked, operation)(*tensors) for leaf, *tensors in parts]
        return [operation(*arguments) for arguments in parts]

    def _vector(self, operation: Callable[..., Tensor] | str, *rows: Tensor) -> Tensor:
        return widened(self.join(self.each(operation, *rows, wide=True)))

    def unweighted(self, v: Tensor) -> Tensor:
        """`v` divided by the weights of a product."""
        return v if self.weights is None else v / self.weights

    def _natively(self, operation: str, x: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor | None:
        """The operation by a kernel, if one takes it."""
        tracked = x.requires_grad or v.requires_grad
        if tracked or not (self.simple and x.shape == v.shape == self.start.shape):
            return None
        x = (x if x.dtype is dtype else x.to(dtype)).contiguous()
        if (operation, dtype) not in self._kernels:
            self._kernels[operation, dtype] = select(self.leaves[0], operation, self.split(x)[0])
        kernel = self._kernels[operation, dtype]
        return kernel and kernel.moved(x, (v if v.dtype is dtype else v.to(dtype)).contiguous())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kernels": {}}

    def tangent(self, x: Tensor, a: Tensor) -> Tensor:
        if self.euclidean and x.ndim == 2:
            return widened(a)
        v = self._natively("to_tangent", x, a, self.wide)
        return self._vector("to_tangent", x, a) if v is None else v

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        if self.euclidean and x.ndim == 2:
            return widened(egrad)
        v = self._natively("to_tangent", x, egrad, self.wide)  # A kernel has the ambient metric.
        return self.unweighted(self._vector("riemannian_gradient", x, egrad) if v is None else v)

    def hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        if self.euclidean:
            return widened(ehess_v)
        return self.unweighted(self._vector("riemannian_hessian", x, egrad, ehess_v, v))

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        if self.euclidean:
            return x + v if v.dtype is self.dtype else (x + v).to(self.dtype)
        if self._blind:
            return self.join(
                self.each(lambda leaf, *a: leaf._retract_within(*a, _LONGEST_STEP), x, v)
            )
        y = self._natively("retract", x, v, self.dtype)
        return self.join(self.each("retract", x, v)) if y is None else y

    def toward(self, x: Tensor, y: Tensor) -> Tensor:
        return self._vector(lambda leaf, *a: leaf._toward(*a), x, y)

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        # Projection agrees with parallel transport to first order, which a group's own does not.
        return self.tangent(y, v) if self.ambient else self._vector("transport", x, y, v)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Only `v` may be a stack, unless `u` is one like it."""
        if self.ambient:
            return dot(u if self.weights is None else u * self.weights, v)
        stack, total = v.shape[:-1], self.column(0)
        for a, weight in zip(
            self.each("inner", x, u, v, wide=True), self.leaf_weights, strict=True
        ):
            points = math.prod(a.shape[len(stack) - 1 + len(self.batch) :])
            total = total + weight * a.reshape(*stack, points).sum(-1, keepdim=True)
        return total

    def lower(self, x: Tensor, stack: Tensor) -> Tensor:
        """Rows whose plain product with any tangent vector is its inner product with `stack`."""
        if self.ambient:
            return stack if self.weights is None else stack * self.weights
        with torch.enable_grad():
            free = stack.detach().requires_grad_()
            total = self.inner(x.detach(), stack.detach(), free).sum()
        if total.requires_grad:
            return torch.autograd.grad(total, free)[0]
        # A metric that autograd cannot follow is asked about one entry at a time.
        axes = torch.eye(self.width, dtype=self.wide, device=self.device)[:, None]
        axes = self.tangent(x, axes.expand(-1, self.count, -1))
        return torch.stack([self.inner(x, v, axes)[..., 0].T for v in stack])

    def products(self, x: Tensor, us: Tensor, vs: Tensor) -> Tensor:
        """The inner products of two stacks, with the shape (count, len(us), len(vs))."""
        if len(vs) < len(us):
            return self.products(x, vs, us).mT
        return torch.bmm(self.lower(x, us).transpose(0, 1), vs.permute(1, 2, 0))

    def norm(self, x: Tensor, v: Tensor) -> Tensor:
        return self.quick_norm(x, widened(v)) if self.moderate else self.careful_norm(x, v)

    def careful_norm(self, x: Tensor, v: Tensor) -> Tensor:
        size = magnitude(v)
        v = v / size
        return size * self.inner(x, v, v).abs().sqrt()  # An indefinite formula can round below 0.

    def quick_norm(self, x: Tensor, v: Tensor) -> Tensor:
        """The same, unless the square of the length is out of range."""
        if self.ambient and self.weights is None:
            size: Tensor = torch.linalg.vector_norm(v, 2, -1, True)
            return size
        return self.inner(x, v, v).abs().sqrt()

    def noise(self, generator: torch.Generator, *stack: int) -> Tensor:
        """Gaussian rows, the same for every problem so that none depends on its neighbours."""
        row = torch.randn(
            *stack, 1, self.width, generator=generator, dtype=self.dtype, device="cpu"
        )
        return row.to(self.device, self.wide).expand(*stack, self.count, -1)

    def fixed_noise(self, seed: int, *stack: int) -> Tensor:
        """The same from `fixed_generator(seed)`. Do not write into it."""
        if math.prod(stack) * self.width > _MOST_KEPT:
            return self.noise(fixed_generator(seed), *stack)
        row = on_device(_fixed_rows(seed, (*stack, 1, self.width)), self.device)
        return row if self.count == 1 else row.expand(*stack, self.count, -1)

    def long_tangent(self, x: Tensor, noise: Tensor) -> Tensor:
        """The tangent part of `noise`, scaled to be about as large as the point.

        A point near zero counts as having the size of the start, up to 1.
        """
        x, parts = x.to(self.wide), []
        rows = (x, self.start.to(self.wide), self.tangent(x, self.tangent(x, noise)))
        for leaf, own, start, part in zip(self.leaves, *map(self.parts, rows), strict=True):
            typical = own.abs() if isinstance(leaf, Euclidean) else _root_mean_square(own)
            typical = torch.maximum(typical, _root_mean_square(start).clamp_max(1))
            size = _root_mean_square(part)
            # A factor of dimension zero has only rounding for a tangent part.
            parts.append(
                part * typical.where(typical > 0, 1) * (1 / size).where(size > self.eps, 0)
            )
        own_ways: list[Any] = self.each(lambda leaf, *a: leaf._stride(*a), x, noise, wide=True)
        ways = zip(self.split(torch.cat(parts, -1)), own_ways, strict=True)
        return self.join([a if b is None else b for a, b in ways]).to(self.wide)


def dot(u: Tensor, v: Tensor) -> Tensor:
    """The plain inner product of rows."""
    if not u.dtype == v.dtype == torch.float64:
        u, v = widen(u), widen(v)
    if u.ndim == 2 and u.shape[0] == 1 and v.ndim > 1:
        return linear(v, u)
    if u.ndim == 2 and v.ndim == 3:  # Without a temporary as large as the stack.
        return torch.bmm(u.unsqueeze(1), v.permute(1, 2, 0)).permute(2, 0, 1)
    products = u * v
    if products.shape[-1] <= 16 and products.numel() > 2048 and products.is_cpu:
        return products @ products.new_ones(products.shape[-1], 1)  # Torch sums short rows slowly.
    return products.sum(-1, keepdim=True)


def widened(a: Tensor) -> Tensor:
    return a if a.dtype is torch.float64 else a.double()


def recognised(leaf: Manifold, x: Tensor) -> Manifold:
    """`Euclidean` in place of a user's class that acts like it, so each entry has its own unit."""
    if not (leaf._replaced and leaf._ambient_metric and x.numel()) or None in leaf.shape:
        return leaf
    flat = Euclidean(*leaf.shape, field="complex" if leaf._complex else "real")
    if leaf.dim != flat.dim:
        return leaf
    noise = torch.randn(x.shape, generator=fixed_generator(), dtype=x.dtype, device="cpu").to(x)
    far = torch.finfo(x.dtype).max ** 0.5
    for v in (noise, far * noise, -far * noise):
        if not (leaf._unchecked.retract(x, v).equal(x + v) and leaf.contains(x + v).all()):
            return leaf
    return flat if leaf._unchecked.to_tangent(x, noise).equal(noise) else leaf


def magnitude(v: Tensor) -> Tensor:
    """A positive number to divide each row by, so that its squares stay in range."""
    size = v.abs().amax(-1, keepdim=True) if v.shape[-1] else v.sum(-1, keepdim=True)
    return size.clamp_min(torch.finfo(v.dtype).tiny)


def _root_mean_square(rows: Tensor) -> Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()


def fixed_generator(seed: int = 0) -> torch.Generator:
    """For probes that must be the same in every run, and leave the user's random numbers alone."""
    # Far from the seeds that people choose: a probe equal to a random point has no tangent part.
    return torch.Generator().manual_seed(seed + 0x5DEECE66D)


@functools.lru_cache(32)
def _fixed_rows(seed: int, shape: tuple[int, ...]) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def seeded_from(generator: torch.Generator | None) -> torch.Generator:
    """A CPU generator of our own, seeded by one draw from the user's or from torch's."""
    device = generator.device if generator else "cpu"
    return fixed_generator(int(torch.randint(2**62, (), generator=generator, device=device)))
