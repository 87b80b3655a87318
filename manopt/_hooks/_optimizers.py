"""Keeping constraints under an optimizer that knows nothing of them.

Before its step the gradients become tangent, and after it the weights are projected. A rule that
moves downhill then rests only where the Riemannian gradient is zero.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._constraint import Constraint
from .._errors import NonFiniteError
from .._records import Snapshot
from .._shards import assign, local, whole
from .._weights import admit, projection
from ..manifolds._host import has_values, is_capturing
from ..manifolds._torch import copy_each, never_compiled, versions_of
from ..optim import RiemannianOptimizer
from . import _rules
from ._parameters import Parameter, constrained
from ._stack import Stack

# A keeper with weights is held by its hooks alone, since a weight may refer to its optimizer.
_KEEPERS: "weakref.WeakKeyDictionary[Optimizer, Callable[[], Keeper | None]]"
_KEEPERS = weakref.WeakKeyDictionary()


def before_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not isinstance(optimizer, RiemannianOptimizer):
        _follow(optimizer)


@never_compiled
def _follow(optimizer: Optimizer) -> None:
    keeper = (optimizer in _KEEPERS and _KEEPERS[optimizer]()) or Keeper()
    keeper.follow(optimizer)
    _KEEPERS[optimizer] = weakref.ref(keeper) if keeper.handles else lambda: keeper


class Keeper:
    """The two hooks of one optimizer."""

    def __init__(self) -> None:
        self.seen: Snapshot | None = None
        self.parameters: list[Parameter] = []
        self.handles: list[Any] = []
        #: The weights that were seen on their manifolds, and the optimizer's state at that time.
        self.admitted: dict[Tensor, Constraint] = {}
        self.state: Any = None
        #: During a step: the parameters that it moves itself, and its part of their earlier values.
        self.own: list[Parameter] = []
        self.values: dict[Tensor, Tensor] = {}
        #: During a step: those whose gradients are tangent.
        self.moving: list[Stack] = []
        #: During a step: the user's gradients, those in their place, and the versions of those.
        self.replaced: dict[Tensor, tuple[Tensor, Tensor | None, Any]] = {}

    def follow(self, optimizer: Optimizer) -> None:
        """Look up the constraints, and hook the optimizer if it has any."""
        groups = optimizer.param_groups
        if not (self.seen and self.seen.holds(groups)):
            self.parameters, self.seen = constrained(optimizer, self.parameters), Snapshot(groups)
        if self.parameters and not self.handles:
            self.handles = [
                optimizer.register_step_pre_hook(self.before),
                optimizer.register_step_post_hook(self.after),
            ]
        # Innermost, so that the user's hooks see the user's gradients, and weights that comply.
        for handle, last in zip(self.handles, (True, False), strict=False):
            handle.hooks_dict_ref().move_to_end(handle.id, last)

    @never_compiled
    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._restore_gradients()  # After a step that raised, or in one that calls its parent's.
        others = _rules.delegated(optimizer) if self.parameters else set()
        self.own = [p for p in self.parameters if id(p.weight) not in others]
        # A schedule-free optimizer has these two modes, as a module does.
        modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
        for parameter in self.parameters if modes else ():
            if parameter.weight.requires_grad:
                raise parameter.refusal(optimizer, _rules.TWO_MODES)
        frozen_stay, self.moving = _rules.is_torchs(optimizer), []
        self.values = {
            weight: local(weight).clone()
            for weight, *_ in self.own
            if has_values(weight) and not (frozen_stay and _is_frozen(weight))
        }
        if not self.own:
            return args, kwargs
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._followed(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._followed(optimizer, args[1]), *args[2:]), kwargs
        self._prepare(optimizer)
        return args, kwargs

    @never_compiled
    @torch.no_grad()
    def after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._restore_gradients()
        own = {id(parameter.weight) for parameter in self.own}
        try:
            self._project(optimizer, self.moving)
        finally:
            self.own, self.moving, self.values = [], [], {}
        for weight, constraint, name, index, _, is_point in self.parameters:
            # It may have changed the steps that it left to another optimizer, or to its parent.
            mixed = is_point and id(weight) not in own and not _is_frozen(weight)
            if mixed and not (
                is_capturing(weight) or _rules.is_still(optimizer.param_groups[index])
            ):
                value = projection(weight, constraint, name, unless_contained=True)
                if value is not None:
                    assign(weight, value)

    def _project(self, optimizer: Optimizer, stacks: list[Stack]) -> None:
        try:
            self._check(optimizer, stacks)
            for stack in stacks:
                stack.project()
        except Exception:
            self._undo()
            raise

    def _undo(self) -> None:
        copy_each([*map(local, self.values)], [*self.values.values()])

    def _check(self, optimizer: Optimizer, stacks: list[Stack]) -> None:
        """Raise if the step has done what a projection would not make right."""
        expected = {id(weight) for stack in stacks for weight in stack.weights}
        for parameter in [] if _rules.is_torchs(optimizer) else self.own:
            weight, group = parameter.weight, optimizer.param_groups[parameter.group]
            idle = weight in self.values and id(weight) not in expected
            if idle and not (_rules.is_still(group) or local(weight).equal(self.values[weight])):
                raise parameter.refusal(optimizer, _rules.NO_GRADIENT)
        faults = [*filter(None, (stack.first_not_finite(stack.weights) for stack in stacks))]
        if faults:
            raise NonFiniteError(
                f"The step of {type(optimizer).__name__} made {faults[0]} NaN or inf, from a "
                "finite gradient. The constrained weights are as before, but other weights and "
                "the optimizer's state have changed. Lower the rate, or in half precision use an "
                "optimizer of manopt.optim."
            )

    def _followed(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure that also prepares the gradients which it computes."""
        prepared = False

        @never_compiled
        def followed(*args: Any, **kwargs: Any) -> Any:
            nonlocal prepared
            if prepared and self.moving:
                self._restore_gradients()
                self._undo()
                first = self.moving[0]
                manifold = first.constraint.manifold
                raise _rules.refusal(optimizer, first.names[0], manifold, _rules.LINE_SEARCH)
            loss = closure(*args, **kwargs)
            self._prepare(optimizer)
            prepared = True
            return loss

        return followed

    @torch.no_grad()
    def _prepare(self, optimizer: Optimizer) -> None:
        """Check all that can fail, and only then put tangent gradients in place of the user's."""
        self._restore_gradients()
        self.moving = []
        # A `GradScaler` tells this to a fused optimizer, which then skips the step by itself.
        if getattr(optimizer, "found_inf", None):
            return
        if optimizer.state is not self.state:  # It is replaced by `load_state_dict`.
            self.state, self.admitted = optimizer.state, {}
        alike, stacks = self._alike(optimizer), []
        decaying: dict[Stack, dict[str, Any]] = {}
        scale = _rules.unscale_if_huge(optimizer)
        gradients: list[tuple[Any, Tensor]] = []
        for kin in alike:
            group = optimizer.param_groups[kin[0].group]
            stack = Stack([p.weight for p in kin], [p.name for p in kin], kin[0].constraint)
            decay = _rules.coupled_decay(optimizer, group) or 0.0
            decay *= -scale if group.get("maximize") else scale
            if name := stack.first_not_finite([weight.grad for weight in stack.weights]):
                raise NonFiniteError(
                    f"The gradient of {name} holds NaN or inf. That step changed nothing. To skip "
                    "such steps, use an optimizer of manopt.optim with nonfinite='skip'."
                )
            gradients += zip(stack.weights, stack.tangent_gradients(decay), strict=True)
            if decay:
                decaying[stack] = group | {"params": stack.weights}
            else:
                stacks.append(stack)
        for weight, tangent in gradients:
            self._replace(weight, tangent)
        self.moving = stacks
        if decaying:  # They move now, and have no gradient during the step itself.
            _rules.step_without_decay(optimizer, [*decaying.values()])
            self._project(optimizer, [*decaying])
            for weight in (a for stack in decaying for a in stack.weights):
                self._replace(weight, None)

    def _replace(self, weight: Any, grad: Tensor | None) -> None:
        original = self.replaced[weight][0] if weight in self.replaced else weight.grad
        self.replaced[weight] = original, grad, grad is not None and versions_of([grad])
        weight.grad = grad

    def _alike(self, optimizer: Optimizer) -> list[list[Parameter]]:
        """The parameters that are about to move, checked, in lists that can be stacked."""
        alike: dict[Any, list[Parameter]] = {}
        for parameter in self.own:
            weight, constraint, name, index, kind, _ = parameter
            if weight.grad is None or not has_values(weight):
                continue
            group = optimizer.param_groups[index]
            why = _rules.obstacle(optimizer, group, weight, constraint)
            # Distributed checkpointing creates the state by a step with zero rates and gradients,
            # which may come before the weights are loaded.
            if _rules.is_still(group) and (why or not whole(weight.grad).any()):
                continue
            if why:
                raise parameter.refusal(optimizer, why)
            if self.admitted.get(weight) is not constraint:
                if _rules.is_foreign(optimizer.state.get(weight, {}), weight):
                    raise parameter.refusal(optimizer, _rules.FOREIGN_STATE)
                constraint.check(weight, name)
                admit(weight, constraint, name)
                self.admitted[weight] = constraint
            form = (weight.shape, weight.dtype, weight.grad.dtype, weight.device)
            plain = type(weight) is torch.nn.Parameter or type(weight) is Tensor
            alike.setdefault((index, kind, form) if plain else id(weight), []).append(parameter)
        return [*alike.values()]

    @torch.no_grad()
    def _restore_gradients(self) -> None:
        """The user's tensors go back, since a graph may write the next gradients into them."""
        for weight, (original, tangent, version) in self.replaced.items():
            if weight.grad is tangent:
                if tangent is not None and versions_of([tangent]) != version:
                    original.copy_(tangent)  # As after `zero_grad(set_to_none=False)`.
                weight.grad = original
        self.replaced = {}


def _is_frozen(weight: Tensor) -> bool:
    return not weight.requires_grad and weight.grad is None
