"""Linear systems in the derivative of a prox, which lie outside any tangent space."""

import torch
from torch import Tensor

from ...manifolds._host import can_look
from .._hessian import Operator
from .._space import dot

# The most products, and how many an accelerator takes between two reads.
_PRODUCTS, _UNREAD = 200, 4


def conjugate_gradients(operator: Operator, b: Tensor, goal: Tensor) -> Tensor:
    """The shortest solution for rows or a stack `b`, until the residual is down to `goal`."""
    residual = p = b
    solution, square, enough = torch.zeros_like(b), dot(p, p), goal.square()
    going, pause = square > enough, 1 if can_look(b) else _UNREAD
    for i in range(_PRODUCTS):
        if i % pause == 0 and not going.any():
            break
        image = operator(p)
        curvature = dot(p, image)
        going = going & (curvature > 0)
        alpha = (square / curvature).where(going, 0)
        solution.addcmul_(alpha, p)
        residual = torch.addcmul(residual, alpha, image, value=-1)
        old, square = square, dot(residual, residual)
        going = going & (square > enough)
        p = torch.addcmul(residual, (square / old).where(going, 0), p)
    return solution.nan_to_num_(0, 0, 0)
