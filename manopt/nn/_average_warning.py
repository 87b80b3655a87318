"""A warning when one of torch's averages takes an `AveragedModel` off its manifolds."""

import contextlib
import weakref

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim.swa_utils import AveragedModel

from .._records import UNATTENDED
from .._shards import is_sharded
from ..manifolds._torch import never_compiled
from ..optim._oversight import is_off, warn_of_average
from ._averaging import _Average
from ._models import PROJECTED, constrained

_WARNED: "weakref.WeakSet[AveragedModel]" = weakref.WeakSet()


def _after_assignment(module: torch.nn.Module, name: str, value: Tensor | None) -> None:
    """`AveragedModel.update_parameters` has no hook, but ends by assigning its count."""
    if name == "n_averaged" and isinstance(module, AveragedModel) and hasattr(module, name):
        _inspect(module)


register_module_buffer_registration_hook(_after_assignment)


@never_compiled
def _inspect(average: AveragedModel) -> None:
    if isinstance(average.multi_avg_fn, _Average) or average in _WARNED:
        return
    if average in PROJECTED or average.module in PROJECTED:  # A projection may follow this too.
        return
    found = []
    with contextlib.suppress(TypeError, ValueError):  # For `check` and our optimizers to raise.
        found = list(constrained(average))
    for name, weight, constraint in found:
        if is_sharded(weight):  # It is not read: no chord stays among points of one norm.
            off = constraint.manifold.constant_norm and _is_torchs(average)
        else:
            off = is_off(weight, constraint)
        if off:
            _WARNED.add(average)
            own = set(map(id, average.parameters()))
            for entry in list(UNATTENDED):  # Or the next steps would warn again.
                if not own.isdisjoint(map(id, entry.parameters.values())):
                    UNATTENDED.discard(entry)
            warn_of_average(f"{name} of this AveragedModel", constraint, 2)
            return


def _is_torchs(average: AveragedModel) -> bool:
    """Whether one of torch's functions has mixed weights, as it does after the first update."""
    function = average.multi_avg_fn or average.avg_fn or AveragedModel
    linear = getattr(function, "__module__", None) == AveragedModel.__module__
    return linear and not average.n_averaged.is_meta and bool(average.n_averaged > 1)
