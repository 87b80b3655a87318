"""The checks and conversions of what callers pass in."""

import math
import numbers
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

Field: TypeAlias = Literal["real", "complex"]

HALF = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, torch.float64, *HALF)
_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}
COMPLEX = tuple(_REAL)
# Tests name the CPU here, to run the code for such a device.
WITHOUT_DOUBLE = ("mps",)


def _device_type(a: Tensor) -> str:
    return "cpu" if a.is_cpu else a.device.type  # The latter takes several times as long.


def has_double(a: Tensor) -> bool:
    """Whether the device of `a` has double precision."""
    return _device_type(a) not in WITHOUT_DOUBLE


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which input of this dtype is computed."""
    return torch.float32 if dtype in HALF else dtype


def real_dtype(a: Tensor) -> torch.dtype:
    """The dtype of `a`, or of its real part."""
    return _REAL.get(a.dtype, a.dtype)


def in_field(dtype: torch.dtype, complex: bool) -> torch.dtype:
    """`dtype`, or if `complex` the complex dtype of its precision."""
    return torch.promote_types(dtype, torch.complex64) if complex else dtype


def like_point(result: Tensor, x: Tensor) -> Tensor:
    """`result`, real or complex, in the precision of `x`."""
    return result.to(x.dtype if result.is_complex() else real_dtype(x))


def point_dtype(dtype: torch.dtype | None, complex: bool) -> torch.dtype:
    """The dtype of new points, from a caller's `dtype` argument."""
    dtype = torch.get_default_dtype() if dtype is None else dtype
    choice("dtype", dtype, (*FLOATS, *COMPLEX) if complex else FLOATS)
    return in_field(dtype, complex)


def holds_complex(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_complex()
    try:
        return bool(np.iscomplexobj(value))
    except (ValueError, TypeError, RuntimeError):
        return False  # It is no array at all, which `as_tensor` says with the argument's name.


def tolerance(dtype: torch.dtype) -> float:
    """The largest violation of a constraint that counts as rounding."""
    return math.pow(torch.finfo(dtype).eps, 2 / 3)


def is_autocast(a: Tensor) -> bool:
    """Whether autocast is on for the device of `a`."""
    device = _device_type(a)
    return device != "meta" and torch.is_autocast_enabled(device)


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """A context that switches autocast off on the device of `like`."""
    return torch.autocast(like.device.type, enabled=False) if is_autocast(like) else nullcontext()


def integer(name: str, value: Any, least: int) -> int:
    """`value` as an int that is at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def check_sizes(manifold: Any, *names: str) -> None:
    """For a constructor: check the named sizes, and any field."""
    for name in names:
        object.__setattr__(manifold, name, integer(name, getattr(manifold, name), 1))
    choice("field", getattr(manifold, "field", "real"), ("real", "complex"))


def per_point(manifold: Any, values: Tensor) -> Tensor:
    """One value a point, given unit axes to broadcast against points."""
    rank = len(manifold.shape)
    return values.reshape(*values.shape, *[1] * rank) if rank else values


def read_time(t: Any, like: Tensor) -> Tensor:
    """The argument `t` of a geodesic, as a real tensor like `like`."""
    t = t if isinstance(t, (Tensor, float, int)) else as_tensor("t", t)
    return torch.as_tensor(t, dtype=real_dtype(like), device=like.device)


def batch_sizes(batch: Sequence[Any]) -> tuple[int, ...]:
    """The leading sizes that a caller has asked new points to have."""
    return tuple(integer("each batch size", size, 0) for size in batch)


def number(name: str, value: Any, below: float = math.inf) -> float:
    """`value` as a float in [0, below)."""
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= _as_float(value) < below:
        expected = "finite and not negative" if below == math.inf else f"in [0, {below:g})"
        raise ValueError(f"{name} must be {expected}, got {value}")
    return float(value)


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:  # An int may be of any size.
        return math.inf


def positive(name: str, value: Any) -> float:
    """`value` as a finite float above 0."""
    if isinstance(value, numbers.Real) and not _as_float(value) > 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return number(name, value)


def choice(name: str, value: Any, options: Collection[Any]) -> None:
    """Raise unless `value` is one of `options`."""
    if value not in list(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def flag(name: str, value: Any) -> bool:
    """`value` as a bool."""
    choice(name, value, (False, True))
    return bool(value)


def check_dtype(name: str, dtype: torch.dtype, complex: bool) -> None:
    """Raise unless `dtype` is one for real, or for `complex`, points."""
    if dtype not in (COMPLEX if complex else FLOATS):
        kind = "complex" if complex else "real floating-point"
        raise TypeError(f"{name} must have a {kind} dtype, got {dtype}")


def as_tensor(name: str, value: Any, like: Tensor | None = None, complex: bool = False) -> Tensor:
    """`value` as a floating-point tensor: a complex one if `complex` says so, or `like` is.

    A tensor passes unchanged, and must agree with `like` in dtype and device. Arrays and lists are
    copied, and take the dtype and device of `like`; without it, lists and integers become float64.
    """
    complex = complex if like is None else like.is_complex()
    if not isinstance(value, Tensor):
        tensor = _from_array(name, value, complex)
        return tensor if like is None else tensor.to(like)
    if like is None or value.dtype != like.dtype:
        check_dtype(name, value.dtype, complex)
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if like is not None:
        if value.dtype != like.dtype:
            raise TypeError(f"{name} must have the point's dtype {like.dtype}, got {value.dtype}")
        if value.device != like.device:
            raise ValueError(
                f"{name} must be on the point's device {like.device}, got {value.device}"
            )
    # Lazily negated memory, as of `z.conj().imag`, is refused by some of torch's own functions.
    return value if torch.compiler.is_compiling() else value.resolve_neg()


def _from_array(name: str, value: Any, complex: bool) -> Tensor:
    expected = f"{name} must be a tensor, array or list of {'' if complex else 'real '}numbers"
    refuse_masked(name, value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{expected}, got a {type(value).__name__} that is not: {error}") from None
    if array.dtype.kind == "O" and array.ndim:
        array = _unboxed(array, complex, f"{expected}, got {type(value).__name__}")
    if array.dtype.kind not in ("fiuc" if complex else "fiu"):
        detail = f" of {array.dtype}" if array.ndim else ""
        raise TypeError(f"{expected}, got {type(value).__name__}{detail}")
    exact = array.dtype.kind in "iu"
    if complex:
        kind = "c8" if not exact and np.finfo(array.dtype).bits <= 32 else "c16"
    else:
        kind = "f8" if exact else f"f{min(array.dtype.itemsize, 8)}"
    # The copy also cures what torch refuses: read-only memory, negative strides, swapped bytes.
    return torch.from_numpy(np.array(array, dtype=kind, order="C"))


def refuse_masked(name: str, value: Any) -> None:
    """Raise if `value` has masked entries, since a conversion would use the data under them."""
    if isinstance(value, (list, tuple)):
        for part in value:
            if not isinstance(part, (float, int)):
                refuse_masked(name, part)
    elif isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill them in or leave them out")


def _unboxed(array: Any, complex: bool, refusal: str) -> Any:
    """The numbers in an array of objects, which is what pandas makes of nullable columns."""
    kind = numbers.Complex if complex else numbers.Real
    for i, entry in enumerate(array.flat):
        if not isinstance(entry, kind) or isinstance(entry, bool):
            missing = entry is None or type(entry).__name__ == "NAType"
            what = "a missing value" if missing else f"an entry of type {type(entry).__name__}"
            index = [int(k) for k in np.unravel_index(i, array.shape)]
            raise TypeError(f"{refusal} with {what} at {index}")
    return array.astype("c16" if complex else "f8")


def check_shape(name: str, a: Tensor, manifold: Any) -> None:
    """Raise unless the last axes of `a` are those of a point of `manifold`."""
    shape = tuple(manifold.shape)
    last = a.shape[max(a.ndim - len(shape), 0) :]
    # The geoopt adapter has None for a size that it does not know.
    if len(last) != len(shape) or (last != shape and None not in shape):
        expected = ", ".join(["...", *("any" if size is None else str(size) for size in shape)])
        raise ValueError(
            f"{name} must have shape ({expected}) on {manifold!r}, got {tuple(a.shape)}"
        )


def as_tensors(manifold: Any, names: Sequence[str], values: Sequence[Any]) -> list[Tensor]:
    """The arguments of one operation, as tensors that agree with each other and the manifold."""
    like = next((value for value in values if isinstance(value, Tensor)), None)
    if like is not None and len(values) > 1 and is_autocast(like):
        values = _without_half(values)
        like = next(value for value in values if isinstance(value, Tensor))
    if like is not None:
        check_dtype(
            names[[value is like for value in values].index(True)], like.dtype, manifold._complex
        )
    tensors = []
    for name, value in zip(names, values, strict=True):
        tensor = as_tensor(name, value, like, manifold._complex)
        check_shape(name, tensor, manifold)
        tensors.append(tensor)
        like = tensor
    if any(tensor.shape != tensors[0].shape for tensor in tensors[1:]):
        try:
            torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
        except RuntimeError:
            got = ", ".join(f"{n} {tuple(t.shape)}" for n, t in zip(names, tensors, strict=True))
            raise ValueError(f"the batch axes must broadcast, got shapes {got}") from None
    return tensors


def _without_half(values: Sequence[Any]) -> Sequence[Any]:
    """Autocast makes some tensors half and leaves others. The former take the latter's dtype."""
    full = [a.dtype for a in values if isinstance(a, Tensor) and a.dtype in FLOATS[:2]]
    return [
        a.to(full[0]) if full and isinstance(a, Tensor) and a.dtype in HALF else a for a in values
    ]


def as_weights(given: Any, batch: torch.Size, like: Tensor) -> Tensor:
    """The `weights` of points along the first axis of `batch`, with all its axes. None is read."""
    if isinstance(given, Tensor) and not given.is_complex():
        given = given.to(like.dtype)
    elif not isinstance(given, Tensor) and np.asarray(given).dtype == bool:
        given = np.asanyarray(given).astype(float)
    weights = as_tensor("weights", given, like)
    fits = all(a == 1 or b == 1 or a == b for a, b in zip(weights.shape, batch, strict=False))
    if weights.shape[:1] != batch[:1] or weights.ndim not in (1, len(batch)) or not fits:
        raise ValueError(
            f"weights must have shape {tuple(batch[:1])}, or as many axes as the batch "
            f"{tuple(batch)} and broadcast against it, got {tuple(weights.shape)}; "
            "for several weightings of the same points, pass points[:, None]"
        )
    return weights if weights.ndim == len(batch) else weights.reshape(-1, *[1] * (len(batch) - 1))
