"""What is known of another library's optimizer, and the steps that it must not take."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, optim

from .._constraint import Constraint
from ..manifolds._host import is_capturing
from ..steppers._geometry import GEOMETRY, text_of

# These add `weight_decay` times the weight to its gradient, unless a group says otherwise.
_COUPLED = (
    *(optim.SGD, optim.ASGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam),
)
# The modules of optimizers that always shrink the weight apart from its gradient.
_DECOUPLED = (
    optim.Adafactor.step.__module__,
    optim.Muon.step.__module__,
    "transformers.optimization",
)
# Far beyond any at which a float16 gradient is finite, and half of float32's range.
_HUGE_SCALE = 2.0**64
_OURS = (
    "Use an optimizer of manopt.optim, such as RiemannianAdamW (give it to a Hugging Face Trainer "
    "as optimizers=(optimizer, None))."
)
_NO_DECAY = (
    "Put it in a group with weight_decay=0, which loses nothing where all points have one norm, or "
    "use an optimizer of manopt.optim."
)
LINE_SEARCH = (
    "it searches along straight lines, which leave the manifold. To solve to full precision, call "
    "manopt.minimize."
)
NO_GRADIENT = f"it moved the weight by no gradient that it was given, which is undone. {_OURS}"
TWO_MODES = f"its eval() and train() write weights that are off the manifold. {_OURS}"
FOREIGN_STATE = (
    "its loaded state is in a form that only the optimizers of manopt.optim read. Go on with the "
    "one that made it, or do not load it."
)
GROUP_ENTRY = (
    "only the optimizers of manopt.optim read a group's 'manifold'. Use one of those, or put the "
    "weight into a module and call manopt.nn.constrain."
)


def delegated(optimizer: optim.Optimizer) -> set[int]:
    """The ids of the weights that it leaves to optimizers which it holds, as Lookahead does."""
    inner = []
    for value in vars(optimizer).values():
        held = value.values() if isinstance(value, dict) else value
        parts = held if isinstance(value, (dict, list, tuple)) else [value]
        inner += [a for a in parts if isinstance(a, optim.Optimizer) and a is not optimizer]
    if inner and _home(optimizer).startswith("torch.distributed"):  # Some are in other processes.
        inner = [optimizer]
    return {id(a) for own in inner for group in own.param_groups for a in group["params"]}


def is_torchs(optimizer: optim.Optimizer) -> bool:
    """Whether its step is one of `torch.optim`, which moves a weight by its gradient alone."""
    return _home(optimizer).startswith(optim.__name__)


def _home(optimizer: optim.Optimizer) -> str:
    return type(optimizer).step.__module__


def coupled_decay(optimizer: optim.Optimizer, group: dict[str, Any]) -> float | None:
    """The multiple of a weight that the step adds to its gradient; None if there is no telling."""
    decay = float(group.get("weight_decay") or 0)
    if not decay or group.get("decoupled_weight_decay") or _home(optimizer) in _DECOUPLED:
        return 0.0
    return decay if is_torchs(optimizer) and isinstance(optimizer, _COUPLED) else None


def step_without_decay(optimizer: optim.Optimizer, groups: list[dict[str, Any]]) -> None:
    """Step these groups alone, with no hook.

    To subtract the decay from a gradient would leave a rounding, which an adaptive rule magnifies.
    """
    step = inspect.unwrap(type(optimizer).step)
    own, optimizer.param_groups = optimizer.param_groups, [g | {"weight_decay": 0} for g in groups]
    try:
        step(optimizer)
    finally:
        optimizer.param_groups = own


def unscale_if_huge(optimizer: Any) -> float:
    """The factor by which a `GradScaler` has left the gradients scaled, for a fused optimizer.

    It raises that until they almost overflow, which leaves no room to project them.
    """
    scale = getattr(optimizer, "grad_scale", None)
    if scale is None or scale < _HUGE_SCALE:
        return 1.0 if scale is None else float(scale)
    for weight in (a for group in optimizer.param_groups for a in group["params"]):
        if weight.grad is not None:
            weight.grad.div_(float(scale))
    optimizer.grad_scale = None
    return 1.0


def obstacle(
    optimizer: optim.Optimizer, group: dict[str, Any], weight: Any, constraint: Constraint
) -> str | None:
    """Why a tangent gradient and a projection would not make this step right, and what to do."""
    if not constraint.manifold._ambient_metric:
        return f"it knows nothing of that manifold's metric. {_OURS}"
    if isinstance(optimizer, optim.LBFGS):
        return LINE_SEARCH
    if weight.grad.layout != torch.strided:
        return f"its gradient is sparse. {_OURS}"
    if group.get("differentiable"):
        return "its step is to be differentiable. Use a stepper's step(..., differentiable=True)."
    if weight.grad.requires_grad and not is_torchs(optimizer):
        return f"its gradient has a graph, and a Hessian from that ignores the manifold. {_OURS}"
    if is_capturing(weight):
        return f"the projection cannot be part of a CUDA graph. {_OURS}"
    if coupled_decay(optimizer, group) is None:
        return f"its weight decay may move the optimum. {_NO_DECAY}"
    return None


def is_foreign(state: Mapping[str, Any], weight: Tensor) -> bool:
    """Whether one of our optimizers made this state, in a form that no other can read."""
    entries = [key for key in state if str(key).startswith(GEOMETRY)]
    if entries != [GEOMETRY]:  # With free blocks, each run of them has its own keys.
        return bool(entries)
    slots = [a for key, a in state.items() if key != GEOMETRY and isinstance(a, Tensor) and a.ndim]
    unlike = any((a.shape, a.is_complex()) != (weight.shape, weight.is_complex()) for a in slots)
    return unlike or (bool(slots) and "coordinates" in text_of(state[GEOMETRY]))


def refusal(optimizer: optim.Optimizer, name: str, manifold: object, why: str) -> ValueError:
    # With its package, since geoopt's optimizers have the names of ours.
    kind = type(optimizer)
    title = f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
    return ValueError(f"{title} cannot keep {name} on {manifold!r}: {why}")


def is_still(group: dict[str, Any]) -> bool:
    """Whether the group's rate is zero."""
    lr = group.get("lr")
    return isinstance(lr, (int, float, Tensor)) and bool(lr == 0)
