"""Native kernels that replace a whole step on the CPU. `select` is the one door to them."""

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..manifolds import (
    Grassmann,
    Lorentz,
    Manifold,
    Orthogonal,
    PoincareBall,
    SpecialOrthogonal,
    Sphere,
    Stiefel,
)
from ..manifolds._host import can_look
from ..manifolds._motion import STEPPING
from ..manifolds.hyperbolic._base import RADIUS, Hyperbolic
from . import _library
from ._library import Job
from ._pairs import MOST_ENTRIES, MOST_PAIRS, Pairs
from ._triangles import MOST_NUMBERS, Triangles

# The numbers of `job.h`.
_SHAPES: dict[type, int] = {
    Sphere: 0,
    **dict.fromkeys((Stiefel, Orthogonal, SpecialOrthogonal), 1),
    Grassmann: 2,
    PoincareBall: 3,
    Lorentz: 4,
}
_RULES = ("descent", "momentum", "rmsprop", "adam", "to_tangent", "retract")
# Past these sizes BLAS is quicker, and a thread would keep much memory. A tall frame's sums in
# `tall.h` also count on the first.
_MOST_COLUMNS, _MOST_ENTRIES = 64, 2**20
_TYPES = (Tensor, torch.nn.Parameter)


class Recipe(NamedTuple):
    """A rule in the kernels' terms."""

    name: str
    vectors: tuple[str, ...] = ()
    moments: tuple[str, ...] = ()
    fields: tuple[tuple[str, float], ...] = ()


#: For each `direction` that the kernels repeat, what gives its recipe. `_recipes.py` fills this.
RECIPES: dict[Any, Callable[[Any], Recipe]] = {}


def select(manifold: Manifold, rule: Any, points: Tensor) -> "Kernel | None":
    """A kernel for tensors that are laid out like `points`, or None.

    `rule` is a stepper, or the name of one operation: "to_tangent" or "retract".
    """
    if not (_library.active and takes(points) and _is_built_in(manifold)):
        return None
    rank = len(manifold.shape)
    rows, columns = (1, *manifold.shape)[-2:]
    large = rank == 2 and columns > _MOST_COLUMNS
    if large or rows * columns > _MOST_ENTRIES or points.shape[-rank:] != manifold.shape:
        return None
    if isinstance(rule, str):
        recipe, per_element, skew = Recipe(rule), False, False
    elif describe := RECIPES.get(getattr(rule.direction, "__func__", None)):
        recipe, per_element = describe(rule), rule.per_element
        skew = manifold._motion(per_element).coordinates == "skew"
    else:
        return None
    point_stride = _batch_stride(points, rank)
    if point_stride is None or (isinstance(manifold, Hyperbolic) and isinstance(rule, str)):
        return None
    job = Job(
        shape=_SHAPES[manifold._reference_class],
        rule=_RULES.index(recipe.name),
        is_double=points.dtype is torch.float64,
        per_element=per_element,
        skew=skew,
        vectors=len(recipe.vectors),
        moments=len(recipe.moments),
        rows=rows,
        columns=columns,
        row_stride=points.stride(-2) if rank == 2 else 0,
        column_stride=points.stride(-1),
        point_stride=point_stride,
        points=points.numel() // (rows * columns),
        gradient_factor=1,
        scale=1,
        # Nearer to the end of the range than this, the plain path decides.
        least_gap=4 * math.cosh(RADIUS[points.dtype] / 2) ** -2,
        **dict(recipe.fields),
    )
    return Kernel(_library.active, job, (*recipe.vectors, *recipe.moments), manifold)


def select_pairs(view: Callable[[Tensor], Any], *memory: Tensor) -> Pairs | None:
    """The same for the S, Y, R⁻¹, newest y and slot of L-BFGS, under the plain inner product."""
    count, m, width = memory[0].shape
    if not (_library.active and takes(memory[0])) or m > MOST_PAIRS or m * width > MOST_ENTRIES:
        return None
    shapes = [(count, m, width), (count, m, width), (count, m, m), (count, width), (count, 1)]
    expected = [*zip(shapes, [torch.float64] * 4 + [torch.int64], strict=True)]
    fits = [(a.shape, a.dtype) for a in memory if a.is_cpu and a.is_contiguous()] == expected
    return Pairs(_library.active, view, *memory) if fits else None


def select_triangles(columns: Tensor | int) -> Triangles | None:
    """The same for a stack of columns, or for triangles on the host that have so many columns."""
    if isinstance(columns, int):
        fits = 1 < columns <= _library.MOST_COLUMNS
    else:
        k, _, rows = columns.shape
        small = k <= _library.MOST_COLUMNS and k * rows <= MOST_NUMBERS
        fits = small and columns.dtype == torch.float64 and takes(columns)
    return Triangles(_library.active) if _library.active and fits else None


def takes(a: Tensor) -> bool:
    """Whether `a` is ordinary memory that holds its values, in a dtype that the kernels have."""
    if not can_look(a) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    ordinary = type(a) in _TYPES and a.layout is torch.strided and not a.is_neg()
    return ordinary and a.dtype in RADIUS and a.data_ptr() != 0 and a.numel() > 0


def _is_built_in(manifold: Manifold) -> bool:
    return (
        manifold._reference_class in _SHAPES
        and manifold._variant is None
        and manifold._retracts_by_projection != isinstance(manifold, Hyperbolic)
        and STEPPING.isdisjoint(manifold._replaced)
        and type(manifold).contains is Manifold.contains
    )


def _batch_stride(points: Tensor, rank: int) -> int | None:
    """The distance from each point to the next, if there is one such."""
    axes = [axis for axis in range(points.ndim - rank) if points.shape[axis] > 1]
    strides = [points.stride(axis) for axis in axes]
    even = all(
        a == b * points.shape[i] for a, b, i in zip(strides, strides[1:], axes[1:], strict=False)
    )
    return (strides[-1] if strides else 0) if even else None


class Kernel:
    """A job, and the tables of addresses that it reads. Whoever binds tensors keeps them alive."""

    def __init__(
        self, library: _library.Library, job: Job, slots: tuple[str, ...], manifold: Manifold
    ) -> None:
        self.library, self.job, self.address = library, job, ctypes.addressof(job)
        #: The order in which a table lists the slots, after the points.
        self.slots = slots
        self.curved = manifold if isinstance(manifold, Hyperbolic) else None
        self.tables: dict[str, Any] = {}

    def bind(self, name: str, tensors: Iterable[Tensor]) -> None:
        self.bind_addresses(name, [*map(Tensor.data_ptr, tensors)])

    def bind_addresses(self, name: str, addresses: Sequence[int]) -> None:
        table = self.tables.get(name)
        if table is None or len(table) != len(addresses):
            table = self.tables[name] = (ctypes.c_size_t * len(addresses))()
            setattr(self.job, name, ctypes.addressof(table))
        table[:] = addresses
        if name == "gradients":
            self.job.members = len(addresses)

    def gradients_are_finite(self) -> bool:
        self.job.threads = torch.get_num_threads()
        return bool(self.library.gradients_are_finite(self.address))

    def run(self) -> int:
        """Step every point that it can, and say how many it has left to the plain path."""
        job = self.job
        job.threads = torch.get_num_threads()
        if self.curved is not None:
            c = self.curved.c
            job.curvature = c if type(c) is float else self.curved._curvature(_DOUBLE).item()  # type: ignore[union-attr]
        left: int = self.library.step(self.address)
        return left

    def apply(self, tensors: list[Tensor], vector: Tensor) -> list[Tensor] | None:
        """New tensors from a contiguous point and its slots; None if any point is left alone."""
        given = [a.contiguous() for a in (*tensors, vector)]
        if not all(takes(a) and a.dtype is given[0].dtype for a in given):
            return None
        new = [*map(torch.empty_like, given[:-1])]
        self.bind("source", given[:-1])
        self.bind("target", new)
        self.bind("gradients", given[-1:])
        return None if self.run() else new

    def rebound(self, members: int) -> tuple[Any, Any, Any]:
        """For `run` with no slots: new tables of points, vectors and targets, to fill and keep."""
        job, table = self.job, ctypes.c_size_t * members
        tables = table(), table(), table()
        job.source, job.gradients, job.target = map(ctypes.addressof, tables)
        job.members = members
        return tables


_DOUBLE = torch.zeros((), dtype=torch.float64, device="cpu")
