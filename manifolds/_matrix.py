"""A matrix as an option of a manifold, which is an immutable value with no dtype or device."""

import hashlib
from typing import Any, Self

import torch
from torch import Tensor

from ._config import Configurable
from ._host import has_values
from ._inputs import as_tensor, holds_complex, in_field, tolerance
from ._linalg.products import widen


class Matrix(Configurable):
    """A copy in double precision, which compares and hashes by its entries."""

    def __init__(self, entries: Any) -> None:
        entries = entries if isinstance(entries, Tensor) else torch.from_numpy(entries.copy())
        # Outside inference mode, whose tensors autograd refuses. Adding 0 turns −0 into 0.
        with torch.inference_mode(False):
            self._entries = widen(entries.detach().cpu()).resolve_conj().contiguous() + 0
        digest = hashlib.sha256(self._entries.numpy().tobytes()).hexdigest()
        self._key = (tuple(entries.shape), entries.is_complex(), digest)
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Matrix) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        shape, _, digest = self._key
        return f"<{' × '.join(map(str, shape))} matrix {digest[:8]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # An array, since `torch.load` may fill in a tensor later, or move it to the meta device.
        return Matrix, (self._entries.numpy(),)

    def _like(self, a: Tensor) -> Tensor:
        """The entries with the dtype and device of `a`. Each device gets them once."""
        key = (a.device, a.dtype)
        if a.is_meta:
            return a.new_empty(self._key[0])
        if key in self._copies:
            return self._copies[key]
        if not has_values(a):
            return self._entries.to(a.device, a.dtype)
        with torch.inference_mode(False):
            return self._copies.setdefault(key, self._entries.to(a.device, a.dtype))

    def _arguments(self) -> dict[str, Any]:
        entries = self._entries
        imag = entries.imag.tolist() if entries.is_complex() else None
        return {"real": entries.real.tolist(), "imag": imag}

    @classmethod
    def _from_arguments(cls, arguments: dict[str, Any]) -> Self:
        return cls(config_entries(arguments))


def config_entries(arguments: dict[str, Any]) -> Tensor:
    """The numbers that a config lists under "real" and "imag"."""
    real, imag = as_tensor("real", arguments.get("real")), arguments.get("imag")
    return real if imag is None else torch.complex(real, as_tensor("imag", imag, real))


def read_matrix(name: str, value: Any, complex: bool) -> Tensor:
    """The option `value` on the CPU, in the manifold's field and in its own precision."""
    if isinstance(value, Matrix):
        value = value._entries
    if isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex()):
        value = value.cpu().double()
    require_field(name, holds_complex(value), complex)
    matrix = as_tensor(name, value, complex=holds_complex(value))
    if matrix.requires_grad:
        raise ValueError(f"{name} requires grad, but a manifold keeps a constant copy; detach it")
    if not matrix.isfinite().all():
        raise ValueError(f"{name} must be finite, but holds NaN or inf")
    return matrix.to("cpu", in_field(matrix.dtype, complex))


def require_field(name: str, is_complex: bool, may_be: bool) -> None:
    """Raise if the option is complex on a real manifold."""
    if is_complex and not may_be:
        raise TypeError(f"{name} is complex, so the manifold needs field='complex'")


def require_hermitian(asymmetry: Any, size: Any, dtype: torch.dtype) -> None:
    """Raise unless a norm of B − Bᴴ is only rounding beside that norm of B."""
    if asymmetry > max(tolerance(dtype), tolerance(torch.float32)) * size:
        raise ValueError("B must be symmetric (Hermitian), but differs from its transpose")
