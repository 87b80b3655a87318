"""Products with the Riemannian Hessian."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._gradient import filled
from ..manifolds._torch import batched, gradients_of
from ._basis import Basis
from ._objective import Objective
from ._space import magnitude, widened
from .sample import Sample

Operator: TypeAlias = Callable[[Tensor], Tensor]
# Two products agree if they are within this share of each other.
_AGREEMENT = 0.02
# One batched backward pass holds at most so many numbers, and is worth it from so many vectors on.
_MOST_NUMBERS, _FEWEST_VECTORS = 2**22, 3


class Hessian:
    """By `hessp`, else by autograd, else by finite differences of the gradient.

    Differences are one-sided, or with `central` twice as dear and more accurate.
    """

    def __init__(self, objective: Objective, central: bool = False) -> None:
        self.objective, self.central = objective, central
        self.space, self.variables = space, _ = objective.space, objective.variables
        #: The relative error of a gradient.
        self._noise = space.eps ** (2 / 3 if objective.functions.differenced else 1)
        #: The step of differences, as a share of each variable's size.
        self._step = space.column(self._noise ** (1 / 3 if central else 1 / 2))
        self._stretch = space.ones
        #: The problems whose products need no differences, and whether that is all, or any.
        self.exact = space.column(objective.functions.hessp is not None)
        self._all = self._any = self._checked = objective.functions.hessp is not None
        #: The problems for which no two differences agreed.
        self.rough = space.column(False)
        #: The rough curvature of each variable, by which their shares of a vector are compared.
        self.curvature = space.ones
        #: The problems for which products have been compared with differences.
        self.checked = np.zeros((space.count, 1), np.bool_)
        #: Whether it is known to be singular, so that Lanczos cannot be preconditioned well.
        self.singular = False
        self._batches = True
        try:
            if not space.plain:
                zeros = torch.zeros_like(space.start)
                space.hessian(space.start, zeros, zeros, zeros)
            self.by_formula = True
        except (NotImplementedError, RuntimeError):
            self.by_formula = self._all = self._any = False
            self.exact = space.column(False)

    @functools.cached_property
    def basis(self) -> Basis:
        return Basis(self.variables)

    @property
    def accuracy(self) -> Tensor:
        """The relative error to expect of a product."""
        return (self._noise * self._stretch / self._step).where(~self.exact, self.space.eps)

    def at(self, here: Sample, check: Tensor | None = None, trust: bool = False) -> Operator:
        """The Hessian as a function of tangent vectors, or of a stack of them.

        It is compared with differences for the problems in `check`. So it is for all at the first
        call, unless it comes from `hessp`, or the caller will `trust` autograd for now.
        """
        space, x = self.space, here.x
        trust = trust and self.by_formula and self.objective.functions.automatic
        trust = trust and check is None and not self._checked
        if trust:
            self.exact = space.column(True)
        elif check is None and not self._checked:
            check = here.cost.isfinite()
        exact = None
        if self.by_formula and (trust or self._any or check is not None):
            exact = self._exact(here)
        if check is not None or not (trust or self._all):
            self._measure_coarseness(x)
        if check is not None:
            exact = self._compare(here, exact, check)
        trusted, alone = self.exact, self._all or trust

        def euclidean(v: Tensor) -> Tensor:
            if exact is not None and alone:
                return exact(v)
            image = one_by_one(functools.partial(self._differences, here), v)
            return image if exact is None else exact(v).where(trusted, image)

        convert = space.hessian_at(x, here.egrad) if self.by_formula else None

        def riemannian(v: Tensor) -> Tensor:
            return convert(euclidean(v), v) if convert else euclidean(v)

        def rescaled(v: Tensor) -> Tensor:
            # As long as the point, so that the user's dtype holds both v and its image.
            length = self.variables.extent(x, v).clamp_min(torch.finfo(space.wide).tiny)
            return length * riemannian(v / length)

        return riemannian if alone and space.eps == torch.finfo(space.wide).eps else rescaled

    def give_up_formula(self) -> None:
        """Difference the Riemannian gradient from now on, with the usual step."""
        self.by_formula = self._all = self._any = False
        self.exact = self.space.column(False)
        self._step = self.space.column(self._noise ** (1 / 3 if self.central else 1 / 2))

    def trust_autograd(self) -> None:
        """Spare the first comparison with differences."""
        if self.by_formula and not self._checked:
            self.exact, self._all, self._any, self._checked = self.space.column(True), *[True] * 3

    def _measure_coarseness(self, x: Tensor) -> None:
        """Far out in hyperbolic space, say, one rounding is a long way, so steps are longer."""
        if not self.space.ambient:
            roundings = self.variables.resolution(x) / (
                4 * self.space.eps * self.variables.sizes(x)
            )
            self._stretch = roundings.nan_to_num(1, 1).amax(-1, keepdim=True).clamp_min(1).sqrt()

    def _exact(self, here: Sample) -> Operator | None:
        """The Euclidean Hessian, if the user or autograd has it."""
        objective, space = self.objective, self.space
        hessp, calls = objective.functions.hessp, objective.functions.calls
        if hessp is None:
            return self._by_autograd(here)

        def product(v: Tensor) -> Tensor:
            calls["hessp"] += 1
            image = objective.functions.call(hessp, space.point(here.x), space.point(v))
            return objective.rows("hessp(x, v)", image).to(space.wide, copy=True)

        return functools.partial(one_by_one, product)

    def by_autograd_alone(self, here: Sample, v: Tensor) -> Tensor:
        """The Euclidean product, even if differences have refuted it; zero if there is none."""
        with contextlib.suppress(RuntimeError):
            if product := self._by_autograd(here):
                return product(v)
        return torch.zeros_like(v)

    def autograd_agrees(self, here: Sample) -> bool:
        """Whether autograd has the derivative of the gradient, for most of the problems.

        A kink within reach of the differences may mislead them for a few.
        """
        self.by_formula = True  # Only Euclidean products are compared.
        finite = here.cost.isfinite()
        self._measure_coarseness(here.x)
        self._compare(here, self._by_autograd(here), finite)
        return bool(2 * (self.exact & finite).sum() >= finite.sum())

    def _by_autograd(self, here: Sample) -> Operator | None:
        """The Euclidean Hessian from one graph of the gradient, if there is one."""
        objective, space = self.objective, self.space
        if objective.functions.automatic:
            leaves, _, egrads = objective.differentiate(here.x, keep_graph=True)
        elif objective.functions.differenced:
            return None
        else:
            x = here.x.clone().requires_grad_()
            try:
                with torch.enable_grad():
                    egrad = objective.given_gradient(x)
            except (RuntimeError, TypeError, ValueError):  # It is not written in torch.
                return None
            leaves, egrads = [x], [egrad]
        curved = [i for i, egrad in enumerate(egrads) if egrad.requires_grad]
        if not curved:  # The cost is linear, or autograd has lost its way.
            return torch.zeros_like

        whole, outputs = not objective.functions.automatic, [egrads[i] for i in curved]

        def backward(*weights: Tensor) -> list[Tensor]:
            grads = gradients_of(outputs, weights, leaves, False)
            return filled(grads, leaves)

        def product(v: Tensor) -> Tensor:
            objective.functions.calls["hessp"] += len(v) if v.ndim > 2 else 1
            v = v if v.dtype is space.dtype else v.to(space.dtype)
            parts = [v] if whole else space.split(v)
            weights = [parts[i] for i in curved]
            images = self._each(backward, weights) if v.ndim > 2 else backward(*weights)
            return widened(images[0] if whole else space.join(images))

        return product

    def _each(self, backward: Callable[..., list[Tensor]], stacks: list[Tensor]) -> list[Tensor]:
        """`backward` of each vector of the stacks: in one pass, if it is small and torch can."""
        size = self.objective.functions.graph_size
        chunk = min(len(stacks[0]), _MOST_NUMBERS // max(size, 1)) if size else 0
        if self._batches and chunk >= _FEWEST_VECTORS:
            try:
                pieces = zip(*(stack.split(chunk) for stack in stacks), strict=True)
                images = [batched(backward, *piece) for piece in pieces]
                return (
                    images[0] if len(images) == 1 else [*map(torch.cat, zip(*images, strict=True))]
                )
            except (RuntimeError, TypeError, ValueError):  # Any true fault shows in the loop.
                self._batches = False
        images = [backward(*weights) for weights in zip(*stacks, strict=True)]
        return [torch.stack(parts) for parts in zip(*images, strict=True)]

    def _differences(self, here: Sample, v: Tensor) -> Tensor:
        """The derivative of the gradient along `v`.

        A step that suits one variable can be lost in the rounding of another. If that one's share
        of `v` matters, it gets a difference of its own.
        """
        x, variables, total = here.x, self.variables, torch.zeros_like(v)
        lengths = variables.lengths(x, v)
        shares = lengths * self.curvature.sqrt()
        matters = shares > 0.01 * shares.amax(-1, keepdim=True)
        relative = (lengths / variables.sizes(x)).where(lengths > 0, 0)
        for _ in range(3):
            lost = relative * self._step < 100 * self._noise * relative.amax(-1, keepdim=True)
            lost = lost & (lost & matters).any(-1, keepdim=True) & (self._step > 1e3 * self._noise)
            total = total + self._difference(here, v * ~lost, self._step)
            v, relative, matters = v * lost, relative * lost, matters & lost
            if not lost.any():
                break
        return total

    def _difference(self, here: Sample, v: Tensor, step: Tensor) -> Tensor:
        space, extent = self.space, self.variables.extent(here.x, v)
        h = (step * self._stretch / extent).where(extent > 0, 1)

        def change(sign: int) -> Tensor:
            near = self.objective.sample(space.retract(here.x, (sign * h * v).nan_to_num(0, 0, 0)))
            if self.by_formula:
                return (near.egrad - here.egrad).where(near.cost.isfinite(), torch.nan)
            return space.transport(near.x, here.x, near.grad) - here.grad

        return (change(1) - change(-1)) / (2 * h) if self.central else change(1) / h

    def _compare(self, here: Sample, exact: Operator | None, mask: Tensor) -> Operator | None:
        """Decide between `exact` and differences, and choose the step; returns `exact` if used.

        Autograd silently leaves out the part of a `once_differentiable` function, and gives NaN
        for some smooth costs. The usual step is too long where the cost has features much smaller
        than the point, so it shrinks until a difference agrees with `exact` or with the last one.
        """
        space, sizes = self.space, self.variables.sizes(here.x)
        v = sizes * self.variables.directions(here.x, 0)
        claimed = torch.full_like(v, torch.nan)
        if exact is not None:
            with contextlib.suppress(*() if self.objective.functions.hessp else (RuntimeError,)):
                claimed = exact(v)

        def size(a: Tensor) -> Tensor:
            return magnitude(a * v)

        step = first = self._noise ** (1 / 3 if self.central else 1 / 2)
        pending, trusted, longer = mask, claimed.isfinite().all(-1, keepdim=True), torch.nan * v
        self._step = self._step.where(~mask, first)
        while step >= 4 * self._noise:
            measured = self._difference(here, v, space.column(step))
            allowed = (_AGREEMENT + self.space.eps * self._stretch / step) * size(
                measured
            ) + 10 * self._noise * size(here.egrad) / step
            agrees, steady = (size(a - measured) <= allowed for a in (claimed, longer))
            # Two steps must agree far better with each other than with a product that they refute.
            steady = steady & ~(size(claimed - measured) <= 10 * size(longer - measured))
            steady = steady & (step >= 4 * self._noise * self._stretch)
            # A gradient that has not changed at all may only have been rounded coarsely.
            found = pending & steady & ~agrees & (measured.any(-1, keepdim=True) | ~trusted)
            trusted, self._step = trusted & ~found, self._step.where(~found, 8 * step)
            pending, longer, step = pending & ~agrees & ~steady, measured, step / 8
            if not (pending & (step >= 4 * self._noise * self._stretch)).any():
                break
        self.exact, self.rough = trusted.where(mask, self.exact), pending.where(mask, self.rough)
        used, self.checked = self.exact, self.checked | mask.cpu().numpy()
        self._all, self._any, self._checked = bool(used.all()), bool(used.any()), True
        return exact if self._any else None


def one_by_one(product: Operator, v: Tensor) -> Tensor:
    """A closure that called itself would be a cycle, and keep its graph until a collection."""
    return torch.stack([one_by_one(product, one) for one in v]) if v.ndim > 2 else product(v)
