"""Finding and loading the build that suits this processor."""

import ctypes
import os
from pathlib import Path
from typing import Any, NamedTuple

#: From the narrowest vectors to the widest.
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Job(ctypes.Structure):
    """As in `job.h`."""

    _fields_ = (
        *_fields(ctypes.c_int64, "shape rule is_double per_element skew variant vectors moments"),
        *_fields(ctypes.c_double, "first second dampening eps longest"),
        *_fields(ctypes.c_int64, "rows columns row_stride column_stride point_stride"),
        *_fields(ctypes.c_int64, "points members"),
        *_fields(ctypes.c_void_p, "source target gradients counts left"),
        *_fields(ctypes.c_double, "count lr gradient_factor coupled_decay decoupled_decay"),
        *_fields(ctypes.c_double, "scale curvature least_gap"),
        *_fields(ctypes.c_int64, "threads"),
    )


class PairsJob(ctypes.Structure):
    """As in `job.h`."""

    _fields_ = (
        *_fields(ctypes.c_int64, "problems pairs width"),
        *_fields(ctypes.c_void_p, "steps changes inverse"),
        *_fields(ctypes.c_int64, "task threads"),
        ("operands", ctypes.c_size_t * 5),
    )


#: As in `job.h`.
MOST_COLUMNS = 33


class TrianglesJob(ctypes.Structure):
    """As in `job.h`."""

    _fields_ = (
        *_fields(ctypes.c_int64, "problems columns rows stage threads"),
        *_fields(ctypes.c_void_p, "result"),
        ("operands", ctypes.c_size_t * MOST_COLUMNS),
    )


class Library(NamedTuple):
    """A build's entry points, which take the address of a job and release the GIL."""

    name: str
    step: Any
    gradients_are_finite: Any
    pairs: Any
    triangles: Any
    processor_level: int
    shares_threads: bool


def load(name: str, folder: Path = Path(__file__).parent) -> Library:
    """Raises `OSError` if that build is absent or stale."""
    built = ctypes.CDLL(str(folder / f"_{name}.abi3.so"))
    if built.manopt_job_size() != sum(map(ctypes.sizeof, (Job, PairsJob, TrianglesJob))):
        raise OSError(f"the {name} kernels were built from another version; install again")
    steps = built.manopt_step, built.manopt_gradients_are_finite
    entries = *steps, built.manopt_pairs, built.manopt_triangles
    for entry in entries:
        entry.argtypes, entry.restype = [ctypes.c_void_p], ctypes.c_int64
    level, shares = built.manopt_processor_level(), bool(built.manopt_shares_threads())
    return Library(name, *entries, level, shares)


def choose(wish: str) -> tuple[Library | None, str]:
    """The widest build up to `wish` that can run here; or None, and why."""
    if wish == "0":
        return None, "switched off by MANOPT_KERNELS=0"
    if wish not in ("", "1", *INSTRUCTION_SETS):
        raise ValueError(f"MANOPT_KERNELS must be 0, 1 or one of {INSTRUCTION_SETS}, got {wish!r}")
    try:
        best = load("baseline")
    except OSError as error:
        return None, f"not built; install again with a C++ compiler at hand ({error})"
    most = INSTRUCTION_SETS.index(wish) if wish in INSTRUCTION_SETS else len(INSTRUCTION_SETS)
    for name in reversed(INSTRUCTION_SETS[1 : 1 + min(most, best.processor_level)]):
        try:
            return load(name), ""
        except OSError:
            continue  # The compiler did not know that instruction set.
    return best, ""


active, why_not = choose(os.environ.get("MANOPT_KERNELS", ""))
