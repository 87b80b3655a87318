"""The compiled forms of the step that `many_steps` uses."""

import functools
import inspect
import math
import random
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .._gradient import Gradient
from .._programs import NO_COMPLEX_KERNELS, Program, program, warn_not_compiled
from ..manifolds._host import can_look, on_host
from ..manifolds._linalg.newton_schulz import SHORT_REACH
from ..manifolds._motion import Scalar
from ..manifolds._torch import is_pure
from ._geometry import GEOMETRY
from ._point import Iterate, PointStep, Reaches
from ._problem import Problem
from ._state import rate_dtype, rate_tensor

# A point with fewer entries than this is bound by the cost of calls, not by arithmetic.
_SMALL = 16384
# A CUDA graph cannot branch, so on an accelerator a fixed number of steps is written out.
_UNROLLED = 4


def is_call_bound(problem: Problem, start: Iterate) -> bool:
    """Whether the gradient is autograd's, of a point so small that its overhead decides."""
    return isinstance(problem.grad_function, Gradient) and start.xs[0].numel() < _SMALL


class Compiled:
    """The compiled programs for one run. Each gives way to a slower one where it cannot work."""

    #: The most rates that `fused_steps` takes at once.
    most_steps = 1024

    def __init__(self, problem: Problem, start: Iterate) -> None:
        self.problem, self.like = problem, start.xs[0]
        options: dict[str, Any] = {"triton.cudagraphs": True} if _has_graphs(self.like) else {}
        key = (repr(problem.whole.rule), *((x.shape, x.dtype, x.device) for x in start.xs))
        if on_host(self.like) and sum(x.numel() for x in start.xs) < _SMALL:
            options["cpp.threads"] = 1
        self._single = program(_single_step, key, **options)
        if "cpp.threads" in options:
            options["cpp_wrapper"] = True
        fused = _looped_steps if on_host(self.like) else _unrolled_steps
        self._fused = program(fused, (key, _source(problem.grad_function)), **options)
        self._probe = functools.partial(program, _gradients, (key, _source(problem.grad_function)))
        self._start: Iterate | None = _contiguous(start)
        self._works = not self.like.is_meta
        self._prepared: set[Program] = set()
        if any(x.is_complex() for x in start.xs):
            self._works = False
            warn_not_compiled(NO_COMPLEX_KERNELS, stacklevel=4)

    @property
    def window(self) -> int:
        """How many steps a fused run should take; the next loop with this program starts there."""
        return self._fused.window

    @window.setter
    def window(self, steps: int) -> None:
        self._fused.window = min(steps, self.most_steps)

    def can_fuse(self) -> bool:
        """Whether the gradient function is pure, and compiles together with the step."""
        if self._start is not None and self._works and not self._fused.failed:
            xs, self._start = self._start.xs, None
            self._fused.failed = not _is_pure(self._probe, self.problem, xs)
            if not self._fused.failed:
                self.problem.gradients(xs)  # Once eagerly, for the errors that tracing passes over.
        return self._works and not self._fused.failed

    def fused_steps(self, now: Iterate, rates: list[Scalar]) -> tuple[Iterate, int]:
        """The iterate after the steps up to the first that is long or bad, and their number."""
        # A rate of NaN makes a bad step, which is how a run ends early.
        width = self.most_steps if on_host(self.like) else _UNROLLED
        padded = self._on_device([*rates, *[math.nan] * (-len(rates) % width)])
        # These do not change in a fused run, and would be copied at every step.
        apart = ("skipped", "pending", GEOMETRY)
        carried = Iterate(now.xs, {k: v for k, v in now.state.items() if k not in apart})
        new, good = _contiguous(carried), self.like.new_ones((), dtype=torch.bool)
        if on_host(self.like):
            reaches: Reaches = (SHORT_REACH,) * len(now.xs)
        else:
            unknown = next((rate for rate in rates if isinstance(rate, Tensor)), None)
            reaches = self.problem.whole.reaches(max(rates) if unknown is None else unknown, now.xs)
        try:
            with torch.no_grad():
                for chunk in padded.view(-1, width).unbind():
                    given = (self.problem, reaches, chunk, *new, good)
                    xs, state, good = self._call(self._fused, *given)
                    new = Iterate(xs, state)
        except Exception:
            self._fused.failed = True
            return now, 0
        return Iterate(new.xs, now.state | new.state), int(new.state["step"] - now.state["step"])

    def single_step(self, lr: Scalar, now: Iterate, grads: list[Any]) -> Iterate | None:
        """The next iterate, or None if the eager step should be taken instead."""
        if not self._works:
            return None
        # A gradient may be the output of a CUDA graph of its own, which our step's would overwrite.
        own = _copy if _has_graphs(self.like) else Tensor.contiguous
        grads[:] = [None if g is None else own(g) for g in grads]
        whole = self.problem.whole
        given = (whole, whole.reaches(lr, now.xs), rate_tensor(lr, self.like), *_contiguous(now))
        try:
            with torch.no_grad():
                xs, state, _ = self._call(self._single, *given, grads)
        except Exception as error:
            self._works = False
            warn_not_compiled(error, stacklevel=6)
            return None
        # The eager step can say what went wrong.
        return None if can_look(self.like) and state["pending"] else Iterate(xs, state)

    def _call(self, chosen: Program, *arguments: Any) -> Any:
        if not _has_graphs(self.like):
            return chosen(*arguments)
        if chosen not in self._prepared:
            self._prepared.add(chosen)
            chosen.prepare_graph(*arguments)
        # The next replay of a CUDA graph overwrites its outputs, which the caller may keep.
        torch.compiler.cudagraph_mark_step_begin()
        return _copies(*chosen(*arguments))

    def _on_device(self, rates: list[Scalar]) -> Tensor:
        dtype, device = rate_dtype(self.like), self.like.device
        if set(map(type, rates)) != {float}:
            return torch.stack(
                [torch.as_tensor(rate, dtype=dtype, device=device) for rate in rates]
            )
        return torch.tensor(rates, dtype=dtype, device=device)


def _has_graphs(like: Tensor) -> bool:
    return like.is_cuda


def _fused_step(
    problem: Problem, reaches: Reaches, lr: Tensor, xs: Any, state: Any, good: Tensor
) -> Any:
    grads = problem.gradients(xs)
    new, fine = problem.whole.advance(lr, Iterate(xs, state), grads, good, reaches)
    return new.xs, new.state, fine


def _unrolled_steps(
    problem: Problem, reaches: Reaches, rates: Tensor, xs: Any, state: Any, good: Tensor
) -> Any:
    for lr in rates.unbind():
        xs, state, good = _fused_step(problem, reaches, lr, xs, state, good)
    return xs, state, good


def _looped_steps(
    problem: Problem, reaches: Reaches, rates: Tensor, xs: Any, state: Any, good: Tensor
) -> Any:
    count = (rates >= 0).sum()

    def more(i: Tensor, xs: Any, state: Any, good: Tensor) -> Tensor:
        return good & (i < count)

    def step(i: Tensor, xs: Any, state: Any, good: Tensor) -> Any:
        lr = rates.index_select(0, i.view(1)).view(())
        return i + 1, *_copies(*_fused_step(problem, reaches, lr, xs, state, good))

    return torch.while_loop(more, step, (torch.zeros_like(count), xs, state, good))[1:]


def _copy(a: Tensor) -> Tensor:
    return a.clone(memory_format=torch.contiguous_format)


def _copies(xs: list[Tensor], state: dict[str, Tensor], flag: Tensor) -> Any:
    return [_copy(x) for x in xs], {name: _copy(a) for name, a in state.items()}, _copy(flag)


def _single_step(
    whole: PointStep, reaches: Reaches, lr: Tensor, xs: Any, state: Any, grads: list[Any]
) -> Any:
    allowed = state["pending"] == 0
    new = whole.take(lr, Iterate(xs, state), grads, allowed, reaches)
    return new.xs, new.state, allowed


def _gradients(problem: Problem, xs: list[Tensor]) -> list[Any]:
    return problem.gradients(xs)


def _contiguous(now: Iterate) -> Iterate:
    # Other strides would be another compilation.
    return Iterate(
        [x.contiguous() for x in now.xs], {k: v.contiguous() for k, v in now.state.items()}
    )


def _source(function: Any) -> Hashable:
    """What identifies the code of a callable, whatever data it has captured."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _source(function.func)
    return getattr(function, "__code__", None) or type(function).__qualname__


def _is_pure(probe: Callable[..., Program], problem: Problem, xs: list[Tensor]) -> bool:
    """Whether the gradient function traces to a graph with no randomness and no side effect."""
    # The tracer defers calls to Python's `random` to run time, where only its state shows them.
    before = random.getstate()
    try:
        pure = is_pure(probe, problem, xs)
        if pure is None:
            warnings.warn(
                "grad_function was compiled too many times, and is no longer fused with the step; "
                "hold the numbers that change between runs in tensors",
                stacklevel=6,
            )
        return bool(pure) and random.getstate() == before
    finally:
        random.setstate(before)
