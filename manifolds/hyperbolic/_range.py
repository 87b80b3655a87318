"""How far out a dtype holds points, and the error for those that lie beyond."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling as is_compiling

from .._host import can_look, on_host
from .._inputs import HALF, working_dtype
from .._linalg.products import all_finite
from .._motion import Scalar
from .._operations import _with_checks
from ._eager import wide_length

# The largest √c times the distance from the origin. Rounding a point there moves it by 0.2 in
# single precision, and by 1e-5 in double.
RADIUS = {torch.float32: 15, torch.float64: 25}


def limit(dtype: torch.dtype) -> str:
    """The range of `dtype`, as a clause."""
    if dtype not in RADIUS:
        return f"points must stay in range when rounded to {dtype}, which float32 does to 15/√c"
    cure = ", and 25/√c in torch.float64" if dtype == torch.float32 else ""
    return f"points must be within {RADIUS[dtype]}/√c of the origin in {dtype}{cure}"


def seen_below(a: Tensor, bound: Scalar) -> bool:
    """Whether `a` can be read, and has no entry above `bound` and no NaN."""
    return can_look(a) and (not a.numel() or bool(a.max().item() <= bound))


def can_raise(a: Tensor) -> bool:
    """Whether an error may depend on `a`: on the CPU, and there in compiled code too."""
    compiled = is_compiling() and on_host(a) and not torch.compiler.is_exporting()
    return compiled or can_look(a)


def radius(dtype: torch.dtype) -> int:
    return RADIUS[working_dtype(dtype)]


def in_range(
    manifold: Any,
    x: Tensor,
    c: Scalar,
    given: Sequence[Tensor],
    message: str,
    size: Tensor | None = None,
) -> Tensor:
    """The points `x`, of which those out of range are refused, as are those of infinite `size`."""
    length = wide_length(manifold._space(x))
    good = length <= manifold._extent(radius(x.dtype)) / c**0.5
    if x.dtype in HALF:
        good = good & x[..., :1].isfinite()
    if size is not None:
        good = good & size.isfinite()
    if can_look(x) and good.all():
        return x
    return refuse(x, good, length if size is None else size, given, message)


def explained(exp: Any) -> Any:
    """The method `exp`, which names the vector that leads out of range."""

    def formula(self: Any, x: Tensor, v: Tensor) -> Tensor:
        y: Tensor = exp.formula(self, x, v)
        if not can_raise(y) or (can_look(y) and all_finite(y)):
            return y
        length = self._unchecked.norm(x.detach(), v.detach()).unsqueeze(-1)
        good = y.isfinite().all(-1, True) | length.isnan()  # Then it is `x` that is out of range.
        message = (
            f"exp on {type(self).__name__} got a vector v of length {{}}, which leads out of "
            f"range: {limit(x.dtype)}. Shorten v; manopt.nn.ToHyperbolic does so for features"
        )
        return refuse(y, good, length, [x, v], message)

    # This keeps `exp.formula`, which gives NaN, for the library's own use.
    public: Any = functools.wraps(exp)(_with_checks(formula, "exp", 2, "point"))
    public.wrapper = public
    return public


def refuse(y: Tensor, good: Tensor, size: Tensor, given: Sequence[Tensor], message: str) -> Tensor:
    """`y`, but for its vectors that are not `good`: those raise, or where they cannot are NaN.

    The greatest `size` among them fills the braces of `message`. If one of the `given` tensors is
    not finite, NaN passes on, as a `GradScaler` expects. It reaches the gradients too.
    """
    factor = torch.where(good, 1.0, math.nan)
    if can_raise(y):
        sound = torch.stack([a.isfinite().all() for a in given]).all()
        blamed = torch.where(sound & ~good, size.detach().nan_to_num(math.inf, math.inf), -1)
        check: Any = torch.ops.manopt.refuse if is_compiling() else _refuse
        factor = factor * check(blamed, message)
    return y * factor.to(y.dtype)


def _refuse(blamed: Tensor, message: str) -> Tensor:
    """One, unless an entry is not negative. The compiler would drop a call that gave nothing."""
    if (blamed >= 0).any():
        raise ValueError(message.format(f"{blamed.max().item():.3g}"))
    return blamed.new_ones(())


# The compiler cannot branch on values, but calls an operator as it is.
if not hasattr(torch.ops.manopt, "refuse"):  # A module that is reloaded finds it there.
    _NAME = "manopt::refuse"
    torch.library.define(_NAME, "(Tensor blamed, str message) -> Tensor")
    torch.library.impl(_NAME, "CPU", _refuse)
    torch.library.impl(_NAME, "Meta", lambda blamed, message: blamed.new_empty(()))
    torch.library.register_vmap(_NAME, lambda info, axes, *a: (torch.ops.manopt.refuse(*a), None))
