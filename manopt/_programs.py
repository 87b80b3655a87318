"""Compiled functions, kept from one call to the next."""

import functools
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

NO_COMPLEX_KERNELS = "torch generates no kernels for complex numbers"


class Program:
    """A function compiled whole, for fixed shapes."""

    def __init__(self, function: Callable[..., Any], **how: Any) -> None:
        # torch allows a few variants for each code object, so each program gets a copy of its own.
        own = types.FunctionType(function.__code__.replace(), function.__globals__)
        self.function = torch.compile(own, fullgraph=True, dynamic=False, **how)
        self.failed = False


@functools.lru_cache(maxsize=128)
def program(
    function: Callable[..., Any], key: Hashable, backend: Any = None, **options: Any
) -> Program:
    """One program a key. Keys serve speed alone: torch's guards see to it that the code fits."""
    return Program(function, backend=backend) if backend else Program(function, options=options)


def warn_not_compiled(error: Exception | str, stacklevel: int) -> None:
    reason = str(error).strip().partition("\n")[0]
    warnings.warn(
        f"compile=True failed, so the steps run eagerly: {reason}", stacklevel=stacklevel + 1
    )
