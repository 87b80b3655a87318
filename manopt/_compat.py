"""The private names that pickles of format 1 mention, and that are otherwise gone."""

import sys
import types
from typing import Any

# Each held a cache, which its owner now discards or reads as it is restored.
_GONE = {
    "manifolds._framed": ["_FramedMotion"],
    "manifolds._motion": ["EmbeddedMotion"],
    "manifolds.frames._motion": ["BodyMotion", "CanonicalMotion", "FrameMotion"],
    "manifolds.spheres.sphere": ["_SphereMotion"],
    "optim._guard": ["Dropped"],
    "optim._roster": ["Roster"],
    "solvers.nonsmooth.proximal_test": ["ProximalTest"],
    "steppers._factor": ["Factor"],
}


class _Leftover:
    """Takes whatever attributes a pickle gives it."""


def restore_names() -> None:
    for path, names in _GONE.items():
        name = f"{__package__}.{path}"
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module).update(dict.fromkeys(names, _Leftover))


def upgraded_optimizer(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled optimizer, in today's form."""
    if "_roster" not in state:
        return state
    rest = dict(state)
    roster, dropped, _ = (rest.pop(name) for name in ("_roster", "_dropped", "_warned"))
    rest["_settings"] = {
        "nonfinite": "skip" if dropped.skip else "raise",
        "compile": roster.compile,
        "failures": dropped.count,
        "names": roster.names,
        "manifolds": roster.manifolds,
        "declared": roster.declared,
        "found": roster.found,
    }
    return rest
