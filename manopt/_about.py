"""What this installation uses."""

import platform
from importlib.metadata import version

import torch

from ._kernels import _library


def show_config() -> None:
    """Print the versions in use, and which native kernels; or why there are none."""
    active = _library.active
    kernels = f"none: {_library.why_not}" if active is None else active.name
    threads = f"{torch.get_num_threads()}, from torch"
    if active is not None and not active.shares_threads:
        threads += "; the kernels start their own"
    rows = {
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{name: version(name) for name in ("torch", "numpy", "scipy")},
        "kernels": kernels,
        "threads": threads,
    }
    print("\n".join(f"{name:8} {value}" for name, value in rows.items()))
