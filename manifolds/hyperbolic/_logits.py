"""Signed distances from hyperplanes, as Shimizu, Mukuta and Harada (2021) parametrise them.

The hyperplane of a weight w and a bias b crosses the geodesic from the origin along w at a right
angle, at the distance −b. On the hyperboloid with c = 1, the sinh of the distance of (x₀, x) from
it is ⟨x, w/|w|⟩ cosh b + x₀ sinh b. The logit is |w| times that distance.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._host import can_look
from .._inputs import no_autocast
from .._linalg.products import largest, length
from .._motion import Scalar
from ._base import Hyperbolic
from ._eager import Gradients, wide_square

# The sizes of a row for which float32 holds the powers of its length that derivatives need.
_SMALL, _LARGE = 1e-9, 1e9
# The length that a row of zeros is given, to divide by.
_SHORTEST = 1e-15
# Beyond this √c·b, the square of that sinh may overflow, and distances only grow as b does.
_FARTHEST = {torch.float32: 28, torch.float64: 300}


def row_scales(weight: Tensor) -> Tensor | None:
    """What to divide each row by, for `Logits` to take it. None if all are seen to need nothing.

    A logit is proportional to its row, so the scale counts as a constant in all derivatives.
    """
    weight = weight.detach()
    if can_look(weight):
        least, most = length(weight, 1).aminmax()
        if least.item() >= _SMALL and most.item() <= _LARGE:
            return None
    size = largest(weight, 1)
    return torch.where((size > 0) & (size < _SMALL) | (size > _LARGE), size, 1)


class Logits(NamedTuple):
    """A `Rule` for the logits of the points with the entries `space`."""

    manifold: Hyperbolic
    #: The values of √c and of c|space|².
    root: Scalar
    square: Tensor

    def formula(self, c: Scalar, space: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self._steps(c**0.5, wide_square(space) * c, space, weight, bias)[0]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return self._steps(self.root, self.square, *tensors)

    def _steps(
        self, root: Scalar, square: Tensor, space: Tensor, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        factor, time = self.manifold._lift(square, space.dtype)
        norm, offset = length(weight, 1).clamp_min(_SHORTEST), bias * root
        near = offset.clamp(-_FARTHEST[space.dtype], _FARTHEST[space.dtype])
        size, cosh, sinh = norm / root, near.cosh(), near.sinh()
        with no_autocast(space):
            products = torch.nn.functional.linear(space, weight)
        u = torch.addcmul(products * factor * (cosh / size), time, sinh)
        angle = u.asinh() + (offset - near)
        return angle * size, (products, u, angle, factor, time, norm, size, cosh, sinh)

    def backward(self, grad: Tensor, needs: Sequence[bool], *saved: Tensor) -> Gradients:
        points, weight, bias, *each, norm, size, cosh, sinh = saved
        each = [points, grad, *each]
        if points.ndim != 2:
            each = [a.reshape(-1, a.shape[-1]) for a in each]
        space, grad, products, u, angle, factor, time = each
        by_log_c = by_space = by_weight = None
        by_u = grad * (u * u).add_(1).rsqrt_()  # But for the factor `size`.
        by_products = (by_u * factor).mul_(cosh)
        terms = by_products * products
        of_class, of_angles = terms.sum(0), (grad * angle).sum(0).mul_(size)
        with no_autocast(space):
            by_sinh = (time.mT @ by_u)[0].mul_(size)
            by_bias = (by_sinh * cosh).addcmul(of_class, sinh / cosh).mul_(self.root)
            if needs[0] or needs[1]:
                of_point, by_time = terms.sum(1, True), by_u @ (size * sinh).unsqueeze(1)
                outward = self.manifold._unlift(factor, time, of_point, by_time)
            if needs[0]:
                # Logits are those at c = 1 of √c times the point and the bias, over √c.
                of_points = of_point.addcmul(outward, self.square.reshape(-1, 1)).sum()
                by_log_c = (of_points - of_angles.addcmul(by_bias, bias, value=-1).sum()) / 2
            if needs[1]:
                by_space = (by_products @ weight).addcmul(space, outward.mul_(self.root**2))
                by_space = by_space.view_as(points)
            if needs[2]:
                by_norm = (of_angles - of_class).div_(norm * norm).unsqueeze(1)
                by_weight = (by_products.mT @ space).addcmul(weight, by_norm)
        return by_log_c, by_space, by_weight, by_bias
