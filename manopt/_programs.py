"""Compiled functions, kept from one call to the next."""

import functools
import types
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

from .manifolds._host import waiting
from .manifolds._torch import compiled, mark_static, outline

NO_COMPLEX_KERNELS = "torch generates no kernels for complex numbers"
_GRAPHS = "triton.cudagraphs"


class Program:
    """A function compiled whole, for fixed shapes."""

    def __init__(self, function: Callable[..., Any], **how: Any) -> None:
        self._source, self._how, self._function = function, how, _compiled(function, how)
        self.failed, self.window = False, 8

    def prepare_graph(self, *arguments: Any) -> None:
        """Decide whether to record a CUDA graph, and have it read captured data where that lies.

        A capture that fails may leave torch's generator unusable, so it will not do to try.
        """
        options = self._how.get("options", {})
        if not options.get(_GRAPHS):
            return
        found = outline(lambda backend: _compiled(self._source, {"backend": backend}), *arguments)
        if found is None or waiting(found[0]):
            self._how = {"options": {**options, _GRAPHS: False}}
            self._function = _compiled(self._source, self._how)
            return
        own = {id(a) for a in _tensors(arguments)}
        for a in _tensors(found[1]):
            if id(a) not in own:
                mark_static(a)

    def __call__(self, *arguments: Any) -> Any:
        options = self._how.get("options", {})
        try:
            return self._function(*arguments)
        except Exception as error:
            if not options.get(_GRAPHS):
                raise
            how = {"options": {**options, _GRAPHS: False}}
            function = _compiled(self._source, how)
            result = function(*arguments)  # If this fails too, the graph was not to blame.
            self._how, self._function = how, function
            warnings.warn(
                f"CUDA graph capture failed, so the steps go on without it: {_headline(error)}",
                stacklevel=2,
            )
            return result


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, (tuple, list, dict)):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors(branch)


def _compiled(function: Callable[..., Any], how: dict[str, Any]) -> Callable[..., Any]:
    # torch allows a few variants for each code object, so each program gets a copy of its own.
    own = types.FunctionType(function.__code__.replace(), function.__globals__)
    return compiled(own, **how)


@functools.lru_cache(maxsize=128)
def program(
    function: Callable[..., Any], key: Hashable, backend: Any = None, **options: Any
) -> Program:
    """One program a key. Keys serve speed alone: torch's guards see to it that the code fits."""
    return Program(function, backend=backend) if backend else Program(function, options=options)


def warn_not_compiled(error: Exception | str, stacklevel: int) -> None:
    warnings.warn(
        f"compile=True failed, so the steps run eagerly: {_headline(error)}",
        stacklevel=stacklevel + 1,
    )


def _headline(error: Exception | str) -> str:
    return str(error).strip().partition("\n")[0]
