"""Keeping the graph of a gradient, and noticing where it was not kept."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import unserializable_hook

Value = TypeVar("Value")
_NO_GRAPH = (
    "{} without create_graph=True, so a differentiable step would take the gradient for a "
    "constant. Pass create_graph=True, or use manopt.gradient(cost). If a constant is what you "
    "want, detach x before you differentiate the cost."
)


class Notes(Generic[Value]):
    """A value for each of some objects while they live. An attribute would be pickled with them."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def __setitem__(self, a: Any, value: Value) -> None:
        key, entries = id(a), self._entries
        entries[key] = weakref.ref(a, lambda _: entries.pop(key, None)), value

    def get(self, a: Any) -> Value | None:
        entry = self._entries.get(id(a))
        return entry[1] if entry and entry[0]() is a else None

    def clear(self) -> None:
        self._entries.clear()

    def pop(self, a: Any) -> Value | None:
        value = self.get(a)
        self._entries.pop(id(a), None)
        return value


def differentiable_gradients(total: Tensor, inputs: list[Tensor]) -> Sequence[Tensor | None]:
    """`torch.autograd.grad` with `create_graph`, which raises where that would drop a term.

    torch takes a `Function` whose backward is not recorded to have a second derivative of zero.
    """
    ends = {a.grad_fn for a in inputs}
    custom: list[Any] = [
        a for a in nodes(total, ends.__contains__) if isinstance(a, BackwardCFunction)
    ]
    hooks = [node.register_hook(_recorded(node.name())) for node in custom]
    # With a seed that requires grad, so does the result of every backward that is recorded.
    seed = torch.ones_like(total, requires_grad=bool(hooks))
    try:
        return torch.autograd.grad(total, inputs, seed, create_graph=True, allow_unused=True)
    finally:
        for hook in hooks:
            hook.remove()


def nodes(a: Tensor, is_last: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """The nodes of the graph of `a`, from its end and no further than those that are the last."""
    seen: set[Any] = {None}
    pending: list[Any] = [a.grad_fn]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            if not (is_last and is_last(node)):
                pending += [child for child, _ in node.next_functions]
            yield node


def uses_others(total: Tensor, leaves: list[Tensor]) -> bool:
    """Whether `total` depends on a tensor that requires grad, besides `leaves`."""
    own = set(map(id, leaves))
    return any(hasattr(node, "variable") and id(node.variable) not in own for node in nodes(total))


class LostGraphs:
    """The points at which, or near which, a gradient was given without the graph that it has.

    Near a point is whatever was computed from it before the next step, as in Nesterov's method.
    """

    _LOST, _KEPT, _STEPPED = "manopt.lost", "manopt.kept", "manopt.step"
    _UNRECORDED = "manopt.unrecorded"

    def __init__(self) -> None:
        self._leaves: Notes[weakref.ref[torch.UntypedStorage]] = Notes()

    def add(self, x: Tensor, g: Tensor) -> None:
        memory = weakref.ref(g.untyped_storage())
        if x.grad_fn is None:  # By its memory, since it may be the point, detached.
            self._leaves[x.untyped_storage()] = memory
        for node in nodes(x, lambda a: self._LOST in a.metadata or self._STEPPED in a.metadata):
            if not hasattr(node, "variable"):
                node.metadata[self._LOST] = memory
            elif _has_memory(node.variable):
                self._leaves[node.variable.untyped_storage()] = memory

    def kept(self, g: Tensor) -> None:
        _notes_on(g)[self._KEPT] = True

    def stepped_to(self, x: Tensor) -> None:
        """Mark the end of a step, and watch for backward passes that end there unrecorded."""
        if x.grad_fn is None:
            return
        notes = _notes_on(x)
        notes[self._STEPPED] = True

        def reached(_: Tensor) -> None:
            notes[self._UNRECORDED] = not torch.is_grad_enabled()

        def passed(_: Any) -> None:
            notes[self._UNRECORDED] = False

        x.register_hook(unserializable_hook(reached))
        x.grad_fn.register_prehook(passed)

    def require_create_graph(self, x: Tensor) -> None:
        """Raise if the latest gradient at `x`, the end of a step, was taken without a graph."""
        if _notes_on(x).get(self._UNRECORDED):
            raise ValueError(_NO_GRAPH.format("grad was found"))

    def may_be_in(self, x: Tensor, g: Any) -> bool:
        """Whether there is such a gradient, and `g` is not just that, detached. It tells once."""
        memory = _notes_on(x).pop(self._LOST, self._leaves.pop(x.untyped_storage()))
        if memory is None or self._KEPT in _notes_on(g):
            return False
        if not _has_memory(g) or g.requires_grad or memory() is not g.untyped_storage():
            return True
        try:
            g.detach_()  # Which changes nothing, but tells a view from the result of `detach`.
        except RuntimeError:
            return True
        return False


LOST = LostGraphs()


def _notes_on(a: Any) -> dict[str, Any]:
    """What is kept with the node that gave `a`, if there is one."""
    return getattr(getattr(a, "grad_fn", None), "metadata", {})


def _has_memory(a: Any) -> bool:
    return isinstance(a, Tensor) and a.layout == torch.strided


def _recorded(name: str) -> Any:
    def check(results: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        kept = [a for a in results if a is not None]
        recorded = [
            a.requires_grad and "::Error" not in str(a.grad_fn and a.grad_fn.name()) for a in kept
        ]
        if kept and not any(recorded) and any(a is not None and a.requires_grad for a in given):
            raise NotImplementedError(
                f"a differentiable gradient needs the second derivative of the cost, but {name} "
                "has none; write that backward in torch operations, without once_differentiable"
            )

    return check


@contextlib.contextmanager
def requiring_create_graph(xs: list[Tensor]) -> Iterator[None]:
    """Raises if a backward pass within it reaches one of `xs` and records no graph."""

    def check(_: Tensor) -> None:
        if not torch.is_grad_enabled():
            raise ValueError(_NO_GRAPH.format("grad_function differentiates"))

    hooks = [x.register_hook(check) for x in xs if x.requires_grad]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
