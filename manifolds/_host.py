"""When Python may look at the values in a tensor."""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

HOST = "cpu"


def on_host(a: Tensor) -> bool:
    """Whether `a` lives where reading it stalls nothing."""
    return a.device.type == HOST


def has_values(a: Tensor) -> bool:
    """Whether `a` can be read at all, if need be by waiting for its device."""
    return not (
        torch.compiler.is_compiling()
        or a.is_meta
        or isinstance(a, FakeTensor)
        or torch._C._are_functorch_transforms_active()
    )


def can_look(a: Tensor) -> bool:
    """Whether `a` can be read without stalling a device or breaking a graph."""
    return on_host(a) and has_values(a)
