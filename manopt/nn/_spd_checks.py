"""What goes into an SPD layer, and what comes out: checks, and rounding that stays in the cone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..manifolds._host import can_look, has_values
from ..manifolds._inputs import check_dtype, is_autocast, working_dtype
from ..manifolds._linalg.autograd import _stack
from ..manifolds._linalg.definite import cholesky
from ..manifolds._linalg.products import identity, largest, matmul, sym, widen
from ..manifolds._linalg.spectral import Spectrum, spectrum
from ..manifolds._torch import never_compiled

# Relative to the largest entry. Products in bfloat16 leave a fraction of this.
_ASYMMETRY = 1 / 32
# Products in bfloat16 leave more than this share of an eigenvalue.
_NEARLY = 15 / 16
# A change of units by a prefix scales a covariance by 1e6. A quiet sample is not half as far off.
_QUIET = 1e-3
#: Eigenvalues under this many roundings of the largest are not told from zero.
RESOLUTION = 4

_NAMESPACE = __name__.replace(".", "_")
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")


def operation(schema: str, function: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """`function` as an operation of torch's, which reads values even in a graph or under `vmap`.

    It has no derivative. Its tensors share their batch axes, and `shapes` gives tensors with the
    shapes and dtypes of its results.
    """
    name = schema.partition("(")[0]

    def each(change: Callable[[Tensor], Tensor], results: Any) -> Any:
        return change(results) if isinstance(results, Tensor) else tuple(map(change, results))

    def mapped(info: Any, axes: Any, *arguments: Any) -> tuple[Any, int]:
        pairs = zip(arguments, axes, strict=True)
        return defined(*(_stack(a, axis, info.batch_size) for a, axis in pairs)), 0

    @never_compiled  # After a graph break, the compiler would enter it and unroll its loops.
    def real(*arguments: Any) -> Any:
        return each(Tensor.contiguous, function(*arguments))

    def fake(*arguments: Any) -> Any:
        return each(lambda a: a.new_empty(a.shape), shapes(*arguments))

    _LIBRARY.define(schema, tags=[torch.Tag.cudagraph_unsafe])
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, fake, "Meta")
    torch.library.register_vmap(f"{_NAMESPACE}::{name}", mapped, lib=_LIBRARY)
    defined = getattr(getattr(torch.ops, _NAMESPACE), name).default
    return defined


def _require(passed: Tensor, message: str) -> Tensor:
    if not passed.all():
        index = (~passed).nonzero()[0].tolist()
        raise ValueError(message.replace("[]", str(index) if index else ""))
    return passed.clone()


_REQUIRE = operation("require(Tensor passed, str message) -> Tensor", _require, lambda a, _: a)


def require(a: Tensor, passed: Tensor, message: str) -> Tensor:
    """`a`, if all have `passed`. The index of the first failure fills the message's `[]`."""
    if has_values(passed):
        _require(passed, message)
        return a
    result: Tensor = a * _REQUIRE(passed, message).all()  # Else a graph would drop the check.
    return result


# The sum of all entries, in each of them. Under `vmap` that includes the mapped axis.
_TOTAL = operation("total(Tensor a) -> Tensor", lambda a: a.sum().expand_as(a), lambda a: a)


def require_floor_in_scale(values: Tensor, floor: float, training: bool) -> Tensor:
    """The sorted eigenvalues of a batch, unless most matrices have all of them below `floor`.

    A few such matrices are quiet samples, and so is a single one in evaluation that is not far
    below. Those that lose nothing do not count: with no positive eigenvalue any floor gives the
    same, and an earlier layer may have left them at this one. Beside a matrix that is in scale, a
    multiple of the identity is padding, and does not count either.
    """
    least, most = values[..., 0], values[..., -1]
    kept = most > floor
    erased = ~kept & (most > 0) & (least < _NEARLY * floor)
    in_scale = _TOTAL(kept.long())
    padding = (in_scale > 0) & (least > _NEARLY * most) & (values.shape[-1] > 1)
    erased = erased & ~padding
    quiet = (most > _QUIET * floor) & (not training)
    return require(
        values,
        ~erased | (_TOTAL(erased.long()) <= in_scale.maximum(quiet.long())),
        "the input[] of ReEig has every eigenvalue below its floor, as have most in its batch, so "
        "their outputs would all be equal. The floor is in the units of the data: rescale those, "
        "as from volts to microvolts, or give ReEig a floor well below their largest eigenvalues",
    )


def check_matrices(layer: str, x: object, n: int | None = None) -> None:
    """Raise unless `x` holds real square matrices, of size `n` if that is given."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise NotImplementedError(
            f"{layer} branches on values, which torch.jit.trace would fix at those of its "
            "example; use torch.export or torch.compile"
        )
    if not isinstance(x, Tensor):
        raise TypeError(f"the input of {layer} must be a tensor, got {type(x).__name__}")
    check_dtype(f"the input of {layer}", x.dtype, False)
    if x.ndim < 2 or x.shape[-2] != x.shape[-1] or not x.shape[-1] or (n and x.shape[-1] != n):
        size = n or "n"
        raise ValueError(
            f"the input of {layer} must have shape (..., {size}, {size}), got {tuple(x.shape)}"
        )


def symmetric(layer: str, x: Tensor) -> Tensor:
    """The symmetric part in double precision, of finite matrices that are all but symmetric."""
    data = x.detach()
    size = largest(data, 2)
    x = require(x, size.isfinite(), f"the input[] of {layer} must be finite, but holds NaN or inf")
    x = require(
        x,
        largest(data - data.mT, 2) <= _ASYMMETRY * size,
        f"the input[] of {layer} must be symmetric; if you mean its symmetric part, "
        "pass (x + x.mT) / 2",
    )
    return sym(widen(x))


def indefinite_input(layer: str) -> str:
    return (
        f"the input[] of {layer} must be positive definite, but has an eigenvalue that is "
        "negative or cannot be told from zero; put manopt.nn.ReEig before this layer, or add "
        "a multiple of the identity"
    )


def definite(x: Tensor, message: str) -> Tensor:
    """The symmetric `x`, which must be positive definite."""
    return require(x, cholesky(x.detach())[..., 0, 0].isfinite(), message)


def positive_spectrum(x: Tensor, message: str) -> Spectrum:
    """The spectrum of the symmetric `x`, which must be positive definite."""
    parts = spectrum(x)
    least, most = parts.values[..., 0], parts.values[..., -1]
    passed = least > RESOLUTION * torch.finfo(x.dtype).eps * most
    return Spectrum(x, require(parts.values, passed, message), parts.vectors)


def result_dtype(x: Tensor) -> torch.dtype:
    """That of the input; under autocast, single precision at least."""
    return working_dtype(x.dtype) if is_autocast(x) else x.dtype


def clear_of_rounding(y: Tensor, x: Tensor) -> bool:
    """Whether all eigenvalues of `y` are far above the rounding of a product with `x`."""
    size = x.detach().diagonal(dim1=-2, dim2=-1).abs().sum(-1)[..., None, None]
    margin = RESOLUTION * torch.finfo(x.dtype).eps * size * identity(y)
    return not torch.linalg.cholesky_ex(y.detach() - margin).info.any()


def round_definite(y: Tensor, dtype: torch.dtype) -> Tensor:
    """Positive definite matrices in `dtype`, with the diagonal rounded up where they need it.

    The rounding error E has |E| ≤ u|y| in each entry. By Gershgorin's theorem, applied where y has
    a unit diagonal, −B ≤ E ≤ B for the diagonal B with Bᵢᵢ = u Σⱼ |yᵢⱼ| √(yᵢᵢ / yⱼⱼ). Where y − 2B
    is not positive definite, y + 2B is rounded instead of y.
    """
    data, n, narrow = y.detach(), y.shape[-1], torch.finfo(dtype)
    unit = max(narrow.eps / 2, 16 * RESOLUTION * torch.finfo(y.dtype).eps)
    roots = data.diagonal(dim1=-2, dim2=-1).abs().sqrt()
    sums = matmul(data.abs(), torch.where(roots > 0, 1 / roots, 0).unsqueeze(-1)).squeeze(-1)
    # The minimum matters to indefinite matrices alone, and the last term to subnormal entries.
    bound = unit * roots * torch.minimum(sums, n * roots) + n * narrow.tiny * narrow.eps / 2
    margin = torch.diag_embed(2 * bound)
    safe = torch.linalg.cholesky_ex(data - margin).info == 0
    if can_look(safe) and safe.all():
        return y.to(dtype)
    return torch.where(safe[..., None, None], y, y + margin).to(dtype)
