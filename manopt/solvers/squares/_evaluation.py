"""The residuals at a point, with the graph from which their derivatives come."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._gradient import filled
from ...manifolds._linalg.products import largest, length
from ...manifolds._torch import gradients
from .._hessian import Operator
from .._objective import Sample
from .._space import Space, dot, fixed_generator, magnitude
from ._chart import Chart, real_rows
from ._terms import SparseTerm, Term

_LEAST_SIZE = 1e-120


class Traced:
    """One term at one point. Everything here is real, with a row for each of the term's."""

    def __init__(self, term: Term, tensors: list[Tensor], batch_axes: int) -> None:
        self.term, self.axes = term, 1 if isinstance(term, SparseTerm) else batch_axes
        self.inputs = [a.detach().requires_grad_() for a in term.gather(tensors)]
        with torch.enable_grad():
            self.value = term(self.inputs)
            self.output = self._rows(self.value)
        self.residuals = self.output.detach()
        self.cost = term.cost(self.value.detach())

    def _rows(self, a: Tensor) -> Tensor:
        rows = real_rows(a, self.axes)
        return rows.reshape(rows.shape[:-1].numel(), rows.shape[-1])

    @functools.cached_property
    def weights(self) -> Tensor | None:
        weights = self.term.weights(self.value)
        if weights is None:
            return None
        if self.value.is_complex():
            weights = weights.expand(self.value.shape).repeat_interleave(2, -1)
        return self._rows(weights)

    @functools.cached_property
    def roots(self) -> Tensor | None:
        return None if self.weights is None else self.weights.sqrt()

    def weighed(self, a: Tensor) -> Tensor:
        return a if self.weights is None else self.weights * a

    def backward(self, seed: Tensor, create_graph: bool = False) -> list[Tensor]:
        """For each input, its rows of Jᵀ·seed."""
        grads: Any = [None] * len(self.inputs)
        if self.output.requires_grad:
            with torch.set_grad_enabled(create_graph):
                grads = gradients(self.output, seed.to(self.output), self.inputs, create_graph)
        if all(g is None for g in grads) and self.output.numel() and self.cost.isfinite().all():
            raise ValueError(
                f"{self.term.name} does not depend on x through torch operations, so autograd "
                "finds no Jacobian; look for .detach(), .item() or torch.tensor(...)"
            )
        with torch.set_grad_enabled(create_graph):
            return [self._rows(g) for g in filled(grads, self.inputs)]

    @functools.cached_property
    def _adjoint(self) -> tuple[Tensor, list[Tensor]]:
        seed = self.weighed(self.residuals).detach().requires_grad_()
        return seed, self.backward(seed, create_graph=True)

    def pulls(self, forward: bool) -> list[Tensor]:
        """The cost's gradient by each input; with `forward`, its graph is kept for that mode."""
        if forward:
            return [a.detach() for a in self._adjoint[1]]
        return self.backward(self.weighed(self.residuals))

    def forward(self, vectors: list[Tensor | None]) -> Tensor:
        """J times the inputs' changes: Jᵀu is linear in u, so its derivative by u will do."""
        seed, pulls = self._adjoint
        pairs = [(a, v) for a, v in zip(pulls, vectors, strict=True) if v is not None]
        pairs = [(a, v.to(a)) for a, v in pairs if a.requires_grad]
        if not pairs:
            return torch.zeros_like(seed)
        outputs, weights = zip(*pairs, strict=True)
        images = torch.autograd.grad(outputs, seed, weights, retain_graph=True, allow_unused=True)
        return filled(images, [seed])[0]

    def has_forward(self) -> bool:
        """Whether `forward` is the adjoint of `backward`: a custom function may break that."""
        seed, vectors = self._adjoint[0].detach(), self.pulls(True)
        try:
            image = self.forward([*vectors])
        except (RuntimeError, NotImplementedError):
            return False
        pulls, share = torch.cat(vectors, -1), torch.finfo(seed.dtype).eps ** 0.5
        sizes = (dot(seed, seed) * dot(image, image)).sqrt()
        return not ((dot(seed, image) - dot(pulls, pulls)).abs() > share * sizes).any()

    def require_range(self) -> None:
        """Raise if the squares of the residuals and of their derivatives are lost to underflow."""
        if not 0 < float(largest(self.residuals, 2)) < _LEAST_SIZE:
            return
        pulls = torch.cat(self.backward(self.residuals.sign()), -1)
        if 0 < float(largest(pulls, 2)) < _LEAST_SIZE:
            raise ValueError(
                f"{self.term.name} is so small that its squares underflow; scale it up"
            )

    def require_independent_rows(self) -> None:
        """Scaling one row's seed by a power of two must scale that row's gradient, and no other."""
        count, generator = len(self.output), fixed_generator()
        if count < 2:
            return
        seed = (1 + torch.rand(self.output.shape, generator=generator, device="cpu")).to(
            self.output
        )
        shares = (2 ** (torch.randperm(count, generator=generator, device="cpu") % 7)).to(seed)[
            :, None
        ]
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
        kept = x.isfinite().all(-1, keepdim=True)
        self.tensors = space.split(x.where(kept, space.start))
        self.traced = [Traced(term, self.tensors, len(space.batch)) for term in terms]
        cost = torch.stack([a.cost.to(space.device) for a in self.traced]).sum(0)
        self.cost = cost.reshape(-1, 1).where(kept, torch.nan)
        #: The number of one problem's residuals.
        self.count = sum(a.residuals.numel() for a in self.traced) // max(space.count, 1)

    def square(self) -> Tensor:
        """The sum of the weighted squares."""
        rows = torch.cat([dot(a.residuals, a.weighed(a.residuals)) for a in self.traced])
        return rows if self.space.batch else rows.sum(0, keepdim=True)

    def residuals(self, factors: list[Tensor | None]) -> list[Tensor]:
        pairs = zip(self.traced, factors, strict=True)
        return [(a.residuals if b is None else a.residuals * b).double() for a, b in pairs]

    def scattered(self, pulls: list[list[Tensor]]) -> Tensor:
        """The sum, as rows, of what each term has for each of its inputs."""
        space = self.space
        totals = [space.column(0).new_zeros(space.count, size) for size in space.sizes]
        for traced, own in zip(self.traced, pulls, strict=True):
            for (leaf, index), pull in zip(traced.term.slots, own, strict=True):
                total, pull = totals[leaf], pull.to(space.wide)
                if index is None:
                    total += pull.sum(0) if isinstance(traced.term, SparseTerm) else pull
                elif pull.numel():
                    total.view(-1, pull.shape[-1]).index_add_(0, index, pull)
        return torch.cat(totals, -1)

    def sample(self, pulls: list[list[Tensor]]) -> Sample:
        self.calls["grad"] += 1
        egrad = self.scattered(pulls)
        return Sample(self.x, self.cost, self.space.gradient(self.x, egrad), egrad)

    def gauss_newton(self) -> Operator | None:
        """JᵀWJ as a function of tangent vectors; None if autograd has no products with J."""
        space = self.space

        def product(v: Tensor) -> Tensor:
            self.calls["hessp"] += 1
            size, pulls = magnitude(v), []
            changes = space.split(v / size)
            for traced in self.traced:
                image = traced.forward([*map(traced._rows, traced.term.gather(changes))])
                pulls.append(traced.backward(traced.weighed(image)))
            return size * space.gradient(self.x, self.scattered(pulls))

        return product if all(traced.has_forward() for traced in self.traced) else None


def slot_bases(traced: Traced, chart: Chart) -> list[Tensor | None]:
    """For each input, the bases of its variables: (rows, variables, dim, entries), or None."""
    bases = []
    for leaf, index in traced.term.slots:
        basis = chart.bases[leaf]
        if basis is not None and index is not None:
            rows = traced.term.layout.axes(leaf)[0]
            basis = basis.view(rows, -1, *basis.shape[2:]).index_select(0, index)
        bases.append(basis if basis is None else basis.expand(len(traced.output), -1, -1, -1))
    return bases


def by_columns(traced: Traced, chart: Chart, pulls: list[Tensor]) -> list[Tensor] | None:
    """The weighted Jacobian by its inputs' coordinates, in a pass for each.

    That needs a second derivative of autograd's, and the answer is None if it has none.
    """
    try:
        images = [traced.forward(vectors) for vectors in _axes(pulls, slot_bases(traced, chart))]
    except (RuntimeError, NotImplementedError):
        return None
    return [a.double() if traced.roots is None else a.double() * traced.roots for a in images]


def by_residuals(traced: Traced, chart: Chart) -> Tensor:
    """The same, of shape (rows, columns, residuals), in a pass for each residual of a row."""
    (rows, k), pieces = traced.output.shape, []
    seeds = torch.eye(k, dtype=traced.output.dtype, device=traced.output.device)
    passes = [traced.backward(seed.expand(rows, k)) for seed in seeds]
    for i, (given, basis) in enumerate(zip(traced.inputs, slot_bases(traced, chart), strict=True)):
        own = [a[i] for a in passes] or [traced._rows(given.detach())]
        a = torch.stack(own, 1)[:, :k].double().mT
        if basis is not None:
            a = (basis @ a.unflatten(1, (basis.shape[1], basis.shape[3]))).flatten(1, 2)
        pieces.append(a)
    columns = torch.cat(pieces, 1)
    return columns if traced.roots is None else columns.mul_(traced.roots.unsqueeze(1))


def _axes(pulls: list[Tensor], bases: list[Tensor | None]) -> Any:
    """For each coordinate of a row, the change of each input along it."""
    for i, (pull, basis) in enumerate(zip(pulls, bases, strict=True)):
        variables, dim = (pull.shape[-1], 1) if basis is None else basis.shape[1:3]
        for variable in range(variables):
            for axis in range(dim):
                change = torch.zeros_like(pull).view(len(pull), variables, -1)
                change[:, variable] = 1 if basis is None else basis[:, variable, axis]
                yield [change.flatten(1) if j == i else None for j in range(len(pulls))]
