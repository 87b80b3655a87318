"""Making torch's clipping by value leave a constrained optimum where it is.

A gradient need not vanish there: it may point off the manifold. Clipping its entries would turn
that part into a move along the manifold, so it is removed first.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils

from .._constraint import Constraint
from .._records import constraints_of
from .._shards import assign, placed_like, whole
from ..manifolds import Curvature, Lorentz
from ..manifolds._host import has_values
from ..manifolds._inputs import no_autocast, working_dtype
from ..manifolds._torch import never_compiled
from ..manifolds.geoopt import is_geoopt_parameter


@functools.cache
def wrap_clipping() -> None:
    theirs = utils.clip_grad_value_

    @functools.wraps(theirs)
    def clip_grad_value_(parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        _remove_normal_parts(weights)
        theirs(weights, *args, **kwargs)

    utils.clip_grad_value_ = utils.clip_grad.clip_grad_value_ = clip_grad_value_


@never_compiled
@torch.no_grad()
def _remove_normal_parts(parameters: list[Any]) -> None:
    weights = [a for a in parameters if a.grad is not None and not is_geoopt_parameter(a)]
    for weight, constraint in zip(weights, constraints_of(weights), strict=True):
        if constraint is None or isinstance(constraint.curvature, Curvature):
            continue  # A learned curvature needs the whole gradient of its points.
        if has_values(weight) and weight.grad.layout == torch.strided:
            weight.grad, dtype = placed_like(weight.grad, weight), working_dtype(weight.dtype)
            x, g = whole(weight).to(dtype), whole(weight.grad).to(dtype, copy=True)
            with no_autocast(x):
                assign(weight.grad, constraint.rewrite(_along_manifold, x, g))


def _along_manifold(constraint: Constraint, weight: Tensor, grad: Tensor) -> Tensor:
    """Pᵀg, for a projector P onto the tangent space: it has the Riemannian gradient of g."""
    x, g, manifold = constraint.to_points(weight), constraint.arrange(grad), constraint.manifold
    onto: Any = functools.partial(manifold.to_tangent, x)
    if isinstance(manifold, Lorentz):  # Far out, that has huge entries which rounding would spoil.
        onto = manifold.project
    along = torch.func.vjp(onto, x)[1](g)[0]
    return constraint.restore(along.where(along.isfinite(), g), grad.shape)  # torch clips inf too.
