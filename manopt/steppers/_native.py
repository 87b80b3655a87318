"""Steps of one tensor by a kernel, with as little Python between them as can be."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._kernels import Kernel
from ._point import Iterate, PointStep


class NativeRun:
    """Steps go back and forth between two sets of tensors, so that a bad one changes nothing."""

    def __init__(self, kernels: list[Kernel], start: Iterate) -> None:
        self.start, self.kernels, self.taken = start, kernels, 0
        first = [start.xs[0], *(start.state[name] for name in kernels[0].slots)]
        first = [a.clone(memory_format=torch.contiguous_format) for a in first]
        self.tensors = (first, [*map(torch.empty_like, first)])
        for kernel, source, target in zip(kernels, self.tensors, self.tensors[::-1], strict=True):
            kernel.bind("source", source)
            kernel.bind("target", target)
            kernel.bind("gradients", source[:1])
        self.count = int(start.state["step"])

    @classmethod
    def of(cls, whole: PointStep, start: Iterate) -> "NativeRun | None":
        if whole.manifold._composite:
            return None
        step, x = whole.factors[0].step, start.xs[0].contiguous()
        kernels: list[Any] = [step.kernel(x, step.forms(x)) for _ in range(2)]
        return cls(kernels, start) if kernels[0] else None

    def now(self) -> Iterate:
        """The iterate, in memory that the next steps overwrite."""
        x, *slots = self.tensors[self.taken & 1]
        state = self.start.state | dict(zip(self.kernels[0].slots, slots, strict=True))
        return Iterate([x], state | {"step": self.start.state["step"] + self.taken})

    def advance(
        self, gradient: Callable[[Tensor], Any], rate: Callable[[int], Any], steps: range
    ) -> tuple[Any, Any] | None:
        """Take the steps. At one that the kernel leaves, stop and give its gradient and rate."""
        x = self.tensors[0][0]
        shape, dtype = x.shape, x.dtype
        turns = [
            (tensors[0].clone, kernel.job, kernel.tables["gradients"], kernel.run)
            for kernel, tensors in zip(self.kernels, self.tensors, strict=True)
        ]
        for i in steps:
            copy, job, table, run = turns[self.taken & 1]
            grad = gradient(copy())
            lr = rate(i)
            if not (
                type(grad) is Tensor
                and type(lr) is float
                and grad.dtype is dtype
                and grad.shape == shape
                and grad.is_cpu
                and grad.layout is torch.strided
                and not grad.is_neg()
            ):
                return grad, lr
            grad = grad.contiguous()
            table[0], job.lr, job.count = grad.data_ptr(), lr, self.count + self.taken
            if not table[0] or run():
                return grad, lr
            self.taken += 1
        return None
