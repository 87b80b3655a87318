"""What the Newton test sees of a sum of squares."""

from collections.abc import Callable

from torch import Tensor

from .._arrays import Array, some
from .._hessian import Operator
from ..local import Host, Local
from ..sample import Sample


class Preconditioned(Local):
    """The true Hessian, which JᵀJ is close to."""

    preconditioned = True

    def __init__(self, problem: Host, here: Sample, close: Array | bool = False) -> None:
        super().__init__(problem, here)
        self.close = close

    def continues(self, earlier: Local) -> bool:
        return self.moving is earlier.moving


class Expanded(Preconditioned):
    """In flat space that is JᵀJ + Σ rᵢ∇²rᵢ, and the first term is RᵀR for the triangle `r`."""

    def __init__(self, problem: Host, here: Sample, r: Array, second: Callable[[], Tensor]) -> None:
        """`second` gives the other term, with the shape (count, entries, entries)."""
        super().__init__(problem, here)
        self._r, self._second = r, second

    def hessian_at(self, there: Sample) -> Operator:
        if there is not self.here or some(self.second_order.checked):
            return super().hessian_at(there)
        self.second_order.trust_autograd()
        r, second = self.space.column(self._r), self._second()

        def product(v: Tensor) -> Tensor:
            rows = v.transpose(0, 1) if v.ndim > 2 else v.unsqueeze(1)
            # Through Jv, the rounding of a small image is small.
            images = (rows @ second).baddbmm_(rows @ r.mT, r)
            return images.transpose(0, 1) if v.ndim > 2 else images.squeeze(1)

        return product
