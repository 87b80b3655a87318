"""From the user's arguments to a start, and the shape of the batch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._start import admit, label, read_point
from ..manifolds import Manifold
from ..manifolds._inputs import COMPLEX, choice, in_field, number, real_dtype
from ..manifolds.base import Device, Point
from ..manifolds.product import flatten, leaves_of, unflatten
from ._objective import Functions, Objective, Sample
from ._space import Space, dot, magnitude

_DTYPES = (torch.float32, torch.float64)
# With no start given, every connected component is searched, up to this many.
_MOST_COMPONENTS = 16


def read_tolerances(tol: float | None, gtol: float | None) -> tuple[float | None, float | None]:
    tol = None if tol is None else number("tol", tol, below=1)
    return tol, None if gtol is None else number("gtol", gtol)


def given_start(
    manifold: Manifold, x0: Point, dtype: torch.dtype | None, device: Device, name: str
) -> list[Tensor]:
    """The tensors of `x0`, checked, and in the dtype and on the device asked for."""
    tensors = _converted(read_point(manifold, x0, name), device, dtype)
    kinds = {real_dtype(x) for x in tensors}
    if len(kinds) > 1 or not kinds <= set(_DTYPES):
        got = " and ".join(sorted(map(str, kinds)))
        raise TypeError(f"{name} must be all float32 or all float64, got {got}; dtype= converts it")
    return admit(manifold, tensors, name)


def random_start(
    functions: Functions,
    manifold: Manifold,
    dtype: torch.dtype | None,
    device: Device,
    generator: torch.Generator | None,
) -> list[Tensor]:
    """A random point in the dtype and on the device that the cost turns out to work in.

    A cost with several values gets that point once for each.
    """
    choice("dtype", dtype, (None, *_DTYPES, *COMPLEX))
    # float32 first: a cost with float64 data then either fails or answers in float64.
    default = torch.get_default_dtype()
    dtypes = [dtype] if dtype else sorted(_DTYPES, key=lambda kind: kind != default)
    devices = [device] if device is not None or not torch.cuda.is_available() else [None, "cuda"]
    drawn = manifold.random_point(generator=generator, dtype=torch.float64)
    errors = []
    for where, kind in itertools.product(devices, dtypes):
        tensors = _converted(flatten(manifold, drawn, "x0"), where, kind)
        try:
            value = functions.value(unflatten(manifold, [x.clone() for x in tensors]))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            errors.append(error)
            continue
        if dtype is None and value.dtype == torch.float64:
            tensors = [x.to(where) for x in flatten(manifold, drawn, "x0")]
        return [x.expand(value.shape + x.shape) for x in tensors]
    errors[-1].add_note("The cost was called at one random point, since no x0 was given.")
    raise errors[-1]


def _converted(tensors: list[Tensor], device: Device, dtype: torch.dtype | None) -> list[Tensor]:
    """The tensors at the precision of `dtype`, each still real or complex."""
    return [x.to(device, dtype and in_field(dtype.to_real(), x.is_complex())) for x in tensors]


def space_of(functions: Functions, manifold: Manifold, tensors: list[Tensor], name: str) -> Space:
    """The space whose batch is the shape of the cost's value."""
    value = functions.value(unflatten(manifold, [x.clone() for x in tensors]))
    batch = tuple(value.shape)
    for (path, leaf), x in zip(leaves_of(manifold), tensors, strict=True):
        leading = tuple(x.shape[: x.ndim - len(leaf.shape)])
        if leading[: len(batch)] != batch:
            raise ValueError(
                f"cost(x) has shape {batch}, one value for each problem, so the leading axes of "
                f"{label(name, path)} must begin with that shape; they are {leading}. "
                "Sum the cost, or give each problem a start."
            )
    return Space(manifold, tensors, batch, value.dtype == torch.float32)


def survey(objective: Objective) -> Sample:
    """The first sample, from a backward pass that also sizes the graph and sees its precision."""
    space, functions = objective.space, objective.functions
    if not functions.automatic:
        return objective.sample(space.start)
    sizes: list[tuple[int, torch.dtype]] = []
    hooks: list[RemovableHandle] = []

    def note(grads: Sequence[Tensor | None]) -> None:
        sizes.extend([(a.numel(), a.dtype) for a in grads if a is not None])

    def watch(value: Tensor) -> None:
        hooks.extend(node.register_prehook(note) for node in _nodes(value))

    try:
        first = objective.sample(space.start, watch)
    finally:
        for hook in hooks:
            hook.remove()
    functions.graph_size = sum(size for size, _ in sizes)
    if not {dtype for _, dtype in sizes} <= {torch.float64, torch.complex128}:
        space.single, space.eps = True, torch.finfo(torch.float32).eps
    return first


def _nodes(value: Tensor) -> set[Any]:
    found: set[Any] = set()
    pending: list[Any] = [value.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return found


def one_in_each_component(space: Space, tensors: list[Tensor]) -> Iterator[Space]:
    """A space that starts at `tensors`, and one in each other connected component."""
    choices = [leaf._components(x) for leaf, x in zip(space.leaves, tensors, strict=True)]
    combinations = list(itertools.islice(itertools.product(*choices), _MOST_COMPONENTS + 1))
    if len(combinations) > _MOST_COMPONENTS:
        raise ValueError(
            f"{space.manifold!r} has more than {_MOST_COMPONENTS} connected components, too many "
            "to search; give x0, in the one that you want"
        )
    return (Space(space.manifold, list(parts), space.batch, space.single) for parts in combinations)


def require_independence(objective: Objective, first: Sample) -> None:
    """Raise if one problem's cost depends on another's point, which would mix their gradients."""
    space = objective.space
    if space.count < 2 or not objective.functions.automatic:
        return
    # Powers of two scale exactly, even a gradient that is only rounding.
    shares = (2 ** (torch.arange(space.count) % 7)).view(space.batch).to(first.x)
    mixed, size = (
        space.join(objective.differentiate(first.x, False, shares)[2]),
        magnitude(first.egrad),
    )
    error, egrad = (mixed / shares.view(-1, 1) - first.egrad) / size, first.egrad / size
    if 2 * (dot(error, error) > space.eps**0.5 * dot(egrad, egrad)).sum() >= space.count:
        again = (objective.sample(first.x).egrad - first.egrad) / size
        if (dot(again, again) > space.eps * dot(egrad, egrad)).any():
            return  # The cost is random, which the solve will report.
        raise ValueError(
            "each value of cost(x) must depend on its own problem's point alone, but they share "
            "points; sum over the axes of one problem only, or return one value"
        )
