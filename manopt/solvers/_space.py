"""A batch of problems as the rows of one matrix.

Points and tangent vectors are (problems, entries) tensors, whatever the manifold, so that methods
do their linear algebra once. Points keep the user's dtype. Vectors and numbers are float64, and a
number for each problem is a column, which broadcasts against rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._kernels._rows import Rows, select_rows
from ..manifolds import Euclidean, Manifold
from ..manifolds._host import on_host
from ..manifolds._inputs import has_double
from ..manifolds._linalg.factorisations import matrix_rank
from ..manifolds._torch import versions_of
from ..manifolds.product import leaves_of
from ._algebra import algebra_for
from ._algebra import dot as dot
from ._algebra import total as total
from ._algebra import widened as widened
from ._arrays import Array, on_device
from ._frame import Frame, framed
from ._layout import Layout
from ._random import fixed_generator, fixed_normals

# On an accelerator a frame is retracted without reading any value, and is NaN after a longer step.
_LONGEST_STEP = 100.0
# Fixed random rows of up to so many numbers are kept.
_MOST_KEPT = 2**15
_BROADCASTING = ("transport", "inner", "riemannian_hessian")
# A step or a probe needs the frames of two points, and a line search those of one more.
_FRAMES = 3


class Space(Layout):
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
        pairs = zip(leaves_of(manifold), tensors, strict=True)
        super().__init__(manifold, [recognised(leaf, x) for (_, leaf), x in pairs], tensors, batch)
        #: Whether the cost comes in float32, which then limits the precision of any point.
        self.single = single
        self.eps: float = torch.finfo(torch.float32 if single else self.dtype).eps
        #: Whether the metric is that of the rows themselves, up to the weights of a product.
        self.ambient = all(leaf._ambient_metric for leaf in self.leaves)
        self.plain = not any(leaf._replaced for leaf in self.leaves)
        self._blind = self.plain and not on_host(tensors[0])
        #: Whether a step can leave the range of the manifold, which gives NaN.
        self.limited = self._blind or any(leaf._limit(self.dtype) for leaf in self.leaves)
        self.start = self.join(tensors)
        #: What does the plain arithmetic of the loop.
        self.algebra = algebra_for(self.start)
        #: Whether the rows themselves are the points, with no constraint and no weight.
        self.euclidean = self.weights is None and all(type(a) is Euclidean for a in self.leaves)
        #: The factors with a metric of their own and orthonormal coordinates; None for the others.
        self.sources = [framed(leaf) for leaf in self.leaves]
        known = (
            a or leaf._ambient_metric for a, leaf in zip(self.sources, self.leaves, strict=True)
        )
        #: Whether the metric is another than the ambient one, and has a `frame` at each point.
        self.framed = self.plain and not self.ambient and all(known)
        #: Whether tangent vectors have `coordinates`.
        self.orthonormal = self.ambient or self.framed
        #: Whether transport turns those coordinates.
        self.turns = self.framed and not all(a is None or a._flat_chart for a in self.sources)
        self._roots = None if self.weights is None else self.weights.sqrt()
        self._frames: list[tuple[Tensor, Any, Frame]] = []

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

    @functools.cached_property
    def ones(self) -> Tensor:
        """A column of ones. Do not write into it."""
        return self.column(1)

    def each(
        self, operation: Callable[..., Any] | str, *rows: Tensor, wide: bool = False
    ) -> list[Tensor]:
        """An operation of the manifold, or a function of a factor, on the parts of these rows.

        It runs in the dtype of the points. With `wide`, the library's own manifolds run it in
        float64, whose range holds the square of any float32 gradient.
        """
        dtype = self.wide if wide and self.plain else self.dtype
        given: Sequence[Tensor] = [a if a.dtype is dtype else a.to(dtype) for a in rows]
        # Unless a point is factorised once for a whole stack of vectors.
        shared = self.plain and operation in _BROADCASTING and rows[-1].ndim > 2
        if not shared and max(map(Tensor.dim, rows)) > 2:
            given = torch.broadcast_tensors(*given)
        parts = zip(self.leaves, *map(self.split, given), strict=True)
        if isinstance(operation, str):
            return [getattr(leaf._unchecked, operation)(*tensors) for leaf, *tensors in parts]
        return [operation(*arguments) for arguments in parts]

    def _vector(self, operation: Callable[..., Tensor] | str, *rows: Tensor) -> Tensor:
        return widened(self.join(self.each(operation, *rows, wide=True)))

    @functools.cached_property
    def _projection(self) -> Rows | None:
        return self._kernels("to_tangent", self.wide)

    @functools.cached_property
    def _retraction(self) -> Rows | None:
        return self._kernels("retract", self.dtype)

    def _kernels(self, operation: str, dtype: torch.dtype) -> Rows | None:
        """There are some only for factors that have the ambient metric."""
        if not (self.real and self.ambient and self.start.is_cpu):
            return None
        shapes = [shape[len(self.batch) :] for shape in self.shapes]
        return select_rows(self.leaves, operation, self.start.to(dtype).contiguous(), shapes)

    def __getstate__(self) -> dict[str, Any]:
        native = ("_projection", "_retraction")
        return {k: v for k, v in vars(self).items() if k not in native} | {"_frames": []}

    def frame(self, x: Tensor) -> Frame | None:
        """That of `x`, if the space is `framed` and `x` is plain rows. The latest few are kept."""
        if not self.framed or x.ndim > 2 or x.requires_grad:
            return None
        frames = self._frames
        for i, (known, then, frame) in enumerate(frames):
            if known is x and then == versions_of((x,)):
                if i:
                    frames.insert(0, frames.pop(i))
                return frame
        return self._keep(x, Frame(self, self.sources, widened(x)))

    def _keep(self, x: Tensor, frame: Frame) -> Frame:
        self._frames = [(x, versions_of((x,)), frame), *self._frames[: _FRAMES - 1]]
        return frame

    def coordinates(self, x: Tensor, v: Tensor) -> Tensor:
        """Rows whose plain products are inner products, in a space that is `orthonormal`.

        They change smoothly with `x`, which is plain rows.
        """
        if self.framed:
            v = self._frame_of(x).whiten(widened(v))
        return v if self._roots is None else v * self._roots

    def from_coordinates(self, x: Tensor, w: Tensor) -> Tensor:
        """The tangent vector whose coordinates are nearest to `w`."""
        v = w if self._roots is None else w / self._roots
        if self.framed:
            v = self._frame_of(x).unwhiten(v)
            if all(self.sources) and self.free is None:
                return v
        return self.tangent(x, v)

    def carry(self, x: Tensor, y: Tensor, w: Tensor) -> Tensor:
        """The coordinates at `y` of the transported vectors whose coordinates at `x` are `w`."""
        return self._frame_of(x).carry(self._frame_of(y), w)

    def inner_of_coordinates(self, u: Tensor, w: Tensor) -> Tensor:
        return dot(u, w)

    def _frame_of(self, x: Tensor) -> Frame:
        return self.frame(x) or Frame(self, self.sources, widened(x))

    def tangent(self, x: Tensor, a: Tensor) -> Tensor:
        if self.euclidean and x.ndim == 2:
            return widened(a)
        v = self._projection(x, a) if self._projection else None
        return self._vector("to_tangent", x, a) if v is None else v

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        if self.euclidean and x.ndim == 2:
            return widened(egrad)
        v = self._projection(x, egrad) if self._projection else None
        if v is None:
            frame = self.frame(x) if egrad.ndim == 2 else None
            v = (
                frame.gradient(widened(egrad))
                if frame
                else self._vector("riemannian_gradient", x, egrad)
            )
        return self.unweighted(v)

    def hessian(self, x: Tensor, egrad: Tensor, ehess_v: Tensor, v: Tensor) -> Tensor:
        if self.euclidean:
            return widened(ehess_v)
        if frame := self.frame(x):
            return self.unweighted(frame.hessian(*map(widened, (egrad, ehess_v, v))))
        return self.unweighted(self._vector("riemannian_hessian", x, egrad, ehess_v, v))

    def hessian_at(self, x: Tensor, egrad: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """`hessian` as a function of its last two arguments, with what they share done once."""
        if not (self.plain and self._projection) or x.requires_grad or egrad.requires_grad:
            return functools.partial(self.hessian, x, egrad)
        columns = self.leaves, self.split(widened(x)), self.split(widened(egrad))
        bendings = [leaf._bending(*parts) for leaf, *parts in zip(*columns, strict=True)]

        def hessian(ehess_v: Tensor, v: Tensor) -> Tensor:
            parts = zip(bendings, self.split(widened(v)), strict=True)
            bent = self.join([bend(a) if bend else torch.zeros_like(a) for bend, a in parts])
            return self.unweighted(self.tangent(x, ehess_v - bent))

        return hessian

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        if self.euclidean:
            return x + v if v.dtype is self.dtype else (x + v).to(self.dtype)
        if self._retraction and (y := self._retraction(x, v)) is not None:
            return y
        if v.ndim == 2 and (frame := self.frame(x)):
            y, places = frame.retract(widened(v), self._retract_factor)
            if any(places) and not y.requires_grad:
                self._keep(y, Frame(self, self.sources, widened(y), places))
            return y
        return self.join(self.each(self._retract_factor, x, v))

    def _retract_factor(self, leaf: Manifold, x: Tensor, v: Tensor) -> Tensor:
        if self._blind:
            return leaf._retract_within(x, v, _LONGEST_STEP)
        return leaf._unchecked.retract(x, v)

    def toward(self, x: Tensor, y: Tensor) -> Tensor:
        return self._vector(lambda leaf, *a: leaf._toward(*a), x, y)

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        # Projection agrees with parallel transport to first order, which a group's own does not.
        if self.ambient:
            return self.tangent(y, v)
        if (at := self.frame(x)) and (to := self.frame(y)):
            return to.unwhiten(at.carry(to, at.whiten(widened(v))))
        return self._vector("transport", x, y, v)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Only `v` may be a stack, unless `u` is one like it."""
        if self.ambient:
            return dot(u if self.weights is None else u * self.weights, v)
        if self.frame(x):
            w = self.coordinates(x, u)
            return dot(w, w if v is u else self.coordinates(x, v))
        stack, value = v.shape[:-1], self.column(0)
        for a, weight in zip(
            self.each("inner", x, u, v, wide=True), self.leaf_weights, strict=True
        ):
            points = math.prod(a.shape[len(stack) - 1 + len(self.batch) :])
            value = value + weight * a.reshape(*stack, points).sum(-1, keepdim=True)
        return value

    def lower(self, x: Tensor, stack: Tensor) -> Tensor:
        """Rows whose plain product with any tangent vector is its inner product with `stack`."""
        if self.ambient:
            return stack if self.weights is None else stack * self.weights
        with torch.enable_grad():
            free = stack.detach().requires_grad_()
            value = self.inner(x.detach(), stack.detach(), free).sum()
        if value.requires_grad:
            return torch.autograd.grad(value, free)[0]
        # A metric that autograd cannot follow is asked about one entry at a time.
        axes = torch.eye(self.width, dtype=self.wide, device=self.device)[:, None]
        axes = self.tangent(x, axes.expand(-1, self.count, -1))
        return torch.stack([self.inner(x, v, axes)[..., 0].T for v in stack])

    def products(self, x: Tensor, us: Tensor, vs: Tensor) -> Tensor:
        """The inner products of two stacks, with the shape (count, len(us), len(vs))."""
        if len(vs) < len(us):
            return self.products(x, vs, us).mT
        us, vs = self.paired(x, us, vs)
        return torch.bmm(us.transpose(0, 1), vs.permute(1, 2, 0))

    def paired(self, x: Tensor, us: Tensor, vs: Tensor) -> tuple[Tensor, Tensor]:
        """Two stacks whose plain products, factor by factor, are the inner products of these."""
        if not self.framed:
            return self.lower(x, us), vs
        ws = self.coordinates(x, us)
        return ws, ws if vs is us else self.coordinates(x, vs)

    def norm(self, x: Tensor, v: Tensor) -> Tensor:
        return self.quick_norm(x, widened(v)) if self.moderate else self.careful_norm(x, v)

    def careful_norm(self, x: Tensor, v: Tensor) -> Tensor:
        size = magnitude(v)
        v = v / size
        return size * self.inner(x, v, v).abs().sqrt()  # An indefinite formula can round below 0.

    def quick_norm(self, x: Tensor, v: Tensor) -> Tensor:
        """The same, unless the square of the length is out of range."""
        if self.ambient or self.frame(x):
            size: Tensor = torch.linalg.vector_norm(self.coordinates(x, v), 2, -1, True)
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
        row = on_device(fixed_normals(seed, (*stack, 1, self.width)), self.device)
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
