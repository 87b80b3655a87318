"""Keeping the graph of a gradient, and noticing where it was not kept."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

Value = TypeVar("Value")


class Notes(Generic[Value]):
    """A value for each of some tensors while they live. An attribute would be pickled with them."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Value]] = {}

    def __setitem__(self, a: Tensor, value: Value) -> None:
        key, entries = id(a), self._entries
        entries[key] = weakref.ref(a, lambda _: entries.pop(key, None)), value

    def get(self, a: Any) -> Value | None:
        entry = self._entries.get(id(a))
        return entry[1] if entry and entry[0]() is a else None

    def clear(self) -> None:
        self._entries.clear()

    def pop(self, a: Tensor) -> Value | None:
        value = self.get(a)
        self._entries.pop(id(a), None)
        return value


def differentiable_gradients(total: Tensor, inputs: list[Tensor]) -> Sequence[Tensor | None]:
    """`torch.autograd.grad` with `create_graph`, which raises where that would drop a term.

    torch takes a `Function` whose backward is not recorded to have a second derivative of zero.
    """
    hooks = [node.register_hook(_recorded(node.name())) for node in _custom_nodes(total, inputs)]
    # With a seed that requires grad, so does the result of every backward that is recorded.
    seed = torch.ones_like(total, requires_grad=bool(hooks))
    try:
        return torch.autograd.grad(total, inputs, seed, create_graph=True, allow_unused=True)
    finally:
        for hook in hooks:
            hook.remove()


def _custom_nodes(total: Tensor, inputs: list[Tensor]) -> Iterator[Any]:
    seen, pending = {None, *(a.grad_fn for a in inputs)}, [total.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            seen.add(node)
            pending.extend(child for child, _ in node.next_functions)
            if isinstance(node, BackwardCFunction):
                yield node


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
            raise ValueError(
                "grad_function differentiates without create_graph=True, so a differentiable run "
                "would take its result for a constant. Pass create_graph=True, or use "
                "manopt.gradient(cost). If a constant is what you want, detach x first."
            )

    hooks = [x.register_hook(check) for x in xs if x.requires_grad]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
