"""One parameter of an optimizer, and the layout of its state."""

from typing import Any

import torch
from torch import Tensor

from .._constraint import Constraint
from .._shards import assign, cuts, is_sharded, local, whole, zeros
from .._start import admit_tensor
from ..manifolds._inputs import HALF, working_dtype
from ..steppers._factor import Factor

# The steppers' slots under torch's names, so that tools which read an optimizer's state still work.
_TORCH_NAMES = {
    "velocity": "momentum_buffer",
    "square_average": "square_avg",
    "mean": "grad_avg",
    "first_moment": "exp_avg",
    "second_moment": "exp_avg_sq",
    "max_second_moment": "max_exp_avg_sq",
}


class Member:
    """Every tensor of its state but "step" is laid out, and sharded, like the weight."""

    def __init__(self, weight: Tensor, constraint: Constraint | None, name: str) -> None:
        self.weight, self.constraint, self.name = weight, constraint, name
        self.axes = constraint.axes if constraint else ()
        #: Whether the weight was seen on its manifold.
        self.admitted = constraint is None
        self.state: dict[str, Any] = {}
        #: The key in `state` of each slot of the rule, and of "master" for half precision.
        self.keys: dict[str, str] = {}
        self.mesh = getattr(weight, "device_mesh", None)
        self.sharded, self.cut = is_sharded(weight), cuts(weight, self.axes)
        #: Shape, dtype and device, in a form that is quick to hash.
        self.traits = ""
        #: Whether the weight has no gaps in memory.
        self.dense = True
        self._prepared_for: Any = None
        self._all_keys: tuple[str, ...] = ()

    def prepare(self, state: dict[str, Any], factor: Factor) -> None:
        """Create what `state` lacks, and bring the rest to the weight's device and dtype."""
        weight = self.weight
        situation = (
            weight.dtype,
            weight.device,
            weight.shape,
            weight.stride(),
            factor.slot_names,
            factor.moment_per_entry,
        )
        if state is self.state and situation == self._prepared_for:
            for key in self._all_keys:
                if not isinstance(state.get(key), Tensor):
                    break
            else:
                return
        if self.constraint:
            self.constraint.check(weight, self.name)
        dtype, full = working_dtype(weight.dtype), tuple(weight.shape)
        reduced = tuple(1 if axis in self.axes else size for axis, size in enumerate(full))
        self.keys = {slot: _TORCH_NAMES[slot] for slot in factor.slot_names}
        shapes = {
            key: full if factor.moment_per_entry or slot in factor.rule._vectors else reduced
            for slot, key in self.keys.items()
        }
        for key, shape in shapes.items():
            if state.get(key) is not None and state[key].shape != shape:
                raise ValueError(
                    f"the state of {self.name} belongs to another shape, constraint or "
                    f"second_moment: {key} must have shape {shape}, got {tuple(state[key].shape)}"
                )
        # SGD's count only marks its first step with momentum, and torch's SGD keeps none.
        count = state.get("step", float(state.get("momentum_buffer") is not None))
        if factor.slot_names == ("velocity",) and state.get("momentum_buffer") is None:
            count = 0
        state["step"] = torch.as_tensor(count, dtype=torch.float32, device=weight.device)
        if weight.dtype in HALF:
            self.keys["master"], shapes["master"] = "master", full
            state.setdefault("master", weight.detach())
        else:
            state.pop("master", None)
        for slot, key in self.keys.items():
            # Always anew, with the weight's strides, which torch's fused kernels take for granted.
            kind = factor.slot_dtype(slot, weight) if self.constraint else dtype
            old, state[key] = state.get(key), zeros(weight, shapes[key], kind)
            if old is not None:
                state[key].copy_(old)
        self._all_keys = ("step", *self.keys.values())
        self.dense = (
            torch.empty_like(local(weight), device="meta").stride() == local(weight).stride()
        )
        self.traits = f"{full} {weight.dtype} {weight.device}"
        self.state, self._prepared_for = state, situation

    def admit(self) -> None:
        """Raise if the weight is off its manifold by more than rounding."""
        if self.constraint:
            x = self.constraint.to_points(whole(self.weight))
            cure = "manopt.nn.project_(model), or M.project for a bare tensor,"
            nearest = admit_tensor(self.constraint.manifold, x, self.name, cure)
            if nearest is not x:
                assign(self.weight, self.constraint.to_weight(nearest, self.weight.shape))
        self.admitted = True
