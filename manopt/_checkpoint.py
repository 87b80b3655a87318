"""A stepper, its point and its state in one file."""

import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ._atomic import write_atomically
from ._start import label, read_point, require_near
from .manifolds.base import Device, Point
from .manifolds.product import leaves_of, unflatten
from .steppers import Stepper
from .steppers._rule import State
from .steppers._state import read_state, require_count

_FORMAT = "manopt.checkpoint"
_VERSION = 1
_FOLDER = 0x10
# How far off its manifold a point may be: after built-in steps in float32; and in a file that is
# already written, or under a retraction that lets rounding add up.
_ROUNDING, _DRIFT = 2.5e-4, 0.04


def save(path: str | os.PathLike[str], stepper: Stepper, x: Point, state: State | None) -> None:
    """Write a checkpoint. If that fails, a file already at `path` stays as it was."""
    if not isinstance(stepper, Stepper):
        raise TypeError(f"stepper must be a Stepper, got {type(stepper).__name__}")
    tensors, state = _checked(stepper, x, state, _ROUNDING)
    # Copies, since torch would write the whole storage behind a view.
    content = {
        "format": _FORMAT,
        "version": _VERSION,
        "stepper": json.dumps(stepper.to_config()),
        "x": [tensor.to("cpu", copy=True) for tensor in tensors],
        "state": state and {name: tensor.to("cpu", copy=True) for name, tensor in state.items()},
    }
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    # Into memory, since torch turns an `OSError` of its file into a `RuntimeError`.
    torch.save(content, archive := io.BytesIO())
    write_atomically(target, archive.getvalue())


def load(
    path: str | os.PathLike[str], device: Device = None
) -> tuple[Stepper, Point, State | None]:
    """The stepper, point and state that `save` wrote, on `device` (by default the CPU).

    No code in the file is ever run.
    """
    with open(path, "rb") as file:
        content = _read(file, path)
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f"{path} is a torch file, but not a manopt checkpoint")
    version = content.get("version")
    if isinstance(version, int) and version > _VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the {_VERSION} that this manopt "
            "reads; upgrade manopt"
        )
    try:
        if version != _VERSION:
            raise ValueError(f"there is no format version {version!r}")
        stepper = Stepper.from_config(json.loads(content["stepper"]))
        manifold = stepper.manifold
        if len(content["x"]) != len(leaves_of(manifold)):
            raise ValueError(f"its point has {len(content['x'])} parts, unlike {manifold!r}")
        tensors, state = _checked(
            stepper, unflatten(manifold, content["x"]), content["state"], _DRIFT
        )
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        reason = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load the checkpoint {path}: {reason!s:.1000}") from error
    x = unflatten(manifold, [tensor.to(device) for tensor in tensors])
    return stepper, x, state and {name: a.to(device) for name, a in state.items()}


def _checked(
    stepper: Stepper, x: Point, state: Any, allowed: float
) -> tuple[list[Tensor], State | None]:
    """The tensors of a point and its state, from which a run must be able to go on."""
    tensors = read_point(stepper.manifold, x, "x")
    for (path, leaf), tensor in zip(leaves_of(stepper.manifold), tensors, strict=True):
        require_near(leaf, tensor, label("x", path), _DRIFT if leaf._replaced else allowed)
    if state is None:
        return tensors, None
    checked = read_state(stepper._whole, tensors, state)
    for name, value in checked.items():
        if value.dtype == torch.int64:
            require_count(f"state[{name!r}]", value.item())
        elif not value.isfinite().all():
            raise ValueError(f"state[{name!r}] must be finite, but holds NaN or inf")
    return tensors, checked


def _read(file: BinaryIO, path: str | os.PathLike[str]) -> Any:
    # torch verifies no checksum, and may read an archive otherwise than `zipfile` does. So it gets
    # a new archive, of the very bytes that were verified.
    try:
        with zipfile.ZipFile(file) as archive, zipfile.ZipFile(copy := io.BytesIO(), "w") as new:
            entries = archive.infolist()
            if not any(entry.CRC for entry in entries):  # See torch's `set_crc32_options`.
                for entry in entries:
                    del entry.CRC
            if any(entry.external_attr & _FOLDER for entry in entries):
                raise ValueError("an entry is marked as a folder")
            for entry in entries:
                new.writestr(entry.filename, archive.read(entry))
        copy.seek(0)
        return torch.load(copy, map_location="cpu", weights_only=True, mmap=False)
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is not a manopt checkpoint, or it is truncated or damaged"
        ) from error
