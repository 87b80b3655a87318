"""Checking what a step is given: its state, gradient and rate."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._gradient import as_point_gradient
from .._start import label
from ..manifolds._host import can_look, has_values
from ..manifolds._inputs import HALF, as_tensor, has_double, number, refuse_masked
from ..manifolds._motion import Scalar
from ..manifolds.base import Point
from ..manifolds.product import flatten
from ._geometry import GEOMETRY, entry_for, text_of, upgraded_state
from ._noise import drawn_seed
from ._point import PointStep
from ._rule import State
from ._step import Form

# Steps taken; steps dropped with nonfinite="skip"; steps dropped whose error is yet to be raised.
_COUNTERS = ("step", "skipped", "pending")
_COUNT = Form("count", (), torch.int64)


def _layout(whole: PointStep, xs: list[Tensor]) -> dict[str, Form]:
    layout = dict.fromkeys(_COUNTERS, _COUNT)
    for factor, x in zip(whole.factors, xs, strict=True):
        # A factor has a count of its own, since a gradient of None lets it sit out a step.
        own = {"step": _COUNT, **factor.step.forms(x)}
        if x.dtype in HALF:
            own["master"] = Form("master", tuple(x.shape), torch.float32)
        layout |= {factor.prefix + name: form for name, form in own.items()}
    return layout


def new_state(whole: PointStep, xs: list[Tensor]) -> State:
    """The state before the first step."""
    state = {
        name: xs[0].new_zeros(form.shape, dtype=form.dtype)
        for name, form in _layout(whole, xs).items()
    }
    for factor, x in zip(whole.factors, xs, strict=True):
        if x.dtype in HALF:
            state[factor.prefix + "master"] = x.float()
    for key, first in whole.seeds.items():
        state[key] = drawn_seed(xs[0].device) if first is None else state[key] + first
    return state | {GEOMETRY: entry_for(whole.geometry, xs[0])}


def read_state(whole: PointStep, xs: list[Tensor], given: Any, keep_graph: bool = False) -> State:
    """The state `given`, checked against stepper and point, on the point's device and dtype."""
    if not isinstance(given, Mapping):
        raise TypeError(f"state must be a dict of tensors or None, got {type(given).__name__}")
    layout, given = _layout(whole, xs), dict(given) if GEOMETRY in given else upgraded_state(given)
    entry = given.pop(GEOMETRY, None)
    for factor, x in zip(whole.factors, xs, strict=True):
        # The float32 copy comes and goes as the point is cast to and from half precision.
        if x.dtype in HALF:
            given.setdefault(factor.prefix + "master", x)
        else:
            given.pop(factor.prefix + "master", None)
    if set(given) != set(layout):
        raise ValueError(
            f"state belongs to another stepper: {type(whole.rule).__name__} on "
            f"{whole.manifold!r} keeps {list(layout)}, got {list(given)}"
        )
    device = xs[0].device
    state = {k: _read(k, given[k], form, device, keep_graph) for k, form in layout.items()}
    state[GEOMETRY] = _read_geometry(whole.geometry, entry, xs[0])
    for factor, x in zip(whole.factors, xs, strict=True):
        if entry is None and factor.step.recodes:
            for name, form in factor.step.forms(x).items():
                if form.kind == "tangent":
                    key = factor.prefix + name
                    state[key] = factor.step.motion.upgraded(x.to(form.dtype), state[key])
    return state


def _read_geometry(wanted: str, entry: Any, x: Tensor) -> Tensor:
    made_for = text_of(entry)
    if made_for and made_for != wanted:
        raise ValueError(
            f"state belongs to another manifold or rule: it is for {made_for}, not {wanted}"
        )
    if entry is None or (has_values(entry) and not made_for):
        return entry_for(wanted, x)
    kept: Tensor = entry.detach().real if entry.dtype is not torch.uint8 else entry
    return kept.to(x.device, torch.uint8)


def _read(name: str, value: Any, form: Form, device: torch.device, keep_graph: bool) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"state[{name!r}] must be a tensor, got {type(value).__name__}")
    if value.shape != form.shape:
        raise ValueError(
            f"state belongs to another shape of point or kind of second moment: "
            f"state[{name!r}] must have shape {form.shape}, got {tuple(value.shape)}"
        )
    if value.is_complex() and not form.dtype.is_complex:
        raise ValueError(f"state belongs to a complex manifold: state[{name!r}] is {value.dtype}")
    if form.kind == "count" and can_look(value):
        require_count(f"state[{name!r}]", value.item())
    if value.dtype != form.dtype or value.device != device or value.requires_grad:
        return (value if keep_graph else value.detach()).to(device, form.dtype)
    return value


def require_count(name: str, count: float) -> None:
    if not (count >= 0 and count % 1 == 0):
        raise ValueError(f"{name} must be a whole number that is not negative, got {count}")


def read_gradient(
    whole: PointStep, xs: list[Tensor], grad: Point, name: str, keep_graph: bool = False
) -> list[Any]:
    """The tensors of `grad`, each like its part of the point, or None for a factor left out."""
    if grad is None:
        raise TypeError(f"{name} must be the Euclidean gradient at x, got None")
    grads = flatten(whole.manifold, grad, name)
    for i, ((step, path, _), x) in enumerate(zip(whole.factors, xs, strict=True)):
        if grads[i] is None:
            continue
        where = label(name, path) if path else name
        g = as_tensor(where, as_point_gradient(step.manifold, x, grads[i]), x)
        if g.shape != x.shape:
            raise ValueError(
                f"{where} must have the point's shape {tuple(x.shape)}, got {tuple(g.shape)}"
            )
        grads[i] = g.detach() if g.requires_grad and not keep_graph else g
    return grads


def read_rate(lr: Any, x: Tensor, name: str, keep_graph: bool = False) -> Scalar:
    """`lr` as a number if that can be read for free, else as a tensor on the device of `x`."""
    if isinstance(lr, Tensor):
        if lr.numel() != 1:
            raise ValueError(f"{name} must be one number, got a tensor of shape {tuple(lr.shape)}")
        if can_look(lr):
            value = number(name, lr.item())
            if not keep_graph:
                return value
        kept = lr if keep_graph else lr.detach()
        return kept.reshape(()).to(x.device, copy=True)  # A schedule may reuse its tensor.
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
    return torch.float64 if has_double(x) else torch.float32
