"""What the three optimizers share."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._constraint import Constraint
from .._records import OPTIMIZERS, Found, Record, find, require_agreement
from .._shards import everywhere, local
from .._sparse import touched_rows
from ..manifolds import Euclidean, Manifold
from ..manifolds._host import can_look, has_values
from ..manifolds._inputs import choice, integer, no_autocast, number, working_dtype
from ..steppers._factor import Factor
from ..steppers._rule import Rule
from ._batches import Batch, Gathered
from ._group import Group, Work
from ._guard import Dropped, usable, usable_flag
from ._kernels import Plain
from ._member import Member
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
        self._dropped, self._compile = Dropped(nonfinite), compile
        # Beside the groups and not in them, where a manifold would break a weights-only load.
        self._declared: dict[Tensor, Constraint] = {}
        self._found: dict[Tensor, Found] = {}
        self._names: dict[Tensor, str] = {}
        self._warned = False
        self._groups: list[Group] = []
        if isinstance(params, torch.nn.Module):
            self._names = {weight: name for name, weight in params.named_parameters()}
            params = list(self._names)
        super().__init__(params, defaults)  # type: ignore[arg-type]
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
        manifold = None
        if isinstance(param_group, dict):
            param_group = dict(param_group)
            manifold = param_group.pop("manifold", None)
        super().add_param_group(param_group)
        try:
            for i, weight in enumerate(param_group["params"] if manifold is not None else ()):
                name = self._name(len(self.param_groups) - 1, i)
                self._declared[weight] = Constraint.plain(manifold, weight, name)
            recipe = self._recipe(param_group)
            number("lr", float(param_group["lr"]))
            for constraint in (None, *self._resolve(len(self.param_groups) - 1).constraints):
                self._factor(recipe, constraint.manifold if constraint else Euclidean())
        except Exception:
            for weight in self.param_groups.pop()["params"]:
                self._declared.pop(weight, None)
            raise
        self._edition = -1

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. `closure` evaluates the loss and its gradients, and its result is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @torch.no_grad()
    def stabilize(self) -> None:
        """Project the constrained parameters and their momentum, as geoopt's method of this name does."""
        self._refresh()
        for group, options in zip(self._groups, self.param_groups, strict=True):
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
                        f"state_dict belongs to another optimizer: its groups lack {self._signature!r}"
                    )
            final.update(loading)

        # Hooks, so that those of the user run before and after, as torch promises.
        with (
            self.register_load_state_dict_pre_hook(inspect),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = ("_dropped", "_compile", "_declared", "_found", "_names", "_warned")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A state_dict from torch's optimizer lacks the options that only this one has.
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)
        self._groups, self._edition = [], -1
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

    # The step.

    def _recipe(self, options: dict[str, Any]) -> Recipe:
        for name in ("capturable", "differentiable"):
            if options.get(name):
                raise ValueError(f"{type(self).__name__} does not support {name}=True")
        if options.get("fused") and options["foreach"]:
            raise ValueError("fused and foreach cannot both be True")
        if "manifold" in options:
            raise ValueError("a group's manifold must be given when the group is added")
        if options["stabilize"] is not None:
            integer("stabilize", options["stabilize"], 1)
        return self._rule(options)

    def _factor(self, recipe: Recipe, manifold: Manifold) -> Factor:
        decay = number("weight_decay", recipe.weight_decay)
        if decay and manifold.constant_norm and not self._warned:
            self._warned = True
            warnings.warn(
                f"weight_decay is left out on {manifold!r} and wherever else all points have one norm",
                stacklevel=2,
            )
        rule = recipe.rule(manifold, **recipe.arguments)
        return Factor(rule, manifold, decay=decay, decoupled=recipe.decoupled)

    def _name(self, group: int, index: int) -> str:
        options = self.param_groups[group]
        weight = options["params"][index]
        name = (
            options["param_names"][index] if "param_names" in options else self._names.get(weight)
        )
        owner = self._found[weight].name if weight in self._found else ""
        return name or f"{owner}{', ' if owner else ''}parameter {index} of group {group}"

    def _resolve(self, index: int) -> Group:
        """Look up the constraints of a group's parameters."""
        weights = self.param_groups[index]["params"]
        found, members = find(weights), []
        for i, weight in enumerate(weights):
            # What was found before still holds: under FSDP2 a module hides its shards at times.
            if id(weight) in found:
                self._found[weight] = found[id(weight)]
            recorded = self._found[weight].constraint if weight in self._found else None
            require_agreement(self._declared.get(weight), recorded, self._name(index, i))
            members.append(
                Member(weight, self._declared.get(weight, recorded), self._name(index, i))
            )
        return Group(members, self._compile)

    def _refresh(self) -> None:
        """Notice constraints and parameters that were added since the last step."""
        held = [[member.weight for member in group.members] for group in self._groups]
        now = [options["params"] for options in self.param_groups]
        if self._edition == Record.edition and [[*map(id, w)] for w in held] == [
            [*map(id, w)] for w in now
        ]:
            return
        before = {member.weight: member for group in self._groups for member in group.members}
        self._groups, self._edition = [self._resolve(i) for i in range(len(now))], Record.edition
        for member in (member for group in self._groups for member in group.members):
            old = before.get(member.weight)
            if old and old.constraint == member.constraint:
                member.admitted = old.admitted
            elif old:  # Momentum under another constraint means nothing under this one.
                self.state.pop(member.weight, None)

    # Traced, the bookkeeping would be compiled again and again; `compile=True` compiles the rest.
    @torch._disable_dynamo
    @torch.no_grad()
    def _step(self) -> None:
        self._refresh()
        active = [m for group in self._groups for m in group.members if m.weight.grad is not None]
        if not active:
            return
        like, fresh = local(active[0].weight), not self.state
        look = can_look(like) or any(member.weight.device != like.device for member in active)
        works = [
            g.plan(self, options, look)
            for g, options in zip(self._groups, self.param_groups, strict=True)
        ]
        meshes = dict.fromkeys(m.weight.device_mesh for m in active if m.sharded)  # type: ignore[attr-defined]
        if fresh and _only_primes(works, like, meshes):
            return
        for member in active:
            if not member.admitted:
                member.admit()
        for work in works:
            work.widen(getattr(self, "grad_scale", None))
        overflow = torch.as_tensor(self.found_inf).any() if hasattr(self, "found_inf") else None
        with no_autocast(like):
            if not look:
                self._step_blind(works, overflow, meshes)
            elif overflow is None or not overflow:
                self._step_looking(works, active, meshes)

    def _step_looking(self, works: list[Work], active: list[Member], meshes: Any) -> None:
        good = all(usable(grad) for work in works for grad in work.grads)
        if not (everywhere(torch.tensor(good, device="cpu"), meshes) if meshes else good):
            return self._dropped.seen(f"{_culprit(active)} That step changed nothing.")
        for work in works:
            for i, (_, batch) in enumerate(work.batches):
                if not work.step_batch(i, None):
                    return self._dropped.seen(
                        f"A finite gradient took {batch.first.name} to a point that is not finite; "
                        "lower the rate. The step was abandoned there."
                    )
        for work in works:
            self._run_kernel(work, None)

    def _step_blind(self, works: list[Work], overflow: Tensor | None, meshes: Any) -> None:
        good = everywhere(usable_flag([grad for work in works for grad in work.grads]), meshes)
        if overflow is not None:
            good = good & ~overflow
        for work in works:
            for i in range(len(work.batches)):
                good = torch.as_tensor(work.step_batch(i, good))
        for work in works:
            self._run_kernel(work, (~good).float())
        self._dropped.masked(~good if overflow is None else ~good & ~overflow)

    def _run_kernel(self, work: Work, found_inf: Tensor | None) -> None:
        if work.plain:
            self._kernel(work.options, work.plain, work.lr, found_inf)
            work.plain.round_masters()


def _only_primes(works: list[Work], like: Tensor, meshes: Any) -> bool:
    """Whether this is the step by which distributed checkpointing has the state created.

    It has zero rates and gradients, and may come before the weights are loaded.
    """
    if not has_values(like) or any(work.lr != 0 for work in works):
        return False
    idle = not any(grad.any() for work in works for grad in work.grads)
    return bool(everywhere(torch.tensor(idle, device="cpu"), meshes))


def _culprit(members: list[Member]) -> str:
    for member in members:
        grad = local(member.weight.grad)
        values = (grad if grad.layout == torch.strided else touched_rows(grad)[1]).to(
            working_dtype(grad.dtype)
        )
        if not values.isfinite().all():
            return f"The gradient of {member.name} holds NaN or inf."
        if not usable(values):
            return f"The gradient of {member.name} is so large that its square overflows."
    return "A gradient holds NaN or inf in another process, or its square overflows."
