"""What the three optimizers share."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._records import OPTIMIZERS
from ..manifolds import Manifold
from ..manifolds._inputs import choice, integer, number
from ..steppers._factor import Factor
from ..steppers._rule import Rule
from ._batches import Batch, Gathered
from ._guard import Dropped
from ._kernels import Plain
from ._roster import Roster
from ._step import take_step
from ._update import stabilize

Params: TypeAlias = (
    torch.nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
)
NonFinite: TypeAlias = Literal["raise", "skip"]


class Recipe(NamedTuple):
    """The rule that a group's options ask for."""

    rule: type[Rule]
    arguments: dict[str, Any]
    weight_decay: float
    decoupled: bool = False


class RiemannianOptimizer(torch.optim.Optimizer):
    """Steps constrained parameters by a stepper's rule, and the others by torch's own kernels."""

    # GradScaler then leaves the unscaling to us, which we do in float32 even for float16 weights.
    _step_supports_amp_scaling = True

    def __init__(
        self, params: Params, defaults: dict[str, Any], nonfinite: NonFinite, compile: bool
    ) -> None:
        choice("nonfinite", nonfinite, ("raise", "skip"))
        choice("compile", compile, (False, True))
        names: dict[Tensor, str] = {}
        if isinstance(params, torch.nn.Module):
            names = {weight: name for name, weight in params.named_parameters()}
            params = list(names)
        self._roster, self._dropped, self._warned = (
            Roster(names, compile),
            Dropped(nonfinite),
            False,
        )
        super().__init__(params, defaults)
        OPTIMIZERS.add(self)

    @property
    def skipped(self) -> int:
        """The number of steps that `nonfinite="skip"` has dropped."""
        return int(self._dropped.count) if self._dropped.skip else 0

    def check(self) -> None:
        """Raise `NonFiniteError` if a step on a GPU was masked and not yet reported."""
        self._dropped.raise_pending()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's. A "manifold" entry constrains every parameter of the group."""
        # A group taken from another optimizer has left its manifold there.
        for other in list(OPTIMIZERS):
            for i, manifold in other._roster.manifolds.items():
                if other.param_groups[i] is param_group:
                    param_group = {"manifold": manifold, **param_group}
        if isinstance(param_group, dict) and "manifold" in param_group:
            param_group = dict(param_group)  # The caller's keeps the entry, to be used again.
        super().add_param_group(param_group)
        index = len(self.param_groups) - 1
        try:
            self._roster.declare(param_group, index)
            # Every option and constraint is read now, so that a wrong one fails where it is given.
            number("lr", float(param_group["lr"]))
            self._roster.resolve(param_group, index).read_options(self, param_group)
        except Exception:
            self._roster.withdraw(self.param_groups.pop(), index)
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. `closure` evaluates the loss and its gradients; its result is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        take_step(self)
        return loss

    @torch.no_grad()
    def stabilize(self) -> None:
        """Project the constrained parameters and their momentum, as geoopt's optimizers do."""
        groups = self._roster.current(self.param_groups, self.state)
        for group, options in zip(groups, self.param_groups, strict=True):
            group.read_options(self, options)
            for member, kind in zip(group.members, group.kinds, strict=True):
                if member.constraint:
                    member.prepare(self.state[member.weight], group.factors[kind])
                    batch = (Gathered if member.cut else Batch)([member])
                    tensors = batch.load()
                    stabilize(member.constraint, group.factors[kind], tensors, None)
                    batch.store(tensors)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but state keeps its precision: torch would round it to the weight's dtype."""
        final: dict[str, Any] = {}

        def restore(_: Any) -> None:
            indices = (i for group in final["param_groups"] for i in group["params"])
            weights = (weight for group in self.param_groups for weight in group["params"])
            for i, weight in zip(indices, weights, strict=True):
                for key, value in final["state"].get(i, {}).items():
                    if isinstance(value, Tensor):
                        self.state[weight][key] = value.detach().to(weight.device, copy=True)

        def inspect(_: Any, loading: dict[str, Any]) -> None:
            for group in loading["param_groups"]:
                if self._signature not in group:
                    raise ValueError(
                        f"state_dict belongs to another optimizer: it has no {self._signature!r}"
                    )
            final.update(loading)

        # Hooks, so that those of the user run before and after, as torch promises.
        with (
            self.register_load_state_dict_pre_hook(inspect),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = ("_roster", "_dropped", "_warned")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A state_dict from torch's optimizer lacks the options that only this one has.
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)
        self._roster.forget()
        OPTIMIZERS.add(self)

    # What each optimizer supplies.

    #: An option that tells this optimizer's groups from those of the others.
    _signature: str

    def _rule(self, options: dict[str, Any]) -> Recipe:
        raise NotImplementedError

    def _kernel(
        self, options: dict[str, Any], plain: Plain, lr: Any, found_inf: Tensor | None
    ) -> None:
        """Step unconstrained parameters; with `found_inf`, only if that is zero on the device."""
        raise NotImplementedError

    def _kernel_can_mask(self, options: dict[str, Any]) -> bool:
        return False

    # Reading a group's options.

    def _recipe(self, options: dict[str, Any]) -> Recipe:
        for name in ("capturable", "differentiable"):
            if options.get(name):
                raise ValueError(f"{type(self).__name__} does not support {name}=True")
        if options.get("fused") and options["foreach"]:
            raise ValueError("fused and foreach cannot both be True")
        if options["stabilize"] is not None:
            integer("stabilize", options["stabilize"], 1)
        return self._rule(options)

    def _factor(self, recipe: Recipe, manifold: Manifold) -> Factor:
        decay = number("weight_decay", recipe.weight_decay)
        if decay and manifold.constant_norm and not self._warned:
            self._warned = True
            warnings.warn(
                f"weight_decay is left out where all points have one norm, as on {manifold!r}",
                stacklevel=2,
            )
        rule = recipe.rule(manifold, **recipe.arguments)
        return Factor(rule, manifold, decay=decay, decoupled=recipe.decoupled)
