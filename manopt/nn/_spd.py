"""Layers on symmetric positive definite matrices, of shape (..., n, n).

`BiMap`, `ReEig` and `LogEig` are those of Huang and Van Gool (2017). Spectra are found in double
precision, since single precision loses the small eigenvalues that a logarithm magnifies.
"""

import torch
from torch import Tensor

from ..manifolds import SPD, Stiefel
from ..manifolds._host import can_look, has_values
from ..manifolds._inputs import (
    flag,
    integer,
    is_autocast,
    no_autocast,
    number,
    point_dtype,
    positive,
    working_dtype,
)
from ..manifolds._linalg.definite import congruence
from ..manifolds._linalg.products import identity, largest, matmul, sym, widen
from ..manifolds._linalg.spectral import INVERSE_SQRT, LOG, SQRT, Floor, Spectrum, spectrum
from ._batch_norm import BatchNorm
from ._layers import constrain
from ._spd_checks import (
    RESOLUTION,
    check_matrices,
    clear_of_rounding,
    definite,
    indefinite_input,
    positive_spectrum,
    require,
    require_floor_in_scale,
    result_dtype,
    round_definite,
    symmetric,
)
from ._spd_mean import batch_mean, geodesic

Device = torch.device | str | int | None
_AT_LEAST_ONE = Floor(1.0)
# The share by which rounding may change a running mean in any direction: below a batch's noise.
_RUNNING_ERROR = 0.05


class BiMap(torch.nn.Module):
    """x ↦ WᵀxW, for a `weight` W that is constrained to `Stiefel(n_in, n_out)`.

    It maps positive definite matrices to positive definite ones, and takes any symmetric matrix.
    """

    def __init__(
        self, n_in: int, n_out: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.n_in, self.n_out = integer("n_in", n_in, 1), integer("n_out", n_out, 1)
        if n_out > n_in:
            raise ValueError(
                f"n_out must be at most n_in = {n_in}, or the output would be singular; got {n_out}"
            )
        weight = torch.empty(n_in, n_out, device=device, dtype=point_dtype(dtype, False))
        self.weight = torch.nn.Parameter(weight)
        self.reset_parameters()
        constrain(self, "weight", Stiefel(n_in, n_out))

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the weight uniformly from its manifold."""
        weight = self.weight
        if not weight.is_meta:
            stiefel = Stiefel(self.n_in, self.n_out)
            weight.copy_(stiefel.random_point(dtype=weight.dtype, device=weight.device))

    def forward(self, x: Tensor) -> Tensor:
        check_matrices("BiMap", x, self.n_in)
        dtype = result_dtype(x)
        # Autocast may reach the backward pass, where it leaves only double precision alone.
        single = x.dtype == torch.float32 and not is_autocast(x) and can_look(x)
        with no_autocast(x):
            if single and clear_of_rounding(y := self._product(x), x):
                return y
            return round_definite(self._product(widen(x)), dtype)

    def _product(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        # Each is one large product, with the batch among its rows.
        return sym(matmul(matmul(x, weight).mT.contiguous(), weight))

    def extra_repr(self) -> str:
        return f"n_in={self.n_in}, n_out={self.n_out}"


class ReEig(torch.nn.Module):
    """Raises the eigenvalues of a symmetric matrix that are below `floor` to it.

    The result is positive definite as rounded, even where its dtype cannot resolve `floor` beside
    the largest eigenvalue. `floor` is in the units of the data: if it is above every eigenvalue of
    most matrices in a batch, a `ValueError` says so.
    """

    def __init__(self, floor: float = 1e-4) -> None:
        super().__init__()
        self.floor = positive("floor", floor)

    def forward(self, x: Tensor) -> Tensor:
        check_matrices("ReEig", x)
        dtype = result_dtype(x)
        with no_autocast(x):
            x = symmetric("ReEig", x)
            data = x.detach()
            # What the next decomposition can still tell from zero. As a power of two it is
            # constant near x, and so owes no term to the derivatives.
            most = x.shape[-1] * largest(data, 2, keepdim=True)
            least = (2 * RESOLUTION * torch.finfo(x.dtype).eps * most).log2().ceil().exp2()
            floor = least.clamp_min(self.floor)
            if has_values(x) and not torch.linalg.cholesky_ex(data - floor * identity(x))[1].any():
                return round_definite(x, dtype)
            parts = spectrum(x)
            values = require_floor_in_scale(parts.values, self.floor, self.training)
            scaled = Spectrum(x / floor, values / floor[..., 0], parts.vectors)
            return round_definite(sym(scaled.of(_AT_LEAST_ONE)) * floor, dtype)

    def extra_repr(self) -> str:
        return f"floor={self.floor}"


class LogEig(torch.nn.Module):
    """The matrix logarithm: a symmetric matrix, which ordinary layers can take once flattened."""

    def forward(self, x: Tensor) -> Tensor:
        check_matrices("LogEig", x)
        dtype = result_dtype(x)
        with no_autocast(x):
            parts = positive_spectrum(symmetric("LogEig", x), indefinite_input("LogEig"))
            return sym(parts.of(LOG)).to(dtype)


class SPDBatchNorm(BatchNorm):
    """x ↦ CxCᵀ with C = B^½ M^-½, which moves the mean M of a batch to the learned `bias` B.

    This is the Riemannian batch normalisation of Brooks et al. (2019). M is the affine-invariant
    mean over all leading axes, and gradients flow through it. The first training batch sets
    `running_mean` to M, each later one moves it the fraction `momentum` along the geodesic to M,
    and evaluation uses it instead. The options are those of `torch.nn.BatchNorm1d`.
    """

    bias: torch.nn.Parameter | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        n: int,
        *,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n = integer("n", n, 1)
        self.momentum = None if momentum is None else number("momentum", momentum)
        if self.momentum is not None and self.momentum > 1:
            raise ValueError(f"momentum must be in [0, 1] or None, got {momentum}")
        self.affine = flag("affine", affine)
        self.track_running_stats = tracks = flag("track_running_stats", track_running_stats)
        matrix = torch.empty(n, n, device=device, dtype=point_dtype(dtype, False))
        count = torch.empty((), device=device, dtype=torch.long)
        self.register_parameter("bias", torch.nn.Parameter(matrix.clone()) if affine else None)
        self.register_buffer(
            "running_mean", matrix.to(working_dtype(matrix.dtype)) if tracks else None
        )
        self.register_buffer("num_batches_tracked", count if tracks else None)
        self.reset_parameters()
        if affine:
            constrain(self, "bias", SPD(n))

    @torch.no_grad()
    def reset_running_stats(self) -> None:
        running, count = self.running_mean, self.num_batches_tracked
        if self.track_running_stats and running is not None and count is not None:
            running.copy_(identity(running))
            count.zero_()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set the bias and the running mean to the identity."""
        self.reset_running_stats()
        if self.bias is not None:
            self.bias.copy_(identity(self.bias))

    def forward(self, x: Tensor) -> Tensor:
        check_matrices("SPDBatchNorm", x, self.n)
        dtype = result_dtype(x)
        tol = 1e-12 if working_dtype(x.dtype) == torch.float64 else 1e-6
        if not x.numel():
            return x.to(dtype)
        with no_autocast(x):
            x = definite(symmetric("SPDBatchNorm", x), indefinite_input("SPDBatchNorm"))
            if self.training or self.running_mean is None:
                if x.numel() == self.n**2:
                    raise ValueError(
                        "SPDBatchNorm needs more than one matrix for the mean of a batch, got "
                        f"shape {tuple(x.shape)}; call eval() to use the running mean"
                    )
                mean = positive_spectrum(batch_mean(x.flatten(0, -3), tol), _SINGULAR_MEAN)
            else:
                mean = positive_spectrum(sym(widen(self.running_mean)), _BAD_RUNNING_MEAN)
            change = mean.of(INVERSE_SQRT)
            if self.bias is not None:
                bias = positive_spectrum(sym(widen(self.bias)), _BAD_BIAS)
                change = matmul(bias.of(SQRT), change)
            y = round_definite(congruence(change, x), dtype)
            if self.training and self.track_running_stats:
                self._track(mean.matrix.detach(), dtype)
            return y

    @torch.no_grad()
    def _track(self, mean: Tensor, given: torch.dtype) -> None:
        running, count = self.running_mean, self.num_batches_tracked
        if running is None or count is None:
            return
        share = 1 / (count + 1).to(mean.dtype) if self.momentum is None else self.momentum
        start = sym(widen(running))
        # Before the first batch it knows nothing of the data's units, and Lightning zeroes it.
        if self.momentum != 0:
            start = torch.where(count == 0, mean, start)
        start = definite(start, _BAD_RUNNING_MEAN)
        dtype = working_dtype(running.dtype)
        exact = geodesic(start, mean, share)
        moved = round_definite(exact, dtype)
        held = moved.isfinite().all() & (moved.diagonal() >= torch.finfo(dtype).tiny).all()
        if given.itemsize > dtype.itemsize:  # The input may be worse conditioned than it can be.
            error = torch.stack([moved - exact, exact - moved])
            held = held & (torch.linalg.cholesky_ex(_RUNNING_ERROR * exact + error).info == 0).all()
        if running.dtype != dtype:  # It was assigned or unpickled in half precision.
            self.running_mean = running = running.to(dtype)
        # Both go through the check, since a compiler may write in any order.
        for buffer, value in (running, moved), (count, count + 1):
            buffer.copy_(require(value, held, _OUT_OF_RANGE))

    def extra_repr(self) -> str:
        return (
            f"{self.n}, momentum={self.momentum}, affine={self.affine}, "
            f"track_running_stats={self.track_running_stats}"
        )


_SINGULAR_MEAN = (
    "the mean of the input of SPDBatchNorm has an eigenvalue that cannot be told from zero; "
    "bring the channels to like units, or put manopt.nn.ReEig before this layer"
)
_BAD_BIAS = (
    "the bias of SPDBatchNorm must be positive definite; train it with an optimizer of "
    "manopt.optim, and call manopt.nn.project_(model) after changing it in any other way"
)
_BAD_RUNNING_MEAN = (
    "the running_mean of SPDBatchNorm must be positive definite; keep the layer in a dtype "
    "that can hold it, or call reset_running_stats()"
)
_OUT_OF_RANGE = (
    "the running_mean of SPDBatchNorm would overflow, underflow or lose its small eigenvalues in "
    "its dtype; call double() on the layer, or rescale the input"
)
