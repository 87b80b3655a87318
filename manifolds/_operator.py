"""A Hermitian positive definite matrix that is known by its products and solves alone."""

import uuid
import weakref
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ._config import Configurable
from ._linalg.autograd import apply
from ._linalg.sparse_solves import Array

# A compiled graph can hold a name, but not an object.
_BY_NAME: "weakref.WeakValueDictionary[str, Operator]" = weakref.WeakValueDictionary()


class Operator(Configurable):
    """An immutable B that SciPy applies on the host, in double precision.

    `_times` and `_solve` take batches of matrices, and have derivatives of every order.
    """

    def __init__(self, shape: tuple[int, ...], complex: bool) -> None:
        self.shape, self._complex, self._name = shape, complex, uuid.uuid4().hex
        _BY_NAME[self._name] = self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _check(self) -> None:
        """Raise unless B, which is square, is Hermitian and positive definite."""
        raise NotImplementedError

    def _multiply_columns(self, columns: Array) -> Array:
        raise NotImplementedError

    def _solve_columns(self, columns: Array) -> Array:
        raise NotImplementedError

    def _times(self, a: Tensor) -> Tensor:
        """Ba."""
        return apply(_Apply, a, self, False)

    def _solve(self, a: Tensor) -> Tensor:
        """B⁻¹a."""
        return apply(_Apply, a, self, True)


def _apply_on_host(a: Tensor, name: str, inverse: bool) -> Tensor:
    operator, result = _BY_NAME[name], a.new_empty(a.shape)
    if not a.numel():
        return result
    rows = np.moveaxis(a.numpy(force=True), -2, 0)
    columns = np.ascontiguousarray(rows, "c16" if a.is_complex() else "f8").reshape(len(rows), -1)
    act = operator._solve_columns if inverse else operator._multiply_columns
    with np.errstate(all="ignore"):
        # A real matrix acts on the real and imaginary parts as on two columns.
        image = act(columns if operator._complex else columns.view("f8"))
    image = np.ascontiguousarray(image).view(columns.dtype).reshape(rows.shape)
    return result.copy_(torch.from_numpy(image).movedim(0, -2))


# As an operation of torch's, the call to SciPy can be traced and compiled.
_NAMESPACE = __name__.replace(".", "_")
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")
_LIBRARY.define(
    "act(Tensor a, str name, bool inverse) -> Tensor", tags=[torch.Tag.cudagraph_unsafe]
)
_LIBRARY.impl("act", _apply_on_host, "CompositeExplicitAutograd")
_LIBRARY.impl("act", lambda a, name, inverse: a.new_empty(a.shape), "Meta")
_ACT = getattr(torch.ops, _NAMESPACE).act.default


class _Apply(torch.autograd.Function):
    """B and B⁻¹ are linear and self-adjoint, so each is its own derivative in both modes."""

    @staticmethod
    def forward(a: Tensor, operator: Operator, inverse: bool) -> Tensor:
        result: Tensor = _ACT(a, operator._name, inverse)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Operator, bool], output: Tensor) -> None:
        _, ctx.operator, ctx.inverse = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return apply(_Apply, grad, ctx.operator, ctx.inverse), None, None

    @staticmethod
    def tangent(ctx: Any, change: Tensor, *_: None) -> Tensor:
        return apply(_Apply, change, ctx.operator, ctx.inverse)
