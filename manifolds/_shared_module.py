"""A module that several parents share, in the methods that torch offers to subclasses."""

import weakref
from typing import Any

import torch


class SharedModule(torch.nn.Module):
    """A module with small parameters, which may be a child of several modules of one model.

    Safetensors refuses entries that share memory, so in a `state_dict` all but its first are
    copies. In loading, the first that is there counts, and stands for the others.
    """

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Any:
        # Always once: `functional_call` does not restore a module that it meets twice.
        return super().named_modules(memo, prefix, remove_duplicate=True)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        first = _SAVED.get(self, lambda: None)()
        again = first is not None and any(a is first for a in destination.values())
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in [] if keep_vars else _keys(self, prefix):
            if again:
                destination[key] = destination[key].clone()
            else:
                _SAVED[self] = weakref.ref(destination[key])

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        # One call of `load_state_dict` has one list of missing keys.
        call, wanted, done = _LOADED.get(self, (None, [], False))
        if call is not missing:
            wanted, done = [], False
        if not done:
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)
            if done := all(key in state for key in _keys(self, prefix)):
                missing[:] = [key for key in missing if key not in wanted]
            _LOADED[self] = missing, wanted + _keys(self, prefix), done


_SAVED: "weakref.WeakKeyDictionary[SharedModule, Any]" = weakref.WeakKeyDictionary()
_LOADED: "weakref.WeakKeyDictionary[SharedModule, Any]" = weakref.WeakKeyDictionary()


def _keys(module: torch.nn.Module, prefix: str) -> list[str]:
    return [prefix + name for name, _ in module.named_parameters(recurse=False)]
