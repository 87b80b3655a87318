"""The polar factor of x + v, for orthonormal x and tangent v, by matrix products.

The iteration y ← y − c·y(yᴴy − I) changes only the singular values, by σ ← σ(1 − c(σ² − 1)). With
c = 1/2 it is Newton–Schulz, and converges quadratically to 1. Those of x + v lie in some [1, s].
For large s, c = 1/(s² + s) holds 1 fixed and sends s to 1, which shrinks the interval 2.6-fold.
Where s may be large and cannot be read, the iteration starts from y(yᴴy)^(−1/2), roughly computed.

The "defect" below is the Frobenius norm of yᴴy − I, a bound on every |σ² − 1|.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._host import has_values, is_differentiated, on_host
from .._inputs import has_double, tolerance
from .inverse_root import inverse_root
from .products import add_product, gram, gram_defect, length, longest, matmul, widen

# The longest step that is retracted where no value can be read.
LONGEST_BLIND_STEP = 1e4
# The reach of code that has an exact path to fall back on. A tangent step adds only the square of
# its length to the defect, so this serves tangent steps up to length 0.4.
SHORT_REACH = 0.075
# Past this defect (a step of length 10) the SVD costs less than the iterations.
_LARGEST_ITERATED_DEFECT = 100.0
_MOST_ITERATIONS = 12
# A longer plan takes more calls than `inverse_root`, which leaves a defect below the second number.
_MOST_PLANNED, _ROOT_DEFECT = 5, 2e-4
# Past this size, torch's batched triangular solve on CUDA waits for the host or loops on it.
_WIDEST_ROOT = 512


def orthonormalize(y: Tensor, exact: Callable[[Tensor], Tensor], reach: float | None) -> Tensor:
    """The polar factor of `y`, which `exact` computes by a factorisation.

    With a `reach`, no value is read, and the result is NaN if `y` is much further than that from
    orthonormal. The same holds past `LONGEST_BLIND_STEP` in code compiled for an accelerator.
    """
    if reach is None and has_values(y):
        near = iterate(y)
        return exact(y) if near is None else _with_derivatives(near)
    if reach is None and on_host(y):
        if not torch.compiler.is_compiling() or y.requires_grad:
            return exact(y)
        y = y.contiguous()  # The compiler hands a branch its operands so.
        q, failed = _planned(y, SHORT_REACH)
        chosen: Tensor = torch.cond(
            (failed | q.isnan()).any(),
            lambda q, y: exact(y).contiguous(),
            lambda q, y: q.clone(memory_format=torch.contiguous_format),
            (q, y),
        )
        return chosen
    q, failed = _planned(y, LONGEST_BLIND_STEP if reach is None else reach)
    return _with_derivatives(q).masked_fill(failed, math.nan)


def _with_derivatives(q: Tensor) -> Tensor:
    """Derivatives converge one iteration behind the value."""
    return newton_schulz_step(q) if is_differentiated(q) else q


def newton_schulz_step(y: Tensor) -> Tensor:
    """One iteration, which takes a matrix that is off by rounding back to orthonormal."""
    return add_product(y, y, gram_defect(y), -0.5)


def iterate(y: Tensor) -> Tensor | None:
    """The polar factor, by as many iterations as the batch needs; None if `y` is too far off."""
    goal = _last_defect(y)
    for _ in range(_MOST_ITERATIONS):
        error = gram_defect(y)
        defect = longest(error)
        if not defect < _LARGEST_ITERATED_DEFECT:
            break
        y = add_product(y, y, error, -_coefficient(defect))
        if defect < goal:
            return y
    return None


def _planned(y: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Work that is fixed by `reach`, and for each finite result whether that was too little."""
    goal, columns = _last_defect(y), y.shape[-1]
    limit = (1 + min(reach, LONGEST_BLIND_STEP)) ** 2 - 1 + tolerance(y.dtype) * columns
    plan = _plan(limit, goal)
    if len(plan) > _MOST_PLANNED and columns <= _WIDEST_ROOT and has_double(y):
        wide = widen(y)  # The Gram matrix squares the condition number.
        y, limit = matmul(wide, inverse_root(gram(wide, wide))).to(y.dtype), goal + _ROOT_DEFECT
        plan = _plan(_ROOT_DEFECT, goal)
    errors = []
    for c in plan:
        errors.append(gram_defect(y))
        y = add_product(y, y, errors[-1], -c)
    # A singular value past the limit could converge to −1. Below 1/2, the limit bounds them all.
    failed = length(errors[0], 2, keepdim=True) > limit
    return y, failed if limit < 0.5 else failed | (length(errors[-1], 2, keepdim=True) > goal)


def _plan(defect: float, goal: float) -> list[float]:
    """The coefficients that take any defect up to this one to rounding."""
    # Rounding can leave a step that is far from tangent, and with it singular values below 1.
    low, high = math.sqrt(max(1 - defect, 0.5)), math.sqrt(1 + defect)
    plan = []
    while max(1 - low * low, high * high - 1) > goal:
        c = _coefficient(high * high - 1)
        peak = min(max(math.sqrt((1 + c) / (3 * c)), low), high)
        images = [s * (1 - c * (s * s - 1)) for s in (low, peak, high)]
        low, high = min(images), max(images)
        plan.append(c)
    return [*plan, 0.5]


def _coefficient(defect: float) -> float:
    if defect < 0.2:
        return 0.5
    # The margin keeps the largest singular value from being rounded through zero.
    s = 1.01 * math.sqrt(1 + defect)
    return 1 / (s * s + s)


def _last_defect(y: Tensor) -> float:
    """The defect from which one more iteration reaches rounding."""
    eps = 2.0**-23 if y.itemsize == 4 or y.dtype is torch.complex64 else 2.0**-52
    return math.sqrt(eps) + y.shape[-1] * eps
