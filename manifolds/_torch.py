"""Every private name of torch's that the library uses, each with a public way to the same end.

A private name is quicker, or spares importing the compiler. Where a release of torch lacks it, the
variable that holds it here is None.
"""

import contextlib
import importlib
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return None


_transforms_active = _find("torch._C", "_are_functorch_transforms_active")
_precision = _find("torch._C", "_get_fp32_precision_getter")
_fake = _find("torch._subclasses", "FakeTensor")
_functional = _find("torch._subclasses.functional_tensor", "FunctionalTensor")
_disable = _find("torch._compile", "_disable_dynamo")
_run_backward = _find("torch.autograd.graph", "_engine_run_backward")
_engine = getattr(_find("torch.autograd", "Variable"), "_execution_engine", None)
_batching = [
    _find("torch._C._functorch", name)
    for name in (
        *("_vmap_increment_nesting", "_add_batch_dim"),
        *("_remove_batch_dim", "_vmap_decrement_nesting"),
    )
]
_foreach_copy = _find("torch", "_foreach_copy_")
_foreach_add = _find("torch", "_foreach_add_")
_foreach_norm = _find("torch", "_foreach_norm")
_foreach_div = _find("torch", "_foreach_div")
_dispatch_mode = _find("torch.utils._python_dispatch", "TorchDispatchMode")
_frame_callback = _find("torch._C._dynamo.eval_frame", "get_eval_frame_callback")
_raw_indices = getattr(Tensor, "_indices", None)
_raw_values = getattr(Tensor, "_values", None)
_linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
_version = operator.attrgetter("_version")
_member_dicts = ("_parameters", "_modules")


class _OutsideTransforms(torch.autograd.Function):
    """`torch.func` refuses a function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def transforms_active() -> bool:
    """Whether this runs inside `vmap`, `grad` or another transform of `torch.func`."""
    if _transforms_active:
        return bool(_transforms_active())
    try:
        _OutsideTransforms.apply()  # type: ignore[no-untyped-call]
    except RuntimeError:
        return True
    return False


def is_stand_in(a: Tensor) -> bool:
    """Whether `a` has no values, and stands for a tensor in a graph that is being recorded."""
    if _fake and _functional:
        return type(a) is _fake or type(a) is _functional
    return type(a).__name__ in ("FakeTensor", "FunctionalTensor")


def products_lose_digits(cuda: bool) -> bool:
    """Whether float32 matrix products are set to run in TF32 or bfloat16."""
    backend = "cuda" if cuda else "mkldnn"
    if _precision:  # At a seventh of the cost.
        return _precision(backend, "matmul") in ("tf32", "bf16")
    return getattr(torch.backends, backend).matmul.fp32_precision in ("tf32", "bf16")


# What `torch.compiler.assume_constant_result` sets. `compiled` calls that too.
products_lose_digits._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compiled(function: Callable[..., Any], **how: Any) -> Callable[..., Any]:
    """`torch.compile`, to one graph and for fixed shapes."""
    torch.compiler.assume_constant_result(products_lose_digits)
    return torch.compile(function, fullgraph=True, dynamic=False, **how)


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`."""
    wrapped: Function = (_disable or torch.compiler.disable)(function)
    return wrapped


def enclosing_backend() -> Any:
    """The backend of the `torch.compile` that this runs under; torch's default if it won't say."""
    backend = _frame_callback and _frame_callback()
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend or "inductor"


if _disable:  # Traced, it would find nothing; `never_compiled` would hide the backend from it.
    enclosing_backend = _disable(enclosing_backend, recursive=False)


def onednn_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for float32 matrices on the CPU, without a derivative."""
    product: Tensor = _linear(a, b.T.contiguous(), None, "none", [], "") if _linear else a @ b
    return product


def gradients(
    value: Tensor, seed: Tensor, leaves: list[Tensor], create_graph: bool
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad`, whose checks take as long as a small cost does. It keeps the graph."""
    return gradients_of((value,), (seed,), leaves, create_graph)


def gradients_of(
    values: Sequence[Tensor], seeds: Sequence[Tensor], leaves: list[Tensor], create_graph: bool
) -> Sequence[Tensor | None]:
    """The same, for the sum over several values."""
    if not _run_backward:
        return torch.autograd.grad(values, leaves, seeds, True, create_graph, allow_unused=True)
    # The wrapper hands Python's context to a device's threads, and a CPU uses the caller's.
    run = _engine.run_backward if _engine and leaves[0].is_cpu else _run_backward
    grads: Sequence[Tensor | None] = run(
        tuple(values), tuple(seeds), True, create_graph, tuple(leaves), True, False
    )
    return grads


def batched(function: Callable[..., list[Tensor]], *stacks: Tensor) -> list[Tensor]:
    """`torch.vmap`, whose checks take as long as a small backward pass does."""
    with warnings.catch_warnings(action="ignore"):  # That some operation is looped.
        if not all(_batching):
            return list(torch.vmap(function)(*stacks))
        (begin, wrap, unwrap, end), count = _batching, len(stacks[0])
        level = begin(count, "error")
        try:
            images = function(*(wrap(a, 0, level) for a in stacks))
            return [unwrap(a, level, count, 0) for a in images]
        finally:
            end()


def copy_each(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    both = [*targets, *values]
    lazy = any(map(Tensor.is_conj, both)) or any(map(Tensor.is_neg, both))  # It refuses those.
    if _foreach_copy and targets and not lazy:
        _foreach_copy(targets, values)
    else:
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)


def add_to_each(targets: Sequence[Tensor], amount: Tensor) -> None:
    if _foreach_add:
        _foreach_add(targets, amount, alpha=1)
    else:
        for target in targets:
            target.add_(amount)


def quotients(tensors: Sequence[Tensor], divisor: Tensor | float) -> list[Tensor]:
    return list(_foreach_div(tensors, divisor)) if _foreach_div else [a / divisor for a in tensors]


def norm_of_each(tensors: Sequence[Tensor], order: float) -> Tensor:
    if _foreach_norm:
        return torch.stack(_foreach_norm(tensors, order))
    return torch.stack([torch.linalg.vector_norm(a, order) for a in tensors])


def entries(a: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse tensor, perhaps with repeats: merging those waits."""
    if _raw_indices and _raw_values:
        return _raw_indices(a), _raw_values(a)
    merged = a.coalesce()
    return merged.indices(), merged.values()


def versions_of(tensors: Sequence[Tensor]) -> list[Any]:
    """For each, a value that changes when it is written to; but not through `.data`."""
    try:
        return [*map(_version, tensors)]
    except (AttributeError, TypeError, RuntimeError):  # Inference mode keeps no count.
        return [object() for _ in tensors]


def members(module: torch.nn.Module) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """A module's own parameters and its children by name, in mappings that follow its changes."""
    if _member_dicts and all(hasattr(module, name) for name in _member_dicts):
        return getattr(module, _member_dicts[0]), getattr(module, _member_dicts[1])
    return _Members(module, True), _Members(module, False)


class _Members(Mapping[str, Any]):
    def __init__(self, module: torch.nn.Module, parameters: bool) -> None:
        self.module, self.parameters = weakref.ref(module), parameters

    def __reduce__(self) -> tuple[Any, ...]:
        return _Members, (self.module(), self.parameters)

    def _now(self) -> dict[str, Any]:
        module: Any = self.module()
        with contextlib.suppress(AttributeError):  # It is gone, or is still being unpickled.
            if self.parameters:
                return dict(module.named_parameters(recurse=False, remove_duplicate=False))
            return dict(module.named_children())
        return {}

    def __getitem__(self, name: str) -> Any:
        return self._now()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._now())

    def __len__(self) -> int:
        return len(self._now())


def flattened_parameters(weight: Tensor) -> list[tuple[torch.nn.Module, str]]:
    """The modules and names of the parameters that FSDP1 has merged into `weight`, if any."""
    return [(part.module, part.param_name) for part in getattr(weight, "_param_infos", ())]


class _WhetherToUnscale:
    """Whether an optimizer gets its gradients scaled: only if a `GradScaler` cannot unscale them.

    To unscale them all would spare the scaler a wait for the device, but Lightning then refuses to
    clip. Unlike a property, this lets a program set the flag.
    """

    def __get__(self, optimizer: Any, owner: Any = None) -> bool:
        groups = getattr(optimizer, "param_groups", ())
        return any(a.dtype == torch.float16 for group in groups for a in group["params"])


class Unscaling:
    """For an optimizer that undoes a `GradScaler`'s scale itself. Without it, the scaler does."""

    _step_supports_amp_scaling = _WhetherToUnscale()


def is_pure(compile: Callable[[Any], Callable[..., Any]], *arguments: Any) -> bool | None:
    """Whether a function traces to a graph with no random draw and no side effect.

    `compile` gives it for a backend. The answer is None if torch refuses to compile it yet again.
    With no way to tell, it is False, and the function runs as written.
    """
    config = _find("torch._dynamo", "config")
    limit = _find("torch._dynamo.exc", "FailOnRecompileLimitHit")
    try:
        with config.patch(side_effect_replay_policy="error"):
            compile(refusing_impurity)(*arguments)
    except Exception as error:
        return None if limit and isinstance(error, limit) else False
    return True


def refusing_impurity(graph: Any, inputs: Any) -> Any:
    """A backend that compiles nothing, but raises on random draws and on writes to its inputs."""

    def inspect(graph: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
        for node in graph.graph.nodes:
            tags = getattr(node.target, "tags", None)
            if tags is not None and (
                torch.Tag.nondeterministic_seeded in tags or node.target._schema.is_mutable
            ):
                raise ValueError(f"the function is not pure: it calls {node.target}")
        boxed: Callable[..., Any] = _find("functorch.compile", "make_boxed_func")(graph)
        return boxed

    lower = _find("torch._dynamo.backends.common", "aot_autograd")
    return lower(fw_compiler=inspect, keep_inference_input_mutations=True)(graph, inputs)


class _Outlined(Exception):
    """Ends a compilation before anything has run."""


def outline(
    compile: Callable[[Any], Callable[..., Any]], *arguments: Any
) -> tuple[set[str], list[Any]] | None:
    """The operations that a function traces to, and its graph's inputs; None if there's no telling.

    `compile` gives it for a backend. The function is not run.
    """
    seen: list[tuple[set[str], list[Any]]] = []

    def backend(graph: Any, inputs: list[Any]) -> Any:
        def inspect(lowered: torch.fx.GraphModule, _: Any) -> Any:
            seen.append(({str(node.target) for node in lowered.graph.nodes}, list(inputs)))
            raise _Outlined

        lower = _find("torch._dynamo.backends.common", "aot_autograd")
        return lower(fw_compiler=inspect)(graph, inputs)

    with contextlib.suppress(Exception):
        compile(backend)(*arguments)
    return seen[0] if seen else None


@contextlib.contextmanager
def dispatched() -> Iterator[set[str]]:
    """Collects the names of the operations that run within it; none if torch has no way to."""
    names: set[str] = set()

    def dispatch(_: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names.add(str(op))
        return op(*args, **(kwargs or {}))

    mode = _dispatch_mode and type("Names", (_dispatch_mode,), {"__torch_dispatch__": dispatch})
    with mode() if mode else contextlib.nullcontext():
        yield names


def mark_static(a: Tensor) -> None:
    """Let a CUDA graph read `a` where it lies. Otherwise it is copied for each replay."""
    if mark := _find("torch._dynamo", "mark_static_address"):
        mark(a, guard=False)
