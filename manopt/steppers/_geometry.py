"""The entry of a state that names the geometry which the state was made for.

It is text in a tensor of bytes, since safetensors stores nothing but tensors. It has one length,
since a distributed checkpoint is loaded into tensors that exist. Every dtype holds bytes exactly.
"""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..manifolds import Manifold
from ..manifolds._host import can_look, has_values, is_capturing
from ..manifolds._torch import versions_of
from ..manifolds.geoopt import Geoopt
from ._commit import Verdict

GEOMETRY = "geometry"
LENGTH = 128
# For each entry on an accelerator, its version and its text, so that only a new one is waited for.
_READ = WeakTensorKeyDictionary()


def geometry_of(manifold: Manifold, coordinates: str) -> str:
    """A name that subclasses share, and that the options which keep a state's meaning leave out."""
    kind: type = manifold._reference_class
    if kind is Manifold:
        kind = next(base for base in type(manifold).__mro__ if Manifold in base.__bases__)
    name = repr(manifold) if isinstance(manifold, Geoopt) else kind.__name__
    metric = getattr(manifold, "metric", "") if kind is manifold._reference_class else ""
    details = [metric and f"{metric} metric", coordinates and f"{coordinates} coordinates"]
    return ", ".join(filter(None, [name, *details]))


def fitted(text: str) -> str:
    """`text` as an entry holds it: in ASCII, and if it is too long, ending in a checksum."""
    if text.isascii() and len(text) <= LENGTH:
        return text
    data = text.encode("ascii", "backslashreplace")
    tail = f"... {zlib.crc32(data):08x}"
    return data.decode() if len(data) <= LENGTH else data[: LENGTH - len(tail)].decode() + tail


def entry_for(text: str, like: Tensor) -> Tensor:
    """A new entry with this `fitted` text, on the device of `like`."""
    if not has_values(like):
        return _encoded(text, like.device)
    with torch.inference_mode(False):  # Its tensors have no version.
        entry = _kept(text, like.device).clone()
    if not can_look(entry):
        _READ[entry] = versions_of([entry]), text
    return entry


def text_of(entry: Any) -> str:
    """What `entry` says; nothing if it is None or blank, or cannot be read here."""
    if entry is None:
        return ""
    if not isinstance(entry, Tensor) or entry.shape != (LENGTH,):
        got = f"shape {tuple(entry.shape)}" if isinstance(entry, Tensor) else type(entry).__name__
        raise ValueError(f"{GEOMETRY!r} in a state must be a tensor of {LENGTH} bytes, got {got}")
    if can_look(entry):
        return _decoded(entry)
    if not has_values(entry) or is_capturing(entry):
        return ""
    version = versions_of([entry])
    if entry not in _READ or _READ[entry][0] != version:
        _READ[entry] = version, _decoded(entry)
    text: str = _READ[entry][1]
    return text


def agrees(entry: Tensor, text: str) -> Verdict:
    """For an entry that `text_of` cannot read, whether it is blank or has this text."""
    if has_values(entry):
        return True
    return (entry == _encoded(text, entry.device)).all() | (entry == 0).all()


def upgraded_state(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """An old state of a stepper or of one weight, with an entry for what it knew of its geometry.

    That was an attribute of the count, which a copy may have dropped. The key "recoded" said only
    that vectors are in the step's coordinates, as a blank entry does.
    """
    new = dict(state)
    for key, count in state.items():
        name, bracket, run = str(key).partition("[")
        suffix = bracket + run
        if name != "step" or GEOMETRY + suffix in state or not isinstance(count, Tensor):
            continue
        text = "" if torch.compiler.is_compiling() else fitted(getattr(count, "geometry", ""))
        recoded = [own for own in state if str(own).rpartition(".")[2] == "recoded" + suffix]
        if text or recoded:
            new[GEOMETRY + suffix] = entry_for(text, count)
        for own in recoded:
            del new[own]
    return new


def _encoded(text: str, device: torch.device) -> Tensor:
    codes = [ord(letter) for letter in text] + [0] * (LENGTH - len(text))
    return torch.tensor(codes, dtype=torch.uint8, device=device)


# A CUDA graph can record a copy on the device, but none from the host.
_kept = functools.lru_cache(maxsize=256)(_encoded)


def _decoded(entry: Tensor) -> str:
    codes = entry if entry.dtype is torch.uint8 else entry.real.to(torch.uint8)
    return bytes(codes.tolist()).rstrip(b"\0").decode("ascii", "replace")
