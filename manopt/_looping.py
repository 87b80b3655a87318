"""What the loops of `many_steps` and `minimize` share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_true(value: Any) -> bool:
    # Not mere truthiness: a callback that happens to return its loss must not end the run.
    if isinstance(value, Tensor):
        return value.dtype == torch.bool and bool(value)
    return isinstance(value, (bool, np.bool_)) and bool(value)


@contextlib.contextmanager
def progress_bar(total: int | None, shown: bool) -> Iterator[Callable[[int], Any]]:
    if not shown:
        yield lambda steps: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=total, unit="step") as bar:
        yield bar.update
