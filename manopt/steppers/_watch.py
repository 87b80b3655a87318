"""Learning that a flag on a GPU was set, without ever waiting for the GPU."""

import torch
from torch import Tensor

from ..manifolds._host import is_capturing


class Watch:
    """Copies a flag to the host in the background; a later call finds it there."""

    def __init__(self) -> None:
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Watch, ()

    def saw(self, flag: Tensor, value: bool = True) -> bool:
        """Whether an earlier call's flag has arrived as `value`. Starts to fetch this one."""
        if torch.compiler.is_compiling() or not _can_fetch(flag):
            return False
        seen, in_flight = False, self._in_flight
        if in_flight is not None:
            copy, arrival = in_flight
            if not arrival.query():
                return False
            seen = bool(copy) is value
        self._in_flight = _fetch(flag)
        return seen


def _can_fetch(flag: Tensor) -> bool:
    return flag.is_cuda and not is_capturing(flag)


def _fetch(flag: Tensor) -> tuple[Tensor, torch.cuda.Event]:
    copy = flag.to("cpu", non_blocking=True)
    return copy, torch.cuda.current_stream(flag.device).record_event()
