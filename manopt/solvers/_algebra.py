"""Plain arithmetic on float64 rows, by torch or by NumPy.

On a CPU a tensor and an array can share their memory, and for few numbers NumPy takes a third of
the time. So the loop is written in operators and in the functions here, and runs on either.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from ..manifolds._host import on_host
from ..manifolds._linalg.products import widen
from ._arrays import Array, every, finite, read

#: Rows or a column as an algebra has them: a tensor, or an array.
Plain: TypeAlias = Any
# Beyond so many numbers, torch's vector instructions and threads repay its calls.
_MOST_NUMBERS = 8192
# On a CPU, torch sums many short rows more slowly than it multiplies them by ones.
_MANY, _SHORT = 2048, 16


def dot(u: Tensor, v: Tensor) -> Tensor:
    """The plain inner product of rows."""
    if not u.dtype == v.dtype == torch.float64:
        u, v = widen(u), widen(v)
    if u.ndim == 2 and u.shape[0] == 1 and v.ndim > 1:
        return linear(v, u)
    if u.ndim == 2 and v.ndim == 3:  # Without a temporary as large as the stack.
        return torch.bmm(u.unsqueeze(1), v.permute(1, 2, 0)).permute(2, 0, 1)
    return total(u * v)


def host_dot(u: Array, v: Array) -> Array:
    """The same for arrays. On long rows, the threads of NumPy's BLAS would spin against torch's."""
    short = len(u) == len(v) == 1 and u.size <= _MOST_NUMBERS
    products: Array = u.dot(v.T) if short else np.einsum("ij,ij->i", u, v)[:, None]
    return products


def total(rows: Tensor) -> Tensor:
    """The sum of each row, as a column."""
    if rows.numel() > _MANY and rows.shape[-1] <= _SHORT and rows.is_cpu:
        return rows @ rows.new_ones(rows.shape[-1], 1)
    return rows.sum(-1, True)


def widened(a: Tensor) -> Tensor:
    return a if a.dtype is torch.float64 else a.double()


class Algebra:
    """By torch, on any device."""

    fmin: Any = staticmethod(torch.fmin)
    fmax: Any = staticmethod(torch.fmax)
    where: Any = staticmethod(torch.where)
    dot: Any = staticmethod(dot)

    @staticmethod
    def view(a: Tensor) -> Plain:
        """The same memory, as this algebra has it."""
        return a

    @staticmethod
    def tensor(a: Plain) -> Tensor:
        """The inverse of `view`."""
        return a  # type: ignore[no-any-return]

    @staticmethod
    def read(*columns: Plain) -> list[Array]:
        """Tensors, or what this algebra has made of them, on the host."""
        return read(*columns)

    @staticmethod
    def length(a: Plain) -> Plain:
        return torch.linalg.vector_norm(a, 2, -1, True)

    @staticmethod
    def absolute_dot(u: Plain, v: Plain) -> Plain:
        """Σ |uᵢvᵢ|."""
        return total((u * v).abs_())

    @staticmethod
    def finite(a: Plain) -> Plain:
        """`a`, which may be overwritten, with zeros for what is not finite."""
        return a.nan_to_num_(0, 0, 0)

    @staticmethod
    def median(a: Plain) -> Plain:
        """The lower median of each row's finite numbers, and not finite if there are none.

        No number may be negative, and `a` may be overwritten.
        """
        return a.nan_to_num_(torch.nan, torch.nan).nanmedian(-1, keepdim=True).values


class _ByNumPy(Algebra):
    fmin, fmax, where = np.fmin, np.fmax, staticmethod(np.where)
    view: Any = staticmethod(Tensor.numpy)
    tensor: Any = staticmethod(torch.from_numpy)
    dot: Any = staticmethod(host_dot)

    @staticmethod
    def read(*columns: Plain) -> list[Array]:
        return [a if type(a) is np.ndarray else a.numpy().astype(np.float64) for a in columns]

    @staticmethod
    def length(a: Plain) -> Plain:
        return np.sqrt(_ByNumPy.dot(a, a))

    @staticmethod
    def absolute_dot(u: Plain, v: Plain) -> Plain:
        return _ByNumPy.dot(abs(u), abs(v))

    @staticmethod
    def finite(a: Plain) -> Plain:
        return a if every(np.isfinite(a)) else finite(a)

    @staticmethod
    def median(a: Plain) -> Plain:
        a.sort()
        return a[np.arange(len(a)), (np.add.reduce(np.isfinite(a), -1) - 1) // 2, None]


def algebra_for(rows: Tensor) -> type[Algebra]:
    """The quicker one for rows like these."""
    return _ByNumPy if on_host(rows) and 0 < rows.numel() <= _MOST_NUMBERS else Algebra
