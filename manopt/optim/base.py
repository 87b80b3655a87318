"""The optimizer of any stepper."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor

from .._compat import upgraded_optimizer
from .._records import OPTIMIZERS
from .._shards import local
from ..manifolds._host import has_values
from ..manifolds._inputs import choice, flag, number
from ..manifolds._motion import Scalar
from ..manifolds._torch import Unscaling, never_compiled
from ..steppers import Stepper
from ..steppers._state import require_count
from ._batches import Batch, Gathered
from ._curvature import following
from ._guard import Failures
from ._member import Member
from ._options import Steps
from ._registry import Registry
from ._step import Group, Kernel, Scaler, take_step
from ._update import Compiler, Update, updated

Params: TypeAlias = (
    torch.nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
)
NonFinite: TypeAlias = Literal["raise", "skip"]


class RiemannianOptimizer(Unscaling, torch.optim.Optimizer):
    """Steps every parameter by `rule`: on its manifold, or in flat space if it has none.

    `params` is a model, its parameters (named or not), or groups, which may name a "manifold".
    `rule` is a `Stepper` class, or a function that builds one from a manifold and keywords. Its
    `options` are those of each group, where a scheduler may change them.

    Every rule also gets `weight_decay`, `decoupled_weight_decay` and `maximize` as in torch's Adam,
    and `stabilize=k`, which projects onto a manifold that is not built in every k steps.
    `nonfinite` says whether a failed step raises or is counted, and `compile` compiles the steps.
    """

    _torch_keys: ClassVar[dict[str, str]] = {}
    #: Options that tell this optimizer's groups from those of others; by default, the rule's.
    _telling: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        params: Params,
        rule: Callable[..., Stepper],
        lr: float | Tensor = 1e-3,
        *,
        nonfinite: NonFinite = "raise",
        compile: bool = False,
        **options: Any,
    ) -> None:
        self._steps = Steps(rule, {"lr": lr, **options})
        names: dict[Tensor, str] = {}
        if isinstance(params, torch.nn.Module):
            names = {weight: name for name, weight in params.named_parameters()}
            params = list(names)
        self._start(nonfinite, compile, 0, names=names)
        super().__init__(params, self._steps.defaults)
        OPTIMIZERS.add(self)

    def _start(self, nonfinite: str, compile: bool, failures: Any, **known: Any) -> None:
        choice("nonfinite", nonfinite, ("raise", "skip"))
        self._failures = Failures(nonfinite, failures)
        self._compiler = Compiler() if flag("compile", compile) else None
        self._registry = Registry(self._torch_keys, **known)

    @property
    def skipped(self) -> int:
        """The number of steps that `nonfinite="skip"` has dropped, or in which it held a point."""
        if not self._failures.skip:
            return 0
        self._failures.report()
        return int(self._failures.count)

    def check(self) -> None:
        """Raise `NonFiniteError` if a step on a GPU was masked and not yet reported."""
        self._failures.report()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's. A "manifold" entry constrains every parameter of the group."""
        # A group taken from another optimizer has left its manifold there.
        for other in list(OPTIMIZERS):
            for i, manifold in other._registry.manifolds.items():
                if other.param_groups[i] is param_group:
                    param_group = {"manifold": manifold, **param_group}
        if isinstance(param_group, dict) and "manifold" in param_group:
            param_group = dict(param_group)  # The caller's keeps the entry, to be used again.
        super().add_param_group(param_group)
        index = len(self.param_groups) - 1
        try:
            self._registry.declare(param_group, index)
            # Every option and constraint is read now, so that a wrong one fails where it is given.
            number("lr", float(param_group["lr"]))
            self._steps.of(index, param_group, self._registry.resolve(param_group, index))
        except Exception:
            self._registry.withdraw(self.param_groups.pop(), index)
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. `closure` evaluates the loss and its gradients; its result is returned."""
        loss = None
        with self._scaler() as scaler:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            self._take_step(scaler)
        return loss

    @contextlib.contextmanager
    def _scaler(self) -> Iterator[Scaler]:
        """What a `GradScaler` sets for its step. After an error it would leave that to the next."""
        names = ("grad_scale", "found_inf")
        try:
            yield Scaler(*(vars(self).get(name) for name in names))
        except BaseException:
            for name in names:
                vars(self).pop(name, None)
            raise

    # Traced, the bookkeeping would be compiled again and again; `compile=True` compiles the rest.
    @never_compiled
    @torch.no_grad()
    def _take_step(self, scaler: Scaler) -> None:
        fresh = not self.state
        groups = self._prepared(lambda member: member.weight.grad is not None)
        if groups:
            active = [member for group in groups for member in group.members]
            with following(self._registry.curvatures, active):
                take_step(groups, scaler, self._failures, self._compiler or updated, fresh)

    @torch.no_grad()
    def stabilize(self) -> None:
        """Project the constrained parameters and their momentum, as geoopt's optimizers do."""
        for group in self._prepared(lambda member: member.constraint is not None):
            for member in group.members:
                batch = (Gathered if member.cut else Batch)([member])
                batch.stage(
                    Update(member.step, member.layout, member.forms).stabilized(batch.load())
                )()

    def _prepared(self, wanted: Callable[[Member], bool]) -> list[Group]:
        """The groups that have wanted members, with a step and a state for each of those."""
        groups, geometries = [], self._registry.geometries
        for index, members in enumerate(self._registry.current(self.param_groups, self.state)):
            members, options = [*filter(wanted, members)], self.param_groups[index]
            for member, step in zip(members, self._steps.of(index, options, members), strict=True):
                member.prepare(self.state[member.weight], step, geometries)
            if members:
                groups.append(Group(members, options, functools.partial(self._kernel_for, options)))
        return groups

    def _kernel_for(self, options: dict[str, Any], lr: Scalar, masked: bool) -> Kernel | None:
        return None

    # Storing and restoring.

    def state_dict(self) -> dict[str, Any]:
        """As torch's. Like a module's, it also has an attribute that says what it belongs to."""
        result: Any = collections.OrderedDict(super().state_dict())
        known = self._registry.geometries
        weights = _by_index(result, self.param_groups)
        geometries = {i: known[weight] for i, weight in weights if weight in known}
        result._metadata = {"rule": self._steps.name, "geometries": geometries}
        state_dict: dict[str, Any] = result
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but state keeps its precision: torch would round it to the weight's dtype."""
        final: dict[str, Any] = {}
        about = getattr(state_dict, "_metadata", {})

        def examine(_: Any, loading: dict[str, Any]) -> None:
            self._require_own(loading, about.get("rule"))
            final.update(loading)

        def restore(_: Any) -> None:
            self._registry.geometries.clear()
            for i, weight in _by_index(final, self.param_groups):
                for key, value in final["state"].get(i, {}).items():
                    if isinstance(value, Tensor):
                        self.state[weight][key] = value.detach().to(weight.device, copy=True)
                if i in about.get("geometries", ()):
                    self._registry.geometries[weight] = about["geometries"][i]

        # Hooks, so that those of the user run before and after, as torch promises.
        with (
            self.register_load_state_dict_pre_hook(examine),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _require_own(self, loading: dict[str, Any], rule: str | None) -> None:
        """Raise unless this optimizer could go on from the state."""
        names = self._telling or [name for name in self._steps.own if name != "weight_decay"]
        for group in loading["param_groups"]:
            if names and not any(name in group for name in names):
                raise ValueError(f"state_dict belongs to another optimizer: it has no {names[0]!r}")
        if rule not in (None, self._steps.name):
            raise ValueError(f"state_dict belongs to another optimizer: its rule is {rule}")
        for index, state in loading["state"].items():
            for key, value in state.items():
                name = f"{key!r} in the state of parameter {index}"
                if isinstance(value, Tensor) and not has_values(value):
                    continue
                if key == "step":
                    require_count(name, float(value))
                elif isinstance(value, Tensor) and not local(value).isfinite().all():
                    raise ValueError(f"{name} must be finite, but holds NaN or inf")

    def __getstate__(self) -> dict[str, Any]:
        settings = {
            "nonfinite": "skip" if self._failures.skip else "raise",
            "compile": self._compiler is not None,
            "failures": self._failures.count,
            **self._registry.known(),
        }
        # A preset's class knows its rule.
        rule = {} if hasattr(self, "_rule") else {"recipe": (self._steps.rule, self._steps.given)}
        return {**super().__getstate__(), "_settings": settings | rule}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(upgraded_optimizer(state))
        if "_settings" in state:
            settings = dict(state.pop("_settings"))
            recipe = settings.pop("recipe", None) or (self._rule, state["defaults"])  # type: ignore[attr-defined]
            self._steps = Steps(*recipe)
            self._start(**settings)
        super().__setstate__(state)
        # A state_dict from torch's optimizer lacks the options that only this one has.
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)
        self._registry.forget()
        OPTIMIZERS.add(self)


def _by_index(packed: Mapping[str, Any], groups: list[dict[str, Any]]) -> list[tuple[Any, Tensor]]:
    indices = (i for group in packed["param_groups"] for i in group["params"])
    return [*zip(indices, (weight for group in groups for weight in group["params"]), strict=False)]
