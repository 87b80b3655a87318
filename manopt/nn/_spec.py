"""The constraints of a model as JSON-ready data. The form is stored, so it may only grow."""

import contextlib
import dataclasses
import difflib
import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._constraint import Constraint
from .._records import find, record, recorded, require_agreement
from .._shards import assign
from ..manifolds import Curvature, Manifold, Sphere, Stiefel
from ..manifolds._inputs import choice, working_dtype
from ..manifolds._torch import members
from ..manifolds.hyperbolic._base import Hyperbolic
from ._far import starting_value
from ._layers import adopt_curvature, as_orthogonal, as_unit_norm, parameter
from ._models import Model, constrained, require_model

_KEYS = {
    "orthogonal": ("scale", "blocks", "which", "dim", "batch_dims"),
    "unit_norm": ("dim",),
    "constrain": ("manifold", "curvature"),
}
_WRAPPERS = (
    torch.nn.DataParallel,
    torch.nn.parallel.DistributedDataParallel,
    torch.optim.swa_utils.AveragedModel,
)


class _Place(NamedTuple):
    """A parameter of a layer: its name in the model without and with wrappers, and in the layer."""

    name: str
    wrapped_name: str
    layer: Module
    key: str
    weight: Tensor


def constraints(model: Module) -> dict[str, dict[str, Any]]:
    """The constraint of each constrained weight by name, as a dict that `json` can store.

    An entry's "type" is "orthogonal", "unit_norm" or "constrain", and its other keys are that
    function's options. Names leave out the prefixes of `torch.compile` and data-parallel wrappers.
    """
    found = list(constrained(model))
    names = {id(place.weight): place.name for place in reversed(_places(model))}
    paths: dict[int, str] = {}
    # A model that is built anew has its own name for a curvature, but not that of `constrain`.
    for path, _, module in sorted(_walk(model), key=lambda way: way[0].endswith("_curvature")):
        paths.setdefault(id(module), path)
    spec = {}
    for _, weight, constraint in found:
        name = names[id(weight)]
        with _blaming(f"the constraint of {name}"):
            spec[name] = _described(constraint, weight)
        if isinstance(c := constraint.curvature, Curvature):
            spec[name]["curvature"] = paths.setdefault(id(c), f"{name}_curvature")
    return spec


def apply_constraints(model: Model, spec: Mapping[str, Any]) -> Model:
    """Constrain the weights that `spec` names, as `constraints` lists them. Returns the model.

    A name may be a glob pattern, which must match. "orthogonal", "unit_norm" or a manifold will do
    as an entry. Weights are projected unless they comply, and after an error none has changed.
    """
    require_model(model)
    if not isinstance(spec, Mapping):
        raise TypeError(f"spec must be a dict from names to constraints, got {type(spec).__name__}")
    places, curvatures = _places(model), _Curvatures(model)
    wanted: dict[int, tuple[Constraint, list[_Place]]] = {}
    for pattern, given in spec.items():
        for place in _matches(pattern, places):
            with _blaming(f"spec[{pattern!r}]"):
                constraint = _read(given, place, curvatures)
                earlier, named = wanted.setdefault(id(place.weight), (constraint, []))
                require_agreement(earlier, constraint, place.name)
                named.append(place)
    owners: dict[int, list[_Place]] = {}
    for place in places:
        owners.setdefault(id(place.weight), []).append(place)
    known, moves = find(named[0].weight for _, named in wanted.values()), []
    for key, (constraint, (first, *_)) in wanted.items():
        # A layer outside the model may share the weight, and its record would stay.
        tied = key in known and not known[key].by_group
        if tied and not any(recorded(own.layer, own.key) for own in owners[key]):
            require_agreement(known[key].constraint, constraint, first.name)
        if (value := starting_value(first.weight, constraint, first.name, 3)) is not None:
            moves.append((first.weight, value))

    for weight, value in moves:
        assign(weight, value)
    for parent, name, curvature in curvatures.new:
        parent.add_module(name, curvature)
    for key, (constraint, named) in wanted.items():
        for own in owners[key]:
            if recorded(own.layer, own.key) or any(own is place for place in named):
                record(own.layer, own.key, constraint)
        held = (module for own in owners[key] for module in own.layer.modules())
        if not any(module is constraint.curvature for module in held):
            adopt_curvature(named[0].layer, named[0].key, constraint)
    return model


def _described(constraint: Constraint, weight: Tensor) -> dict[str, Any]:
    manifold, layout = constraint.manifold, constraint.layout
    if type(manifold) is Sphere:
        dim = layout if isinstance(layout, int) else -1
        if constraint == as_unit_norm(weight, "", dim=dim):
            return {"type": "unit_norm"} | ({} if dim == -1 else {"dim": dim})
    if type(manifold) is Stiefel:
        options: dict[str, Any] = {
            "scale": constraint.scale,
            "blocks": constraint.blocks,
            "which": constraint.which and list(constraint.which),
            "dim": constraint.dim if constraint.side_by_side else None,
            "batch_dims": constraint.axes[0],
        }
        if constraint == as_orthogonal(weight, "", **options):
            defaults = {"scale": 1, "blocks": 1, "which": None, "dim": None, "batch_dims": 0}
            return {"type": "orthogonal"} | {k: a for k, a in options.items() if a != defaults[k]}
    return {"type": "constrain", "manifold": manifold.to_config()}


def _read(given: Any, place: _Place, curvatures: "_Curvatures") -> Constraint:
    if isinstance(given, str):
        given = {"type": given}
    elif isinstance(given, Manifold):
        given = {"type": "constrain", "manifold": given}
    elif not isinstance(given, Mapping):
        raise TypeError(f"a constraint must be a dict, a type's name or a manifold, got {given!r}")
    if "type" not in given:
        raise ValueError(f"a constraint must have a 'type', got the keys {list(given)}")
    options = dict(given)
    choice("type", kind := options.pop("type"), _KEYS)
    for key in options:
        choice(f"each key of {kind!r}", key, ("type", *_KEYS[kind]))
    weight, name = parameter(place.layer, place.key), place.name
    if kind == "orthogonal":
        constraint = as_orthogonal(weight, name, **options)
    elif kind == "unit_norm":
        constraint = as_unit_norm(weight, name, **options)
    elif "manifold" not in options:
        raise ValueError("'constrain' needs a 'manifold', as M.to_config() gives it")
    else:
        manifold = options["manifold"]
        manifold = Manifold.from_config(manifold) if isinstance(manifold, Mapping) else manifold
        if "curvature" in options:
            manifold = curvatures.learned(manifold, options["curvature"], weight)
        constraint = Constraint.plain(manifold, weight, name)
    constraint.check(weight, name)
    return constraint


class _Curvatures:
    """The model's `Curvature` modules by path, and those that it is yet to get."""

    def __init__(self, model: Module) -> None:
        self.modules = {path: module for path, _, module in _walk(model)}
        self.new: list[tuple[Module, str, Curvature]] = []

    def learned(self, manifold: object, path: object, weight: Tensor) -> Manifold:
        """`manifold` with the curvature at `path`, which starts from its `c` if it is new."""
        if not isinstance(path, str):
            raise TypeError(f"curvature must be the name of a module in the model, got {path!r}")
        if not isinstance(manifold, Hyperbolic):
            raise ValueError(f"curvature is only for a hyperbolic manifold, got {manifold!r}")
        above, _, name = path.rpartition(".")
        parent = self.modules.get(above)
        if name and parent is not None and not hasattr(parent, name) and path not in self.modules:
            start, dtype = manifold.to_config()["c"], working_dtype(weight.dtype)
            self.modules[path] = made = Curvature(start, dtype=dtype, device=weight.device)
            self.new.append((parent, name, made))
        if not isinstance(c := self.modules.get(path), Curvature):
            raise ValueError(
                "curvature must name a Curvature of the model, or a free attribute of one of its "
                f"modules, got {path!r}"
            )
        return dataclasses.replace(manifold, c=c)


def _matches(pattern: object, places: list[_Place]) -> list[_Place]:
    if not isinstance(pattern, str):
        raise TypeError(f"each key of spec must be a weight's name or a pattern, got {pattern!r}")
    found = (
        [place for place in places if place.name == pattern]
        or [place for place in places if fnmatch.fnmatchcase(place.name, pattern)]
        or [place for place in places if fnmatch.fnmatchcase(place.wrapped_name, pattern)]
    )
    if not found:
        nearest = difflib.get_close_matches(pattern, [place.name for place in places], 3, 0)
        raise ValueError(
            f"spec[{pattern!r}] matches no parameter of the model; the nearest names are {nearest}"
        )
    return found


def _places(model: Module) -> list[_Place]:
    return [
        _Place(_joined(path, key), _joined(wrapped, key), layer, key, weight)
        for path, wrapped, layer in _walk(model)
        for key, weight in members(layer)[0].items()
        if weight is not None
    ]


def _walk(
    module: Module, path: str = "", wrapped: str = "", above: tuple[Module, ...] = ()
) -> Iterator[tuple[str, str, Module]]:
    """Every path to each module, without and with the names that torch's wrappers add."""
    yield path, wrapped, module
    above = (*above, module)
    for name, child in members(module)[1].items():
        if child is not None and not any(child is outer for outer in above):
            own = path if _wraps(module, name) else _joined(path, name)
            yield from _walk(child, own, _joined(wrapped, name), above)


def _wraps(module: Module, name: str) -> bool:
    if isinstance(module, _WRAPPERS):
        return name == "module"
    # Compiling and activation checkpointing keep the module under a private name.
    home = type(module).__module__
    return name.startswith("_") and home.startswith("torch.") and not home.startswith("torch.nn.")


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@contextlib.contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{subject}: {error}") from None
