"""A callback that records a run."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._start import as_manifold, read_point
from .manifolds import Manifold
from .manifolds.base import Point
from .solvers._objective import Functions, Objective
from .solvers._setup import given_start, space_of
from .solvers.result import History


class Recorder:
    """A callback that gives a run of `many_steps` from `x0` the `history` that `minimize` has.

    It evaluates `cost` and its gradient (by `grad`, or by autograd) at the start and after each
    step, and leaves the time for that out. With `keep_points` it also keeps the `points`, and for
    that it serves as a callback of `minimize` too.
    """

    def __init__(
        self,
        cost: Callable[[Point], Any],
        manifold: Manifold,
        x0: Point,
        *,
        grad: Callable[[Point], Point] | None = None,
        keep_points: bool = False,
    ) -> None:
        functions, manifold = Functions(cost, grad), as_manifold(manifold)
        tensors = given_start(manifold, x0, None, None, "x0")
        with torch.inference_mode(False), torch.no_grad():
            self._objective = Objective(functions, space_of(functions, manifold, tensors, "x0"))
        self._rows: list[tuple[Any, Any, float]] = []
        self._points: list[Tensor] | None = [] if keep_points else None
        self._record(tensors, 0.0)

    def __call__(self, i: int, x: Point, state: Any = None) -> None:
        space = self._objective.space
        elapsed = self._rows[-1][2] + time.perf_counter() - self._resumed
        tensors = read_point(space.manifold, x, "x")
        shapes = [tuple(tensor.shape) for tensor in tensors]
        if shapes != space.shapes:
            raise ValueError(f"x must have the shapes {space.shapes} of x0, got {shapes}")
        self._record(tensors, elapsed)

    def _record(self, tensors: list[Tensor], elapsed: float) -> None:
        space = self._objective.space
        with torch.inference_mode(False), torch.no_grad():
            sample = self._objective.sample(space.join(tensors))
            self._rows.append((sample.cost, space.norm(sample.x, sample.grad), elapsed))
            if self._points is not None:
                self._points.append(sample.x.to("cpu", copy=True))
        self._resumed = time.perf_counter()

    @property
    def history(self) -> History:
        """The cost, the Riemannian gradient's norm and the seconds, with a row for each point."""
        costs, norms, times = zip(*self._rows, strict=True)
        space = self._objective.space
        return History._of(torch.stack(costs), torch.stack(norms), times, space.dtype, space.batch)

    @property
    def points(self) -> Point:
        """The start and every later point, stacked along a new first axis on the CPU."""
        if self._points is None:
            raise ValueError("this Recorder has kept no points; build it with keep_points=True")
        space = self._objective.space
        return space.point(torch.stack(self._points))

    def __repr__(self) -> str:
        return f"Recorder({len(self._rows)} rows)"

    def _repr_html_(self) -> str:
        return self.history._repr_html_()
