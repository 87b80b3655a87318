"""A stepper, its point and its state in one file."""

import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ._start import read_point
from .manifolds.base import Device, Point
from .steppers import Stepper
from .steppers._state import State, read_state

_FORMAT = "manopt.checkpoint"
_VERSION = 1


def save(path: str | os.PathLike[str], stepper: Stepper, x: Point, state: State | None) -> None:
    """Write a checkpoint. If that fails, a file already at `path` stays as it was."""
    if not isinstance(stepper, Stepper):
        raise TypeError(f"stepper must be a Stepper, got {type(stepper).__name__}")
    tensors = read_point(stepper.manifold, x, "x")
    if state is not None:
        state = read_state(stepper, tensors, state)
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
    draft = target.with_name(f".manopt-{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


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
        if len(content["x"]) != len(manifold._leaves()):
            raise ValueError(f"its point has {len(content['x'])} parts, unlike {manifold!r}")
        tensors = read_point(manifold, manifold._unflatten(iter(content["x"])), "x")
        state = content["state"]
        if state is not None:
            state = read_state(stepper, tensors, state)
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load the checkpoint {path}: {reason}") from error
    x = manifold._unflatten(tensor.to(device) for tensor in tensors)
    return stepper, x, state and {name: tensor.to(device) for name, tensor in state.items()}


def _read(file: BinaryIO, path: str | os.PathLike[str]) -> Any:
    try:
        # torch does not verify the archive's checksums, so it would load flipped bits.
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                # A zero means that none was written: see torch.serialization.set_crc32_options.
                if entry.CRC:
                    archive.read(entry)
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"{path} is not a manopt checkpoint, or it is truncated or damaged"
        ) from error
