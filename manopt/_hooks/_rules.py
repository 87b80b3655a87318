"""What is known of another library's optimizer, and the steps that it must not take."""

from typing import Any

import torch
from torch import Tensor, optim

from .._constraint import Constraint
from ..manifolds._host import is_capturing
from ..manifolds._inputs import HALF

# These add `weight_decay` times the weight to its gradient, unless a group says otherwise.
_COUPLED = (
    *(optim.SGD, optim.ASGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),
)
_DECOUPLED = (optim.Adafactor, optim.Muon)
_OURS = (
    "Use an optimizer of manopt.optim, such as RiemannianAdamW (give it to a Hugging Face Trainer "
    "as optimizers=(optimizer, None))."
)
_SOLVE = "To solve to full precision, call manopt.minimize."
_NO_DECAY = (
    "Put it in a group with weight_decay=0, which loses nothing where all points have one norm, or "
    "use an optimizer of manopt.optim."
)


def is_wrapper(optimizer: optim.Optimizer) -> bool:
    """Whether it holds other optimizers and leaves the steps to them, as ZeRO does."""
    for value in vars(optimizer).values():
        held = value.values() if isinstance(value, dict) else value
        parts = held if isinstance(value, (dict, list, tuple)) else [value]
        if any(isinstance(part, optim.Optimizer) and part is not optimizer for part in parts):
            return True
    return False


def coupled_decay(optimizer: optim.Optimizer, group: dict[str, Any]) -> float | None:
    """The multiple of a weight that the step adds to its gradient; None if there is no telling."""
    decay = float(group.get("weight_decay") or 0)
    if not decay or group.get("decoupled_weight_decay"):
        return 0.0
    if not type(optimizer).step.__module__.startswith(optim.__name__):
        return None
    if isinstance(optimizer, _COUPLED):
        return decay
    return 0.0 if isinstance(optimizer, _DECOUPLED) else None


def obstacle(
    optimizer: optim.Optimizer, group: dict[str, Any], weight: Any, constraint: Constraint
) -> str | None:
    """Why a tangent gradient and a projection would not make this step right, and what to do."""
    decay = coupled_decay(optimizer, group)
    if not constraint.manifold._ambient_metric:
        return f"it knows nothing of that manifold's metric. {_OURS}"
    if isinstance(optimizer, optim.LBFGS):
        return repeated_evaluation()
    if weight.grad.layout != torch.strided:
        return f"its gradient is sparse. {_OURS}"
    if group.get("differentiable"):
        return "its step is to be differentiable. Use a stepper's step(..., differentiable=True)."
    if is_capturing(weight):
        return f"the projection cannot be part of a CUDA graph. {_OURS}"
    if decay is None:
        return f"its weight decay may move the optimum. {_NO_DECAY}"
    if decay and weight.dtype in HALF:
        return f"in {weight.dtype}, the rounding of its weight decay would move it. {_NO_DECAY}"
    return None


def repeated_evaluation() -> str:
    return f"it searches along straight lines, which leave the manifold. {_SOLVE}"


def refusal(optimizer: optim.Optimizer, name: str, constraint: Constraint, why: str) -> ValueError:
    # With its package, since geoopt's optimizers have the names of ours.
    kind = type(optimizer)
    title = f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
    return ValueError(f"{title} cannot keep {name} on {constraint.manifold!r}: {why}")


def is_still(group: dict[str, Any]) -> bool:
    """Whether the group's rate is zero."""
    lr = group.get("lr")
    return isinstance(lr, (int, float, Tensor)) and bool(lr == 0)
