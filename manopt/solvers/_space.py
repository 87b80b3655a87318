"""A batch of problems as the rows of one matrix.

Points and tangent vectors are (problems, entries) tensors, whatever the manifold, so that methods
do their linear algebra once. Numbers that steer a method are float64 NumPy arrays with one entry a
problem: they are needed on the host anyway, and cost less there.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..manifolds import Euclidean, Manifold
from ..manifolds._inputs import real_dtype
from ..manifolds._linalg.products import batch_last, widen
from ..manifolds._motion import Direction
from ..manifolds.base import Point

Numbers: TypeAlias = NDArray[Any]
_SMALL = 4096
# From this many problems or points on, their arithmetic costs more than the calls do.
_MANY = 512


def to_host(values: Tensor) -> Numbers:
    return values.numpy(force=True).astype(np.float64, copy=False)


def choose(mask: Any, a: Any, b: Any) -> Any:
    """`np.where`, which leaves plain numbers plain."""
    return np.where(mask, a, b) if isinstance(mask, np.ndarray) else a if mask else b


class Space:
    """The geometry of rows. Rows may be stacked along further leading axes."""

    def __init__(self, manifold: Manifold, tensors: list[Tensor], batch: tuple[int, ...]) -> None:
        self.manifold, self.batch, self.count = manifold, batch, math.prod(batch)
        self.leaves = [leaf for _, leaf in manifold._leaves()]
        self.shapes = [tuple(tensor.shape) for tensor in tensors]
        # A complex entry takes two places in a row.
        self.sizes = [math.prod(a.shape[len(batch) :]) * (1 + a.is_complex()) for a in tensors]
        self.dtype, self.device = real_dtype(tensors[0]), tensors[0].device
        self.eps = torch.finfo(self.dtype).eps
        self.width = sum(self.sizes)
        #: Whether the metric is that of the rows themselves.
        self.ambient = all(leaf._has_ambient_metric() for leaf in self.leaves)
        self.simple = len(self.leaves) == 1 and not self.leaves[0]._complex
        # One small problem on the host is bound by the cost of calls, which NumPy's is a third of.
        self.small = self.count == 1 and self.device.type == "cpu" and self.width <= _SMALL
        self._arrays = self.small and self.simple and self._takes_arrays(self.leaves[0])
        self.plain = all(leaf._is_plain() for leaf in self.leaves)
        matrices = self.simple and len(batch) == 1 and len(self.shapes[0]) == 3
        self._tiny = matrices and tensors[0].is_cpu and self.leaves[0]._motion(ambient=True).tiny
        #: Whether a step can leave the range of the manifold, which gives NaN.
        self.limited = any(leaf._limit(self.dtype) for leaf in self.leaves)
        self.start = start = self.join(tensors)
        # What counts as a long way in each factor, should its point come near zero.
        self._least = [_root_mean_square(part).clamp_max(1) for part in self._parts(start)]

    def _takes_arrays(self, leaf: Manifold) -> bool:
        self._motion = leaf._motion(ambient=True)
        return self._motion.takes_arrays and self.shapes[0] == leaf.shape

    def _parts(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (rows,) if len(self.sizes) == 1 else rows.split(self.sizes, -1)

    def split(self, rows: Tensor) -> list[Tensor]:
        """The tensors of the point or vector in `rows`, shaped as the user has them."""
        if self.simple and rows.ndim == 2:
            return [rows.reshape(self.shapes[0])]
        parts = zip(self.leaves, self._parts(rows), self.shapes, strict=True)
        return [
            (torch.complex(a[..., ::2], a[..., 1::2]) if leaf._complex else a).reshape(
                rows.shape[:-2] + shape
            )
            for leaf, a, shape in parts
        ]

    def join(self, tensors: list[Tensor]) -> Tensor:
        if self.simple and tensors[0].ndim == len(self.shapes[0]):
            return tensors[0].reshape(self.count, self.width).contiguous()
        stack = tensors[0].shape[: tensors[0].ndim - len(self.shapes[0])]
        tensors = [torch.view_as_real(a.resolve_conj()) if a.is_complex() else a for a in tensors]
        parts = [a.reshape(*stack, self.count, n) for a, n in zip(tensors, self.sizes, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def point(self, rows: Tensor) -> Point:
        return self.manifold._unflatten(iter(self.split(rows)))

    def each(self, operation: Callable[..., Tensor] | str, *rows: Tensor) -> list[Tensor]:
        """An operation of the manifold, or a function of a factor, on the parts of these rows."""
        # Unless a point is factorised once for a whole stack of vectors.
        shared = self.plain and operation in ("transport", "inner") and rows[-1].ndim > 2
        if not shared and any(a.ndim > 2 for a in rows):
            rows = torch.broadcast_tensors(*rows)
        columns = [self.split(a) for a in rows]
        if self._tiny and isinstance(operation, str) and self.count >= _MANY and rows[-1].ndim == 2:
            columns = [[batch_last(a) for a in column] for column in columns]
        parts = zip(self.leaves, *columns, strict=True)
        if isinstance(operation, str):
            return [getattr(leaf, f"_raw_{operation}")(*tensors) for leaf, *tensors in parts]
        return [operation(*arguments) for arguments in parts]

    def among(self, mask: Numbers, operation: str, x: Tensor, a: Tensor) -> Tensor:
        """`retract` or `gradient`, which may leave the rows outside `mask` as they are in `x`."""
        count = np.count_nonzero(mask)
        if 2 * count > self.count or self.count < _MANY or not self.plain:
            return getattr(self, operation)(x, a)  # type: ignore[no-any-return]
        few, rows = copy.copy(self), torch.from_numpy(np.flatnonzero(mask)).to(self.device)
        few.batch, few.count = (int(count),), int(count)
        few.shapes = [(few.count, *shape[len(self.batch) :]) for shape in self.shapes]
        return x.index_copy(0, rows, getattr(few, operation)(x[rows], a[rows]))

    def tangent(self, x: Tensor, a: Tensor) -> Tensor:
        if self._arrays and x.ndim == a.ndim == 2:
            return _row(self.tangent_array(x.numpy(force=True), a.numpy(force=True)))
        return self.join(self.each("to_tangent", x, a))

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        if self._arrays:
            return self.tangent(x, egrad)
        return self.join(self.each("riemannian_gradient", x, egrad))

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        if self._arrays and x.ndim == v.ndim == 2:
            return _row(self.retract_array(x.numpy(force=True), v.numpy(force=True)))
        return self.join(self.each("retract", x, v))

    def tangent_array(self, x: Numbers, a: Numbers) -> Numbers:
        """`tangent` for a single problem whose rows are arrays; `retract_array` is alike."""
        if not self._arrays:
            return self.tangent(_row(x), _row(a)).numpy(force=True).ravel()
        shape = self.shapes[0]
        v: Any = self.leaves[0]._raw_to_tangent(x.reshape(shape), a.reshape(shape))
        return v.ravel()  # type: ignore[no-any-return]

    def retract_array(self, x: Numbers, v: Numbers) -> Numbers:
        if not self._arrays:
            return self.retract(_row(x), _row(v)).numpy(force=True).ravel()
        x, v = x.reshape(self.shapes[0]), v.reshape(self.shapes[0])
        y: Any = self._motion.move(x, Direction(v), None)  # type: ignore[arg-type]
        return y.ravel()  # type: ignore[no-any-return]

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        # Projection agrees with parallel transport to first order, which a group's own does not.
        return self.tangent(y, v) if self.ambient else self.join(self.each("transport", x, y, v))

    def carry(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """`v` fit for inner products with tangent vectors at `y`; that may need no work."""
        return v if self.ambient else self.transport(x, y, v)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Numbers:
        if self.ambient:
            return self.dot(u, v)
        stack = torch.broadcast_shapes(u.shape, v.shape)[:-1]
        return sum(
            to_host(
                a.reshape(*stack, math.prod(a.shape[len(stack) - 1 + len(self.batch) :])).sum(-1)
            )
            for a in self.each("inner", x, u, v)
        )  # type: ignore[return-value]

    def norm(self, x: Tensor, v: Tensor) -> Numbers:
        return np.sqrt(np.abs(self.inner(x, v, v)))  # An indefinite formula can round below 0.

    def dot(self, u: Tensor, v: Tensor) -> Numbers:
        """The plain inner product of rows."""
        values = self._dot(u, v)
        if self.dtype == torch.float32 and not (np.abs(values) > 1e-30).all():  # An underflow?
            return self._dot(widen(u), widen(v))
        return values

    def _dot(self, u: Tensor, v: Tensor) -> Numbers:
        if self.count != 1 or v.ndim > 2:
            return to_host((u * v).sum(-1))
        if self.small:
            return np.asarray(u.numpy(force=True) @ v.numpy(force=True)[0], np.float64)
        return to_host(torch.matmul(u, v[0]))

    def column(self, values: Numbers) -> Tensor:
        """One number or flag a problem, ready to broadcast against rows."""
        return torch.as_tensor(
            values[..., None],
            dtype=None if values.dtype == bool else self.dtype,
            device=self.device,
        )

    def scale(self, factors: Numbers, v: Tensor) -> Tensor:
        return v * (factors.item() if factors.size == 1 else self.column(factors))

    def where(self, mask: Numbers, a: Tensor, b: Tensor) -> Tensor:
        chosen = np.count_nonzero(mask)
        return a if chosen == mask.size else torch.where(self.column(mask), a, b) if chosen else b

    def only(self, mask: Numbers, v: Tensor) -> Tensor:
        """`v`, with zeros in the rows outside `mask`, even if they held NaN."""
        return v if mask.all() else torch.where(self.column(mask), v, 0)

    def longest_multiple(self, x: Tensor, d: Tensor) -> Numbers:
        """The multiple of `d` that moves some bounded factor by the length of its point."""
        longest = np.full(self.count, np.inf)
        for leaf, own, part in zip(self.leaves, self._parts(x), self._parts(d), strict=True):
            if leaf.constant_norm:
                longest = np.fmin(longest, np.sqrt(self.dot(own, own) / self.dot(part, part)))
        return longest

    def least_bounded_square(self, x: Tensor) -> float:
        """For a single problem, a squared length up to which `longest_multiple` is 1 or more."""
        parts = zip(self.leaves, self._parts(x), strict=True)
        return min(
            (self.dot(a, a).item() for leaf, a in parts if leaf.constant_norm), default=math.inf
        )

    def noise(self, generator: torch.Generator, *stack: int) -> Tensor:
        """Gaussian rows, the same for every problem so that none depends on its neighbours."""
        row = torch.randn(
            *stack, 1, self.width, generator=generator, dtype=self.dtype, device="cpu"
        )
        return row.to(self.device).expand(*stack, self.count, -1)

    def magnitudes(self, x: Tensor) -> Tensor:
        """For each entry, a change that is about as large as the point is there.

        In flat space every entry has its own, since they may differ by many orders of magnitude.
        """
        parts = []
        for leaf, own, least in zip(self.leaves, self._parts(x), self._least, strict=True):
            typical = own.abs() if isinstance(leaf, Euclidean) else _root_mean_square(own)
            typical = torch.maximum(typical, least)
            parts.append(typical.where(typical > 0, 1).expand_as(own))
        return torch.cat(parts, -1)

    def stride(self, x: Tensor, noise: Tensor) -> Tensor:
        """The tangent part of `noise`, scaled to be about as large as the point."""
        parts = []
        for part in self._parts(self.tangent(x, self.tangent(x, noise))):
            size = _root_mean_square(part)
            # A factor of dimension zero has only rounding for a tangent part.
            parts.append(torch.where(size > self.eps, part / size, 0))
        sized = torch.cat(parts, -1) * self.magnitudes(x)
        own: list[Tensor | None] = [*self.each(lambda leaf, *a: leaf._stride(*a), x, noise)]
        if all(part is None for part in own):
            return sized
        return self.join(
            [a if b is None else b for a, b in zip(self.split(sized), own, strict=True)]
        )


def _root_mean_square(rows: Tensor) -> Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()


def _row(matrix: Any) -> Tensor:
    return torch.from_numpy(matrix.reshape(1, -1))


def fixed_generator(seed: int = 0) -> torch.Generator:
    """For probes that must be the same in every run, and leave the user's random numbers alone."""
    # Far from the seeds that people choose: a probe equal to a random point has no tangent part.
    return torch.Generator().manual_seed(seed + 0x5DEECE66D)


def seeded_from(generator: torch.Generator | None) -> torch.Generator:
    """A CPU generator of our own, seeded by one draw from the user's or from torch's."""
    device = generator.device if generator else "cpu"
    return fixed_generator(int(torch.randint(2**62, (), generator=generator, device=device)))
