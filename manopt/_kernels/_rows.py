"""Projection and retraction of a solver's rows, each factor where it lies."""

import torch
from torch import Tensor

from ..manifolds import Euclidean, Manifold, Oblique
from . import Kernel, select

# A factor whose points are unevenly spaced is addressed a problem at a time, for so many at most.
_MOST_PROBLEMS = 256


class _Factor:
    def __init__(self, kernel: Kernel, offset: int, block: int) -> None:
        """In bytes: its place in a row, and the distance between the blocks that are addressed."""
        self.kernel, self.offset, self.block = kernel, offset, block
        self.tables, kernel.job.threads = kernel.rebound(1), torch.get_num_threads()
        self.size, self.step = block, kernel.library.step

    def run(self, point: int, vector: int, target: int, point_size: int, size: int) -> int:
        """On the memory at these addresses; says how many points it has left alone."""
        offset, block = self.offset, self.block
        if size != self.size:
            self.tables, self.size = self.kernel.rebound(size // block), size
        points, vectors, targets = self.tables
        if size == block:
            points[0], vectors[0], targets[0] = point + offset, vector + offset, target + offset
        else:
            points[:] = [*range(point + offset, point + point_size, block)] * (size // point_size)
            vectors[:], targets[:] = (range(a + offset, a + size, block) for a in (vector, target))
        left: int = self.step(self.kernel.address)
        return left


class Rows:
    """One operation on rows like those given to `select_rows`."""

    def __init__(self, factors: list[_Factor], like: Tensor, operation: str, flat: bool) -> None:
        self.factors, self.shape, self.dtype = factors, like.shape, like.dtype
        self.flat, self.moves, self.bytes = flat, operation == "retract", like.nbytes

    def __call__(self, x: Tensor, v: Tensor) -> Tensor | None:
        """None if any point is left to the plain path. `v` may be a stack."""
        shape, dtype = self.shape, self.dtype
        if x.requires_grad or v.requires_grad or not (x.is_cpu and v.is_cpu and x.shape == shape):
            return None
        if v.shape != shape and (v.shape[-2:] != shape or not v.numel()):
            return None
        x = (x if x.dtype is dtype else x.to(dtype)).contiguous()
        v = (v if v.dtype is dtype else v.to(dtype)).contiguous()
        new = (x + v if self.moves else v.clone()) if self.flat else torch.empty_like(v)
        point, vector, target, size = x.data_ptr(), v.data_ptr(), new.data_ptr(), v.nbytes
        for factor in self.factors:
            if factor.run(point, vector, target, self.bytes, size):
                return None
        return new


def select_rows(
    leaves: list[Manifold], operation: str, rows: Tensor, shapes: list[tuple[int, ...]]
) -> Rows | None:
    """For contiguous `rows` that hold a real tensor of each shape; None unless all are served."""
    factors, first, flat = [], 0, False
    for leaf, shape in zip(leaves, shapes, strict=True):
        size = torch.Size(shape).numel()
        points = rows[:, first : first + size].unflatten(-1, shape or (1,))
        offset, first = first * rows.itemsize, first + size
        if type(leaf) is Euclidean:
            flat = True
            continue
        if type(leaf) is Oblique:
            leaf, points = leaf._sphere, points.mT
        if kernel := select(leaf, operation, points):
            factors.append(_Factor(kernel, offset, rows.nbytes))
        elif 1 < len(rows) <= _MOST_PROBLEMS and (kernel := select(leaf, operation, points[0])):
            factors.append(_Factor(kernel, offset, rows[0].nbytes))
        else:
            return None
    return Rows(factors, rows, operation, flat) if factors else None
