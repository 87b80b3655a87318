"""Checking what a step is given: its state, gradient and rate."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._start import label
from ..manifolds._host import can_look
from ..manifolds._inputs import as_tensor, number, refuse_masked
from ..manifolds._motion import Scalar
from ..manifolds.base import Point

if TYPE_CHECKING:
    from .base import Stepper

State: TypeAlias = dict[str, Tensor]

# Steps taken; steps dropped with nonfinite="skip"; steps dropped whose error is yet to be raised.
_COUNTERS = ("step", "skipped", "pending")


def _counters(stepper: "Stepper") -> list[str]:
    # A factor has a count of its own, since a gradient of None lets it sit out a step.
    return [*_COUNTERS, *(f"{f.prefix}step" for f in stepper._factors if f.prefix)]


def new_state(stepper: "Stepper", xs: list[Tensor]) -> State:
    """The state before the first step."""
    state = {name: xs[0].new_zeros((), dtype=torch.int64) for name in _counters(stepper)}
    for factor, x in zip(stepper._factors, xs, strict=True):
        for name in factor.slot_shapes(x):
            state[factor.prefix + name] = factor.new_slot(name, x)
    return state


def read_state(stepper: "Stepper", xs: list[Tensor], given: Any) -> State:
    """The state `given`, checked against stepper and point, on the point's device and dtype."""
    if not isinstance(given, Mapping):
        raise TypeError(f"state must be a dict of tensors or None, got {type(given).__name__}")
    device = xs[0].device
    layout: dict[str, tuple[tuple[int, ...], torch.dtype]]
    layout = dict.fromkeys(_counters(stepper), ((), torch.int64))
    given = dict(given)
    for factor, x in zip(stepper._factors, xs, strict=True):
        shapes = factor.slot_shapes(x)
        for name, shape in shapes.items():
            layout[factor.prefix + name] = (shape, factor.slot_dtype(name, x))
        # The float32 copy comes and goes as the point is cast to and from half precision.
        if "master" in shapes:
            given.setdefault(factor.prefix + "master", x)
        else:
            given.pop(factor.prefix + "master", None)
    if set(given) != set(layout):
        raise ValueError(
            f"state belongs to another stepper: {type(stepper).__name__} on {stepper.manifold!r} "
            f"keeps {list(layout)}, got {list(given)}"
        )
    state = {}
    for name, (shape, dtype) in layout.items():
        value = given[name]
        if not isinstance(value, Tensor):
            raise TypeError(f"state[{name!r}] must be a tensor, got {type(value).__name__}")
        if value.shape != shape:
            raise ValueError(
                f"state belongs to another shape of point or kind of second moment: "
                f"state[{name!r}] must have shape {shape}, got {tuple(value.shape)}"
            )
        if value.dtype != dtype or value.device != device or value.requires_grad:
            value = value.detach().to(device, dtype)
        state[name] = value
    return state


def read_gradient(stepper: "Stepper", xs: list[Tensor], grad: Point, name: str) -> list[Any]:
    """The tensors of `grad`, each like its part of the point, or None for a factor left out."""
    if grad is None:
        raise TypeError(f"{name} must be the Euclidean gradient at x, got None")
    grads = stepper.manifold._flatten(grad, name)
    for i, (factor, x) in enumerate(zip(stepper._factors, xs, strict=True)):
        if grads[i] is None:
            continue
        where = label(name, factor.path) if factor.path else name
        g = as_tensor(where, factor.manifold._read_gradient(x, grads[i]), x)
        if g.shape != x.shape:
            raise ValueError(
                f"{where} must have the point's shape {tuple(x.shape)}, got {tuple(g.shape)}"
            )
        grads[i] = g.detach() if g.requires_grad else g
    return grads


def read_rate(lr: Any, x: Tensor, name: str) -> Scalar:
    """`lr` as a number if that can be read for free, else as a tensor on the device of `x`."""
    if isinstance(lr, Tensor):
        if lr.numel() != 1:
            raise ValueError(f"{name} must be one number, got a tensor of shape {tuple(lr.shape)}")
        if can_look(lr):
            return number(name, lr.item())
        return lr.detach().reshape(()).to(x.device, copy=True)  # A schedule may reuse its tensor.
    if torch.compiler.is_compiling():
        # A product stays symbolic, where torch.tensor(lr) would compile anew for every rate.
        rate: Tensor = x.new_ones((), dtype=rate_dtype(x)) * lr
        return rate
    if isinstance(lr, np.ndarray) and lr.size == 1:
        refuse_masked(name, lr)
        lr = lr.item()
    return number(name, lr)


def rate_tensor(lr: Scalar, x: Tensor) -> Tensor:
    """`lr` as a tensor on the device of `x`, so that compiled code does not depend on its value."""
    return lr if isinstance(lr, Tensor) else x.new_full((), lr, dtype=rate_dtype(x))


def rate_dtype(x: Tensor) -> torch.dtype:
    return torch.float32 if x.device.type == "mps" else torch.float64
