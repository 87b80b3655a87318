"""Unconstrained parameters, made ready for one of torch's kernels in a few calls."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._masters import reconciled
from .._shards import local, placed_like
from ..manifolds._inputs import working_dtype
from ..manifolds._motion import Scalar
from ..manifolds._torch import add_to_each, copy_each, norm_of_each, quotients
from ..steppers._step import POINT
from ._batches import in_memory_order, runs
from ._member import Member

# Up to this rate, no gradient whose square is finite makes a step that overflows float32.
_FASTEST = 1e19


class Scaler(NamedTuple):
    """What a `GradScaler` has told the optimizer."""

    scale: Tensor | None
    found_inf: Tensor | None

    def divisor(self) -> float:
        return 1.0 if self.scale is None else self.scale.item()

    def unscaled(self, grads: list[Tensor]) -> list[Tensor]:
        if self.scale is None:
            return grads
        return quotients(grads, self.scale.to(grads[0].device).view(()))


class Call(NamedTuple):
    """What a kernel is to step: each member's tensors by name, and its gradient."""

    tensors: list[dict[str, Tensor]]
    grads: list[Tensor]
    lr: Any
    #: If given, the kernel must be a fused one, which steps only if this is zero on the device.
    found_inf: Tensor | None

    def column(self, name: str) -> list[Any]:
        return [own[name] for own in self.tensors if name in own]

    def count_step(self) -> None:
        """Count the step, for a kernel that does not."""
        steps, off = self.column("step"), self.found_inf
        add_to_each(steps, torch.ones_like(steps[0], device="cpu") if off is None else 1 - off)


TorchKernel: TypeAlias = Callable[[Call], None]


def suits_kernel(member: Member, lr: Scalar) -> bool:
    weight: Any = member.weight
    # The fused kernels take a tensor as the rate only in float32.
    precise = isinstance(lr, Tensor) and lr.dtype == weight.dtype.to_real() == torch.float64
    return bool(
        member.dense
        and member.free
        and weight.grad.layout == torch.strided
        and weight.dtype != torch.float16  # No kernel would notice the master copy outgrow it.
        and not (precise or weight.is_neg() or weight.is_conj())
    )


class Plain:
    """Members of one dtype and device, and their gradients as a kernel is to get them."""

    def __init__(self, members: list[Member], lr: Scalar, scaler: Scaler) -> None:
        self.members, self.lr = members, lr.float() if isinstance(lr, Tensor) else lr
        self.tensors = [
            {name: _operand(member, a) for name, a in member.tensors().items()}
            for member in members
        ]
        grads = [*map(_gradient, members)]
        self.half = "master" in self.tensors[0]
        if self.half:  # Dividing is only a way to allocate them all in one call.
            wide = quotients([own["master"] for own in self.tensors], 1.0)
            copy_each(wide, grads)
            grads = wide
        dtype = working_dtype(self.tensors[0][POINT].dtype)
        self.grads = scaler.unscaled([g if g.dtype is dtype else g.to(dtype) for g in grads])

    def give_up_large(self, decay: bool) -> list[Member]:
        """Drop, and return, the members that could overflow: a kernel holds nothing back."""
        fits = [
            _has_finite_square(grad) and (not decay or _has_finite_square(own[POINT]))
            for grad, own in zip(self.grads, self.tensors, strict=True)
        ]
        large = [member for member, fit in zip(self.members, fits, strict=True) if not fit]
        for column in (self.members, self.tensors, self.grads):
            column[:] = [a for a, fit in zip(column, fits, strict=True) if fit]  # type: ignore[misc]
        return large

    def judge(self, decay: float) -> tuple[Tensor, Tensor]:
        """On the device: whether the gradients are finite, and whether the kernel is safe."""
        size = _largest(self.grads)
        pull = size + decay * _largest([own[POINT] for own in self.tensors]) if decay else size
        safe = pull < torch.finfo(size.dtype).max ** 0.5 / 2
        if isinstance(self.lr, Tensor):
            safe = safe & (self.lr.clamp(0, _FASTEST) == self.lr)
        return size < math.inf, safe

    def step(self, kernel: TorchKernel, off: Tensor | None) -> None:
        weights = [own[POINT] for own in self.tensors]
        if self.half:
            masters = [own["master"] for own in self.tensors]
            _reconcile(masters, weights)
            self.tensors = [own | {POINT: own["master"]} for own in self.tensors]
        kernel(Call(self.tensors, self.grads, self.lr, off))
        if self.half:
            copy_each(weights, masters)
        # A fused kernel does not tell autograd that it writes.
        torch.autograd.graph.increment_version([member.weight for member in self.members])


def _largest(tensors: list[Tensor]) -> Tensor:
    return norm_of_each(
        [a for a in tensors if a.numel()] or [tensors[0].new_zeros(1)], math.inf
    ).max()


def _operand(member: Member, a: Tensor) -> Tensor:
    return member.view(a if member.mesh is None else local(a))


def _gradient(member: Member) -> Tensor:
    grad: Any = member.weight.grad
    own = grad if member.mesh is None else local(placed_like(grad, member.weight))
    return member.view(member.aligned(own))


def _reconcile(masters: list[Tensor], weights: list[Tensor]) -> None:
    sizes = [a.numel() for a in masters]
    for run in runs(sizes):
        kept, given = ([*map(in_memory_order, column[run])] for column in (masters, weights))
        copy_each(kept, reconciled(torch.cat(kept), torch.cat(given)).split(sizes[run]))


def _has_finite_square(grad: Tensor) -> bool:
    flat = in_memory_order(grad)
    return math.isfinite(torch.dot(flat, flat).item())
