"""Values that describe themselves in JSON by their class and constructor arguments."""

import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

_LIBRARY = __name__.partition(".")[0]
# The most levels of nesting in a config, and the most entries besides the numbers of matrices.
_DEEPEST, _LARGEST = 128, 200_000
_MATRICES = ("Matrix", "SparseMatrix")


class Configurable:
    """An object that keeps each constructor argument as an attribute of the same name."""

    #: The attributes that are computed from those, and that no pickle holds.
    _derived: ClassVar[tuple[str, ...]] = ()

    def _derive(self) -> None:
        """For an object that was just unpickled."""

    def __getstate__(self) -> Any:
        state: Any = super().__getstate__() or {}
        own, *slots = state if isinstance(state, tuple) else (state,)
        # A subclass that restores itself might not derive them again.
        dropped = self._derived if type(self).__setstate__ is Configurable.__setstate__ else ()
        own = {name: value for name, value in (own or {}).items() if name not in dropped}
        return (own, *slots) if slots else own

    def __setstate__(self, state: Any) -> None:
        own, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update({k: value for k, value in (own or {}).items() if k not in self._derived})
        for name, value in slots.items():
            object.__setattr__(self, name, value)
        if self._derived:
            self._derive()

    def to_config(self) -> dict[str, Any]:
        """A JSON-ready description from which `from_config` builds an equal object."""
        config = self._as_config()
        _require_modest(config)
        return config

    def _as_config(self) -> dict[str, Any]:
        arguments = {
            name: _encode(value, f"{type(self).__name__}.{name}")
            for name, value in self._arguments().items()
        }
        return {"type": _name(type(self)), **arguments}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """The object that `to_config` described. Nothing is imported: its class must be defined."""
        _require_modest(config)
        try:
            return cls._from_config(config)
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise ValueError(textwrap.shorten(str(error)[:1000], 400)) from None

    @classmethod
    def _from_config(cls, config: Any) -> Self:
        if not isinstance(config, Mapping) or not isinstance(config.get("type"), str):
            raise ValueError(f"config must be a dict with a 'type' entry, got {config!r}")
        known = {_name(subclass): subclass for subclass in _family(cls) if _is_named(subclass)}
        if config["type"] not in known:
            raise ValueError(
                f"config names the type {config['type']!r}, which is not a known {cls.__name__}; "
                "define or import a class of your own before loading it"
            )
        arguments = {name: value for name, value in config.items() if name != "type"}
        try:
            built: Self = known[config["type"]]._from_arguments(arguments)
        except TypeError as error:
            raise ValueError(f"config does not describe a {config['type']}: {error}") from error
        return built

    def _arguments(self) -> dict[str, Any]:
        names = inspect.signature(type(self)).parameters
        for name in names:
            if not hasattr(self, name):
                raise TypeError(
                    f"{type(self).__name__} has no config: it must keep its constructor argument "
                    f"{name!r} as an attribute of that name"
                )
        return {name: getattr(self, name) for name in names}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(**{name: _tuples(value) for name, value in arguments.items()})


def _require_modest(config: Any) -> None:
    """Raise for a config that would take long to read, or exhaust the stack."""
    level, count = [config], 0
    for _ in range(_DEEPEST):
        parts = [part for part in map(_entries, level) if part]
        count += sum(map(len, parts))
        if count > _LARGEST:
            raise ValueError(f"a config may have {_LARGEST:,} entries at most, besides matrices")
        level = [entry for part in parts for entry in part]
        if any(isinstance(entry, int) and entry.bit_length() > 1000 for entry in level):
            raise ValueError("a config holds a number that is too large")
        if not level:
            return
    raise ValueError(f"a config may nest {_DEEPEST} levels deep at most")


def _entries(value: Any) -> Any:
    if isinstance(value, Mapping):
        return () if value.get("type") in _MATRICES else value.values()
    return value if isinstance(value, (list, tuple)) else ()


def _name(cls: type) -> str:
    if cls.__module__.partition(".")[0] == _LIBRARY:
        return cls.__name__
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_named(cls: type) -> bool:
    """Whether a config may name the class: of this library's, only the public ones and matrices."""
    named = (*sys.modules[_LIBRARY].__all__, *_MATRICES)
    return "." in _name(cls) or cls.__name__ in named


def _family(cls: Any) -> Iterator[Any]:
    # In order of definition, so that a class redefined in a notebook replaces the older one.
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)


def _encode(value: Any, name: str) -> Any:
    if isinstance(value, Configurable):
        return value._as_config()
    if isinstance(value, (tuple, list)):
        return [_encode(item, name) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"{name} cannot be written as JSON: it is a {type(value).__name__}")


def _tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Configurable._from_config(value)
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
