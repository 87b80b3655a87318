"""The terms of a sparse problem, as the user gives them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import losses


class Residuals:
    """Many terms of one form, each of which depends on a few variables.

    `function` gets one argument for each of `indices`, with a row for each term, and returns the
    residuals as a tensor of shape (terms, k). Row t must depend only on row t of the arguments.

    An index `i`, of integers, gives `x[i]`. On a `Product`, `("camera", i)` gives `x["camera"][i]`,
    and `("focal", None)` or `"focal"` gives that whole factor to every term. `loss` is applied to
    the squared length of each row, in place of the loss of `least_squares`.
    """

    def __init__(
        self, function: Callable[..., Tensor], *indices: Any, loss: losses.Loss | str | None = None
    ) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, got {type(function).__name__}")
        if not indices:
            raise TypeError("Residuals needs an index for each argument of its function, got none")
        self.function, self.indices, self.loss = function, indices, losses._read(loss)

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"Residuals({name}, {len(self.indices)} indices, loss={self.loss!r})"
