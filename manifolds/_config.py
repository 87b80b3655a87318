"""Values that describe themselves in JSON by their class and constructor arguments."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Self

_LIBRARY = __name__.partition(".")[0]


class Configurable:
    """An object that keeps each constructor argument as an attribute of the same name."""

    def to_config(self) -> dict[str, Any]:
        """A JSON-ready description from which `from_config` builds an equal object."""
        arguments = {
            name: _encode(value, f"{type(self).__name__}.{name}")
            for name, value in self._arguments().items()
        }
        return {"type": _name(type(self)), **arguments}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """The object that `to_config` described. Nothing is imported: its class must be defined."""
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


def _name(cls: type) -> str:
    if cls.__module__.partition(".")[0] == _LIBRARY:
        return cls.__name__
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_named(cls: type) -> bool:
    """Whether a config may name the class: of this library's, only the public ones and matrices."""
    named = (*sys.modules[_LIBRARY].__all__, "Matrix", "SparseMatrix")
    return "." in _name(cls) or cls.__name__ in named


def _family(cls: Any) -> Iterator[Any]:
    # In order of definition, so that a class redefined in a notebook replaces the older one.
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)


def _encode(value: Any, name: str) -> Any:
    if isinstance(value, Configurable):
        return value.to_config()
    if isinstance(value, (tuple, list)):
        return [_encode(item, name) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"{name} cannot be written as JSON: it is a {type(value).__name__}")


def _tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Configurable.from_config(value)
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
