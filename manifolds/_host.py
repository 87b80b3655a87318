"""When Python may look at the values in a tensor."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling as is_compiling

from ._torch import is_stand_in, transforms_active

# Tests switch this off, to run the code for accelerators on real values.
CPU_IS_HOST = True


def on_host(a: Tensor) -> bool:
    """Whether `a` lives where reading it stalls nothing."""
    return a.is_cpu and CPU_IS_HOST


def is_traced(a: Tensor) -> bool:
    """Whether `a` stands for a tensor in a graph that is being recorded."""
    return is_compiling() or is_stand_in(a)


def has_values(a: Tensor) -> bool:
    """Whether `a` can be read at all, if need be by waiting for its device."""
    return not (is_compiling() or a.is_meta or is_stand_in(a) or transforms_active())


def can_look(a: Tensor) -> bool:
    """Whether `a` can be read without stalling a device or breaking a graph."""
    return CPU_IS_HOST and a.is_cpu and has_values(a)
