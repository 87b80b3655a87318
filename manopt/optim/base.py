"""The optimizer of any stepper."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor

from .._compat import upgraded_optimizer
from ..manifolds._host import has_values
from ..manifolds._inputs import choice, flag, number
from ..manifolds._motion import Scalar
from ..manifolds._torch import Unscaling, enclosing_backend, never_compiled
from ..steppers import Stepper
from ..steppers._geometry import upgraded_state
from ..steppers._noise import SEED
from ..steppers._state import require_count
from ._batches import Batch, Gathered
from ._curvature import following
from ._guard import Failures
from ._lost import refuse_lost_curvature
from ._member import Member
from ._options import COMMON, Steps
from ._plain import Scaler, TorchKernel
from ._registry import Registry
from ._seeds import draw_seed, missing_seeds, require_gradients
from ._step import Group, members_of, take_step
from ._update import Compiler, Update

Params: TypeAlias = (
    torch.nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
)
NonFinite: TypeAlias = Literal["raise", "skip"]


class RiemannianOptimizer(Unscaling, torch.optim.Optimizer):
    """Steps every parameter by `rule`: on its manifold, or in flat space if it has none.

    `params` is a model, its parameters (named or not), or groups, which may name a "manifold".
    `rule` is a `Stepper` class, or a function that builds one from a manifold and keywords. Its
    `options` are those of each group, where a scheduler may change them. For `Adam` and `RMSProp`,
    `second_moment` is chosen for each weight as in `RiemannianAdam`, unless it is given.

    Every rule also gets `weight_decay`, `decoupled_weight_decay` and `maximize` as in torch's Adam,
    `stabilize=k`, which projects onto a manifold that is not built in every k steps, and
    `capturable=True`, which checks that the step can be recorded into a CUDA graph.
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
        # Attributes are mangled or prefixed, to leave the ordinary names to subclasses.
        if not self._telling:
            options.setdefault("decoupled_weight_decay", False)
        self.__steps = Steps(rule, {"lr": lr, **options})
        names: dict[Tensor, str] = {}
        if isinstance(params, torch.nn.Module):
            names = {weight: name for name, weight in params.named_parameters()}
            params = list(names)
        self.__start(nonfinite, compile, 0, names=names)
        super().__init__(params, self.__steps.defaults)

    def __start(
        self, nonfinite: str, compile: bool, failures: Any, held: int = 0, **known: Any
    ) -> None:
        choice("nonfinite", nonfinite, ("raise", "skip"))
        self.__failures = Failures(nonfinite, failures, held)
        self.__compiler = Compiler() if flag("compile", compile) else None
        self.__traced: list[Compiler] = []
        self._manopt_registry = Registry(self._torch_keys, **known)

    @property
    def skipped(self) -> int:
        """The number of steps that were dropped, or in which a point was held, with no error."""
        if self.__failures.skip:
            self.__failures.report()
        return self.__failures.skipped

    def check(self) -> None:
        """Raise `NonFiniteError` if a step on a GPU was masked and not yet reported."""
        self.__failures.report()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's. A "manifold" entry constrains every parameter of the group."""
        if isinstance(param_group, dict) and "manifold" in param_group:
            param_group = dict(param_group)  # The caller's keeps the entry, to be used again.
        super().add_param_group(param_group)
        index = len(self.param_groups) - 1
        try:
            self._manopt_registry.declare(param_group, index)
            # Every option and constraint is read now, so that a wrong one fails where it is given.
            number("lr", float(param_group["lr"]))
            self.__steps.admit(param_group)
            self.__steps.follow(index, param_group)
            members = self._manopt_registry.resolve(param_group, index)
            draw_seed(param_group, self.__steps.of(index, members))
        except Exception:
            self._manopt_registry.withdraw(self.param_groups.pop(), index)
            raise
        self._manopt_registry.record(index, members)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. `closure` evaluates the loss and its gradients; its result is returned."""
        loss, backend = None, enclosing_backend() if torch.compiler.is_compiling() else None
        # A `GradScaler` sets these for its step, and after an error would leave them to the next.
        told = vars(self)
        try:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            self.__take_step(Scaler(told.get("grad_scale"), told.get("found_inf")), backend)
        except BaseException:
            told.pop("grad_scale", None)
            told.pop("found_inf", None)
            raise
        return loss

    # Traced, the bookkeeping would be compiled again and again. The `backend` gets the arithmetic.
    @never_compiled
    def __take_step(self, scaler: Scaler, backend: Any) -> None:
        compiler = self.__compiler
        if backend is not None:  # Backends compare by value, but cannot be hashed.
            if not any(known.backend == backend for known in self.__traced):
                self.__traced.append(Compiler(backend))
            compiler = next(known for known in self.__traced if known.backend == backend)
        fresh, groups, registry = not self.state, [], self._manopt_registry
        with torch.no_grad():
            plans = registry.current(self.param_groups, self.state)
            for index, plan in enumerate(plans):
                options = self.param_groups[index]
                edition = self.__steps.follow(index, options)
                prepare = functools.partial(self.__prepare, index)
                bound, rest = plan.split(edition, self.state, prepare, backend is None)
                if bound or rest:
                    options = options | edition.numbers | self.__steps.taken_over
                    groups.append(Group(bound, rest, options, self._torch_kernel_for))
            if groups:
                for options, plan in zip(self.param_groups, plans, strict=True):
                    require_gradients(options, plan.members, self.state)
                curved = registry.curvatures and following(
                    registry.curvatures, members_of(groups), self.state
                )
                with curved or contextlib.nullcontext():
                    take_step(groups, scaler, self.__failures, compiler, fresh)

    @torch.no_grad()
    def stabilize(self) -> None:
        """Project the constrained parameters and their momentum, as geoopt's optimizers do."""
        for index, plan in enumerate(self._manopt_registry.current(self.param_groups, self.state)):
            self.__steps.follow(index, self.param_groups[index])
            members = [member for member in plan.members if member.constraint]
            self.__prepare(index, members)
            for member in members:
                batch = (Gathered if member.cut else Batch)([member])
                update = Update.of(member)
                batch.stage(update.stabilized(batch.load()))()

    def __prepare(self, index: int, members: list[Member]) -> None:
        """Give each of these members of a group its step and its state."""
        steps = self.__steps.of(index, members)
        seeds = missing_seeds(self.param_groups[index], index, members, steps, self.state)
        for member, step in zip(members, steps, strict=True):
            member.prepare(self.state[member.weight], step)
            if member in seeds:
                member.state[member.keys[SEED]].fill_(seeds[member])

    def _torch_kernel_for(
        self, options: dict[str, Any], lr: Scalar, like: Tensor, masked: bool
    ) -> TorchKernel | None:
        return None

    # Storing and restoring.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but state keeps its precision: torch would round it to the weight's dtype."""
        final: dict[str, Any] = {}

        def examine(_: Any, loading: dict[str, Any]) -> None:
            loading["state"] = {i: _upgraded(own) for i, own in loading["state"].items()}
            self.__require_own(loading)
            final.update(loading)

        def restore(_: Any) -> None:
            indices = (i for group in final["param_groups"] for i in group["params"])
            weights = (weight for group in self.param_groups for weight in group["params"])
            for i, weight in zip(indices, weights, strict=True):
                for key, value in final["state"].get(i, {}).items():
                    if isinstance(value, Tensor):
                        self.state[weight][key] = value.detach().to(weight.device, copy=True)

        # Hooks, so that those of the user run before and after, as torch promises.
        with (
            # Newer releases of torch warn of the rounding that `restore` undoes.
            getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)(),
            self.register_load_state_dict_pre_hook(examine),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __require_own(self, loading: dict[str, Any]) -> None:
        """Raise unless this optimizer could go on from the state."""
        names = self._telling or [
            name for name in self.__steps.own if name in self.defaults.keys() - COMMON
        ]
        for group in loading["param_groups"]:
            if names and not any(name in group for name in names):
                raise ValueError(f"state_dict belongs to another optimizer: it has no {names[0]!r}")
        refuse_lost_curvature(loading, self.param_groups)
        for index in (i for group in loading["param_groups"] for i in group["params"]):
            for key, value in loading["state"].get(index, {}).items():
                name = f"{key!r} in the state of parameter {index}"
                readable = type(value) is Tensor and has_values(value)
                if key == "step" and (readable or isinstance(value, (int, float))):
                    require_count(name, float(value))
                # Our own step would hold such a weight, but torch's kernels would spoil it.
                elif readable and key in self._torch_keys.values() and value.isnan().any():
                    raise ValueError(f"{name} holds NaN")

    def __getstate__(self) -> dict[str, Any]:
        settings = {
            "nonfinite": "skip" if self.__failures.skip else "raise",
            "compile": self.__compiler is not None,
            **self.__failures.stored(),
            **self._manopt_registry.known(),
        }
        # A preset's class knows its rule.
        rule = {} if self._telling else {"recipe": (self.__steps.rule, self.__steps.given)}
        return {**super().__getstate__(), "_settings": settings | rule}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(upgraded_optimizer(state))
        if "_settings" in state:
            settings = dict(state.pop("_settings"))
            recipe = settings.pop("recipe", None) or (self._rule, state["defaults"])  # type: ignore[attr-defined]
            self.__steps = Steps(*recipe)
            self.__start(**settings)
            state["state"].update({w: _upgraded(own) for w, own in state["state"].items()})
        if "measure" in self.__steps.own:
            # Stored options that name no measure mean the volume, whatever was given here.
            for options in (state.get("defaults", {}), *state["param_groups"]):
                options.setdefault("measure", "volume")
        super().__setstate__(state)
        # A state_dict from torch's optimizer lacks the options that only this one has.
        for group in self.param_groups:
            if self._telling and "second_moment" in self.defaults:
                # Neither torch nor geoopt has the option, and None does as each of them does.
                group.setdefault("second_moment", None)
            for name, default in self.defaults.items():
                group.setdefault(name, default)
        self._manopt_registry.forget()


def _upgraded(own: Any) -> Any:
    """A subclass may keep other things than the states of weights in `state`."""
    return upgraded_state(own) if isinstance(own, dict) else own
