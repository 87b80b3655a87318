"""The lengths that `dist` and `norm` return, which have second derivatives near zero too."""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._host import can_look, is_differentiated
from .._torch import never_compiled, transforms_active
from .autograd import differentiated_twice, only_first_gradient
from .kink import short_length
from .products import largest, length, safe_length


class _Caller(threading.local):
    single = False


_caller = _Caller()


def in_callers_precision(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The method for a length, which notes if that will be rounded to single precision."""

    def noting(manifold: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.dtype not in (torch.float32, torch.complex64) or torch.compiler.is_compiling():
            return formula(manifold, x, *args, **kwargs)
        before, _caller.single = _caller.single, True
        try:
            return formula(manifold, x, *args, **kwargs)
        finally:
            _caller.single = before

    return noting


def smooth_length(
    a: Tensor,
    rank: int,
    unit: Callable[[], Tensor | float],
    norm: Callable[[Tensor, int], Tensor] = safe_length,
    square: Callable[[Tensor], Tensor] | None = None,
    of_lengths: bool = False,
) -> Tensor:
    """The `norm` of `a`, of which a smooth function has its second derivative near zero too.

    `unit` gives the size of the points that `a` lies between. If `norm` is not the Euclidean one,
    `square` is its square. `of_lengths` says that the entries of `a` are such lengths themselves.
    """
    compiling = torch.compiler.is_compiling()
    if compiling and differentiated_twice(a):
        return _eagerly(a, rank, unit, norm, square, of_lengths)
    if not is_differentiated(a) or (not compiling and only_first_gradient(a)):
        return norm(a, rank)
    double = a.real.dtype == torch.float64 and (compiling or not _caller.single)
    eps = torch.finfo(torch.float64 if double else torch.float32).eps
    readable = can_look(a)
    size = norm(a, rank) if readable or compiling or square else largest(a.detach(), rank)
    scale = unit()
    scale = scale.detach() if isinstance(scale, Tensor) else scale
    # Farther out, f′(d) / d keeps more digits than it shares with f″.
    short = size <= eps**0.5 * scale + eps
    if readable and not short.any():
        return size
    mask = short.reshape((*short.shape, *[1] * rank))
    if compiling:  # Should a backend allow a second backward pass, the last term makes that NaN.
        change = _real_row(torch.where(mask, a - a.detach(), 0), short.shape)
        return size + 1e-30 * (change.abs() ** 1.5).sum(-1)
    if norm in (length, safe_length):  # At zero, torch's norm has NaN for a second derivative.
        size = norm(torch.where(mask, 1, a), rank)
    elif not (readable or square):
        size = norm(a, rank)
    rounding = size.new_zeros(short.shape) + eps * scale
    if readable and not square and unpack_dual(a).tangent is None:  # Often only a diagonal.
        vector = a.expand(short.shape + a.shape[a.ndim - rank :])[short]
        near = _short(
            safe_length(vector.detach(), rank), [vector], rounding[short], eps, of_lengths
        )
        return size.expand(short.shape).masked_scatter(short, near)
    vector = torch.where(mask, a, 0)
    if square:
        d, rows = size.detach().where(short, 0), [vector, _metric_times(square, vector)]
    else:
        d, rows = safe_length(vector.detach(), rank), [vector]
    return torch.where(short, _short(d, rows, rounding, eps, of_lengths), size)


def _short(d: Tensor, rows: list[Tensor], rounding: Tensor, eps: float, of_lengths: bool) -> Tensor:
    pair = torch.stack([_real_row(row, d.shape) for row in rows], -2)
    return short_length(d, pair, rounding.to(d.dtype), eps, of_lengths)


_eagerly = never_compiled(smooth_length)


def _metric_times(square: Callable[[Tensor], Tensor], v: Tensor) -> Tensor:
    if v.requires_grad and not transforms_active():  # `torch.func` refuses checkpointing.
        return torch.autograd.grad(square(v).sum() / 2, v, create_graph=True)[0]
    covector: Tensor = torch.func.grad(lambda u: square(u).sum() / 2)(v)
    return covector


def _real_row(a: Tensor, batch: torch.Size) -> Tensor:
    row = a.reshape(*batch, math.prod(a.shape[len(batch) :]))
    return torch.cat([row.real, row.imag], -1) if row.is_complex() else row
