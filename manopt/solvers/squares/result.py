"""The result of `least_squares`."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..result import Result
from ._covariance import Covariance


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LeastSquaresResult(Result):
    """A `Result` with the `residuals` at `x`: a tensor, or a list for a list of `Residuals`."""

    residuals: Any
    _covariance: Covariance | None = field(default=None, repr=False)

    def covariance(self, *variables: Any, scaled: bool = True, joint: bool = True) -> Tensor:
        """The covariance σ²(JᵀJ)⁻¹ of all variables, or of those named as by `fixed=`, in order.

        σ² is the sum of squares over the degrees of freedom. Give `scaled=False` for σ = 1, if the
        residuals are already divided by their standard deviations. With `joint=False` the result
        is a stack of marginals, one for each index of one selection.

        A point x of a group varies as x·group_exp(hat(e)), and the covariance is that of e. On any
        other manifold it is that of the entries of a tangent vector.
        """
        if self._covariance is None:
            raise RuntimeError(
                "a stored result keeps no Jacobian; call least_squares again with x0=result.x"
            )
        return self._covariance(variables, scaled, joint, self.success)

    def __getstate__(self) -> dict[str, Any]:
        """The Jacobian goes, since it refers to the user's functions."""
        return vars(self) | {"_covariance": None}
