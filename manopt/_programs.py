"""Compiled functions, kept from one call to the next."""

import functools
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

NO_COMPLEX_KERNELS = "torch generates no kernels for complex numbers"


_GRAPHS = "triton.cudagraphs"
_SMALL_PRODUCT = 2**16


class Program:
    """A function compiled whole, for fixed shapes."""

    def __init__(self, function: Callable[..., Any], **how: Any) -> None:
        self._source, self._how, self._function = function, how, _compiled(function, how)
        self.failed, self.window = False, 8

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


def _compiled(function: Callable[..., Any], how: dict[str, Any]) -> Callable[..., Any]:
    # torch allows a few variants for each code object, so each program gets a copy of its own.
    own = types.FunctionType(function.__code__.replace(), function.__globals__)
    if how.get("options", {}).get("cpp_wrapper"):
        how = {"backend": functools.partial(_with_small_products_fused, how["options"])}
    return torch.compile(own, fullgraph=True, dynamic=False, **how)


def _with_small_products_fused(options: dict[str, Any], graph: Any, inputs: Any) -> Any:
    """Inductor, with loops for the matrix products that take less time than a call into BLAS."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.decomposition import select_decomp_table

    def product(a: Any, b: Any) -> Any:
        small = a.numel() * b.shape[-1] <= _SMALL_PRODUCT and a.is_floating_point()
        return (a.unsqueeze(-1) * b).sum(-2) if small else NotImplemented

    table = {**select_decomp_table(), torch.ops.aten.mm.default: product}
    return compile_fx(graph, inputs, config_patches=options, decompositions=table)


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
