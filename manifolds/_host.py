"""When Python may look at the values in a tensor."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling as is_compiling

from ._torch import is_stand_in, transforms_active

# Tests switch this off, to run the code for accelerators on real values.
CPU_IS_HOST = True
# Each reads a value, a solver's status or the size of its result.
_WAITING = frozenset(
    (
        *("local_scalar_dense", "equal", "nonzero", "masked_select", "coalesce"),
        *("unique2", "unique_dim", "unique_consecutive", "bincount"),
        *("linalg_check_errors", "linalg_eigh", "linalg_eig", "linalg_eigvals", "linalg_svd"),
        *("linalg_pinv", "linalg_lstsq", "linalg_matrix_exp"),
    )
)


def on_host(a: Tensor) -> bool:
    """Whether `a` lives where reading it stalls nothing."""
    return a.is_cpu and CPU_IS_HOST


def is_capturing(a: Tensor) -> bool:
    """Whether operations on `a` are being recorded into a CUDA graph, and not run."""
    cuda = torch.cuda
    return not on_host(a) and cuda.is_initialized() and cuda.is_current_stream_capturing()


def is_traced(a: Tensor) -> bool:
    """Whether `a` stands for a tensor in a graph that is being recorded."""
    return is_compiling() or is_stand_in(a)


def has_values(a: Tensor) -> bool:
    """Whether `a` can be read at all, if need be by waiting for its device."""
    return not (is_compiling() or a.is_meta or is_stand_in(a) or transforms_active())


def can_look(a: Tensor) -> bool:
    """Whether `a` can be read without stalling a device or breaking a graph."""
    return CPU_IS_HOST and a.is_cpu and has_values(a)


def is_differentiated(a: Tensor) -> bool:
    """Whether a derivative may be taken through `a`, in reverse or in forward mode."""
    if a.requires_grad or transforms_active():
        return True
    return not is_compiling() and unpack_dual(a).tangent is not None


def transform_depth() -> int:
    """How many transforms of `torch.func` are differentiating: each wraps a new tensor once."""
    if not transforms_active():
        return 0
    a, count = torch.empty(()), 0
    while (inner := torch.func.debug_unwrap(a, recurse=False)) is not a:
        a, count = inner, count + 1
    return count


def waiting(operations: Collection[str]) -> list[str]:
    """Those of these ATen operations that make the host wait for a device, as no CUDA graph may."""
    names = {name.split(".")[1].lstrip("_") for name in operations if name.startswith("aten.")}
    return sorted(names & _WAITING)
