"""What makes the optimizers, averages and clipping of torch and Lightning keep constraints.

Nothing is installed before a program has its first constraint.
"""

import functools

from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._records import LISTENERS
from ._averages import wrap_averages
from ._clipping import wrap_clipping
from ._optimizers import before_any_step


def install_with_first_constraint() -> None:
    # Lightning may be imported at any time, so the averages are seen to with every constraint.
    LISTENERS.extend([_hook_optimizers, wrap_clipping, wrap_averages])


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(before_any_step)
