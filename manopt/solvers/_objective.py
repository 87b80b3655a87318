"""The user's cost and derivatives, on rows."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._gradient import as_point_gradient, filled
from .._start import label
from ..manifolds._host import can_look
from ..manifolds._inputs import as_tensor, in_field
from ..manifolds._linalg.products import all_finite
from ..manifolds._torch import gradients
from ..manifolds.base import Point
from ..manifolds.product import flatten, leaves_of, unflatten
from ._differences import gradient_by_differences
from ._floor import Floor
from ._space import Space, widened
from ._variables import Variables
from .sample import Sample as Sample

DIFFERENCES = "finite-differences"
_ADVICE = f'give grad=, as a function or as "{DIFFERENCES}", or use method="nelder-mead"'
NO_AUTOGRAD = (
    f"cost does not depend on x through torch operations, so autograd finds no gradient; {_ADVICE}"
)
# Each entry of a gradient that is mended takes four costs or more.
_MOST_MENDED = 100
# A graph of up to so many numbers is small.
_FEW_NUMBERS = 4096
_FailedFactorisation = torch.linalg.LinAlgError  # type: ignore[attr-defined]


class Functions:
    """What the user gave, and how often each has been called."""

    def __init__(
        self,
        cost: Callable[[Point], Any],
        grad: Callable[[Point], Point] | bool | str | None = None,
        hessp: Callable[[Point, Point], Point] | None = None,
    ) -> None:
        if not callable(cost):
            raise TypeError(f"cost must be callable, got {type(cost).__name__}")
        if not callable(hessp) and hessp is not None:
            raise TypeError(f"hessp must be callable, got {type(hessp).__name__}")
        #: Whether `cost` returns its gradient too, and whether differences of it give that.
        self.paired, self.differenced = grad is True, isinstance(grad, str) and grad == DIFFERENCES
        if not (callable(grad) or grad is None or self.paired or self.differenced):
            got = repr(grad) if isinstance(grad, (str, bool)) else type(grad).__name__
            raise TypeError(f'grad must be callable, True or "{DIFFERENCES}", got {got}')
        self.cost, self.grad, self.hessp = cost, grad if callable(grad) else None, hessp
        self.automatic = grad is None
        self.calls: Counter[str] = Counter()
        #: The numbers in autograd's graph of the cost, or None if they were not counted.
        self.graph_size: int | None = None
        self._warnings: Any = np.geterr()

    @property
    def small_graph(self) -> bool:
        """Whether autograd takes many Hessian products at once for little more than one."""
        return self.hessp is None and 0 < (self.graph_size or 0) <= _FEW_NUMBERS

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A solve silences NumPy's warnings for its own numbers, and not for the user's."""
        with np.errstate(**self._warnings):
            return function(*arguments)

    def value(self, x: Point) -> Tensor:
        return self.evaluate(x)[0]

    def evaluate(self, x: Point) -> tuple[Tensor, Any]:
        """The cost, and the gradient if that comes with it."""
        self.calls["cost"] += 1
        value, egrad = self.call(self.cost, x), None
        if self.paired:
            if not (isinstance(value, (tuple, list)) and len(value) == 2):
                raise TypeError(
                    "with grad=True, cost(x) must return (cost, gradient), "
                    f"got {type(value).__name__}"
                )
            self.calls["grad"] += 1
            value, egrad = value
        elif isinstance(value, tuple) and len(value) == 2 and _axes(value[0]) != _axes(value[1]):
            raise TypeError(
                "cost(x) must be a number or a tensor; for (cost, gradient) give grad=True"
            )
        if not isinstance(value, Tensor):
            return as_tensor("cost(x)", value), egrad
        if value.is_complex():
            raise TypeError(f"cost(x) must be real, got {value.dtype}")
        return value if value.dtype in (torch.float32, torch.float64) else value.float(), egrad


def _axes(value: Any) -> int:
    return 0 if isinstance(value, (int, float)) else getattr(value, "ndim", -1)


class Objective:
    def __init__(self, functions: Functions, space: Space) -> None:
        self.functions, self.space = functions, space
        self.variables = Variables(space, bounded=not functions.differenced)
        self.floor = Floor.of(self.variables)
        self._ones: Tensor | None = None
        #: Whether autograd has been seen to give NaN where the cost is finite.
        self.mends = False

    def cost(self, x: Tensor) -> Tensor:
        inside, kept = self._in_range(x)
        try:
            return self._read(self.functions.value(self.space.point(inside)), kept)
        except _FailedFactorisation:
            if x is self.space.start:
                raise
            return self.space.column(torch.nan)

    def sample(self, x: Tensor, watch: Callable[[Tensor], None] | None = None) -> Sample:
        """`watch` sees the cost with its graph, before the backward pass.

        A trial point at which a factorisation in the cost fails is outside the cost's domain.
        """
        try:
            return self._sample(x, watch)
        except _FailedFactorisation:
            if x is self.space.start:
                raise
            return Sample.without_gradient(x, self.space.column(torch.nan))

    def _sample(self, x: Tensor, watch: Callable[[Tensor], None] | None) -> Sample:
        functions, space, (inside, kept) = self.functions, self.space, self._in_range(x)
        if functions.automatic:
            _, value, egrads = self.differentiate(inside, False, watch=watch)
            cost, egrad = self._read(value, kept, False), widened(space.join(egrads))
            if self.mends:
                egrad = self._mended(inside, cost, egrad)
            return Sample(inside, cost, space.gradient(inside, egrad), egrad)
        if functions.differenced:
            cost = self.cost(x)
            functions.calls["grad"] += 1
            egrad = gradient_by_differences(self.cost, self.variables, inside, cost)
        else:
            value, given = functions.evaluate(space.point(inside))
            cost, egrad = self._read(value, kept), self.given_gradient(inside, given)
        egrad = egrad.to(space.wide, copy=True)  # It may be a view of the user's own tensor.
        return Sample(inside, cost, space.gradient(inside, egrad), egrad)

    def _mended(self, x: Tensor, cost: Tensor, egrad: Tensor) -> Tensor:
        """Differences in place of a few NaN, as autograd gives for a power of zero."""
        lost = egrad.isnan() & cost.isfinite() & self.variables.flat
        entries = lost.any(0).nonzero()[:, 0].tolist()
        if not 0 < len(entries) <= _MOST_MENDED:
            return egrad
        slopes = gradient_by_differences(self.cost, self.variables, x, cost, entries, torch.nan)
        return slopes.where(lost, egrad)

    def given_gradient(self, x: Tensor, given: Any = None) -> Tensor:
        """The user's own gradient, as rows; it is called for unless it came with the cost."""
        functions, space = self.functions, self.space
        if functions.grad is not None:
            functions.calls["grad"] += 1
            given = functions.call(functions.grad, space.point(x))
        elif given is None:
            given = functions.evaluate(space.point(x))[1]
        parts = zip(
            space.leaves, space.split(x), flatten(space.manifold, given, "grad(x)"), strict=True
        )
        converted = (as_point_gradient(leaf, at, part) for leaf, at, part in parts)
        return self.rows("grad(x)", unflatten(space.manifold, converted))

    def differentiate(
        self,
        x: Tensor,
        keep_graph: bool,
        weights: Tensor | None = None,
        watch: Callable[[Tensor], None] | None = None,
    ) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Fresh leaves for `x`, with the cost and autograd's Euclidean gradient."""
        leaves = [part.requires_grad_() for part in self.space.split(x.clone())]
        with torch.enable_grad():
            value = self._traced(leaves)
            if not value.requires_grad:
                # A cost may answer a point outside its domain with a bare inf or NaN.
                if value.isfinite().all():
                    raise ValueError(NO_AUTOGRAD)
                return leaves, value, [torch.zeros_like(leaf) for leaf in leaves]
        self._check_shape(value)
        seed = self._seed(value) if weights is None else weights.to(value).expand_as(value)
        self.functions.calls["grad"] += 1
        if watch:
            watch(value)
        # The graph is retained, since the cost may close over tensors that have one of their own.
        grads = gradients(value, seed, leaves, keep_graph)
        used = [grad for grad in grads if grad is not None]
        if not used:
            raise ValueError(NO_AUTOGRAD)
        return leaves, value, used if len(used) == len(leaves) else filled(grads, leaves)

    def _seed(self, value: Tensor) -> Tensor:
        ones = self._ones
        if ones is None or (ones.dtype, ones.shape) != (value.dtype, value.shape):
            ones = self._ones = torch.ones_like(value)
        return ones

    def _traced(self, leaves: list[Tensor]) -> Tensor:
        try:
            return self.functions.value(unflatten(self.space.manifold, leaves))
        except RuntimeError as error:
            if "numpy()" not in str(error):
                raise
            raise ValueError(
                f"cost converts x to NumPy, which autograd cannot follow; {_ADVICE}"
            ) from error

    def rows(self, name: str, vector: Point) -> Tensor:
        """What a function of the user returned, checked to be shaped like the point."""
        space, parts = self.space, []
        given = flatten(space.manifold, vector, name)
        for (path, leaf), part, shape in zip(
            leaves_of(space.manifold), given, space.shapes, strict=True
        ):
            where = label(name, path)
            like = torch.empty(0, dtype=in_field(space.dtype, leaf._complex), device=space.device)
            parts.append(as_tensor(where, part, like))
            if parts[-1].shape != shape:
                raise ValueError(
                    f"{where} must have the point's shape {shape}, got {tuple(parts[-1].shape)}"
                )
        return space.join(parts)

    def _in_range(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The start in place of each point that is lost, since a cost may raise on NaN."""
        if not self.space.limited or (can_look(x) and all_finite(x)):
            return x, None
        kept = x.isfinite().all(-1, keepdim=True)
        return x.where(kept, self.space.start), kept

    def _read(self, value: Tensor, kept: Tensor | None, copy: bool = True) -> Tensor:
        """A value that autograd has just made needs no `copy`."""
        self._check_shape(value)
        space, cost = self.space, value.detach()
        cost = cost.reshape(-1, 1) if cost.ndim else cost.view(1, 1)
        if copy or cost.dtype is not space.wide or cost.device != space.device:
            cost = cost.to(space.device, space.wide, copy=True)
        cost = cost if cost.shape[0] == space.count else cost.expand(space.count, 1)
        return cost if kept is None else cost.where(kept, torch.nan)

    def _check_shape(self, value: Tensor) -> None:
        if value.shape != self.space.batch and (value.ndim or value.isfinite()):
            raise ValueError(
                f"cost(x) must keep its shape {self.space.batch}, got {tuple(value.shape)}"
            )
