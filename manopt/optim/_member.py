"""One parameter of an optimizer, and the layout of its state."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._constraint import Constraint
from .._kernels import Kernel, takes
from .._shards import assign, cuts, is_sharded, local, part_of, whole, zeros
from .._weights import admit
from ..manifolds import Euclidean
from ..manifolds._host import has_values, is_capturing
from ..manifolds._inputs import HALF, working_dtype
from ..manifolds._torch import versions_of
from ..steppers._geometry import GEOMETRY, entry_for, fitted, text_of
from ..steppers._step import POINT, Form, Step
from ..steppers._watch import Watch

WARM_UP = (
    "state cannot be made or checked while a CUDA graph is captured, as each replay would do so "
    "anew; take a step before capturing, and after loading state"
)
_RUN = re.compile(r"\[\d+:\d+\]$")


class Member:
    """Its state is laid out and sharded like the weight, but for count, geometry and shared slots.

    With `torch_keys`, the state is as torch's optimizers have it: slots go by these names, and an
    unconstrained complex weight is pairs of real ones.

    A weight with free blocks has one member for each `run` of blocks. They share one dict of state,
    in which the keys of each end in its run, as "exp_avg[0:2]" does. That state is never sharded.
    """

    def __init__(
        self,
        weight: Tensor,
        constraint: Constraint | None,
        name: str,
        torch_keys: Mapping[str, str],
        run: tuple[range, Constraint | None] | None = None,
    ) -> None:
        self.weight, self.constraint, self.name = weight, constraint, name
        self.torch_keys = torch_keys
        self.run: range | None = run[0] if run else None
        own = run[1] if run else constraint
        self.suffix = "" if self.run is None else _suffix(self.run)
        self.pairs = bool(torch_keys) and own is None and weight.is_complex()
        complex = weight.is_complex() and not self.pairs
        #: The constraint, or for a weight that has none that each entry is a point of a line.
        self.layout = own or _FLAT[complex]
        #: Whether every finite value is in its range.
        self.free = own is None
        #: Whether the weight was seen on its manifold.
        self.admitted = constraint is None
        self.mesh = weight.device_mesh if is_sharded(weight) else None  # type: ignore[attr-defined]
        self.state: dict[str, Any] = {}
        #: The key in `state` of each tensor that a step reads.
        self.keys: dict[str, str] = {}
        self.step: Step
        self.stamp: Any = None
        #: After an edit on an accelerator, what waits to hear of a good step.
        self.doubt: Watch | None = None
        #: The steps that were asked of it on an accelerator, which does not say if it took them.
        self.calls = 0
        #: Whether its step was seen never to wait for the device.
        self.capturable = False
        self._prepared_for: Any = None

    def parts(self) -> list["Member"]:
        """The members that step this weight between them."""
        if not (self.constraint and self.constraint.which):
            return [self]
        given = self.weight, self.constraint, self.name, self.torch_keys
        return [Member(*given, run) for run in self.constraint.runs()]

    def own(self, a: Tensor) -> Tensor:
        """This member's blocks of the weight, or of its gradient. Every process must ask."""
        if not (self.constraint and self.run):
            return a
        return self.constraint.part(a if self.mesh is None else whole(a), self.run)

    def assign(self, value: Tensor, source: int | None = None) -> None:
        """Write all of `own(weight)`: from each process's own `value`, or from the `source`'s."""
        if self.constraint and self.run:
            full = whole(self.weight).clone()
            self.constraint.part(full, self.run).copy_(value)
            value = full
        local(self.weight).copy_(part_of(value, self.weight, source))

    def prepare(self, stored: dict[str, Any], step: Step) -> None:
        """Create what the state lacks, and bring the rest to the weight's device and dtype."""
        same = self._situation(stored) == self._prepared_for and stored is self.state
        if same and (step is self.step or self._outline(step) == self._outline(self.step)):
            self.step = step
            return
        if is_capturing(self.weight):
            raise RuntimeError(WARM_UP)
        self.step, self._prepared_for = step, None
        if self.constraint:
            self.constraint.check(self.weight, self.name)
        weight, layout, suffix = self.own(self.weight), self.layout, self.suffix
        state = {key.removesuffix(suffix): a for key, a in stored.items() if key.endswith(suffix)}
        geometry = text_of(state.get(GEOMETRY))
        wanted = step.geometry + (f", {layout.blocks} blocks" if layout.blocks > 1 else "")
        wanted = fitted(wanted + (" side by side" if layout.side_by_side else ""))
        points = layout.arrange(
            self.view(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
        )
        self.forms, self.points = step.forms(points), points
        shared = any(form.kind == "shared" for form in self.forms.values())
        #: Whether the rule may be given any batch of its points.
        self.divisible = step.promises.pointwise and not shared
        self.cut = cuts(weight, layout.axes if self.divisible else range(weight.ndim))
        self.cut |= bool(self.run) and self.mesh is not None
        self.keys = {name: self.torch_keys.get(name, name) for name in self.forms}
        self._require_same_runs(stored)
        held = [key for key in self.keys.values() if state.get(key) is not None]
        foreign = state.keys() - {*self.keys.values(), "step", "master", GEOMETRY}
        if foreign and self.forms and "step" in state and not (held or self.torch_keys):
            raise ValueError(
                f"the state of {self.name} belongs to another rule: it has {sorted(foreign)}, and "
                f"none of {[*self.forms]}"
            )
        if held and geometry not in ("", wanted):
            raise ValueError(
                f"the state of {self.name} belongs to another manifold: it is for {geometry}, "
                f"and the weight is on {wanted}"
            )
        new = {key: self._slot(key, self.forms[name], state) for name, key in self.keys.items()}
        # A state with no count is that of torch's SGD, which knows of no coordinates.
        plain = step.recodes or (step.motion.coordinates and "step" not in state)
        if held and plain and GEOMETRY not in state:
            self._recode(new, counted="step" in state)
        # torch's SGD keeps no count, and a rule whose slots are all new starts again.
        count = state.get("step", bool(held)) if held or not self.forms else 0
        new["step"] = torch.as_tensor(count, dtype=torch.float32, device=weight.device).clone()
        self.keys["step"] = "step"
        if weight.dtype in HALF:
            self.keys["master"] = "master"
            new["master"] = zeros(weight, tuple(weight.shape), torch.float32)
            new["master"].copy_(state.get("master", weight.detach()))
        new[GEOMETRY] = entry_for(wanted, local(weight))
        stored.pop("master" + suffix, None)
        stored.update({key + suffix: a for key, a in new.items()})
        self.keys = {name: key + suffix for name, key in self.keys.items()}
        own = local(weight)
        #: Whether it is a whole weight that has no gaps in memory.
        self.dense = not self.run and torch.empty_like(own, device="meta").stride() == own.stride()
        self.native = self.kernel() is not None
        self.state, self._prepared_for = stored, self._situation(stored)

    def _require_same_runs(self, stored: dict[str, Any]) -> None:
        runs = self.constraint.runs() if self.constraint and self.run else []
        suffixes = [_suffix(run) for run, _ in runs] or [""]
        for key in stored:
            base = _RUN.sub("", key)
            if base in ("step", *self.keys.values()) and key[len(base) :] not in suffixes:
                raise ValueError(
                    f"the state of {self.name} belongs to other blocks: it has {key!r}, and the "
                    f"weight needs {[base + suffix for suffix in suffixes]}; constrain the weight "
                    "as before, for instance by manopt.nn.apply_constraints"
                )

    def _situation(self, state: dict[str, Any]) -> list[Any]:
        tensors = [self.weight, *map(state.get, self.keys.values())]
        return [isinstance(a, Tensor) and (a.dtype, a.device, a.shape, a.stride()) for a in tensors]

    def _outline(self, step: Step) -> tuple[Any, ...]:
        """All of a step that the state depends on."""
        return step.forms(self.points), step.geometry, step.promises.pointwise

    def kernel(self) -> Kernel | None:
        """What steps the weight where it lies."""
        weight = self.weight
        if not (self.constraint and takes(weight) and self.dense) or weight.is_inference():
            return None
        points = self.layout.arrange(weight.detach())
        in_place = points.data_ptr() == weight.data_ptr()
        return self.step.kernel(points, self.forms) if in_place else None

    def edited(self) -> bool:
        """Whether the weight is known to have been written to since its last good step."""
        return self.stamp is not None and self.stamp != self.current_stamp()

    def current_stamp(self) -> tuple[Any, int]:
        return versions_of([self.weight])[0], self.weight.data_ptr()

    def _slot(self, key: str, form: Form, state: dict[str, Any]) -> Tensor:
        """Always anew, with the weight's strides, which torch's fused kernels take for granted."""
        weight, old = self.own(self.weight), state.get(key)
        if form.kind == "shared":
            slot = torch.zeros(form.shape, dtype=form.dtype, device=weight.device)
        else:
            full = form.shape == self.points.shape
            shape = tuple(weight.shape) if full else self.layout.one_for_each_point(weight.shape)
            slot = zeros(weight, shape, working_dtype(weight.dtype) if self.pairs else form.dtype)
        if old is not None and old.shape != slot.shape:
            raise ValueError(
                f"the state of {self.name} belongs to another shape, constraint or second_moment: "
                f"{key} must have shape {tuple(slot.shape)}, got {tuple(old.shape)}"
            )
        if old is not None and old.is_complex() and form.kind == "moment" and not self.pairs:
            old = old.real + old.imag  # torch keeps the squares of the two parts apart.
        return slot if old is None else slot.copy_(old)

    def _recode(self, slots: dict[str, Tensor], counted: bool) -> None:
        """Bring plain vectors into the step's coordinates."""
        layout, motion = self.layout, self.step.motion
        for name, form in self.forms.items():
            slot = slots[self.keys[name]]
            if form.kind == "tangent" and (v := layout.arrange(whole(slot))).any():
                x = layout.to_points(whole(self.own(self.weight)).to(v.dtype))
                if counted:
                    w = motion.upgraded(x, v)
                else:
                    w = motion.encode(x, layout.manifold.to_tangent(x, v))
                assign(slot, layout.restore(w, slot.shape))

    def tensors(self) -> dict[str, Tensor]:
        """The weight and its state, by the names that a step has for them."""
        slots = {name: self.state[key] for name, key in self.keys.items()}
        return {POINT: self.own(self.weight)} | slots

    def view(self, a: Tensor) -> Tensor:
        return torch.view_as_real(a.resolve_conj()) if self.pairs and a.is_complex() else a

    def aligned(self, grad: Any) -> Tensor:
        """`grad` in plain memory, with the strides of the weight."""
        own: Tensor = self.weight if self.mesh is None else local(self.weight)
        if grad.stride() == own.stride() and not (grad.is_neg() or grad.is_conj()):
            return local(grad)
        return local(torch.empty_like(own, dtype=grad.dtype).copy_(grad))

    def admit(self) -> None:
        """Raise if the weight is off its manifold by more than rounding."""
        if has_values(count := self.state[self.keys["step"]]):
            self.calls = int(count)
        weight, fresh = self.own(self.weight), not self.calls
        if not self.free and (nearest := admit(weight, self.layout, self.name, fresh)) is not None:
            self.assign(self.layout.to_weight(nearest, weight.shape))
        self.admitted = True


def _suffix(run: range) -> str:
    return f"[{run.start}:{run.stop}]"


_FLAT = {False: Constraint(Euclidean(), 0), True: Constraint(Euclidean(field="complex"), 0)}
