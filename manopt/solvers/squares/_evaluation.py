"""The residuals at a point, with the graph from which their derivatives come."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._gradient import filled
from ...manifolds._linalg.products import largest, length
from ...manifolds._torch import gradients, gradients_of
from .._arrays import Array
from .._hessian import Operator
from .._random import fixed_generator
from .._space import Space, dot, magnitude, widened
from ..sample import Sample
from ._chart import from_real_rows
from ._terms import SparseTerm, Term

# Below this size, the square of a residual times a derivative leaves the range of float64.
_LEAST_SIZE = 1e-120


def is_out_of_memory(error: Exception) -> bool:
    """On the CPU an allocator raises a plain `RuntimeError`, as a missing derivative does."""
    return isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)


def as_real(a: Tensor) -> Tensor:
    return torch.view_as_real(a.resolve_conj()) if a.is_complex() else a


class Traced:
    """One term at one point. Its `rows` are real matrices, with a row for each of the term's.

    Tensors become rows outside the graph, where a change of shape costs no backward pass anything.
    """

    def __init__(self, term: Term, tensors: list[Tensor], batch_axes: int) -> None:
        self.term, self.axes = term, 1 if isinstance(term, SparseTerm) else batch_axes
        self.inputs = [a.requires_grad_() for a in term.gather(tensors)]
        with torch.enable_grad():
            value = term(self.inputs)
            self.output = as_real(value)
        self.value, self.count = value.detach(), math.prod(value.shape[: self.axes])
        self.residuals = self.rows(self.value)
        #: The slope of the loss at each residual, or None.
        self.weights = self._weights()
        self._linear: tuple[Tensor, list[Tensor]] | None = None

    def rows(self, a: Tensor) -> Tensor:
        a = as_real(a)
        return a.reshape(self.count, math.prod(a.shape[self.axes :]))

    def shaped(self, rows: Tensor, slot: int) -> Tensor:
        """Rows, or a stack of them, in the shape and dtype of an input."""
        like = self.inputs[slot]
        return from_real_rows(rows, like, self.axes).reshape(rows.shape[:-2] + like.shape)

    def cost(self) -> Tensor:
        """A column, with a row for each problem."""
        if self.weights is not None or isinstance(self.term, SparseTerm):
            return self.term.cost(self.value).reshape(-1, 1)
        return dot(self.residuals, self.residuals).mul_(0.5)

    def _weights(self) -> Tensor | None:
        weights = self.term.weights(self.value)
        if weights is None:
            return None
        if self.value.is_complex():
            weights = weights.expand(self.value.shape).repeat_interleave(2, -1)
        return self.rows(weights)

    @property
    def roots(self) -> Tensor | None:
        return None if self.weights is None else self.weights.sqrt()

    def weighed(self, a: Tensor) -> Tensor:
        return a if self.weights is None else self.weights * a

    def _seed(self, rows: Tensor) -> Tensor:
        return rows.to(self.output.dtype).reshape(self.output.shape)

    def adjoint(self, seed: Tensor, create_graph: bool = False) -> list[Tensor]:
        """Jᵀ·seed, in the shapes of the output and the inputs."""
        grads: Any = [None] * len(self.inputs)
        if self.output.requires_grad:
            grads = gradients(self.output, seed, self.inputs, create_graph)
        if all(g is None for g in grads) and self.value.numel() and self.value.isfinite().all():
            raise ValueError(
                f"{self.term.name} does not depend on x through torch operations, so autograd "
                "finds no Jacobian; look for .detach(), .item() or torch.tensor(...)"
            )
        return filled(grads, self.inputs)

    def backward(self, seed: Tensor) -> list[Tensor]:
        """For each input, its rows of Jᵀ·seed."""
        return [self.rows(g) for g in self.adjoint(self._seed(seed))]

    def linear_in_seed(self) -> tuple[Tensor, list[Tensor]]:
        """A seed u, which is the weighted residuals, and Jᵀu with its graph."""
        if self._linear is None:
            seed = self._seed(self.weighed(self.residuals)).detach().requires_grad_()
            self._linear = seed, self.adjoint(seed, True)
        return self._linear

    def gradient(self) -> list[Tensor]:
        """The rows of the cost's gradient by each input."""
        if self._linear is None:
            return self.backward(self.weighed(self.residuals))
        return [self.rows(a.detach()) for a in self._linear[1]]

    def forward(self, change: Tensor, slot: int) -> Tensor:
        """J times a change of one input: Jᵀu is linear in u, so its derivative by u will do.

        The change has the shape of the input, and the answer that of the output.
        """
        seed, grads = self.linear_in_seed()
        image = None
        if grads[slot].requires_grad:
            (image,) = gradients(grads[slot], change, [seed], False)
        return torch.zeros_like(seed) if image is None else image

    def bend(self, *changes: Tensor) -> list[Tensor]:
        """The change of Jᵀu with these changes of the inputs, while u stays as it is."""
        pairs = zip(self.linear_in_seed()[1], changes, strict=True)
        live = [(grad, change) for grad, change in pairs if grad.requires_grad]
        outputs, seeds = [a for a, _ in live], [b for _, b in live]
        grads = gradients_of(outputs, seeds, self.inputs, False) if live else [None] * len(changes)
        return filled(grads, self.inputs)

    def times(self, changes: list[Tensor]) -> Tensor:
        """J times changes of all the inputs, as rows."""
        pairs = enumerate(zip(changes, self.inputs, strict=True))
        images = [self.forward(change.to(like), slot) for slot, (change, like) in pairs]
        return self.rows(functools.reduce(torch.add, images))

    def has_forward(self) -> bool:
        """Whether `forward` is the adjoint of `backward`: a custom function may break that."""
        seed, grads = self.linear_in_seed()
        seed, grads = self.rows(seed.detach()), [a.detach() for a in grads]
        try:
            image = self.times(grads)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return False
        rows, share = torch.cat([*map(self.rows, grads)], -1), torch.finfo(seed.dtype).eps ** 0.5
        sizes = (dot(seed, seed) * dot(image, image)).sqrt()
        return not ((dot(seed, image) - dot(rows, rows)).abs() > share * sizes).any()

    def require_range(self) -> None:
        """Raise if the squares of the residuals and of their derivatives are lost to underflow."""
        if not 0 < float(largest(self.residuals, 2)) < _LEAST_SIZE:
            return
        slopes = torch.cat(self.backward(self.residuals.sign()), -1)
        if 0 < float(largest(slopes, 2)) < _LEAST_SIZE:
            raise ValueError(
                f"{self.term.name} is so small that its squares underflow; scale it up"
            )

    def require_independent_rows(self) -> None:
        """Scaling one row's seed by a power of two must scale that row's gradient, and no other."""
        if self.count < 2:
            return
        like, generator = self.residuals, fixed_generator()
        seed = (1 + torch.rand(like.shape, generator=generator, device="cpu")).to(like)
        powers = torch.randperm(self.count, generator=generator, device="cpu") % 7
        shares = (2**powers).to(like).unsqueeze(-1)
        plain, scaled = (torch.cat(self.backward(a), -1) for a in (seed, shares * seed))
        sizes, eps = length(plain, 1), torch.finfo(seed.dtype).eps
        if (length(scaled / shares - plain, 1) > eps**0.5 * (sizes + sizes.nanmedian())).any():
            raise ValueError(self.term.mixes_rows)


class Evaluation:
    """All terms at the points `x`."""

    def __init__(self, terms: list[Term], space: Space, x: Tensor, calls: Any) -> None:
        self.space, self.x, self.calls = space, x, calls
        calls["cost"] += 1
        # A function may raise on NaN, so the start stands in for a point that is lost.
        kept = x.isfinite().all(-1, keepdim=True) if space.limited else None
        self._inside = x if kept is None else x.where(kept, space.start)
        tensors = space.split(self._inside.clone())
        self.traced = [Traced(term, tensors, len(space.batch)) for term in terms]
        cost = functools.reduce(torch.add, [a.cost().to(space.device) for a in self.traced])
        self.cost = cost if kept is None else cost.where(kept, torch.nan)

    @functools.cached_property
    def reading(self) -> list[Array]:
        """The cost and the points, on the host."""
        return self.space.algebra.read(self.cost, self.x)

    @property
    def count(self) -> int:
        """The number of one problem's residuals."""
        return sum(a.residuals.numel() for a in self.traced) // max(self.space.count, 1)

    def square(self) -> Tensor:
        """The sum of the weighted squares."""
        rows = torch.cat([dot(a.residuals, a.weighed(a.residuals)) for a in self.traced])
        return rows if self.space.batch else rows.sum(0, keepdim=True)

    def residuals(self, factors: list[Tensor | None]) -> list[Tensor]:
        pairs = zip(self.traced, factors, strict=True)
        return [widened(a.residuals if b is None else a.residuals * b) for a, b in pairs]

    def scattered(self, grads: list[list[Tensor]]) -> Tensor:
        """The sum, as rows, of what each term has for each of its inputs."""
        space = self.space
        if not isinstance(self.traced[0].term, SparseTerm):
            return widened(grads[0][0] if len(grads[0]) == 1 else torch.cat(grads[0], -1))
        totals = [self.cost.new_zeros(1, size) for size in space.sizes]
        for traced, own in zip(self.traced, grads, strict=True):
            for (leaf, index), grad in zip(traced.term.slots, own, strict=True):
                total, grad = totals[leaf], grad.to(space.wide)
                if index is None:
                    total += grad.sum(0)
                elif grad.numel():
                    total.view(-1, grad.shape[-1]).index_add_(0, index, grad)
        return torch.cat(totals, -1)

    def egrad(self) -> Tensor:
        """Autograd's Euclidean gradient."""
        self.calls["grad"] += 1
        return self.scattered([traced.gradient() for traced in self.traced])

    def sample(self, egrad: Tensor) -> Sample:
        return Sample(self._inside, self.cost, self.space.gradient(self._inside, egrad), egrad)

    def gauss_newton(self) -> Operator | None:
        """JᵀWJ as a function of tangent vectors; None if autograd has no products with J."""
        space = self.space

        def product(v: Tensor) -> Tensor:
            self.calls["hessp"] += 1
            size = magnitude(v)
            changes = space.split(v / size)
            grads = [a.backward(a.weighed(a.times(a.term.gather(changes)))) for a in self.traced]
            return size * space.gradient(self.x, self.scattered(grads))

        return product if all(traced.has_forward() for traced in self.traced) else None
