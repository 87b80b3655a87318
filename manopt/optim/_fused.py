"""The compiled updates of `compile=True`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._constraint import Constraint
from .._programs import NO_COMPLEX_KERNELS, program, warn_not_compiled
from ..manifolds._linalg.newton_schulz import SHORT_REACH
from ..manifolds._linalg.products import stored
from ..manifolds._motion import Scalar
from ..steppers._factor import Factor
from ..steppers._memory import BLOCK
from ..steppers._rule import Rule
from ..steppers._state import rate_tensor
from ._batches import Tensors
from ._update import masked_update

# With fewer points than this, a loop across the batch does not repay its compilation.
_MANY = 512
# A scheduler that changes the betas at every step would otherwise compile at every step.
_MOST_RULES = 8


class Fused:
    """One group's compiled updates. If compiling fails, it warns once and leaves them be."""

    def __init__(self) -> None:
        self.works = True
        self.rules: dict[Any, set[Any]] = {}

    def update(
        self,
        factor: Factor,
        constraint: Constraint,
        lr: Scalar,
        grad: Tensor,
        tensors: Tensors,
        allowed: Tensor | None,
    ) -> bool | Tensor | None:
        """Whether the step was finite, or None if it is left to the eager code."""
        if not self.works or grad.is_meta:
            return None
        if grad.is_complex():
            warn_not_compiled(NO_COMPLEX_KERNELS, stacklevel=8)
            return None
        rate = rate_tensor(lr, grad)
        try:
            if allowed is not None or not _are_plain_points(factor, constraint, tensors):
                allowed = grad.new_ones((), dtype=torch.bool) if allowed is None else allowed
                form = (grad.shape, tensors.weight.dtype, grad.device)
                key: Any = (repr(constraint), type(factor.rule), *form)
                step = program(masked_update, key)
                good: Tensor = step(factor, constraint, rate, grad, tensors, allowed)
                return good
            count = tensors.steps.view(-1)[0] + 1
            points = [
                a.view(-1, *a.shape[a.ndim - factor.motion.rank :])
                for a in (tensors.weight, grad.contiguous(), *tensors.slots.values())
            ]
            # Blocks of one size, so that one kernel serves, and its temporaries stay in the cache.
            parts = min(-(-grad.numel() // BLOCK), len(points[0]))
            size = len(points[0]) // parts
            kernel = self._kernel(factor, [a[:size] for a in points])
            flags = [
                kernel(rate, count, *(a[i * size : (i + 1) * size] for a in points))[0]
                for i in range(parts)
            ]
            moved = torch.cat([*flags, flags[0].new_zeros(len(points[0]) - parts * size)])
        except Exception as error:
            self.works = False
            warn_not_compiled(error, stacklevel=8)
            return None
        if not moved.all() and not _finish(factor, float(lr), float(count), ~moved, *points):
            return False
        tensors.steps.add_(1)
        return True

    def _kernel(self, factor: Factor, points: list[Tensor]) -> Callable[..., Any]:
        recipe = (factor.rule, factor.decay, factor.decoupled)
        form = (tuple(a.shape for a in points), points[0].dtype)
        seen = self.rules.setdefault((factor.manifold, form), set())
        seen.add(recipe)
        if len(seen) > _MOST_RULES:
            raise RuntimeError("options other than the rate changed too often")
        return _kernel(*recipe, *form)


def _are_plain_points(factor: Factor, constraint: Constraint, tensors: Tensors) -> bool:
    """Whether the tensors are a batch of points as they lie, with one count of steps."""
    weight, slots, steps = tensors
    return (
        factor.built_in
        and weight.is_cpu
        and factor.manifold._variant is None
        and isinstance(constraint.curvature, float | None)
        and 0 < factor.motion.rank < weight.ndim
        and weight.numel() > 0
        and (constraint.layout, constraint.scale) == ("plain", 1)
        and "master" not in slots
        and all(a.is_contiguous() for a in (weight, *slots.values()))
        and len(set(steps.view(-1).tolist())) == 1
    )


def _stepped(factor: Factor, lr: Tensor, count: Tensor, x: Tensor, *rest: Tensor) -> list[Tensor]:
    """For each point, whether its step was short and finite; and the point and slots after it."""
    egrad, old = rest[0], dict(zip(factor.slot_names, rest[1:], strict=True))
    y, new = factor.advance_blind(lr, x, egrad, old, count, SHORT_REACH, x.dtype)
    motion = factor.motion
    good = stored(factor.finite_flag(y[..., :1] if motion.fails_whole else y, new, motion.rank))
    pairs = [(y, x), *((new[name], slot) for name, slot in old.items())]
    return [good, *(torch.where(good, after, before) for after, before in pairs)]


def _written(results: list[Tensor], x: Tensor, _: Tensor, *slots: Tensor) -> list[Tensor]:
    for old, new in zip((x, *slots), results[1:], strict=True):
        old.copy_(new)
    return [results[0].flatten()]


@functools.lru_cache(maxsize=64)
def _kernel(
    rule: Rule, decay: float, decoupled: bool, shapes: tuple[torch.Size, ...], dtype: torch.dtype
) -> Callable[..., Any]:
    """A step in place, in which no point waits for another's verdict.

    The arguments of this function fix all that the kernel assumes. So it does without the guards of
    `torch.compile`, which take as long as the step of a block.
    """
    from torch import _inductor  # Here, since the compiler is slow to import.
    from torch.fx.experimental.proxy_tensor import make_fx

    from ._entrywise import OPTIONS, entrywise

    factor = Factor(rule, rule.manifold, decay, decoupled)
    scalars = [torch.empty((), dtype=kind, device="cpu") for kind in (torch.float64, torch.float32)]
    points = [torch.empty(shape, dtype=dtype, device="cpu") for shape in shapes]
    step: Callable[..., list[Tensor]] = functools.partial(_stepped, factor)
    tiny = factor.motion.entrywise and shapes[0][0] >= _MANY
    if tiny:
        step = entrywise(step, [*scalars, *(a[0].clone() for a in points)])
    inputs: list[Any] = [*scalars, *points]
    graph = make_fx(lambda *a: _written(step(*a), *a[2:]), tracing_mode="fake")(*inputs)
    kernel: Callable[..., Any] = _inductor.compile(graph, inputs, OPTIONS if tiny else None)
    return kernel


def _finish(
    factor: Factor, lr: float, count: float, left: Tensor, x: Tensor, *rest: Tensor
) -> bool:
    """Step the points that the kernel has left alone, by the eager code. Was that finite?"""
    slots = dict(zip(factor.slot_names, rest[1:], strict=True))
    result = factor.advance(
        lr, x[left], rest[0][left], {k: a[left] for k, a in slots.items()}, count
    )
    if result is not None:
        x[left] = result[0]
        for name, slot in slots.items():
            slot[left] = result[1][name]
    return result is not None
