"""The user's residuals and losses, checked, as functions of the tensors of a point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...losses import Loss
from ...manifolds.product import unflatten
from ._selection import Layout, Selection
from .residuals import Residuals


class Slot(NamedTuple):
    """One tensor that a function gets."""

    leaf: int
    #: The row of that tensor for each term. None stands for all of it.
    index: Tensor | None  # type: ignore[assignment]


class Term:
    """A function whose rows are independent: the problems of a batch."""

    mixes_rows = (
        "each problem's residuals must depend on its own point alone, but residual(x) mixes the "
        "problems along its leading axes; flatten the residuals if they are one problem"
    )

    def __init__(self, function: Callable[..., Any], loss: Loss | None, layout: Layout) -> None:
        self.function, self.loss, self.layout, self.name = function, loss, layout, "residual(x)"
        self.slots = [Slot(i, None) for i in range(len(layout.leaves))]
        self.shape: tuple[int, ...] | None = None

    def gather(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors

    def _call(self, inputs: list[Tensor]) -> Any:
        return self.function(unflatten(self.layout.manifold, inputs))

    def _check_first(self, shape: tuple[int, ...]) -> None:
        if not shape:
            raise ValueError(
                "residual(x) must have the residuals along its last axis, got one number; return "
                "them unsquared and unsummed, or give such a cost to minimize"
            )

    def __call__(self, inputs: list[Tensor]) -> Tensor:
        """The residuals, as the user's function gives them."""
        try:
            value = self._call(inputs)
        except RuntimeError as error:
            if "numpy()" not in str(error):
                raise
            raise ValueError(f"{self.name} must be written in torch, but uses NumPy") from error
        if not (isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())):
            got = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"{self.name} must be a floating-point tensor, got {got}")
        shape = tuple(value.shape)
        if self.shape is None:
            self._check_first(shape)
            self.shape = shape
        if shape != self.shape:
            raise ValueError(f"{self.name} must keep its shape {self.shape}, got {shape}")
        return value if value.itemsize > 2 else value.float()

    def squares(self, residuals: Tensor) -> Tensor:
        """What the loss is applied to: here each residual's square."""
        return (residuals.conj() * residuals).real if residuals.is_complex() else residuals.square()

    def robust(self, squares: Tensor) -> Tensor:
        if self.loss is None:
            return squares
        value = self.loss(squares)
        if not isinstance(value, Tensor) or value.shape != squares.shape:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(
                f"loss(s) must be a tensor of the shape {tuple(squares.shape)} of s, got {got:.80}"
            )
        return value

    def cost(self, residuals: Tensor) -> Tensor:
        if self.loss is None:  # In double precision no square overflows.
            wide = residuals.to(torch.complex128 if residuals.is_complex() else torch.float64)
            return 0.5 * self.squares(wide).sum(-1)
        return self.robust(self.squares(residuals)).sum(-1, dtype=torch.float64) / 2

    def weights(self, residuals: Tensor) -> Tensor | None:
        """The slope of the loss, ready to broadcast against the residuals."""
        if self.loss is None:
            return None
        squares = self.squares(residuals.detach()).requires_grad_()
        with torch.enable_grad():
            total = self.robust(squares).sum()
        slopes = total.requires_grad and torch.autograd.grad(total, squares, allow_unused=True)[0]
        if not isinstance(slopes, Tensor):
            raise ValueError("loss(s) must depend on s through torch operations")
        if (slopes < -(torch.finfo(slopes.dtype).eps ** 0.5)).any():
            raise ValueError("loss(s) must not fall as s grows, but its slope is negative")
        return slopes.clamp_min(0).view(*slopes.shape, *[1] * (residuals.ndim - slopes.ndim))


class SparseTerm(Term):
    """A function whose rows are the terms of one problem."""

    def __init__(self, given: Residuals, loss: Loss | None, layout: Layout, name: str) -> None:
        super().__init__(given.function, given.loss or loss, layout)
        self.name = f"the result of {name}"
        self.mixes_rows = (
            f"row t of {self.name} must depend only on row t of its arguments, but it mixes the "
            "rows; look for a sum, mean or broadcast along the first axis"
        )
        self.selections: list[Selection] = [
            layout.select(f"index {i} of {name}", index, in_terms=True)
            for i, index in enumerate(given.indices)
        ]
        lengths = {len(s.index) for s in self.selections if s.index is not None and s.index.ndim}
        if len(lengths) > 1:
            raise ValueError(f"the indices of {name} must have one length, got {sorted(lengths)}")
        self.count = lengths.pop() if lengths else 1
        self.slots = [
            Slot(leaf, None if index is None else index.expand(self.count))
            for _, leaves, index in self.selections
            for leaf in leaves
        ]

    def gather(self, tensors: list[Tensor]) -> list[Tensor]:
        return [
            tensors[leaf].expand(self.count, *tensors[leaf].shape).contiguous()
            if index is None
            else tensors[leaf].index_select(0, index)
            for leaf, index in self.slots
        ]

    def _call(self, inputs: list[Tensor]) -> Any:
        if not self.count:
            return inputs[0].new_zeros(0, 0)
        remaining = iter(inputs)
        return self.function(*(unflatten(s.manifold, remaining) for s in self.selections))

    def _check_first(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2 or shape[0] != self.count:
            raise ValueError(
                f"{self.name} must have the shape ({self.count}, k), with a row for each term, "
                f"got {shape}; flatten(1) makes rows of matrices, and unsqueeze(1) of numbers"
            )

    def squares(self, residuals: Tensor) -> Tensor:
        return super().squares(residuals).sum(-1)
